"""Finds convolution, batch norm, ReLU and max-pooling among a model's calls, however its `forward` is written.

Each call gives its usual result and remembers where that came from. A later call computes from that origin, if nothing
has been written to since. So the model may read any map between them, and pays only for those that it does read.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from flatshot.core.torch_internals import writes_to
from flatshot.engine.kernels import fusion
from flatshot.engine.kernels.convolution import Geometry
from flatshot.engine.kernels.fusion import Convolution, Norm, Pool, Pooled
from flatshot.engine.kernels.norms import Statistics

# Through these a tensor can change without the write being counted.
_UNCOUNTED = (Tensor.data.__get__, Tensor.detach_, Tensor.requires_grad_)  # type: ignore[attr-defined]
# Shared by all passes, since a loss may ask for the gradient in a map that the model kept.
_SKIPPED: Any = WeakIdKeyDictionary()


class _Origin(NamedTuple):
    source: Convolution | Pooled
    reads: tuple[Tensor, ...]
    """What `source` computes from."""
    skips: tuple[Tensor, ...] = ()
    """The earlier maps that it then leaves out."""


class Blocks:
    """The stand-ins of one pass."""

    def __init__(self, statistics: Statistics, folded: bool) -> None:
        self._statistics, self._folded = statistics, folded
        # Each entry keeps its map alive, so that no id is used twice.
        self._origins: dict[int, tuple[Tensor, _Origin, Hashable]] = {}

    def stand_ins(self) -> dict[Any, Callable[..., Any]]:
        return {
            torch.conv1d: self._conv1d,
            torch.conv2d: self._conv2d,
            F.batch_norm: self._batch_norm,
            F.leaky_relu: self._leaky_relu,
            F.leaky_relu_: partial(self._leaky_relu, inplace=True),
            torch.autograd.grad: _grad,
            **dict.fromkeys((F.relu, torch.relu, Tensor.relu), self._relu),
            **dict.fromkeys((torch.relu_, Tensor.relu_), partial(self._relu, inplace=True)),
            **dict.fromkeys((F.max_pool2d, torch.max_pool2d), self._max_pool2d),
            **{function: partial(self._forgetting, function) for function in _UNCOUNTED},
        }

    def _conv1d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        """As an image of one row, for which there are kernels."""
        if input.ndim != 3 or weight.ndim != 3:
            return torch.conv1d(input, weight, bias, stride, padding, dilation, groups)
        sides = padding if isinstance(padding, str) else (0, _pair(padding)[0])
        stride, dilation = ((1, _pair(sizes)[0]) for sizes in (stride, dilation))
        return self._conv2d(input.unsqueeze(2), weight.unsqueeze(2), bias, stride, sides, dilation, groups).squeeze(2)

    def _conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        sides = _padding(padding, weight.shape[2:], _pair(dilation)) if input.ndim == weight.ndim == 4 else None
        if sides is None:
            return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)
        geometry = Geometry(tuple(input.shape), tuple(weight.shape), _pair(stride), sides, _pair(dilation), groups)
        conv = Convolution(input, weight, bias, geometry)
        return self._remember(conv.output, _Origin(conv, (input, weight) if bias is None else (input, weight, bias)))

    def _batch_norm(self, input: Tensor, mean: Tensor | None, variance: Tensor | None, **options: Any) -> Tensor:
        """`F.batch_norm` hands on all its options by name."""
        statistics, origin = self._statistics, self._origin_of(input)
        if origin is None or not isinstance(conv := origin.source, Convolution):
            return statistics.batch_norm(input, mean, variance, **options)
        given = statistics.known(mean, variance, options["training"])
        norm = Norm(options["weight"], options["bias"], options["eps"])
        output, pooled = fusion.normalise(conv, norm, given, statistics, self._folded)
        _SKIPPED[input] = True
        return self._remember(output, _Origin(pooled, (conv.x, conv.unbiased)))

    def _relu(self, input: Tensor, inplace: bool = False) -> Tensor:
        return self._increasing(F.relu, input, inplace)

    def _leaky_relu(self, input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
        activate = partial(F.leaky_relu, negative_slope=negative_slope)
        return self._increasing(activate, input, inplace) if negative_slope >= 0 else activate(input, inplace=inplace)

    def _increasing(self, activate: Callable[..., Tensor], x: Tensor, inplace: bool) -> Tensor:
        """Such a function commutes with max-pooling, so it can run on the pooled map."""
        if x.ndim != 4:
            return activate(x, inplace=inplace)
        if (origin := self._origin_of(x)) is None or isinstance(origin.source, Convolution):
            before = x.clone() if inplace else x
            origin = _Origin(lambda pool: pool(before), (before,))
        pooled: Any = origin.source
        activated = _Origin(lambda pool: activate(pooled(pool)), origin.reads, (*origin.skips, x))
        return self._remember(activate(x, inplace=inplace), activated)

    def _max_pool2d(
        self,
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Tensor:
        """`return_indices` is false here, since PyTorch has another function for that."""
        pool = Pool(_pair(kernel_size), _pair(stride or kernel_size), _pair(padding), _pair(dilation), ceil_mode)
        if (origin := self._origin_of(input)) is None or isinstance(origin.source, Convolution):
            return pool(input)
        for skipped in (*origin.skips, input):
            _SKIPPED[skipped] = True
        return origin.source(pool)

    def _forgetting(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._origins.clear()
        return function(*args, **kwargs)

    def _remember(self, result: Tensor, origin: _Origin) -> Tensor:
        if not any(tensor.is_inference() for tensor in (result, *origin.reads)):  # These count no writes.
            self._origins[id(result)] = result, origin, _circumstances(result, origin)
        return result

    def _origin_of(self, result: Tensor) -> _Origin | None:
        _, origin, then = self._origins.get(id(result), (None, None, None))
        return origin if origin is not None and then == _circumstances(result, origin) else None


def _circumstances(result: Tensor, origin: _Origin) -> Hashable:
    """While these stay the same, computing from the origin gives the result and its derivatives."""
    kind = result.device.type
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    return torch.is_grad_enabled(), autocast, *map(writes_to, (result, *origin.reads))


def _grad(outputs: Any, inputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    if any(each in _SKIPPED for each in inputs):
        raise RuntimeError("a gradient is asked for in a map that a fused block leaves out")
    return torch.autograd.grad(outputs, inputs, *args, **kwargs)


def _pair(sizes: Any) -> list[int]:
    listed = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    return listed * 2 if len(listed) == 1 else listed


def _padding(padding: Any, window: Sequence[int], dilation: list[int]) -> list[int] | None:
    """`None` if it differs between opposite sides."""
    if not isinstance(padding, str):
        return _pair(padding)
    totals = [gap * (size - 1) * (padding == "same") for size, gap in zip(window, dilation, strict=True)]
    return None if any(total % 2 for total in totals) else [total // 2 for total in totals]
