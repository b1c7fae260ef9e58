"""Grouped convolution as a batched matrix product over stored patches."""

import torch.nn.functional as F
from torch import Tensor

from flatshot.engine.kernels.convolution import Geometry


def forward(geometry: Geometry, x: Tensor, w: Tensor) -> Tensor:
    filters = w.permute(0, 2, 3, 1).reshape(geometry.groups, len(w) // geometry.groups, -1)
    y = _patches(x, w.shape[2:], geometry.padding, geometry.stride, geometry.groups) @ filters.mT
    return _as_map(y, len(x), geometry.output_size)


def input_gradient(geometry: Geometry, w: Tensor, y: Tensor) -> Tensor:
    """For a stride of 1, where it is a convolution with the window flipped."""
    filters = w.unflatten(0, (geometry.groups, -1)).flip(3, 4).permute(0, 2, 3, 4, 1).flatten(2)
    padding = [size - 1 - own for size, own in zip(w.shape[2:], geometry.padding, strict=True)]
    x = _patches(y, w.shape[2:], padding, [1, 1], geometry.groups) @ filters.mT
    return _as_map(x, len(y), geometry.input_shape[2:])


def weight_gradient(geometry: Geometry, x: Tensor, y: Tensor) -> Tensor:
    window = geometry.weight_shape[2:]
    rows = y.unflatten(1, (geometry.groups, -1)).permute(1, 0, 3, 4, 2).flatten(1, 3)
    w: Tensor = rows.mT @ _patches(x, window, geometry.padding, geometry.stride, geometry.groups)
    return w.reshape(y.shape[1], *window, -1).permute(0, 3, 1, 2)


def _patches(x: Tensor, window: tuple[int, ...], padding: list[int], stride: list[int], groups: int) -> Tensor:
    """`[groups, pixels, window × channels]`."""
    padded = F.pad(x, (padding[1], padding[1], padding[0], padding[0])).unflatten(1, (groups, -1))
    windows: Tensor = padded.unfold(3, window[0], stride[0]).unfold(4, window[1], stride[1])
    return windows.permute(1, 0, 3, 4, 5, 6, 2).reshape(groups, -1, window[0] * window[1] * padded.shape[2])


def _as_map(rows: Tensor, examples: int, size: tuple[int, ...]) -> Tensor:
    """`[groups, pixels, channels]` as a channels-last map."""
    return rows.transpose(0, 1).reshape(examples, *size, -1).permute(0, 3, 1, 2)
