"""The outer loss F(θ) and the outer direction, which always comes from the whole meta-batch however that is split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from flatshot.core import prng
from flatshot.core.devices import send
from flatshot.core.errors import FlatshotError
from flatshot.engine import Batch, Layout, Network, Weights, Workload
from flatshot.engine.graph_nodes import nodes_behind, stray_leaf
from flatshot.methods.adaptation import QUERY_DRAW, Adaptation
from flatshot.methods.bilevel import Bilevel, biases
from flatshot.methods.meta_model import MetaModel
from flatshot.methods.method import IN_LOOP, IN_TASK, Method
from flatshot.methods.objectives import QueryLoss
from flatshot.methods.part_tensors import AnyPart, flat_state
from flatshot.methods.parts import Part, require_shape
from flatshot.methods.rows import differences, spread, value_of

_COOPERATION_STREAM = 3
_STRAY_PARAMETER = (
    "a part of the method reads a trainable tensor that would get no gradient; return it from the part's build and "
    "read it as self.learned, or detach it"
)


class OuterStep(NamedTuple):
    loss: Tensor
    direction: Tensor
    """What the optimiser gets in place of the gradient."""
    state_changes: dict[str, Tensor]
    """For each role whose part has state, what is added to that, as one vector."""
    summary: Tensor
    """The loss and the gradient's squared norm."""
    total: Tensor
    """A scalar that is finite only if the whole step is."""

    @classmethod
    def of(cls, loss: Tensor, gradient: Tensor, direction: Tensor, changes: dict[str, Tensor]) -> "OuterStep":
        total = sum((each.sum() for each in changes.values()), loss + direction.sum())
        return cls(loss, direction, changes, torch.stack([loss, gradient @ gradient]), total)


class _Pass(NamedTuple):
    loss: Tensor
    gradient: Tensor
    state_changes: dict[str, Tensor]


@dataclass(frozen=True)
class OuterLoss:
    """A job: the sum of F's terms over a batch and, if `differentiate`, those of its gradient and the states' changes.

    For a population θ has a row for each member, `table` has their values of the `varied` settings, and each member
    gets its own sums.
    """

    problem: Bilevel
    query_loss: QueryLoss
    differentiate: bool = True
    varied: tuple[str, ...] = ()

    def __call__(
        self, batch: Batch, theta: Tensor, table: Tensor | None, early_share: Tensor | None
    ) -> tuple[Tensor, ...]:
        with torch.set_grad_enabled(self.differentiate):
            problem, theta = self.problem, theta.detach().requires_grad_()
            if (members := batch.members) is not None and table is not None:
                problem = replace(problem, method=spread(problem.method, self.varied, table.index_select(0, members)))
            own_theta = theta if members is None else theta.index_select(0, members)
            loop = Adaptation(problem, own_theta, batch, problem.method.inner_steps)
            losses = self._losses(problem.method, loop, batch, early_share)
            total = losses.sum() if members is None else losses.new_zeros(len(theta)).index_add(0, members, losses)
            if not self.differentiate:
                return (total,)
            if stray_leaf(nodes_behind([total]), [theta]) is not None:
                raise FlatshotError(_STRAY_PARAMETER)
            (gradient,) = torch.autograd.grad(total, theta, torch.ones_like(total))
        states = loop.states()
        roles = _roles_with_state(problem.method)
        changes = ((states[role] - _state_of(role, batch.network, batch.constants)).sum(0) for role in roles)
        return total.detach(), gradient, *changes

    def _losses(self, method: Method, loop: Adaptation, batch: Batch, early_share: Tensor | None) -> Tensor:
        """`early_share` is the weight of the loss after each inner step but the last."""

        def loss_at(weights: Weights) -> Tensor:
            if (own := loop.solver.outer_loss(loop, weights.adapted)) is not None:
                require_shape(own, (len(batch),), f"{loop.solver.kind}.outer_loss")
                return own
            if not isinstance(gamma := method.co_learner, Tensor):
                return batch.loss(self.query_loss, weights, QUERY_DRAW)
            own, co = (batch.loss(term, weights, QUERY_DRAW) for term in self.query_loss.terms(co_weight=1.0))
            return own + gamma[:, 0] * co

        if early_share is None:
            return loss_at(loop.finish())
        *early, last = map(loss_at, loop.path())
        return last + sum(early_share * (loss - last) for loss in early)


def _roles_with_state(method: Method) -> list[str]:
    return [role for role in (*IN_LOOP, *IN_TASK) if method.parts[role].has_state]


def _state_of(role: str, network: Network, constants: Mapping[str, Tensor]) -> Tensor:
    """From a workload's own tensors, which have new values when it is replayed."""
    names = MetaModel.of(network).tensors_of(role).state
    return torch.cat([constants[f"parts.{role}.{name}"].flatten() for name in names])


class MetaBatch:
    """F, the mean outer loss of some episodes, as a function of θ. `step` counts the outer steps so far.

    With `members`, the methods of a population, θ and every result have a row for each.
    """

    def __init__(self, problem: Bilevel, workload: Workload, step: int, members: Sequence[Method] = ()) -> None:
        self.problem, self._workload, self._step, self._members = problem, workload, step, members
        self._varied = differences(members) if members else ()

    def loss(self, theta: Tensor) -> Tensor:
        return self._objective(theta).mean(theta, self.problem.query_loss, differentiate=False)[0]

    def loss_and_gradient(self, theta: Tensor, query_loss: QueryLoss | None = None) -> tuple[Tensor, Tensor]:
        loss, gradient, *_ = self._objective(theta).mean(theta, query_loss or self.problem.query_loss)
        return loss, gradient

    def by_head(self, theta: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The loss and gradient of the head's term of F, and of the co-learner's."""
        whole = self.problem.query_loss
        return [self.loss_and_gradient(theta, term) for term in whole.terms(whole.co_weight)]

    def outer_steps(self, theta: Tensor) -> list[OuterStep]:
        """Each member's, or the only one."""
        # The user may have hooked or replaced a layer that a part has built.
        is_known = self._workload.network.is_stock or not MetaModel.of(self._workload.network).has_learned_layers
        routine = _Stepping(self.problem, self._varied, is_repeatable=self.problem.is_built_in and is_known)
        steps: list[OuterStep] = self._workload.run(routine, theta, *self._settings(theta))
        return steps

    def _objective(self, like: Tensor) -> "_Objective":
        return _Objective(self.problem, self._varied, self._workload, *self._settings(like))

    def _settings(self, like: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The `table` and the `early_share` of `OuterLoss`."""
        method, table, early_share = self.problem.method, None, None
        if self._varied:
            rows = [[value_of(member, setting) for setting in self._varied] for member in self._members]
            table = send(torch.tensor(rows, dtype=like.dtype), like.device)
        if self._step < method.multi_step:
            early_share = like.new_full((), (1 - self._step / method.multi_step) / method.inner_steps)
        return table, early_share


class _Stepping(NamedTuple):
    """A routine: the outer step of each row of θ. All that changes from step to step is among its arguments."""

    problem: Bilevel
    varied: tuple[str, ...]
    is_repeatable: bool

    def __call__(self, workload: Workload, theta: Tensor, *settings: Tensor | None) -> list[OuterStep]:
        (loss, gradient, changes), direction = _Objective(self.problem, self.varied, workload, *settings).follow(theta)
        if theta.ndim == 1:
            return [OuterStep.of(loss, gradient, direction, changes)]
        return [OuterStep.of(*row, {}) for row in zip(loss, gradient, direction, strict=True)]


@dataclass(frozen=True)
class _Objective:
    """F on one workload."""

    problem: Bilevel
    varied: tuple[str, ...]
    workload: Workload
    table: Tensor | None
    early_share: Tensor | None

    def mean(self, theta: Tensor, query_loss: QueryLoss, *, differentiate: bool = True) -> list[Tensor]:
        job = OuterLoss(self.problem, query_loss, differentiate, self.varied)
        tasks_each = len(self.workload.inputs.keys) // theta.shape[:-1].numel()
        return [total / tasks_each for total in self.workload.sum(job, theta, self.table, self.early_share)]

    def follow(self, theta: Tensor) -> tuple[_Pass, Tensor]:
        """The pass at θ, from which the parts' states go on, and the direction. A perturbed θ reruns the inner loop."""
        method, passes = self.problem.method, []
        if self.table is not None:
            method = spread(method, self.varied, self.table)

        def gradient_at(point: Tensor) -> Tensor:
            if point.requires_grad:
                raise FlatshotError(_STRAY_PARAMETER)
            passes.append(self._pass(point))
            return passes[-1].gradient

        outer = self._lent("outer", method.outer)
        direction = outer.follow(gradient_at, theta, biases(self.problem.sections.movable, theta.device))
        if direction.requires_grad:
            raise FlatshotError(_STRAY_PARAMETER)
        return passes[0]._replace(state_changes=passes[0].state_changes | self._change("outer", outer)), direction

    def _pass(self, theta: Tensor) -> _Pass:
        method, whole = self.problem.method, self.problem.query_loss
        roles = _roles_with_state(method)
        if not method.co_mode.needs_both_terms:
            loss, gradient, *changes = self.mean(theta, whole)
            return _Pass(loss, gradient, dict(zip(roles, changes, strict=True)))
        own_term, co_term = whole.terms(whole.co_weight)
        loss, own, *changes = self.mean(theta, own_term)
        co_loss, co, *_ = self.mean(theta, co_term)
        co_mode = self._lent("co_mode", method.co_mode)
        key = prng.derive(self.workload.inputs.keys[0], _COOPERATION_STREAM)
        gradient = co_mode.combine(own, co, _outside_co_learner(self.problem.theta, theta), key)
        require_shape(gradient, own.shape, f"{co_mode.kind}.combine")
        state_changes = dict(zip(roles, changes, strict=True)) | self._change("co_mode", co_mode)
        return _Pass(loss + co_loss, gradient, state_changes)

    def _lent(self, role: str, part: AnyPart) -> AnyPart:
        return MetaModel.of(self.workload.network).lend(role, part, self.workload.inputs.constants)

    def _change(self, role: str, part: Part) -> dict[str, Tensor]:
        if not part.has_state:
            return {}
        network, constants = self.workload.network, self.workload.inputs.constants
        like = MetaModel.of(network).tensors_of(role).state
        return {role: flat_state(part, like) - _state_of(role, network, constants)}


def _outside_co_learner(layout: Layout, like: Tensor) -> Tensor:
    pieces = zip(layout.names, layout.sizes, strict=True)
    return torch.cat([like.new_full((size,), not name.startswith("co_learner.")) for name, size in pieces])
