"""A(θ): the inner loop of a batch of tasks. Training, evaluation and prediction all adapt here."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from flatshot.core import prng
from flatshot.core.errors import FlatshotError
from flatshot.engine import Batch, Layout, TaskFunction, Weights
from flatshot.methods.bilevel import Bilevel, biases
from flatshot.methods.directions import inverse_norm
from flatshot.methods.meta_model import MetaModel
from flatshot.methods.method import DEFAULT_PARTS, IN_LOOP
from flatshot.methods.objectives import HeadStart, PartFunction, StateAfter, support_features
from flatshot.methods.part_tensors import flat_state
from flatshot.methods.parts import require_shape
from flatshot.methods.sections import in_models_names
from flatshot.methods.solvers import with_derivative

# Inner step k drops units by draw k. These stay clear of those.
QUERY_DRAW, _START_DRAW = -1, -2
_NOISE_STREAM = 4
# An offset keeps several copies of the weights for the backward pass. Longer loops compute them again instead.
_STEPS_KEPT_WHOLE = 10


def adapt(problem: Bilevel, theta: Tensor, tasks: Batch, steps: int) -> Weights:
    """Each task's weights after `steps` inner steps on its support set, from θ."""
    return Adaptation(problem, theta, tasks, steps).finish()


@dataclass(frozen=True)
class AfterAdapting:
    """A job: each task's value of `function` after `steps` inner steps or, with no function, its weights."""

    problem: Bilevel
    steps: int
    function: TaskFunction | None

    @torch.no_grad()
    def __call__(self, batch: Batch, theta: Tensor) -> tuple[Tensor, ...]:
        weights = adapt(self.problem, theta, batch, self.steps)
        if self.function is None:
            return weights.adapted, weights.shared.expand(len(batch), -1)
        return (batch.value(self.function, weights, QUERY_DRAW),)


class Adaptation:
    """The `InnerLoop` that a method's parts see."""

    def __init__(self, problem: Bilevel, theta: Tensor, batch: Batch, steps: int) -> None:
        meta_model, method, sections = MetaModel.of(batch.network), problem.method, problem.sections
        self.steps, self.inner_lr, self.support = steps, method.inner_lr, batch.support
        self._problem, self._method, self._meta_model, self._batch = problem, method, meta_model, batch
        self._theta, self._adapted = theta, problem.partition.adapted
        start, self._shared, self._step_norms, in_loop = torch.split(theta, [each.size for each in sections[:4]], -1)
        tensors = batch.constants | sections.in_loop.unflatten(in_loop)
        self._inner = meta_model.lend("inner", method.inner, tensors, len(batch))
        self._rates = meta_model.lend("rates", method.rates, tensors, len(batch))
        self.solver = meta_model.lend("solver", method.solver, tensors, len(batch))
        self._has_directed = self._has_descended = False
        padded = self._padded(start.expand(len(batch), -1))
        self._unstarted = Weights(self._in_order(padded), self._shared)
        self.started_head = in_models_names(sections.made).names[-2:] if method.starts_head else ()
        self.start = self._unstarted.adapted
        if method.starts_head:
            head = batch.value(HeadStart(method.head, problem.ways), self._unstarted, _START_DRAW)
            self.start = self._in_order(torch.cat([padded[:, : -head.shape[1]], head], dim=1))

    def _in_order(self, rows: Tensor) -> Tensor:
        """From rows that end in what each task starts afresh."""
        sections, adapted = self._problem.sections, self._adapted
        if (names := sections.start.names + sections.made.names) == adapted.names:
            return rows
        given = Layout(names, tuple(adapted.shapes[adapted.names.index(name)] for name in names))
        return adapted.flatten(given.unflatten(rows), len(rows))

    def _padded(self, start: Tensor) -> Tensor:
        """With zeros for what each task starts afresh."""
        lacking = self._adapted.size - start.shape[1]
        return torch.nn.functional.pad(start, (0, lacking)) if lacking else start

    def path(self) -> Iterator[Weights]:
        solver, step = self.solver, -1
        if isinstance(path := solver.adapt(self), Tensor | None):
            raise FlatshotError(f"{solver.kind}.adapt must yield the weights after each step, and not return them")
        for step, weights in enumerate(path):
            self._require_rows(weights, f"{solver.kind}.adapt")
            yield Weights(weights, self.shared(step))
        if step >= 0:
            self._require_settings_were_used()

    def finish(self) -> Weights:
        last = deque(self.path(), maxlen=1)
        return last[0] if last else Weights(self.start, self._shared)

    def _require_rows(self, rows: object, who: str) -> None:
        require_shape(rows, self.start.shape, f"{who}, as the [tasks, P] weights,")

    def _require_settings_were_used(self) -> None:
        """A solver that passes over the method's direction or rates would make it another method without a word."""
        method = self._method
        has_direction = method.inner != DEFAULT_PARTS["inner"] or method.clip is not None or method.first_order
        if self.steps and has_direction and not self._has_directed:
            raise FlatshotError(
                f"{method.solver.kind} never calls loop.direction, so {method.name}'s inner direction, clip and "
                "first_order would have no effect"
            )
        if self.steps and method.rates != DEFAULT_PARTS["rates"] and not self._has_descended:
            raise FlatshotError(
                f"{method.solver.kind} never calls loop.descend, so rates={method.rates.kind!r} would have no effect"
            )

    @torch.no_grad()
    def states(self) -> dict[str, Tensor]:
        """`[tasks, S]` for each role whose part has state: what the tasks end with. Call it after the last step."""
        method, problem, batch = self._method, self._problem, self._batch
        states = {
            role: flat_state(part, self._meta_model.tensors_of(role).state, len(batch))
            for role, part in zip(IN_LOOP, (self._inner, self.solver, self._rates), strict=True)
            if part.has_state
        }
        if method.inner_loss.has_state:
            states["inner_loss"] = batch.value(StateAfter(problem.support_loss()), Weights(self.start, self._shared), 0)
        if method.head.has_state:
            head: PartFunction = HeadStart(method.head, problem.ways) if method.starts_head else problem.prediction
            states["head"] = batch.value(StateAfter(head), self._unstarted, _START_DRAW)
        return states

    def shared(self, step: int) -> Tensor:
        """The first step uses the model's own norm parameters, which lead the shared weights."""
        if step == 0 or self._step_norms.numel() == 0:
            return self._shared
        later = self._step_norms.unflatten(-1, (self._method.inner_steps - 1, -1))
        norms = later[..., min(step, later.shape[-2]) - 1, :]
        return torch.cat([norms, self._shared[..., norms.shape[-1] :]], dim=-1)

    def _at(self, weights: Tensor, step: int) -> Weights:
        self._require_rows(weights, "a part that asks the loop for a loss, a gradient or features")
        return Weights(weights, self.shared(step))

    def loss(self, weights: Tensor, step: int) -> Tensor:
        return self._batch.value(self._problem.support_loss(step), self._at(weights, step), step)

    def features(self, weights: Tensor, step: int) -> Tensor:
        return self._batch.value(support_features, self._at(weights, step), step)

    def gradient(self, weights: Tensor, step: int, minibatch: int | None = None) -> Tensor:
        return self._batch.gradient(self._problem.support_loss(step, minibatch), self._at(weights, step), step)

    def curvature(self, weights: Tensor, vector: Tensor) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled() and (weights.requires_grad or vector.requires_grad):
            raise FlatshotError(
                "loop.curvature cannot be differentiated, so the meta-gradient would be wrong; call it under "
                "torch.no_grad() to treat it as a constant"
            )
        last = self.steps - 1
        return self._batch.hessian_vector(self._problem.support_loss(last), self._at(weights, last), vector, last)

    def direction(self, gradient_at: Callable[[Tensor], Tensor], weights: Tensor) -> Tensor:
        method, is_bias = self._method, biases(self._adapted, weights.device)
        self._has_directed = True

        def at(point: Tensor) -> Tensor:
            direction = self._inner.follow(gradient_at, point, is_bias)
            if method.clip is None:
                return direction
            return direction * (method.clip * inverse_norm(direction)).clamp(max=1)

        @torch.enable_grad()
        def pull_back(cotangent: Tensor) -> tuple[Tensor, ...]:
            inputs = weights.detach().requires_grad_(), self._theta
            return torch.autograd.grad(at(inputs[0]), inputs, cotangent, retain_graph=True, materialize_grads=True)

        differentiable = torch.is_grad_enabled() and not method.first_order
        recomputed = differentiable and self.steps > _STEPS_KEPT_WHOLE and self._can_recompute()
        with torch.set_grad_enabled(differentiable and not recomputed):
            direction = at(weights)
        return with_derivative(direction, pull_back, weights, self._theta) if recomputed else direction

    def _can_recompute(self) -> bool:
        """The user's `gradient_at` or direction may read a variable that has moved on by the backward pass."""
        method = self._method
        return method.inner != DEFAULT_PARTS["inner"] and method.inner.is_built_in and method.solver.is_built_in

    def descend(self, weights: Tensor, direction: Tensor, step: int) -> Tensor:
        self._has_descended = True
        weights = self._rates.descend(self, weights, direction, step)
        self._require_rows(weights, f"{self._rates.kind}.descend")
        return weights

    def noise(self, step: int) -> Tensor:
        keys = prng.derive(prng.derive(self._batch.keys, _NOISE_STREAM), step)
        return prng.normal(keys, self._adapted.size).to(self.start)

    def named(self, rows: Tensor) -> dict[str, Tensor]:
        return in_models_names(self._adapted).unflatten(rows)

    def flat(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return in_models_names(self._adapted).flatten(tensors, len(self._batch))

    def per_tensor(self, values: Tensor) -> Tensor:
        pieces = zip(values.unbind(-1), self._adapted.sizes, strict=True)
        return torch.cat([value[..., None].expand(*value.shape, size) for value, size in pieces], dim=-1)
