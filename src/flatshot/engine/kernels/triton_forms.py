"""The Triton kernels, with the arguments and results of the functions that they stand in for."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flatshot.engine.kernels import triton_kernels
from flatshot.engine.kernels.convolution import Geometry
from flatshot.engine.kernels.first_block import geometry_of
from flatshot.engine.kernels.triton_kernels import Shape
from flatshot.engine.runtime.precision import rounds_to_tf32

Sizes = Sequence[int]
# A sum over pixels is split until there are about this many programs, a few for each multiprocessor of a large GPU.
_PROGRAMS = 512
_PIXELS_OF_A_PRODUCT = 512


class Tile(NamedTuple):
    """The most that one program takes at a time, and the warps and pipeline stages that it has."""

    pixels: int
    filters: int
    terms: int
    warps: int = 4
    stages: int = 3


def forward(tile: Tile, geometry: Geometry, x: Tensor, w: Tensor) -> Tensor:
    shape = _shape(x, w.shape, geometry.output_size, geometry.stride[0], geometry.groups)
    return _first(_convolve(x, _last(w), None, shape, [*geometry.padding, 1], 1, tile)[0])


def input_gradient(tile: Tile, geometry: Geometry, w: Tensor, y: Tensor) -> Tensor:
    """For a stride of 1, where it is a convolution with the window flipped."""
    transposed = w.unflatten(0, (geometry.groups, -1)).permute(0, 2, 3, 4, 1).contiguous().flatten(0, 1)
    shape = _shape(y, _first(transposed).shape, geometry.input_shape[2:], 1, geometry.groups)
    top, left = geometry.padding
    return _first(_convolve(y, transposed, None, shape, [-top, -left, -1], 1, tile)[0])


def weight_gradient(tile: Tile, geometry: Geometry, x: Tensor, y: Tensor) -> Tensor:
    shape = _shape(x, geometry.weight_shape, y.shape[2:], geometry.stride[0], geometry.groups)
    return _first(_correlate(x, _last(y), None, shape, geometry.padding, tile).sum(0).to(y.dtype))


def convolve_and_pool(tile: Tile, x: Tensor, w: Tensor, padding: Sizes, groups: int) -> tuple[Tensor, Tensor]:
    pooled_size = [size // 2 for size in geometry_of(x, w.shape, padding, groups).output_size]
    pooled, choices = _convolve(x, _last(w), None, _shape(x, w.shape, pooled_size, 2, groups), [*padding, 1], 2, tile)
    return _first(pooled), _first(choices)


def convolve_chosen(tile: Tile, x: Tensor, w: Tensor, choices: Tensor, padding: Sizes, groups: int) -> Tensor:
    shape = _shape(x, w.shape, choices.shape[2:], 2, groups)
    return _first(_convolve(x, _last(w), _last(choices), shape, [*padding, 1], 2, tile)[0])


def correlate_chosen(
    tile: Tile, x: Tensor, y: Tensor, choices: Tensor, window: Sizes, padding: Sizes, groups: int
) -> Tensor:
    shape = _shape(x, (y.shape[1], x.shape[1] // groups, *window), y.shape[2:], 2, groups)
    return _first(_correlate(x, _last(y), _last(choices), shape, padding, tile).sum(0).to(y.dtype))


def patch_products(
    tile: Tile, x: Tensor, centres: Tensor, window: Sizes, padding: Sizes, groups: int
) -> tuple[Tensor, Tensor]:
    channels, places = x.shape[1] // groups, math.prod(window)
    geometry = geometry_of(x, (groups, channels, *window), padding, groups)
    shape = _shape(x, geometry.weight_shape, geometry.output_size, 1, groups)
    products, size = _multiply_patches(x, centres, shape, padding, tile).sum(1), places * channels

    def channels_first(terms: Tensor, dimension: int) -> Tensor:
        by_place = torch.unflatten(terms.narrow(dimension, 0, size), dimension, (places, channels))
        return by_place.transpose(dimension, dimension + 1).flatten(dimension, dimension + 1)

    products = channels_first(products, 2)
    return products[..., size], channels_first(products, 3)


def _last(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).contiguous()


def _first(maps: Tensor) -> Tensor:
    return maps.permute(0, 3, 1, 2)


def _shape(x: Tensor, weight_shape: Sizes, output_size: Sizes, stride: int, groups: int) -> Shape:
    filters, channels, *window = weight_shape
    return Shape._make([*x.shape[2:], channels, filters // groups, *window, *output_size, stride])


def _terms(shape: Shape) -> int:
    return shape.window_height * shape.window_width * shape.channels


def _block(size: int, most: int) -> int:
    """A matrix product's sides are powers of two, from 16."""
    return max(16, min(most, 1 << (size - 1).bit_length()))


def _launch(kernel: Any, grid: Sizes, x: Tensor, *arguments: Any, tile: Tile, **constants: Any) -> None:
    """Float32 is three TensorFloat-32 products, which have its accuracy, unless the process allows one."""
    precision = "tf32" if rounds_to_tf32() else "tf32x3"
    constants |= {"PIXELS": tile.pixels, "PRECISION": precision, "num_warps": tile.warps, "num_stages": tile.stages}
    with torch.cuda.device_of(x):
        kernel[tuple(grid)](x, *arguments, **constants, enable_fp_fusion=True)  # Triton 3.9 warns if it is not told.


def _empty_map(
    x: Tensor, w: Tensor, choices: Tensor | None, sizes: Sizes, placement: Sizes, pool: int, tile: Sizes
) -> tuple[Tensor, Tensor]:
    y = x.new_empty(len(x), Shape(*sizes).out_height, Shape(*sizes).out_width, len(w))
    return y, x.new_empty(y.shape if pool > 1 and choices is None else 0, dtype=torch.int8)


@torch.library.custom_op("flatshot::triton_convolve", mutates_args=())
def _convolve(
    x: Tensor, w: Tensor, choices: Tensor | None, sizes: Sizes, placement: Sizes, pool: int, tile: Sizes
) -> tuple[Tensor, Tensor]:
    (y, made), shape, tile = _empty_map(x, w, choices, sizes, placement, pool, tile), Shape(*sizes), Tile(*tile)
    count, filters = math.prod(y.shape[:3]), _block(shape.filters, tile.filters)
    terms = _block(_terms(shape), tile.terms)
    _launch(
        triton_kernels.convolve,
        (math.ceil(count / tile.pixels), math.ceil(shape.filters / filters), len(w) // shape.filters),
        x,
        *(w.contiguous(), y, made if choices is None else choices.contiguous(), x.stride(), count, *placement),
        tile=tile,
        SHAPE=shape,
        POOL=pool,
        CHOOSES=made.numel() > 0,
        FILTERS=filters,
        TERMS=terms,
    )
    return y, made


def _split(y: Tensor, shape: Shape, tile: Tile) -> tuple[int, int, int, int]:
    """The filters and terms of a program, how many programs cover a group's weights, and the pixels of a part."""
    filters, terms = _block(shape.filters, tile.filters), _block(_terms(shape), tile.terms)
    blocks = math.ceil(shape.filters / filters) * math.ceil(_terms(shape) / terms)
    parts = max(1, _PROGRAMS // (blocks * y.shape[3] // shape.filters))
    return filters, terms, blocks, tile.pixels * max(4, math.ceil(math.prod(y.shape[:3]) / parts / tile.pixels))


def _empty_parts(x: Tensor, y: Tensor, choices: Tensor | None, sizes: Sizes, padding: Sizes, tile: Sizes) -> Tensor:
    shape = Shape(*sizes)
    parts = math.ceil(math.prod(y.shape[:3]) / _split(y, shape, Tile(*tile))[3])
    return x.new_empty(parts, y.shape[3], shape.window_height, shape.window_width, shape.channels, dtype=torch.float32)


@torch.library.custom_op("flatshot::triton_correlate", mutates_args=())
def _correlate(x: Tensor, y: Tensor, choices: Tensor | None, sizes: Sizes, padding: Sizes, tile: Sizes) -> Tensor:
    parts, shape, tile = _empty_parts(x, y, choices, sizes, padding, tile), Shape(*sizes), Tile(*tile)
    filters, terms, blocks, span = _split(y, shape, tile)
    _launch(
        triton_kernels.correlate,
        (blocks, len(parts), y.shape[3] // shape.filters),
        x,
        *(y.contiguous(), parts, None if choices is None else choices.contiguous(), x.stride()),
        *(math.prod(y.shape[:3]), span, *padding),
        tile=tile,
        SHAPE=shape,
        POOL=1 if choices is None else 2,
        FILTERS=filters,
        TERMS=terms,
    )
    return parts


def _empty_products(x: Tensor, centres: Tensor, sizes: Sizes, padding: Sizes, tile: Sizes) -> Tensor:
    shape = Shape(*sizes)
    spans = math.ceil(shape.out_height * shape.out_width / _PIXELS_OF_A_PRODUCT)
    terms = _block(_terms(shape) + 1, most=2**20)
    return x.new_empty(len(x), spans, x.shape[1] // shape.channels, terms, terms)


@torch.library.custom_op("flatshot::triton_multiply_patches", mutates_args=())
def _multiply_patches(x: Tensor, centres: Tensor, sizes: Sizes, padding: Sizes, tile: Sizes) -> Tensor:
    parts = _empty_products(x, centres, sizes, padding, tile)
    examples, spans, groups, terms, _ = parts.shape
    _launch(
        triton_kernels.multiply_patches,
        (examples * spans, groups),
        x,
        *(centres.contiguous(), parts, x.stride(), *padding),
        tile=Tile(*tile),
        SHAPE=Shape(*sizes),
        SPAN=_PIXELS_OF_A_PRODUCT,
        TERMS=terms,
    )
    return parts


_convolve.register_fake(_empty_map)
_correlate.register_fake(_empty_parts)
_multiply_patches.register_fake(_empty_products)
