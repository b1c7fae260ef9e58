"""Holds PyTorch's arithmetic to the precision that was asked for, whatever the process or the caller has set."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import torch

from flatshot.engine.runtime.switches import SharedSwitch

PRECISIONS = ("full", "tf32", "bf16")

_BACKENDS: Any = torch.backends
_ON_GPU = (_BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn, _BACKENDS.cuda.matmul)
_ON_CPU = (_BACKENDS.mkldnn.conv, _BACKENDS.mkldnn.rnn, _BACKENDS.mkldnn.matmul)
_IN_FORCE: ContextVar[tuple[str, torch.device] | None] = ContextVar("arithmetic", default=None)


def arithmetic(precision: str, device: torch.device) -> AbstractContextManager[None]:
    """Within this no autocast is on, and float32 is float32 unless `precision` is `tf32`."""
    return nullcontext() if _IN_FORCE.get() == (precision, device) else _switched(precision, device)


def is_exact_on_cpu() -> bool:
    """Whether `arithmetic` would change nothing for a CPU's operators. To ask takes a tenth as long as to switch."""
    if torch.is_autocast_enabled("cpu") or _SHARED[False].is_set or _SHARED[True].is_set:
        return False
    return {kernel.fp32_precision for kernel in _ON_CPU} <= {"none", "ieee"}


def rounds_to_tf32() -> bool:
    return bool(_BACKENDS.cuda.matmul.fp32_precision == "tf32")


def tolerance(dtype: torch.dtype) -> float:
    """The relative error that rounding alone may give a convolution, under the arithmetic in force."""
    if dtype == torch.float32 and rounds_to_tf32():
        return 3e-3
    return {torch.float64: 1e-9, torch.float32: 2e-5}.get(dtype, 1e-2)


@contextmanager
def _switched(precision: str, device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        outer = _IN_FORCE.get()
        stack.callback(_IN_FORCE.reset, _IN_FORCE.set((precision, device)))
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        tf32 = precision == "tf32"
        stack.enter_context(_SHARED[tf32] if outer is None else _float32(tf32))
        yield


@contextmanager
def _float32(tf32: bool) -> Iterator[None]:
    wanted = dict.fromkeys(_ON_GPU, "tf32" if tf32 else "ieee") | dict.fromkeys(_ON_CPU, "ieee")
    with ExitStack() as stack:
        stack.callback(_set, {kernel: kernel.fp32_precision for kernel in wanted})
        # PyTorch's older switches raise when read if the newer ones disagree, so they move too, unless they already do.
        with suppress(RuntimeError):
            stack.callback(setattr, _BACKENDS.cudnn, "allow_tf32", _BACKENDS.cudnn.allow_tf32)
            _BACKENDS.cudnn.allow_tf32 = tf32
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high" if tf32 else "highest")
        _set(wanted)
        yield


_SHARED = {tf32: SharedSwitch(functools.partial(_float32, tf32)) for tf32 in (False, True)}


def _set(precisions: dict[Any, str]) -> None:
    for kernel, precision in precisions.items():
        if kernel.fp32_precision != precision:
            kernel.fp32_precision = precision
