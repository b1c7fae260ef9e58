"""A method on a model: the inner loop A(θ), the outer loss F(θ) and its gradient, for a batch of tasks."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flatshot.core.errors import FlatshotError
from flatshot.engine import Batch, Layout, Partition, TaskFunction, Weights
from flatshot.engine.graph_nodes import nodes_behind, stray_leaf
from flatshot.methods.directions import Plain, inverse_norm, names_a_bias
from flatshot.methods.meta_model import MetaModel
from flatshot.methods.method import Method
from flatshot.methods.objectives import ClassMeanHead, Prediction, QueryLoss, SupportLoss
from flatshot.methods.rows import spread
from flatshot.methods.solvers import Reptile, with_derivative

# Inner step k drops units by draw k. These stay clear of those.
_QUERY_DRAW, _START_DRAW = -1, -2
# An offset keeps several copies of the weights for the backward pass. Longer loops compute them again instead.
_STEPS_KEPT_WHOLE = 10
_EXTRAS = ("step_norms", "rates")
STRAY_PARAMETER = (
    "the method's solver or direction reads a trainable tensor, which would get no gradient; detach it, or learn the "
    "inner learning rates with rates='per-weight' or 'per-step'"
)


@dataclass(frozen=True)
class Bilevel:
    """θ is one vector, laid out as `theta`: where adaptation starts, the shared weights, per-step norms, rates.

    Reptile's moments follow those, though no optimiser sees them.
    """

    method: Method
    partition: Partition
    theta: Layout
    sections: tuple[int, int, int, int, int]
    ways: int
    """Classes per task, for heads that are made from the support set."""
    trained_shapes: Layout
    """The adapted weights as the model has them, before the head is resized to `ways`."""

    @classmethod
    def of(cls, assembly: MetaModel, method: Method, ways: int = 0) -> "Bilevel":
        trainable = {name: parameter for name, parameter in assembly.named_parameters() if parameter.requires_grad}
        tensors: dict[str, Tensor] = dict(trainable)
        adapted, made = assembly.adapted_names(method), assembly.task_made_names(method)
        if made:
            tensors |= dict(assembly.named_parameters()) | dict(assembly.named_buffers())
        norms = assembly.norm_names() if assembly.step_norms is not None else []
        shared = norms + [name for name in trainable if name not in {*adapted, *norms, "step_norms", "rates"}]
        groups = [adapted[: len(adapted) - len(made)], shared, *([name] * (name in trainable) for name in _EXTRAS)]
        start, common, step_norms, rates = (sum(tensors[name].numel() for name in group) for group in groups)
        layout = trained_shapes = Layout.of(tensors, adapted)
        if method.head == "class-means":
            *body, (_, features), _ = layout.shapes
            layout = Layout(layout.names, (*body, (ways, features), (ways,)))
        theta = Layout.of(tensors, (name for group in groups for name in group))
        partition = Partition(layout, Layout.of(tensors, shared))
        moments = layout.size + 1 if isinstance(method.solver, Reptile) else 0
        assembly.require_additions_fit(method, trained_shapes, norms)
        return cls(method, partition, theta, (start, common, step_norms, rates, moments), ways, trained_shapes)

    def flatten(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """θ, from an assembly's parameters and buffers."""
        theta = self.theta.flatten(tensors)
        return torch.cat([theta, tensors["moments"]]) if self.sections[-1] else theta

    @property
    def support_loss(self) -> SupportLoss:
        return SupportLoss(self.method.co_learner or 0.0 if self.method.co_mode == "adapts" else 0.0)

    @property
    def prediction(self) -> Prediction:
        method = self.method
        return Prediction(method.head, self.ways, method.temperature) if method.is_metric else Prediction()

    @property
    def query_loss(self) -> QueryLoss:
        return QueryLoss(self.prediction, self.method.co_learner or 0.0)

    @property
    def first_loss(self) -> TaskFunction:
        """A loss that needs no adaptation first, and on which the engine can try the model."""
        return self.support_loss if self.method.head == "linear" else QueryLoss(Prediction("prototypes", self.ways))

    def outer_loss(self, query_loss: QueryLoss, batch: Batch, theta: Tensor, early_share: Tensor | None) -> Tensor:
        """Each task's term of F. `early_share` is the weight of the query loss after each inner step but the last."""
        loop = Adaptation(self, batch, theta, self.method.inner_steps)
        if isinstance(self.method.solver, Reptile):
            before, loss = loop.moments, (loop.start - loop.finish().adapted).square().sum(1) / 2
            # This term is zero, and its gradient is the change in the moments, which is thus averaged with the rest.
            return loss + ((before - before.detach()) * (loop.moments - before).detach()).sum(1)

        def loss_at(weights: Weights) -> Tensor:
            if not isinstance(gamma := self.method.co_learner, Tensor):
                return batch.loss(query_loss, weights, _QUERY_DRAW)
            own, co = (batch.loss(term, weights, _QUERY_DRAW) for term in query_loss.terms(co_weight=1.0))
            return own + gamma[:, 0] * co

        if early_share is None:
            return loss_at(loop.finish())
        *early, last = map(loss_at, loop.path())
        return last + sum(early_share * (loss - last) for loss in early)


@dataclass(frozen=True)
class OuterLoss:
    """A job: the sum of F's terms over a batch and, if `differentiate`, its gradient in θ.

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
            theta = theta.detach().requires_grad_()
            if (members := batch.members) is None:
                total = self.problem.outer_loss(self.query_loss, batch, theta, early_share).sum()
            else:
                problem = replace(self.problem, method=spread(self.problem.method, self.varied, table[members]))
                losses = problem.outer_loss(self.query_loss, batch, theta.index_select(0, members), early_share)
                total = losses.new_zeros(len(theta)).index_add(0, members, losses)
            if stray_leaf(nodes_behind([total]), [theta]) is not None:
                raise FlatshotError(STRAY_PARAMETER)
            gradient = torch.autograd.grad(total, theta, torch.ones_like(total)) if self.differentiate else ()
            return total.detach(), *gradient


@dataclass(frozen=True)
class AfterAdapting:
    """A job: each task's `measure` after `steps` inner steps or, with no measure, its weights."""

    problem: Bilevel
    steps: int
    measure: TaskFunction | None

    @torch.no_grad()
    def __call__(self, batch: Batch, theta: Tensor) -> tuple[Tensor, ...]:
        weights = Adaptation(self.problem, batch, theta, self.steps).finish()
        if self.measure is None:
            return weights.adapted, weights.shared.expand(len(batch), -1)
        return (batch.value(self.measure, weights, _QUERY_DRAW),)


class Adaptation:
    """The inner loop of a batch of tasks, all starting from θ."""

    def __init__(self, problem: Bilevel, batch: Batch, theta: Tensor, steps: int) -> None:
        self._problem, self._method, self._batch, self.steps = problem, problem.method, batch, steps
        self._theta = theta
        start, self._shared, self._step_norms, self._rates, moments = torch.split(theta, list(problem.sections), -1)
        self.moments = moments.expand(len(batch), -1)
        self.start = self._with_task_made_weights(start.expand(len(batch), -1))

    def _with_task_made_weights(self, start: Tensor) -> Tensor:
        layout = self._problem.partition.adapted
        if start.shape[1] < layout.size:
            start = torch.nn.functional.pad(start, (0, layout.size - start.shape[1]))
        if self._method.head == "class-means":
            head = self._batch.value(ClassMeanHead(self._problem.ways), Weights(start, self._shared), _START_DRAW)
            start = torch.cat([start[:, : -head.shape[1]], head], dim=1)
        return start

    def path(self) -> Iterator[Weights]:
        for step, weights in enumerate(self._method.solver.adapt(self)):
            yield Weights(weights, self.shared(step))

    def finish(self) -> Weights:
        last = deque(self.path(), maxlen=1)
        return last[0] if last else Weights(self.start, self._shared)

    def shared(self, step: int) -> Tensor:
        """The first step uses the model's own norm parameters, which lead the shared weights."""
        if step == 0 or self._step_norms.numel() == 0:
            return self._shared
        later = self._step_norms.unflatten(-1, (self._method.inner_steps - 1, -1))
        norms = later[..., min(step, later.shape[-2]) - 1, :]
        return torch.cat([norms, self._shared[..., norms.shape[-1] :]], dim=-1)

    def gradient(self, weights: Tensor, step: int, minibatch: int | None = None) -> Tensor:
        loss = SupportLoss(self._problem.support_loss.co_weight, minibatch)
        return self._batch.gradient(loss, Weights(weights, self.shared(step)), step)

    def curvature(self, weights: Tensor, vector: Tensor) -> tuple[Tensor, Tensor]:
        last = self.steps - 1
        return self._batch.hessian_vector(self._problem.support_loss, Weights(weights, self.shared(last)), vector, last)

    def direction(self, gradient_at: Callable[[Tensor], Tensor], weights: Tensor) -> Tensor:
        method, is_bias = self._method, biases(self._problem.partition.adapted, weights.device)

        def at(point: Tensor) -> Tensor:
            direction = method.inner.follow(gradient_at, point, is_bias)
            if method.clip is None:
                return direction
            return direction * (method.clip * inverse_norm(direction)).clamp(max=1)

        @torch.enable_grad()
        def pull_back(cotangent: Tensor) -> tuple[Tensor, ...]:
            inputs = weights.detach().requires_grad_(), self._theta
            return torch.autograd.grad(at(inputs[0]), inputs, cotangent, retain_graph=True, materialize_grads=True)

        differentiable = torch.is_grad_enabled() and not method.first_order
        recomputed = differentiable and self.steps > _STEPS_KEPT_WHOLE and method.inner != Plain()
        with torch.set_grad_enabled(differentiable and not recomputed):
            direction = at(weights)
        return with_derivative(direction, pull_back, weights, self._theta) if recomputed else direction

    def descend(self, weights: Tensor, direction: Tensor, step: int) -> Tensor:
        rate = self._method.inner_lr if self._method.rates == "fixed" else self._learned_rate(step)
        if isinstance(rate, Tensor):
            return weights.addcmul(rate, direction, value=-1)
        return weights.sub(direction, alpha=rate)

    def _learned_rate(self, step: int) -> Tensor:
        """Steps past the trained ones repeat the last, and a resized head gets the mean rate of its classes."""
        layout, trained = self._problem.partition.adapted, self._problem.trained_shapes
        rows = self._rates.shape[:-1]
        if self._method.rates == "per-step":
            table = self._rates.reshape(*rows, -1, len(layout.names), 1)
            rates = table[..., min(step, table.shape[-3] - 1), :, :].unbind(-2)
            return torch.cat([rate.expand(*rows, size) for rate, size in zip(rates, layout.sizes, strict=True)], dim=-1)
        if layout == trained:
            return self._rates
        resized = trained.unflatten(self._rates)
        for name, shape in zip(layout.names[-2:], layout.shapes[-2:], strict=True):
            resized[name] = resized[name].mean(len(rows), keepdim=True).expand(*rows, *shape)
        return layout.flatten(resized, *rows)


@functools.cache
def biases(layout: Layout, device: torch.device) -> Tensor:
    """Which entries of a flat vector are biases, leaving off the learned rates at its end."""
    pieces = zip(layout.names, layout.sizes, strict=True)
    return torch.cat([torch.full((size,), names_a_bias(name)) for name, size in pieces if name != "rates"]).to(device)
