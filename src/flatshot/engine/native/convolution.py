"""Convolution's three kernels. They take and give PyTorch's dimensions, and compute channels last."""

import math
from typing import Any

from flatshot.engine.kernels.convolution import Geometry
from flatshot.engine.native import winograd
from flatshot.engine.native.arrays import Array, Lazy, constant, summed
from flatshot.engine.native.loops import blocks, loop, loops
from flatshot.engine.native.products import multiply, parts_for, work_of
from flatshot.engine.native.steps import kernel

# The pixels whose terms are added to a weight's gradient at once, from the cache.
_PIXELS_AT_ONCE = 256
_PIXELS_WORTH_A_PART = 1024


def forward(geometry: Geometry, x: Lazy, w: Lazy) -> Any:
    shape, w = _output_shape(geometry), w.permute(2, 3, 1, 0)
    if side := _tile_side(geometry, shape, x.shape[1]):
        return channels_first(winograd.forward(channels_last(x), w, geometry.padding, shape, side))
    y, windows, filters = Array.empty(shape, x.dtype), patches(geometry, x), as_filters(w)
    with kernel(work_of(y, filters.size // shape[3])):
        multiply(y, windows, filters)
    return channels_first(y)


def input_gradient(geometry: Geometry, w: Lazy, y: Lazy) -> Any:
    (examples, channels, *size), y = geometry.input_shape, channels_last(y)
    filters = w.permute(2, 3, 0, 1).stored_in()
    if side := _tile_side(geometry, (examples, *size, channels), y.shape[3]):
        # It is a convolution too, with the window turned round.
        turned = filters[2, 2].strided(filters.shape, (-filters.strides[0], -filters.strides[1], *filters.strides[2:]))
        padding = [2 - own for own in geometry.padding]
        return channels_first(winograd.forward(y, turned, padding, (examples, *size, channels), side))
    padded = Array.empty(_padded_shape(geometry), y.dtype)
    windows = _windows(geometry, padded).permute(0, 3, 4, 1, 2, 5)
    with kernel(work_of(y, filters.size // y.shape[3])):
        for example in loop(examples):
            constant(0, padded.shape[1:], y.dtype).write(padded[example])
            for tap in loops(filters.shape[:2]):
                multiply(windows[example][tap], y[example], filters[tap], adds=True)
    top, left = geometry.padding
    return channels_first(padded.narrow(1, top, size[0]).narrow(2, left, size[1]))


def weight_gradient(geometry: Geometry, x: Lazy, y: Lazy) -> Any:
    y = channels_last(y)
    if side := _tile_side(geometry, y.shape, x.shape[1]):
        return winograd.weight_gradient(channels_last(x), y, geometry.padding, side).permute(3, 2, 0, 1)
    windows = patches(geometry, x)
    in_a_part = math.ceil(y.shape[0] / parts_for(math.prod(y.shape[:3]) / _PIXELS_WORTH_A_PART))
    parts = Array.empty((math.ceil(y.shape[0] / in_a_part), *windows.shape[3:], y.shape[3]), y.dtype)
    with kernel(work_of(y, math.prod(windows.shape[3:]))):
        for start, examples in blocks(y.shape[0], in_a_part):
            constant(0, parts.shape[1:], y.dtype).write(sums := parts[start // in_a_part])
            for example in loop(examples):
                for first, rows in blocks(y.shape[1], max(1, _PIXELS_AT_ONCE // y.shape[2])):
                    correlate(sums, *(each[start + example].narrow(0, first, rows) for each in (windows, y)))
    return as_weights(geometry, summed(parts))


def correlate(sums: Array, windows: Array, y: Array) -> None:
    """Add the terms of some rows of one example to the gradient in `as_filters`."""
    multiply(sums, windows.permute(*range(2, len(windows.shape)), 0, 1), y, adds=True)


def patches(geometry: Geometry, x: Lazy) -> Array:
    """`[examples, height, width, window's height, window's width × channels]`, as a view of the padded map."""
    padded = x.permute(0, 2, 3, 1)
    if any(geometry.padding):
        padded = padded.padded((0, *geometry.padding, 0), _padded_shape(geometry))
    windows = _windows(geometry, padded.stored_in())
    return windows.strided((*windows.shape[:4], windows.shape[4] * windows.shape[5]), (*windows.strides[:4], 1))


def as_filters(w: Lazy) -> Array:
    """`[height, width, channels, filters]` weights, with the terms of `patches`."""
    filters: Array = w.stored_in().viewed(lambda layout: layout.flatten(1, 2))
    return filters


def as_weights(geometry: Geometry, filters: Array) -> Any:
    """Undoes `as_filters`, to PyTorch's dimensions."""
    return filters.viewed(lambda layout: layout.unflatten(1, (geometry.weight_shape[3], -1)).permute(3, 2, 0, 1))


def channels_last(maps: Lazy) -> Array:
    moved: Lazy = maps.permute(0, 2, 3, 1)
    return moved if isinstance(moved, Array) and moved.strides[3] == 1 else moved.stored_in()


def channels_first(maps: Lazy) -> Any:
    return maps.permute(0, 3, 1, 2)


def _windows(geometry: Geometry, padded: Array) -> Array:
    """`[examples, height, width, window's height, window's width, channels]`."""
    (_, height, width, channels), (down, across) = padded.shape, geometry.stride
    row = width * channels
    shape = (padded.shape[0], *geometry.output_size, *geometry.weight_shape[2:], channels)
    return padded.strided(shape, (height * row, down * row, across * channels, row, channels, 1))


def _padded_shape(geometry: Geometry) -> tuple[int, ...]:
    (examples, channels, height, width), (top, left) = geometry.input_shape, geometry.padding
    return examples, height + 2 * top, width + 2 * left, channels


def _output_shape(geometry: Geometry) -> tuple[int, ...]:
    return geometry.input_shape[0], *geometry.output_size, geometry.weight_shape[0]


def _tile_side(geometry: Geometry, output: tuple[int, ...], channels: int) -> int | None:
    is_plain = geometry.weight_shape[2:] == (3, 3) and geometry.stride == [1, 1]
    return winograd.best_side(output, channels) if is_plain else None
