"""3×3 convolution in up to a quarter of the products ([Lavin and Gray, 2016](https://arxiv.org/abs/1509.09308)).

A tile of the output is Aᵀ[(G w Gᵀ) ⊙ (B x Bᵀ)]A, and the sum over channels is one matrix product for each entry of
that bracket. Maps are `[examples, height, width, channels]`, and weights `[3, 3, channels, filters]`.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from flatshot.engine.native import machine
from flatshot.engine.native.arrays import Array, Indices, Lazy, constant, summed
from flatshot.engine.native.loops import blocks, loop, loops, only_if, vectors
from flatshot.engine.native.products import multiply, parts_for, work_of
from flatshot.engine.native.steps import kernel
from flatshot.engine.native.values import Index, Value, as_value

# Where the polynomials are evaluated, for each side of a tile. The usual ±1 and ±2 round several times worse.
_POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 2), 4: (0, 0.625, -0.625, 1.5, -1.5)}
# What a transform costs for each number that it gives, in multiply-adds of a matrix product.
_MAP_COST, _WEIGHT_COST = 8, 20
_TILES_AT_ONCE, _TILES_WORTH_A_PART = 24, 384


class _Transforms(NamedTuple):
    input: Any
    weight: Any
    output: Any


@functools.cache
def _transforms(side: int) -> _Transforms:
    """B, G and A, by Toom and Cook's construction, with infinity as the last point."""

    def evaluation(terms: int) -> Any:
        return np.vstack([np.vander(np.array(_POINTS[side], float), terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(side + 2)).T
    scales = np.array([row[abs(row) > 1e-9][-1] for row in interpolation])[:, None]  # A factor of 1 is free.
    return _Transforms((interpolation / scales).round(12), evaluation(3) * scales, evaluation(side))


def best_side(output: tuple[int, ...], channels: int) -> int | None:
    """The side of a tile for an `output` of this shape, or `None` if direct convolution is as fast."""
    examples, height, width, filters = output

    def cost(side: int | None) -> float:
        if side is None:
            return 9 * math.prod(output) * channels
        tiles = examples * math.ceil(height / side) * math.ceil(width / side)
        each_tile = channels * filters + _MAP_COST * (channels + filters)
        return (side + 2) ** 2 * (tiles * each_tile + _WEIGHT_COST * channels * filters)

    return min([None, *_POINTS], key=cost) if min(channels, filters) >= 8 else None


def forward(x: Array, w: Lazy, padding: list[int], shape: tuple[int, ...], side: int) -> Array:
    """The output, which has this `shape`."""
    transforms, span, (channels, filters) = _transforms(side), side + 2, w.shape[2:]
    weights, w = Array.empty((span, span, channels, filters), x.dtype), w.stored_in()
    with kernel(weights.size):
        _transform_weights(transforms.weight, w, weights)

    y, tiles = Array.empty(shape, x.dtype), _Tiles(shape, side)
    with kernel(work_of(y, channels)):
        for first, count in _in_blocks(tiles.count, _TILES_AT_ONCE):
            inputs, products = tiles.transformed(x, transforms.input, padding, first, count), tiles.room(y, count)
            for entry in loops((span, span)):
                multiply(products[entry], inputs[entry], weights[entry])
            for tile in loop(count):
                put = functools.partial(_put_inside, y, tiles.corner(first + tile))
                _transform(transforms.output.T, products.permute(2, 0, 1, 3)[tile].at, put, filters, x.dtype)
    return y


def weight_gradient(x: Array, y: Array, padding: list[int], side: int) -> Array:
    """Of ⟨forward(x, w), y⟩."""
    transforms, span, channels, filters = _transforms(side), side + 2, x.shape[3], y.shape[3]
    tiles, at_once = _Tiles(y.shape, side), 2 * _TILES_AT_ONCE
    in_a_part = at_once * math.ceil(tiles.count / parts_for(tiles.count / _TILES_WORTH_A_PART) / at_once)
    parts = Array.empty((math.ceil(tiles.count / in_a_part), 3, 3, channels, filters), x.dtype)
    sums = Array.scratch((span, span, channels, filters), x.dtype)
    with kernel(work_of(y, channels)):
        for start, size in blocks(tiles.count, in_a_part):
            constant(0, sums.shape, x.dtype).write(sums)
            for first, count in _in_blocks(size, at_once):
                inputs = tiles.transformed(x, transforms.input, padding, start + first, count)
                outputs = tiles.transformed(y, transforms.output, [0, 0], start + first, count)
                for entry in loops((span, span)):
                    multiply(sums[entry], inputs[entry].permute(1, 0), outputs[entry], adds=True)
            _transform_weights(transforms.weight.T, sums, parts[start // in_a_part])
    return summed(parts)


def _transform_weights(matrix: Any, source: Array, target: Array) -> None:
    for channel in loop(source.shape[2]):
        at, put = source.permute(2, 0, 1, 3)[channel].at, target.permute(2, 0, 1, 3)[channel].put
        _transform(matrix, at, put, source.shape[3], source.dtype)


def _in_blocks(tiles: int, size: int) -> Iterator[tuple[Index, int]]:
    """Few enough at once that their transforms stay in the cache."""
    return blocks(tiles, tiles if tiles < 1.5 * size else size)


class _Tiles:
    """Those that cover an output of some shape, numbered through all its examples."""

    def __init__(self, shape: tuple[int, ...], side: int) -> None:
        self._side, self._rows, self._columns = side, math.ceil(shape[1] / side), math.ceil(shape[2] / side)
        self.count = shape[0] * self._rows * self._columns

    def corner(self, tile: Index) -> tuple[Index, Index, Index]:
        row = tile // self._columns
        return row // self._rows, row % self._rows * self._side, tile % self._columns * self._side

    def room(self, like: Array, count: int) -> Array:
        """`[span, span, count, channels]`. A spare tile keeps the entries out of each other's cache lines."""
        span = self._side + 2
        return Array.scratch((span, span, count | 1, like.shape[3]), like.dtype).narrow(2, 0, count)

    def transformed(self, maps: Array, matrix: Any, padding: list[int], first: Index, count: int) -> Array:
        overlap, (examples, _, _, channels) = matrix.shape[1] - self._side, maps.shape
        shape = examples, self._rows * self._side + overlap, self._columns * self._side + overlap, channels
        padded, result = maps.padded((0, *padding, 0), shape), self.room(maps, count)
        for tile in loop(count):
            at = functools.partial(_from_corner, padded, self.corner(first + tile))
            _transform(matrix, at, result.permute(2, 0, 1, 3)[tile].put, channels, maps.dtype)
        return result


def _from_corner(maps: Lazy, corner: Indices, index: Indices) -> Value:
    return maps.at((corner[0], corner[1] + index[0], corner[2] + index[1], index[2]))


def _put_inside(maps: Array, corner: Indices, index: Indices, value: Value) -> None:
    row, column = (as_value(corner[axis + 1] + index[axis], torch.int64) for axis in (0, 1))
    with only_if((row < maps.shape[1]) & (column < maps.shape[2])):
        maps.put((corner[0], row, column, index[2]), value)


def _transform(
    matrix: Any,
    at: Callable[[Indices], Value],
    put: Callable[[Indices, Value], None],
    channels: int,
    dtype: torch.dtype,
) -> None:
    """M t Mᵀ for each channel of a tile t, which is `[rows, columns, channels]`."""
    (wide, narrow), width = matrix.shape, machine.lanes(dtype)
    half = Array.scratch((wide, narrow, channels), dtype)
    for column in loop(narrow):
        for lanes in vectors(channels, width):
            for row, value in enumerate(_apply(matrix, [at((row, column, lanes)) for row in range(narrow)])):
                half.put((row, column, lanes), value)
    for row in loop(wide):
        for lanes in vectors(channels, width):
            values = _apply(matrix, [half.at((row, column, lanes)) for column in range(narrow)])
            for column, value in enumerate(values):
                put((row, column, lanes), value)


def _apply(matrix: Any, values: list[Value]) -> list[Value]:
    def row_times_values(row: list[float]) -> Value:
        pairs = sorted(zip(row, values, strict=True), key=lambda pair: pair[0] != 1)
        first, *others = (value * factor for factor, value in pairs if factor)
        return sum(others, first)

    return list(map(row_times_values, matrix.tolist()))
