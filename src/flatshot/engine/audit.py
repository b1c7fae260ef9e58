"""Looks at a module once before it is used, and refuses it if a result would be silently wrong."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, disable_saved_tensors_hooks

from flatshot.core.devices import float64_device
from flatshot.core.episodes import Examples, Nested, map_tensors, tensors_in
from flatshot.core.errors import FlatshotError, UnsupportedModuleError
from flatshot.engine.derivatives import differentiate
from flatshot.engine.graph_nodes import nodes_behind, users_function
from flatshot.engine.kernels.norms import Statistics
from flatshot.engine.network import Probe, Task, TaskFunction, take
from flatshot.engine.runtime.memory import MemoryMeter

CHECKPOINTING = "uses activation checkpointing, which would recompute with the wrong weights; turn it off"
_FIRST_ORDER = "or use a first-order method"


class Trial(NamedTuple):
    """What a method will ask of a module, as far as that can be tried before any adaptation."""

    loss: TaskFunction
    prediction: TaskFunction
    second_order: bool
    inner_loss: TaskFunction | None = None
    """The support loss, if a part of the method adds code to it that is in no layer."""


@torch.enable_grad()
def first_pass(probe: Probe) -> Task:
    """A task whose support set has been run, or an error that names the layer that fails."""
    task = probe.task()
    with _watching(probe):
        _ = task.support_outputs
    return task


@torch.enable_grad()
def audit(probe: Probe, trial: Trial) -> float:
    """Refuse what cannot be trained exactly. Returns the bytes of activations that a byte of input gives rise to."""
    objective, prediction, second_order, inner_loss = trial
    filled, network = probe.task(), probe.network.but(autocast=None)
    support, query = filled.support, _take(filled.query, slice(4))
    probe, meter = replace(probe, network=network, support=support, query=query), MemoryMeter()
    with _watching(probe) as watch, meter:
        loss = objective(probe.task())
    if loss.ndim:
        raise FlatshotError(f"the loss must return a task's mean, and not a tensor of shape {list(loss.shape)}")
    if not network.is_stock:
        _check_repeatable(probe, objective)
    if second_order:
        _check_second_derivatives(probe, watch, loss, inner_loss)
    if network.norm != "transductive":
        _check_queries_are_independent(probe, prediction)
    input_bytes: int = sum(tensor.nbytes for tensor in tensors_in(probe.support.x))
    copied_weights = 0 if network.is_stock else sum(weight.nbytes for weight in probe.weights)  # A trace makes none.
    return (meter.total - copied_weights) / input_bytes


def _refuse(probe: Probe, layer: nn.Module, reason: str) -> UnsupportedModuleError:
    return UnsupportedModuleError(f"{probe.network.describe(layer)} {reason}")


@dataclass
class _Call:
    layer: nn.Module
    inputs: tuple[Any, Any]
    has_custom_backward: bool = False


class _Watch:
    """Follows a forward pass, and knows which layer made each node of the autograd graph."""

    def __init__(self, probe: Probe) -> None:
        self.calls: list[_Call] = []
        """Inner layers come before the ones that hold them."""
        self._probe, self._open, self._seen = probe, list[_Call](), set[Node]()
        self._own = {id(tensor) for tensor in probe.network.tensors.values()}
        self._generators = _generator_states()

    @property
    def running(self) -> nn.Module | None:
        return self._open[-1].layer if self._open else None

    def enter(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if self._open:
            self._inspect(self._open[-1], (args, kwargs))
        if layer is self._probe.network.loss:
            self._probe.network.loss.check(*args)
        self._open.append(_Call(layer, map_tensors(_snapshot, (args, kwargs))))

    def leave(self, layer: nn.Module, args: Any, output: Any) -> None:
        self._inspect(self._open[-1], output)
        self.calls.append(self._open.pop())

    def _inspect(self, call: _Call, results: Any) -> None:
        if _generator_states() != self._generators:
            raise _Refusal(call.layer, "draws random numbers from Python or NumPy; draw them from torch instead")
        for node in nodes_behind(tensors_in(results), self._seen):
            if id(getattr(node, "variable", None)) in self._own:
                raise _Refusal(call.layer, "reads a parameter through a list or closure; read it from its module")
            if node.name() == "CheckpointFunctionBackward":
                raise _Refusal(call.layer, CHECKPOINTING)
            call.has_custom_backward |= users_function(node) is not None


class _Refusal(Exception):
    """A layer and what is wrong with it."""


@contextmanager
def _watching(probe: Probe) -> Iterator[_Watch]:
    watch = _Watch(probe)
    with ExitStack() as stack:
        for layer in (*probe.network.module.modules(), probe.network.loss):
            if isinstance(layer, torch.jit.ScriptModule):
                raise _refuse(probe, layer, "is TorchScript, which hides its norms; pass the module as Python")
            stack.enter_context(layer.register_forward_pre_hook(watch.enter, with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(watch.leave))
        try:
            with disable_saved_tensors_hooks(CHECKPOINTING):
                yield watch
        except _Refusal as refusal:
            raise _refuse(probe, *refusal.args) from None
        except RuntimeError as error:
            layer = probe.network.culprit(error)
            if CHECKPOINTING in str(error):
                raise _refuse(probe, layer, CHECKPOINTING) from None
            is_the_methods = watch.running is None and layer is probe.network.module
            if isinstance(error, torch.OutOfMemoryError) or is_the_methods:
                raise
            shapes = [list(tensor.shape) for tensor in tensors_in(probe.support.x)]
            where = probe.network.describe(layer if watch.running is None else watch.running)
            raise FlatshotError(f"{where} fails on a support set of shape {shapes}: {error}") from error


def _generator_states() -> object:
    _, words, *position = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position


def _snapshot(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _check_second_derivatives(probe: Probe, watch: _Watch, loss: Tensor, inner_loss: TaskFunction | None) -> None:
    """PyTorch's operators and flatshot's are right or they raise. The user's backward passes are tested numerically."""
    suspects, failure = [call for call in watch.calls if call.has_custom_backward], None
    try:
        _differentiate_twice(loss, probe.weights)
    except RuntimeError as error:
        suspects, failure = watch.calls, error
    for call in suspects:
        _require_exact(probe.network.describe(call.layer), partial(_layer_is_exact, probe, call))
    if inner_loss is not None:
        _require_exact("the inner loss", partial(_inner_loss_is_exact, probe, inner_loss))
    if failure is not None:
        raise failure


def _differentiate_twice(loss: Tensor, weights: Sequence[Tensor]) -> None:
    gradients = differentiate(loss, weights, create_graph=True)
    differentiate(torch.stack([gradient.sum() for gradient in gradients]).sum(), weights)


def _require_exact(who: str, is_exact: Callable[[], bool]) -> None:
    try:
        if is_exact():
            return
        fault = "has a wrong second derivative; rewrite its backward pass"
    except RuntimeError as error:
        fault = f"cannot be differentiated twice ({str(error).splitlines()[0]}); replace it"
    raise UnsupportedModuleError(f"{who} {fault} {_FIRST_ORDER}")


def _layer_is_exact(probe: Probe, call: _Call) -> bool:
    network = replace(probe.network, module=call.layer, norm="transductive")
    names = {id(tensor): name for name, tensor in probe.network.tensors.items()}
    tensors = {name: probe.tensors.get(names.get(id(own), ""), own) for name, own in network.tensors.items()}

    def run(tensors: dict[str, Tensor], inputs: Nested, key: Tensor) -> Nested:
        args, kwargs = map_tensors(torch.clone, inputs)
        with network.using(tensors, Statistics("transductive", None), key):
            return call.layer(*args, **kwargs)

    return _has_exact_second_derivative(run, tensors, call.inputs, probe.key)


def _inner_loss_is_exact(probe: Probe, inner_loss: TaskFunction) -> bool:
    loss, of_model = inner_loss(task := probe.task()), set(nodes_behind(tensors_in(task.support_outputs)))
    is_hand_written = any(map(users_function, nodes_behind([loss], of_model)))
    _differentiate_twice(loss, probe.weights)

    def run(tensors: dict[str, Tensor], data: Nested, key: Tensor) -> Tensor:
        support, query, context = data
        return inner_loss(Task(probe.network, tensors, support, query, context, key))

    data = probe.support, probe.query, probe.context
    return not is_hand_written or _has_exact_second_derivative(run, probe.tensors, data, probe.key)


def _has_exact_second_derivative(run: Callable[..., Nested], tensors: Nested, given: Nested, key: Tensor) -> bool:
    """Compare the derivative of `run`'s backward pass with finite differences along a random line."""
    device = float64_device(key.device)
    tensors, given, key = map_tensors(lambda tensor: tensor.to(device), (tensors, given, key))

    def slope_at(distance: Tensor) -> Tensor:
        generator = torch.Generator().manual_seed(0)

        def noise(like: Tensor) -> Tensor:
            return torch.randn(like.shape, generator=generator, dtype=torch.float64).to(like.device)

        def move(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            return tensor.detach().double() + distance * noise(tensor) if tensor.requires_grad else tensor.double()

        def project(values: Sequence[Tensor]) -> Tensor:
            return sum(((value * noise(value) * (1 + distance)).sum() for value in values), 0 * distance)

        moved, inputs = map_tensors(move, (tensors, given))
        outputs = run(moved, inputs, key)
        variables = [tensor for tensor in tensors_in((moved, inputs)) if tensor.requires_grad]
        scalar = project([output for output in tensors_in(outputs) if output.requires_grad])
        return project(differentiate(scalar, variables, create_graph=True) if variables else [])

    here, step = torch.zeros((), dtype=torch.float64, device=device, requires_grad=True), 1e-7
    (claimed,) = differentiate(slope_at(here), [here])
    measured = (slope_at(here + step) - slope_at(here - step)) / (2 * step)
    return bool(torch.isclose(claimed, measured, rtol=1e-4, atol=1e-6))


def _check_repeatable(probe: Probe, objective: TaskFunction) -> None:
    """A pass is run again for each derivative, which is wrong unless it computes the same."""
    if not torch.isclose(objective(probe.task()), objective(probe.task()), rtol=1e-5, atol=0, equal_nan=True):
        raise UnsupportedModuleError(
            "the model or the loss gives another result each time that it runs; draw random numbers from torch's own "
            "generator, and keep what a layer updates in its buffers or attributes"
        )


def _check_queries_are_independent(probe: Probe, prediction: TaskFunction) -> None:
    """The later queries must get the same outputs without the earlier ones."""
    queries = max(probe.query, _take(probe.support, slice(4)), key=lambda examples: len(examples.y))
    if (half := len(queries.y) // 2) == 0:
        return
    probe = replace(probe, network=probe.network.but(training=False), query=queries)

    def answers(task: Task) -> Nested:
        return prediction(task), task.query_outputs

    together, apart = answers(probe.task()), answers(replace(probe, query=_take(queries, slice(half, None))).task())
    # Nothing can be told of a model that is random even without dropout.
    if _differ(together, apart, half) and not _differ(together, answers(probe.task(draw=1)), 0):
        raise UnsupportedModuleError(
            "the output for one query depends on the others in its batch (a hand-written norm, a head that mixes "
            "queries, or a sequence layer without batch_first=True?); use norm='transductive' if that is meant"
        )


def _differ(outputs: Nested, later_outputs: Nested, start: int) -> bool:
    return any(
        (whole[start:] - part).abs().max() > 30 * torch.finfo(whole.dtype).eps ** 0.5 * whole.abs().max()
        for whole, part in zip(tensors_in(outputs), tensors_in(later_outputs), strict=True)
        if whole.is_floating_point() and whole[start:].shape == part.shape
    )


def _take(examples: Examples, rows: slice) -> Examples:
    """Whose padding has been filled with real examples."""
    return take(examples._replace(mask=None), rows)
