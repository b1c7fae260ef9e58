"""Every private or experimental name of PyTorch's that flatshot uses. Check these first when its release changes."""

import ctypes
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from operator import itemgetter
from typing import Any, Self

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor as FakeTensor
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

AnyBatchNorm, AnyConvolution = _BatchNorm, _ConvNd
BatchOrInstanceNorm = _NormBase
Operator = torch._ops.OpOverload
GraphModuleCompiledOnUse = _LazyGraphModule

fused_weight_norm = torch._weight_norm
set_grad_enabled = torch._C._set_grad_enabled
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
next_function_mode: Callable[[], object] = torch.overrides._get_current_function_mode
lerp_all = torch._foreach_lerp_
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
unwatched: Callable[[], AbstractContextManager[object]] = _disable_current_modes
"""Within this no `OperatorMode` sees anything."""
without_function_modes = torch._C.DisableTorchFunction
zeros_without_memory = torch.ops.aten._efficientzerotensor.default
pack_padded_sequence = torch.ops.aten._pack_padded_sequence.default
_without_gradients = torch._C._AutoDispatchBelowAutograd
_OF_ADAMS_GROUP = itemgetter(
    "lr", "betas", "eps", "weight_decay", "maximize", "fused", "amsgrad", "decoupled_weight_decay", "differentiable"
)
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """In one kernel, if they have one dtype and equal strides."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def flatten_all(tensors: Sequence[Tensor]) -> Tensor:
    """Their values end to end, in new memory."""
    with below_autograd():
        flat: Tensor = torch._C._nn.flatten_dense_tensors(list(tensors))
        return flat if len(tensors) > 1 else flat.clone()


def unflatten_as(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The memory of `flat`, cut into the shapes of `tensors`."""
    with below_autograd():
        pieces: list[Tensor] = torch._C._nn.unflatten_dense_tensors(flat, list(tensors))
    return pieces


def adams_kernel(optimizer: Any) -> Callable[[float], None] | None:
    """What `optimizer.step()` would call now, from a factor on its rate. The Python around it takes ten times as long.

    `None` unless it is a fused Adam of one group on a CPU, which nothing observes and which has taken a step.
    """
    if type(optimizer) is not torch.optim.Adam or len(optimizer.param_groups) > 1 or not is_pytorchs_alone(optimizer):
        return None
    lr, (beta1, beta2), eps, decay, maximize, is_fused, *variants = _OF_ADAMS_GROUP(group := optimizer.param_groups[0])
    if not is_fused or any(variants) or type(beta1) is not float or type(beta2) is not float:
        return None
    rows: list[tuple[Tensor, ...]] = []
    for weight in group["params"]:
        if (gradient := weight.grad) is not None:
            state = optimizer.state.get(weight)
            if not (state and weight.is_cpu) or gradient.is_sparse or (rows and weight.dtype is not rows[0][0].dtype):
                return None
            rows.append((weight, gradient, state["exp_avg"], state["exp_avg_sq"], state["step"]))
    if not rows:
        return None
    (*tensors, steps), ones = zip(*rows, strict=True), [_ONE] * len(rows)  # A number would be made a tensor for each.
    options = {"beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": decay, "maximize": maximize}

    def step(factor: float) -> None:
        with _without_gradients():
            torch._foreach_add_(steps, ones)
            torch._fused_adam_(*tensors, [], steps, lr=lr * factor, amsgrad=False, **options)  # type: ignore[call-overload]

    return step


def is_pytorchs_alone(optimizer: Any) -> bool:
    """Whether no subclass, hook, scheduler or gradient scaler has a part in its `step`."""
    if not type(optimizer).__module__.startswith("torch.optim.") or "step" in vars(optimizer):
        return False
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return not any((*hooks, _global_optimizer_pre_hooks, _global_optimizer_post_hooks, "found_inf" in vars(optimizer)))


def schema_of(operator: Operator) -> Any:
    return operator._schema


def writes_to(tensor: Tensor) -> int:
    """How many in-place operations it and its views have had."""
    return tensor._version


def is_composite(operator: Operator) -> bool:
    return operator._can_decompose()


class Shell(Tensor):
    """A tensor's shape, strides, dtype and device, with no memory behind them."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def like(cls, tensor: Tensor) -> Self:
        return cls.of(tensor.shape, tensor.stride(), tensor.storage_offset(), like=tensor)

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], offset: Any = 0, *, like: Tensor) -> Self:
        return cls._make_wrapper_subclass(cls, shape, strides, offset, dtype=like.dtype, device=like.device)

    def lay_out_as(self, tensor: Tensor) -> None:
        with torch._C._DisableTorchDispatch():
            self.as_strided_(tensor.shape, tensor.stride(), tensor.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{func} needs values, and a traced tensor has none")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"traced tensor of shape {list(self.shape)}"


@functools.cache
def openmp_team() -> Any:
    """`(function, data, threads, 0)` calls a C function on PyTorch's threads. `None` if it was built without them."""
    if (start := getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)) is not None:
        start.argtypes, start.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return start


def decomposition_of(operator: Operator) -> Callable[..., Any] | None:
    """The operator in simpler ones, if PyTorch has that."""
    return torch._decomp.decomposition_table.get(operator)


class OperatorMode(TorchDispatchMode):
    """Sees every operator below autograd, without the seconds it takes to import the compiler."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def is_in_operator_mode() -> bool:
    return bool(torch._C._len_torch_dispatch_stack())


def trace_on_fake_tensors(
    function: Callable[..., Any], decompositions: Mapping[Any, Callable[..., Tensor]], arguments: Sequence[Tensor]
) -> fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, decompositions, "fake", _allow_non_fake_inputs=True)(*arguments)


@contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """They log a traceback for each operator that they cannot follow."""
    log = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


def compile_with_inductor(graph: fx.GraphModule, arguments: list[Any]) -> Any:
    from torch._inductor import compile as inductor

    return inductor(graph, arguments)


def release_pool_of_rejected_capture(cuda: Any, device: torch.device, handle: object) -> None:
    with suppress(RuntimeError):  # PyTorch 2.13 has done this.
        cuda.memory._cuda_endAllocateToPool(device.index, handle)
    if torch.__version__ < "2.14":  # A later one may release it too, and twice is fatal.
        cuda.memory._cuda_releasePool(device.index, handle)
