# mypy: ignore-errors
"""Grouped convolutions as matrix products whose patches are never stored. A group is usually one task.

Maps are `[examples, groups × channels, height, width]`. `x` may have any strides, and all else is channels last. A
patch runs over the window's rows, its columns and then the channels, as a channels-last filter does.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Shape(NamedTuple):
    """What a kernel is compiled for. The channels and the filters are those of one group."""

    height: int
    width: int
    channels: int
    filters: int
    window_height: int
    window_width: int
    out_height: int
    out_width: int
    stride: int


@triton.jit
def _places(pixels, SHAPE: tl.constexpr):
    """The example of each output pixel, and where its window begins in the padded input."""
    rows = pixels // SHAPE.out_width
    return rows // SHAPE.out_height, rows % SHAPE.out_height * SHAPE.stride, pixels % SHAPE.out_width * SHAPE.stride


@triton.jit
def _patches(x, strides, example, row, column, is_real, first, dilation, SHAPE: tl.constexpr, TERMS: tl.constexpr):
    """`[pixels, TERMS]`: the patches' values from number `first` on, with zeros outside the map."""
    terms = first + tl.arange(0, TERMS)[None, :]
    place, channel = terms // SHAPE.channels, terms % SHAPE.channels
    down, right = place // SHAPE.window_width * dilation, place % SHAPE.window_width * dilation
    rows, columns = row[:, None] + down, column[:, None] + right
    is_inside = (rows >= 0) & (rows < SHAPE.height) & (columns >= 0) & (columns < SHAPE.width)
    is_inside &= is_real[:, None] & (place < SHAPE.window_height * SHAPE.window_width)
    corner = example * strides[0] + row * strides[2] + column * strides[3]
    return tl.load(
        x + corner[:, None] + (channel * strides[1] + down * strides[2] + right * strides[3]), is_inside, 0.0
    )


@triton.jit
def _filters(w, group, filters, first, SHAPE: tl.constexpr, TERMS: tl.constexpr):
    """`[TERMS, filters]`."""
    size: tl.constexpr = SHAPE.window_height * SHAPE.window_width * SHAPE.channels
    terms = first + tl.arange(0, TERMS)[:, None]
    is_real = (terms < size) & (filters[None, :] < SHAPE.filters)
    return tl.load(w + (group * SHAPE.filters + filters[None, :]) * size + terms, is_real, 0.0)


@triton.jit
def _in_map(pixels, count, group, groups, filters, SHAPE: tl.constexpr):
    """The offsets in an output map, and which of them exist."""
    return (pixels * groups + group) * SHAPE.filters + filters, (pixels < count) & (filters < SHAPE.filters)


@triton.jit(do_not_specialize=["count", "top", "left", "dilation"])
def convolve(
    x, w, y, choices, strides, count, top, left, dilation,
    SHAPE: tl.constexpr, POOL: tl.constexpr, CHOOSES: tl.constexpr, PRECISION: tl.constexpr,
    PIXELS: tl.constexpr, FILTERS: tl.constexpr, TERMS: tl.constexpr,
):  # fmt: skip
    """Writes `count` pixels of `y` for each group. A `dilation` of −1 flips the window, for the input's gradient.

    With a `POOL` of 2, a pixel is one of 2×2: the largest if it `CHOOSES`, and otherwise the one that `choices` names.
    """
    group, groups = tl.program_id(2), tl.num_programs(2)
    pixels = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)
    filters = tl.program_id(1) * FILTERS + tl.arange(0, FILTERS)
    example, row, column = _places(pixels, SHAPE)
    offsets, exists = _in_map(pixels[:, None], count, group, groups, filters[None, :], SHAPE)
    x += group * SHAPE.channels * strides[1]
    choice = tl.zeros((PIXELS, FILTERS), tl.int8)
    if POOL > 1 and not CHOOSES:
        choice = tl.load(choices + offsets, exists, 0)

    for corner in tl.static_range(POOL * POOL):
        own_row, own_column = row - top + corner // POOL, column - left + corner % POOL
        total = tl.zeros((PIXELS, FILTERS), tl.float32)
        for first in range(0, SHAPE.window_height * SHAPE.window_width * SHAPE.channels, TERMS):
            patches = _patches(x, strides, example, own_row, own_column, pixels < count, first, dilation, SHAPE, TERMS)
            total = tl.dot(patches, _filters(w, group, filters, first, SHAPE, TERMS), total, PRECISION)
        if corner == 0:
            kept = total
        elif CHOOSES:
            is_larger = (total > kept) | (total != total)  # PyTorch's pooling passes NaN on too.
            kept, choice = tl.where(is_larger, total, kept), tl.where(is_larger, corner, choice)
        else:
            kept = tl.where(choice == corner, total, kept)

    tl.store(y + offsets, kept, exists)
    if CHOOSES:
        tl.store(choices + offsets, choice, exists)


@triton.jit(do_not_specialize=["count", "span", "top", "left"])
def correlate(
    x, y, parts, choices, strides, count, span, top, left,
    SHAPE: tl.constexpr, POOL: tl.constexpr, PRECISION: tl.constexpr,
    PIXELS: tl.constexpr, FILTERS: tl.constexpr, TERMS: tl.constexpr,
):  # fmt: skip
    """The weights' gradient, in `parts` of `span` pixels each. Adding those up afterwards keeps it repeatable."""
    size: tl.constexpr = SHAPE.window_height * SHAPE.window_width * SHAPE.channels
    blocks: tl.constexpr = (size + TERMS - 1) // TERMS
    part, group, groups = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first = tl.program_id(0) % blocks * TERMS
    filters = tl.program_id(0) // blocks * FILTERS + tl.arange(0, FILTERS)
    x += group * SHAPE.channels * strides[1]

    total = tl.zeros((FILTERS, TERMS), tl.float32)
    for start in range(part * span, tl.minimum(count, part * span + span), PIXELS):
        pixels = start + tl.arange(0, PIXELS)
        example, row, column = _places(pixels, SHAPE)
        offsets, exists = _in_map(pixels[None, :], count, group, groups, filters[:, None], SHAPE)
        gradients = tl.load(y + offsets, exists, 0.0)
        if POOL > 1:
            choice = tl.load(choices + offsets, exists, 0)
        for corner in tl.static_range(POOL * POOL):
            own_row, own_column = row - top + corner // POOL, column - left + corner % POOL
            patches = _patches(x, strides, example, own_row, own_column, pixels < count, first, 1, SHAPE, TERMS)
            own = tl.where(choice == corner, gradients, 0.0) if POOL > 1 else gradients
            total = tl.dot(own, patches, total, PRECISION)

    terms = first + tl.arange(0, TERMS)[None, :]
    offsets = ((part * groups + group) * SHAPE.filters + filters[:, None]) * size + terms
    tl.store(parts + offsets, total, (terms < size) & (filters[:, None] < SHAPE.filters))


@triton.jit(do_not_specialize=["top", "left"])
def multiply_patches(
    x, centres, parts, strides, top, left,
    SHAPE: tl.constexpr, PRECISION: tl.constexpr, SPAN: tl.constexpr, PIXELS: tl.constexpr, TERMS: tl.constexpr,
):  # fmt: skip
    """Σ p pᵀ over `SPAN` pixels of one example. p is a patch less its channels' `centres`, and then ones."""
    area: tl.constexpr = SHAPE.out_height * SHAPE.out_width
    spans: tl.constexpr = (area + SPAN - 1) // SPAN
    group, groups, terms = tl.program_id(1), tl.num_programs(1), tl.arange(0, TERMS)
    x += tl.program_id(0) // spans * strides[0] + group * SHAPE.channels * strides[1]
    is_term = terms < SHAPE.window_height * SHAPE.window_width * SHAPE.channels
    centre = tl.load(centres + group * SHAPE.channels + terms % SHAPE.channels, is_term, -1.0)

    total = tl.zeros((TERMS, TERMS), tl.float32)
    for start in range(0, SPAN, PIXELS):
        pixels = tl.program_id(0) % spans * SPAN + start + tl.arange(0, PIXELS)
        example, row, column = _places(pixels, SHAPE)
        patches = _patches(x, strides, example, row - top, column - left, pixels < area, 0, 1, SHAPE, TERMS)
        patches = tl.where(pixels[:, None] < area, patches - centre[None, :], 0.0)
        total = tl.dot(tl.trans(patches), patches, total, PRECISION)
    tl.store(parts + ((tl.program_id(0) * groups + group) * TERMS + terms[:, None]) * TERMS + terms[None, :], total)
