"""Maps that are computed only if something reads them.

A fused block leaves unread the maps that the model's own calls gave it. To autograd they are ordinary tensors, since
only the kernels below it are put off.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flatshot.core.episodes import map_tensors, tensors_in
from flatshot.core.torch_internals import OperatorMode, Shell, without_function_modes

aten = torch.ops.aten

_POINTWISE = (aten.add.Tensor, aten.mul.Tensor, aten.relu.default, aten.leaky_relu.default, aten.clone.default)
_IN_PLACE = {aten.relu_.default: aten.relu.default, aten.leaky_relu_.default: aten.leaky_relu.default}


@dataclass
class _Contents:
    """Shared by a map and its detached aliases."""

    compute: Callable[[], Tensor]
    value: Tensor | None = None


def _of_value(method: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self.computed(), method)(*args, **kwargs)


class Deferred(Shell):
    contents: _Contents

    def computed(self) -> Tensor:
        if (value := self.contents.value) is None:
            value = self.contents.compute()
            if value.stride() != self.stride():
                value = value.new_empty_strided(self.shape, self.stride()).copy_(value)
            self.contents.value = value
        return value

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with without_function_modes():
            first = args[0]
            if isinstance(first, cls) and func is aten.detach.default:
                return _holding(first.contents, cls.like(first))
            if isinstance(first, cls) and first.contents.value is None and not kwargs:
                if func in _IN_PLACE:
                    first.contents.compute = _later(_IN_PLACE[func], args)
                    return first
                if func in _POINTWISE and all(_is_per_channel(other, first) for other in tensors_in(args[1:])):
                    return _holding(_Contents(_later(func, args)), cls.like(first))
            args, kwargs = map_tensors(lambda each: each.computed() if isinstance(each, cls) else each, (args, kwargs))
            return func(*args, **(kwargs or {}))

    # These read memory without an operator, as code may do with a map that a hook has kept.
    numpy, tolist, data_ptr = _of_value("numpy"), _of_value("tolist"), _of_value("data_ptr")
    __repr__, __reduce_ex__, __deepcopy__ = _of_value("__repr__"), _of_value("__reduce_ex__"), _of_value("__deepcopy__")


class DeferringConvolution(OperatorMode):
    """Within this a convolution, whose result has this `shape` and is channels-last, is put off."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._shape = shape

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_function_modes():
            if func is not aten.convolution.default:
                return func(*args, **(kwargs or {}))
            _, channels, height, width = self._shape
            strides = height * width * channels, 1, width * channels, channels
            return _holding(_Contents(_later(func, args)), Deferred.of(self._shape, strides, like=args[0]))


def _holding(contents: _Contents, shell: Deferred) -> Deferred:
    shell.contents = contents
    return shell


def _is_per_channel(operand: Tensor, of: Tensor) -> bool:
    return (operand.shape, operand.dtype) == ((of.shape[1], 1, 1), of.dtype)


def _later(func: Any, args: Any) -> Callable[[], Tensor]:
    """On the operands as they are now, whatever is written to them in the meantime. A trace drops the copies."""

    def held(operand: Any) -> Callable[[], Any]:
        if isinstance(operand, Deferred) and operand.contents.value is None:
            return operand.contents.compute
        return partial(lambda kept: kept, operand.clone() if isinstance(operand, Tensor) else operand)

    operands = list(map(held, args))
    return lambda: func(*(operand() for operand in operands))
