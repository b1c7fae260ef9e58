"""Max-pooling, and the operators of a first block, whose full-size map never leaves the cache."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from flatshot.engine.kernels.convolution import Geometry
from flatshot.engine.native import convolution, machine
from flatshot.engine.native.arrays import Array, Formula, Indices, Lazy, constant, elementwise, positions, summed
from flatshot.engine.native.convolution import channels_first, channels_last
from flatshot.engine.native.loops import loop, loops
from flatshot.engine.native.products import multiply
from flatshot.engine.native.steps import kernel
from flatshot.engine.native.values import Index, Operand, Value, as_value, clamp, where

Sizes = Sequence[int]
_CORNERS = [(0, 0), (0, 1), (1, 0), (1, 1)]


def max_pool(x: Lazy, window: Sizes, shape: Sizes) -> tuple[Lazy, Lazy]:
    """Over windows that lie side by side. Gives the pooled map, of this `shape`, and where each value was."""
    pooled, places = (Array.empty(shape, dtype, (0, 2, 3, 1)) for dtype in (x.dtype, torch.int32))
    with kernel(x.size):
        for example, lanes, row, column in positions(pooled, (0, 2, 3, 1)):
            pixels = [
                (row * window[0] + down, column * window[1] + across)
                for down in range(window[0])
                for across in range(window[1])
            ]
            numbers = [as_value(down * x.shape[3] + across, torch.int32) for down, across in pixels]
            largest, place = _largest([x.at((example, lanes, *pixel)) for pixel in pixels], numbers)
            pooled.put((example, lanes, row, column), largest)
            places.put((example, lanes, row, column), place)
    return pooled, Formula(places.shape, places.strides, torch.int64, lambda at: places.at(at).to(torch.int64), cost=0)


def unpool(y: Lazy, places: Lazy, window: Sizes, shape: Sizes) -> Lazy:
    """`max_pool`'s gradient, for a map of this `shape`."""
    y = y.stored

    def at(index: Indices) -> Value:
        example, channel, row, column = index
        # A last row or column that no window covers is nobody's place, and so gets zeros.
        own = example, channel, clamp(row // window[0], y.shape[2]), clamp(column // window[1], y.shape[3])
        return where(places.at(own).to(torch.int32).equals(row * shape[3] + column), y.at(own), 0)

    return Formula(tuple(shape), Array.empty(shape, y.dtype, (0, 2, 3, 1)).strides, y.dtype, at, cost=3)


def _largest(values: Sequence[Value], numbers: Sequence[Operand]) -> tuple[Value, Operand]:
    """And its number. Of equal values the first wins, and a NaN always does."""
    largest, chosen = values[0], numbers[0]
    for value, number in zip(values[1:], numbers[1:], strict=True):
        wins = (value > largest) | value.differs(value)
        largest, chosen = where(wins, value, largest), where(wins, number, chosen)
    return largest, chosen


def convolve_and_pool(geometry: Geometry, x: Lazy, w: Lazy) -> tuple[Lazy, Lazy]:
    pooled, choices = (_pooled_map(geometry, dtype) for dtype in (x.dtype, torch.int8))
    with kernel(_work_of(geometry)):
        for index, corners in _convolved(geometry, x, w, pooled):
            largest, choice = _largest(corners, [as_value(number, torch.int32) for number in range(4)])
            pooled.put(index, largest)
            choices.put(index, choice)
    return channels_first(pooled), channels_first(choices)


def convolve_chosen(geometry: Geometry, x: Lazy, w: Lazy, choices: Lazy) -> Any:
    pooled, choices = _pooled_map(geometry, x.dtype), channels_last(choices)
    with kernel(_work_of(geometry)):
        for index, (chosen, *others) in _convolved(geometry, x, w, pooled):
            choice = choices.at(index).to(torch.int32)
            for number, corner in enumerate(others, start=1):
                chosen = where(choice.equals(number), corner, chosen)
            pooled.put(index, chosen)
    return channels_first(pooled)


def correlate_chosen(geometry: Geometry, x: Lazy, y: Lazy, choices: Lazy) -> Any:
    y, choices = y.permute(0, 2, 3, 1), channels_last(choices)
    windows = convolution.patches(geometry, x)
    sums = Array.empty((y.shape[0], *windows.shape[3:], y.shape[3]), y.dtype)
    strip = Array.scratch((2, 2 * y.shape[2], y.shape[3]), y.dtype)
    with kernel(_work_of(geometry)):
        for example in loop(y.shape[0]):
            constant(0, sums.shape[1:], y.dtype).write(sums[example])
            for row in loop(y.shape[1]):
                for *_, column, lanes in positions(y, (2, 3)):
                    index = example, row, column, lanes
                    value, choice = y.at(index), choices.at(index).to(torch.int32)
                    for number, (down, across) in enumerate(_CORNERS):
                        strip.put((down, 2 * column + across, lanes), where(choice.equals(number), value, 0))
                convolution.correlate(sums[example], _under(strip, windows[example], row), strip)
    return convolution.as_weights(geometry, summed(sums))


def patch_products(geometry: Geometry, x: Lazy, centres: Lazy) -> tuple[Lazy, Lazy]:
    """A last term of 1 in each patch gives the sums beside the products."""
    (examples, channels, height, width), (top, left) = x.shape, geometry.padding
    padded = x.padded((0, 0, top, left), (examples, channels, height + 2 * top, width + 2 * left))
    centred = elementwise(lambda pixel, centre: pixel - centre, x.dtype, padded, centres.reshape((channels, 1, 1)))
    windows = convolution.patches(geometry._replace(input_shape=centred.shape, padding=[0, 0]), centred)
    terms, lanes = math.prod(windows.shape[3:]), machine.lanes(x.dtype)
    row = Array.scratch((windows.shape[2], math.ceil((terms + 1) / lanes) * lanes), x.dtype)
    products = Array.empty((examples, terms, row.shape[1]), x.dtype)
    as_patches = row.strided(windows.shape[2:], (row.shape[1], windows.shape[4], 1))
    with kernel(windows.size):
        for example in loop(examples):
            constant(1, row.shape, x.dtype).write(row)
            constant(0, products.shape[1:], x.dtype).write(products[example])
            for number in loop(windows.shape[1]):
                for index in positions(as_patches, (0, 1, 2)):
                    as_patches.put(index, windows[example, number].at(index))
                multiply(products[example], row.narrow(1, 0, terms).permute(1, 0), row, adds=True)

    def in_pytorchs_order(array: Array, dim: int) -> Lazy:
        by_tap = array.viewed(lambda layout: layout.unflatten(dim, (-1, channels)).transpose(dim, dim + 1))
        reordered: Lazy = by_tap.reshape(array.shape)
        return reordered

    ordered = in_pytorchs_order(products, 1).stored
    sums, squares = ordered.narrow(2, terms, 1), in_pytorchs_order(ordered.narrow(2, 0, terms), 2)
    return sums.reshape((examples, 1, terms)), squares.reshape((examples, 1, terms, terms))


def _convolved(geometry: Geometry, x: Lazy, w: Lazy, pooled: Array) -> Iterator[tuple[Indices, list[Value]]]:
    """Loops over `pooled`, with the four values of the convolution that each of its own comes from."""
    windows, filters = convolution.patches(geometry, x), convolution.as_filters(w.permute(2, 3, 1, 0))
    strip = Array.scratch((2, 2 * pooled.shape[2], pooled.shape[3]), x.dtype)
    for example, row in loops(pooled.shape[:2]):
        multiply(strip, _under(strip, windows[example], row), filters)
        for *_, column, lanes in positions(pooled, (2, 3)):
            corners = [strip.at((down, 2 * column + across, lanes)) for down, across in _CORNERS]
            yield (example, row, column, lanes), corners


def _under(strip: Array, windows: Array, row: Index) -> Array:
    """The patches of the two rows that are pooled into this `row`."""
    return windows.narrow(0, 2 * row, 2).narrow(1, 0, strip.shape[1])


def _work_of(geometry: Geometry) -> int:
    return geometry.input_shape[0] * geometry.weight_shape[0] * math.prod(geometry.output_size)


def _pooled_map(geometry: Geometry, dtype: torch.dtype) -> Array:
    height, width = geometry.output_size
    return Array.empty((geometry.input_shape[0], height // 2, width // 2, geometry.weight_shape[0]), dtype)
