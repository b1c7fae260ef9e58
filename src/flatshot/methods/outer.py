"""The outer loss F(θ) and the outer direction, which always comes from the whole meta-batch however that is split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from flatshot.core import prng
from flatshot.core.devices import send
from flatshot.core.errors import FlatshotError
from flatshot.engine import Batch, Layout, Weights, Workload
from flatshot.engine.graph_nodes import nodes_behind, stray_leaf
from flatshot.methods.adaptation import QUERY_DRAW, Adaptation
from flatshot.methods.bilevel import Bilevel, biases
from flatshot.methods.meta_model import MetaModel
from flatshot.methods.method import IN_LOOP, IN_TASK, Method
from flatshot.methods.objectives import QueryLoss
from flatshot.methods.part_tensors import flat_state
from flatshot.methods.parts import Part, require_shape
from flatshot.methods.rows import differences, spread, value_of

_COOPERATION_STREAM = 3
_STRAY_PARAMETER = (
    "a part of the method reads a trainable tensor that would get no gradient; return it from the part's build and "
    "read it as self.learned, or detach it"
)


class OuterStep(NamedTuple):
    loss: Tensor
    gradient: Tensor
    direction: Tensor
    """What the optimiser gets in place of the gradient."""
    state_changes: dict[str, Tensor]
    """For each role whose part has state, what is added to that, as one vector."""

    @property
    def total(self) -> Tensor:
        """A scalar that is finite only if the whole step is."""
        return sum((each.sum() for each in self.state_changes.values()), self.loss + self.direction.sum())

    def rows(self) -> list["OuterStep"]:
        """Each member's, from that of a population."""
        return [OuterStep(*row, {}) for row in zip(self.loss, self.gradient, self.direction, strict=True)]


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
        self, batch: Batch, theta: Tensor, table: Tensor, early_share: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        with torch.set_grad_enabled(self.differentiate):
            problem, theta = self.problem, theta.detach().requires_grad_()
            if (members := batch.members) is not None:
                problem = replace(problem, method=spread(problem.method, self.varied, table[members]))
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
        changes = ((states[role] - _state_of(role, batch)).sum(0) for role in _roles_with_state(problem.method))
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


def _state_of(role: str, batch: Batch) -> Tensor:
    """From the batch's own tensors, which a CUDA graph replays with new values."""
    meta_model = batch.network.module
    assert isinstance(meta_model, MetaModel)
    return torch.cat([batch.constants[f"parts.{role}.{name}"].flatten() for name in meta_model.tensors_of(role).state])


class MetaBatch:
    """F, the mean outer loss of some episodes, as a function of θ. `step` counts the outer steps so far.

    With `members`, the methods of a population, θ and every result have a row for each.
    """

    def __init__(self, problem: Bilevel, workload: Workload, step: int, members: Sequence[Method] = ()) -> None:
        self.problem, self._workload, self._step, self._members = problem, workload, step, members
        self._varied = differences(members) if members else ()

    def loss(self, theta: Tensor) -> Tensor:
        return self._mean(theta, self.problem.query_loss, differentiate=False)[0]

    def loss_and_gradient(self, theta: Tensor, query_loss: QueryLoss | None = None) -> tuple[Tensor, Tensor]:
        loss, gradient, *_ = self._mean(theta, query_loss or self.problem.query_loss)
        return loss, gradient

    def by_head(self, theta: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The loss and gradient of the head's term of F, and of the co-learner's."""
        whole = self.problem.query_loss
        return [self.loss_and_gradient(theta, term) for term in whole.terms(whole.co_weight)]

    def outer_step(self, theta: Tensor) -> OuterStep:
        """A perturbed θ reruns the whole inner loop. The parts' states go on from the pass at θ itself."""
        method, passes = self.problem.method, []
        if self._varied:
            method = spread(method, self._varied, self._table(theta))

        def gradient_at(point: Tensor) -> Tensor:
            if point.requires_grad:
                raise FlatshotError(_STRAY_PARAMETER)
            passes.append(self._pass(point))
            return passes[-1].gradient

        outer = self._meta_model.lend("outer", method.outer, self._workload.inputs.constants)
        direction = outer.follow(gradient_at, theta, biases(self.problem.sections.movable, theta.device))
        if direction.requires_grad:
            raise FlatshotError(_STRAY_PARAMETER)
        first = passes[0]
        return first._replace(direction=direction, state_changes=first.state_changes | self._change("outer", outer))

    def _pass(self, theta: Tensor) -> OuterStep:
        method, whole = self.problem.method, self.problem.query_loss
        roles = _roles_with_state(method)
        if not method.co_mode.needs_both_terms:
            loss, gradient, *changes = self._mean(theta, whole)
            return OuterStep(loss, gradient, gradient, dict(zip(roles, changes, strict=True)))
        own_term, co_term = whole.terms(whole.co_weight)
        loss, own, *changes = self._mean(theta, own_term)
        co_loss, co = self.loss_and_gradient(theta, co_term)
        inputs = self._workload.inputs
        co_mode = self._meta_model.lend("co_mode", method.co_mode, inputs.constants)
        key = prng.derive(inputs.keys[0], _COOPERATION_STREAM)
        gradient = co_mode.combine(own, co, _outside_co_learner(self.problem.theta, theta), key)
        require_shape(gradient, own.shape, f"{co_mode.kind}.combine")
        state_changes = dict(zip(roles, changes, strict=True)) | self._change("co_mode", co_mode)
        return OuterStep(loss + co_loss, gradient, gradient, state_changes)

    @property
    def _meta_model(self) -> MetaModel:
        meta_model = self._workload.network.module
        assert isinstance(meta_model, MetaModel)
        return meta_model

    def _change(self, role: str, part: Part) -> dict[str, Tensor]:
        if not part.has_state:
            return {}
        before = self._meta_model.tensors_of(role).state
        return {role: flat_state(part, before) - Layout.of(before, before).flatten(before)}

    def _table(self, like: Tensor) -> Tensor:
        rows = [[value_of(method, setting) for setting in self._varied] for method in self._members]
        return send(torch.tensor(rows, dtype=like.dtype), like.device)

    def _mean(self, theta: Tensor, query_loss: QueryLoss, *, differentiate: bool = True) -> list[Tensor]:
        method, arguments = self.problem.method, [theta, self._table(theta)]
        if self._step < method.multi_step:
            arguments.append(theta.new_full((), (1 - self._step / method.multi_step) / method.inner_steps))
        sums = self._workload.sum(OuterLoss(self.problem, query_loss, differentiate, self._varied), *arguments)
        tasks_each = len(self._workload.inputs.keys) // max(1, len(self._members))
        return [total / tasks_each for total in sums]


def _outside_co_learner(layout: Layout, like: Tensor) -> Tensor:
    pieces = zip(layout.names, layout.sizes, strict=True)
    return torch.cat([like.new_full((size,), not name.startswith("co_learner.")) for name, size in pieces])
