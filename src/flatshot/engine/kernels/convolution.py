"""Convolution whose derivatives of every order use the three fast kernels.

PyTorch's own second derivative gets the weights' gradient by swapping batch and channels in a forward convolution,
which is several times slower. But <conv(x, w), y> is linear in each of x, w and y, and its three partial derivatives
are the forward, input-gradient and weight-gradient kernels. The derivatives of one of them are thus the other two.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten

INPUT, WEIGHT, OUTPUT = range(3)


class Geometry(NamedTuple):
    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    @property
    def output_size(self) -> tuple[int, ...]:
        sides = zip(self.input_shape[2:], self.weight_shape[2:], self.stride, self.padding, self.dilation, strict=True)
        return tuple((size + 2 * pad - gap * (window - 1) - 1) // step + 1 for size, window, step, pad, gap in sides)


def conv2d(x: Tensor, w: Tensor, geometry: Geometry) -> Tensor:
    """Without a bias. `x` may be some of the examples that `geometry` counts."""
    if torch.is_autocast_enabled(x.device.type):
        x, w = (tensor.to(torch.get_autocast_dtype(x.device.type)) for tensor in (x, w))
    geometry = geometry._replace(input_shape=tuple(x.shape))
    output: Tensor = _Partial.apply(geometry, OUTPUT, channels_last(x), channels_last(w), None)  # type: ignore[no-untyped-call]
    return output


def channels_last(x: Tensor) -> Tensor:
    """Spelled with permutes because `vmap` has no rule for the memory format."""
    moved = x.permute(0, 2, 3, 1)
    # One channel counts as contiguous either way, but only these strides make the output channels-last too.
    moved = moved.clone(memory_format=torch.contiguous_format) if x.shape[1] == 1 else moved.contiguous()
    return moved.permute(0, 3, 1, 2)


def derivative(geometry: Geometry, wanted: int, x: Any, w: Any, y: Any) -> Tensor:
    """The derivative of <conv(x, w), y> in the `wanted` one of the three, given the other two."""
    options = (geometry.stride, geometry.padding, geometry.dilation, False, [0, 0], geometry.groups)
    if wanted == OUTPUT:
        output: Tensor = aten.convolution(x, w, None, *options)
        return output
    x = placeholder(y, geometry.input_shape) if wanted == INPUT else x
    w = placeholder(y, geometry.weight_shape) if wanted == WEIGHT else w
    gradients: list[Tensor] = aten.convolution_backward(
        y, x, w, None, *options, [wanted == INPUT, wanted == WEIGHT, False]
    )
    return gradients[wanted]


class _Partial(torch.autograd.Function):
    """`derivative`, which can be differentiated."""

    @staticmethod
    def forward(ctx: Any, geometry: Geometry, wanted: int, x: Any, w: Any, y: Any) -> Any:
        ctx.geometry, ctx.wanted = geometry, wanted
        ctx.save_for_backward(x, w, y)
        return derivative(geometry, wanted, x, w, y)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        factors = list(ctx.saved_tensors)
        factors[ctx.wanted] = cotangent

        def partial(wanted: int) -> Any:
            return _Partial.apply(ctx.geometry, wanted, *factors[:wanted], None, *factors[wanted + 1 :])  # type: ignore[no-untyped-call]

        return None, None, *(partial(i) if needed else None for i, needed in enumerate(ctx.needs_input_grad[2:]))


def placeholder(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """An argument that a kernel reads only for its shape and layout."""
    count, channels, height, width = shape
    return like.new_empty(count, height, width, channels).permute(0, 3, 1, 2)
