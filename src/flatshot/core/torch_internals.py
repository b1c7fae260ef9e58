"""Every private or experimental name of PyTorch's that flatshot uses. Check these first when its release changes."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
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
lerp_all = torch._foreach_lerp_
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
unwatched: Callable[[], AbstractContextManager[object]] = _disable_current_modes
"""Within this no `OperatorMode` sees anything."""
without_function_modes = torch._C.DisableTorchFunction
zeros_without_memory = torch.ops.aten._efficientzerotensor.default
pack_padded_sequence = torch.ops.aten._pack_padded_sequence.default


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """In one kernel, if they have one dtype and equal strides."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def flatten_all(tensors: Sequence[Tensor]) -> Tensor:
    """End to end, in new memory."""
    flat: Tensor = torch._C._nn.flatten_dense_tensors(list(tensors))
    return flat if len(tensors) > 1 else flat.clone()


def unflatten_as(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views of `flat` in the shapes of `tensors`."""
    pieces: list[Tensor] = torch._C._nn.unflatten_dense_tensors(flat, list(tensors))
    return pieces


def step_as_fused_adam(optimizer: Any) -> bool:
    """Calls the kernel that `optimizer.step()` would, if that is all it would do. Its Python takes thrice as long.

    Says whether it did: only for a fused Adam of one group on a CPU, with no hook, that has taken a step before.
    """
    if type(optimizer) is not torch.optim.Adam or len(optimizer.param_groups) > 1 or _is_observed(optimizer):
        return False
    (group,) = optimizer.param_groups
    weights = [each for each in group["params"] if each.grad is not None]
    states = [optimizer.state.get(each, {}) for each in weights]
    is_plain = group["fused"] and not any(map(group.get, ("amsgrad", "decoupled_weight_decay", "differentiable")))
    if not (is_plain and states and all(states)) or any(not each.is_cpu or each.grad.is_sparse for each in weights):
        return False
    if len({each.dtype for each in weights}) > 1 or not all(isinstance(beta, float) for beta in group["betas"]):
        return False
    means, squares, steps = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
    (beta1, beta2), options = group["betas"], {name: group[name] for name in ("lr", "weight_decay", "eps", "maximize")}
    with torch.no_grad():
        torch._foreach_add_(steps, 1)
        gradients = [each.grad for each in weights]
        torch._fused_adam_(
            weights, gradients, means, squares, [], steps, beta1=beta1, beta2=beta2, amsgrad=False, **options
        )
    return True


def _is_observed(optimizer: Any) -> bool:
    """By a hook, a scheduler's or a gradient scaler's attributes, or another `step`."""
    hooks = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    if any(hooks) or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return True
    return "step" in vars(optimizer) or "grad_scale" in vars(optimizer)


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
