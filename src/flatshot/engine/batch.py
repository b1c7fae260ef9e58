"""Tasks that are computed together: all that a method sees of the engine."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flatshot.core.episodes import Examples, Nested, map_tensors, tensors_in
from flatshot.core.errors import FlatshotError
from flatshot.engine import derivatives
from flatshot.engine.derivatives import Derivative
from flatshot.engine.network import Network, Probe, TaskFunction
from flatshot.engine.programs import Call
from flatshot.engine.replay import call_whole
from flatshot.engine.survey import Request, Traced
from flatshot.engine.tracing.fx import Program, looped
from flatshot.engine.weights import Partition, Weights

_MOST_BYTES_KEPT = 384 * 2**20
_VECTOR = 2
"""Its place among a program's arguments."""


class Inputs(NamedTuple):
    """Every tensor that a batch reads, other than its weights."""

    support: Examples
    query: Examples
    keys: Tensor
    constants: dict[str, Tensor]
    context: Nested
    members: Tensor | None = None
    """The learner of a population that each task belongs to."""

    def take(self, tasks: slice) -> "Inputs":
        per_task = self.support, self.query, self.keys, self.members
        support, query, keys, members = map_tensors(lambda tensor: tensor[tasks], per_task)
        return Inputs(support, query, keys, self.constants, self.context, members)


class Batch:
    """Objectives of several tasks, each at its own weights, that autograd can differentiate in those weights.

    A compiled gradient keeps its activations while they fit a budget. Any other backward pass computes them again.
    Calls with the same `draw` share their dropout masks.
    """

    def __init__(
        self, network: Network, partition: Partition, find: Callable[[Request], Traced | None], inputs: Inputs
    ) -> None:
        self.partition, self.keys, self.members = partition, inputs.keys, inputs.members
        self.network, self.support, self.constants, self._find = network, inputs.support, inputs.constants, find
        self._structure = (inputs.support, inputs.query, inputs.constants, inputs.context)
        self._per_task, self._common = tensors_in(self._structure[:2]), tensors_in(self._structure[2:])
        self._kept_bytes = 0

    def __len__(self) -> int:
        return len(self.keys)

    def value(self, objective: TaskFunction, weights: Weights, draw: int) -> Tensor:
        """`[tasks, ...]`: the objective itself."""
        return self._recomputed(derivatives.value, derivatives.vector_jacobian, objective, weights, draw)

    def gradient(self, objective: TaskFunction, weights: Weights, draw: int) -> Tensor:
        """`[tasks, P]`: the gradient in the adapted weights. Its backward pass is a Hessian-vector product."""
        if _needs_gradient(weights) and (stages := self._in_stages(objective, weights, draw)):
            result: Tensor = _Paired.apply(*stages, *weights)  # type: ignore[no-untyped-call]
            return result
        return self._recomputed(derivatives.gradient, derivatives.hessian_vector, objective, weights, draw)

    def hessian_vector(
        self, objective: TaskFunction, weights: Weights, vector: Tensor, draw: int
    ) -> tuple[Tensor, Tensor]:
        """What `gradient`'s backward pass gives for `vector`. This cannot be differentiated further."""
        adapted, shared = self._run(derivatives.hessian_vector, objective, draw, *weights, vector)
        return adapted, shared.sum_to_size(weights.shared.shape)

    def loss(self, objective: TaskFunction, weights: Weights, draw: int) -> Tensor:
        """`[tasks]`: a scalar objective that is about to be differentiated, which then takes no second forward pass."""
        if not _needs_gradient(weights):
            return self.value(objective, weights, draw)
        result: Tensor = _Precomputed.apply(  # type: ignore[no-untyped-call]
            partial(self._run, derivatives.value_and_gradients, objective, draw), *weights
        )
        return result

    def _recomputed(
        self, forward: Derivative, backward: Derivative, objective: TaskFunction, weights: Weights, draw: int
    ) -> Tensor:
        if not _needs_gradient(weights):
            return self._run(forward, objective, draw, *weights)[0]
        result: Tensor = _Paired.apply(  # type: ignore[no-untyped-call]
            partial(self._run, forward, objective, draw), partial(self._run, backward, objective, draw), *weights
        )
        return result

    def _run(self, derivative: Derivative, objective: TaskFunction, draw: int, *tensors: Tensor) -> Sequence[Tensor]:
        """`tensors` are the two weights, and then any cotangent."""
        traced, call = self._call(derivative, objective, draw, *tensors)
        with torch.no_grad():
            if traced is not None and (program := traced.programs.find(call)):
                return call_whole(program, *call.arguments)
            plain = partial(self._for_one_task, derivative, objective, len(tensors) - 2, None)
            return looped(plain, call.per_task)(*call.arguments)

    def _in_stages(self, objective: TaskFunction, weights: Weights, draw: int) -> tuple[Program, Program] | None:
        """A gradient that keeps its activations, and the Hessian-vector product that takes them."""
        # The weights stand in for the vector, which the first stage does not read.
        traced, call = self._call(derivatives.gradient_and_hessian_vector, objective, draw, *weights, weights.adapted)
        with torch.no_grad():
            if traced is None or (stages := traced.programs.in_stages(call, late=_VECTOR)) is None:
                return None
        keeps = self._kept_bytes + len(self) * stages.kept_bytes <= _MOST_BYTES_KEPT
        self._kept_bytes += keeps * len(self) * stages.kept_bytes

        def gradient(*_: Tensor) -> Sequence[Tensor]:
            return call_whole(stages.first, *call.arguments)[: 1 + keeps]

        def hessian_vector(adapted: Tensor, shared: Tensor, vector: Tensor, *kept: Tensor) -> Sequence[Tensor]:
            arguments = *call.arguments[:_VECTOR], vector, *call.arguments[_VECTOR + 1 :]
            return call_whole(stages.second, *arguments, *(kept or call_whole(stages.first, *arguments)[1:]))

        return gradient, hessian_vector

    def _call(
        self, derivative: Derivative, objective: TaskFunction, draw: int, *tensors: Tensor
    ) -> tuple[Traced | None, Call]:
        adapted, shared, *vector = tensors
        arguments = (adapted, self.keys + draw, *vector, *self._per_task, shared, *self._common)
        per_task = len(arguments) - len(self._common) - (shared.ndim == 1)
        traced = self._find(Request(objective, self._needs_graph(derivative)))
        function = partial(self._for_one_task, derivative, objective, len(vector), traced)
        return traced, Call(derivative, function, (*arguments, *(traced.tensors if traced else ())), per_task)

    def _needs_graph(self, derivative: Derivative) -> bool:
        """The user's own loss may take a derivative itself, as a gradient penalty does."""
        return derivative is not derivatives.value or self.network.loss.is_users_own

    def _for_one_task(
        self, derivative: Derivative, objective: TaskFunction, vectors: int, traced: Traced | None, *arguments: Tensor
    ) -> Sequence[Tensor]:
        adapted, key, *rest = arguments
        vector, data = rest[:vectors], rest[vectors:]
        shared = data.pop(len(self._per_task))
        support, query, constants, context = map_tensors(lambda _: data.pop(0), self._structure)
        with torch.set_grad_enabled(self._needs_graph(derivative)):
            weights = Weights(adapted.detach().requires_grad_(), shared.detach().requires_grad_())
            tensors = self.partition.adapted.unflatten(weights.adapted)
            tensors |= self.partition.shared.unflatten(weights.shared) | constants
            probe = Probe(self.network.but(fused=traced is not None), tensors, support, query, context, key)
            measured = objective(probe.task()) if traced is None else traced.replay(objective, probe, data)
            return [result.detach() for result in derivative(measured, weights, *vector)]


def _needs_gradient(weights: Weights) -> bool:
    return torch.is_grad_enabled() and (weights.adapted.requires_grad or weights.shared.requires_grad)


def _refuse_second_derivative() -> None:
    """`once_differentiable` would give a constant, and so a wrong meta-gradient, where the cotangent is one."""
    if torch.is_grad_enabled():
        raise FlatshotError(
            "create_graph=True cannot pass through the inner loop's losses and gradients; take the support loss's "
            "gradient from loop.gradient, which is differentiable"
        )


class _Paired(torch.autograd.Function):
    """`backward` takes the weights, the cotangent, and whatever `forward` gave after its result."""

    @staticmethod
    def forward(ctx: Any, forward: Program, backward: Program, adapted: Tensor, shared: Tensor) -> Tensor:
        ctx.pull_back = backward
        result, *kept = forward(adapted, shared)
        ctx.save_for_backward(adapted, shared, *kept)
        return result

    @staticmethod
    def backward(ctx: Any, vector: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        adapted, shared, *kept = ctx.saved_tensors
        of_adapted, of_shared = ctx.pull_back(adapted, shared, vector.contiguous(), *kept)
        return None, None, of_adapted, of_shared.sum_to_size(shared.shape)


class _Precomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value_and_gradients: Program, adapted: Tensor, shared: Tensor) -> Tensor:
        value, *gradients = value_and_gradients(adapted, shared)
        ctx.shared_shape = shared.shape
        ctx.save_for_backward(*gradients)
        return value

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        adapted, shared = ctx.saved_tensors
        return None, scale[:, None] * adapted, (scale[:, None] * shared).sum_to_size(ctx.shared_shape)
