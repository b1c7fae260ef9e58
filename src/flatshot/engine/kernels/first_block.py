"""The first block's work on its full-size map, as operators that one kernel each can stand in for.

Images need no gradient, so with the pooling's choices fixed the block is linear in its weights alone. That map and its
transpose are each other's derivative, to any order. A choice numbers a corner of the 2×2 pool, row by row.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flatshot.engine.kernels.convolution import OUTPUT, WEIGHT, Geometry, channels_last, derivative

Sizes = Sequence[int]
_PIXELS_AT_ONCE = 2**14


def patch_products(x: Tensor, centres: Tensor, window: Sizes, padding: Sizes, groups: int) -> tuple[Tensor, Tensor]:
    """Σ p and Σ p pᵀ for each example and group, over the patches p of `x` less their channels' `centres`."""
    (height, width), (top, left) = window, padding
    padded = F.pad(x, (left, left, top, top)) - centres[:, None, None]
    patches = padded.unfold(2, height, 1).unfold(3, width, 1).permute(0, 1, 4, 5, 2, 3)
    patches = patches.reshape(len(x), groups, x.shape[1] // groups * height * width, -1)
    return patches.sum(3), patches @ patches.mT


def convolve_and_pool(x: Tensor, w: Tensor, padding: Sizes, groups: int) -> tuple[Tensor, Tensor]:
    """The pooled map, and the choices."""
    full = _convolve(x, w, padding, groups)
    pooled, places = F.max_pool2d(full, 2, return_indices=True)
    rows, columns = (torch.arange(size, device=x.device) % 2 for size in full.shape[2:])
    return pooled, (2 * rows[:, None] + columns).to(torch.int8).flatten()[places]


def convolve_chosen(x: Tensor, w: Tensor, choices: Tensor, padding: Sizes, groups: int) -> Tensor:
    """The map at the corners that `choices` names."""
    full, (height, width) = _convolve(x, w, padding, groups), choices.shape[2:]
    corners = [full[:, :, row : 2 * height : 2, column : 2 * width : 2] for row in (0, 1) for column in (0, 1)]
    upper, lower = (torch.where(choices % 2 == 0, left, right) for left, right in (corners[:2], corners[2:]))
    return channels_last(torch.where(choices < 2, upper, lower))


def correlate_chosen(x: Tensor, y: Tensor, choices: Tensor, window: Sizes, padding: Sizes, groups: int) -> Tensor:
    """The gradient of ⟨convolve_chosen(x, w, choices), y⟩ in w."""
    geometry = geometry_of(x, (y.shape[1], x.shape[1] // groups, *window), padding, groups)
    corners = torch.arange(4, device=y.device).view(2, 1, 2, 1)
    full = torch.where(_by_corner(choices) == corners, _by_corner(y), 0)
    return derivative(geometry, WEIGHT, channels_last(x), None, _as_map(full, geometry.output_size))


def unpool(y: Tensor, places: Tensor, size: Sizes) -> Tensor:
    """The gradient of a 2×2 max-pool of a map of this `size`, in operators that fuse with their neighbours."""
    height, width = y.shape[2:]
    own = torch.arange(2 * height, device=y.device)[:, None] * size[1] + torch.arange(2 * width, device=y.device)
    return _as_map(torch.where(_by_corner(places) == own.view(height, 2, width, 2, 1), _by_corner(y), 0), size)


def _by_corner(pooled: Tensor) -> Tensor:
    """`[examples, height, 1, width, 1, channels]`, to broadcast over each pool's corners."""
    return pooled.permute(0, 2, 3, 1)[:, :, None, :, None]


def _as_map(corners: Tensor, size: Sizes) -> Tensor:
    """With zeros in a last row or column that no pool covers."""
    full = corners.flatten(3, 4).flatten(1, 2)
    return F.pad(full, (0, 0, 0, size[1] - full.shape[2], 0, size[0] - full.shape[1])).permute(0, 3, 1, 2)


def _convolve(x: Tensor, w: Tensor, padding: Sizes, groups: int) -> Tensor:
    return derivative(geometry_of(x, w.shape, padding, groups), OUTPUT, channels_last(x), channels_last(w), None)


def geometry_of(x: Tensor, weight_shape: Sizes, padding: Sizes, groups: int) -> Geometry:
    return Geometry(tuple(x.shape), tuple(weight_shape), [1, 1], list(padding), [1, 1], groups)


def _in_slices(plain: Callable[..., Any]) -> Callable[..., Any]:
    """On a CPU, a few examples at a time: the full-size maps of all would be the peak of a step's memory."""
    by_example = [name in ("x", "y", "choices") for name in inspect.signature(plain).parameters]

    @functools.wraps(plain)
    def sliced(x: Tensor, *others: Any) -> Any:
        at_once = max(1, _PIXELS_AT_ONCE // x[0, 0].numel()) if x.is_cpu else len(x)
        if at_once >= len(x):
            return plain(x, *others)
        given = list(zip((x, *others), by_example, strict=True))
        starts = range(0, len(x), at_once)
        parts = [plain(*(each[start : start + at_once] if own else each for each, own in given)) for start in starts]
        if plain is correlate_chosen:
            return functools.reduce(torch.add, parts)
        return torch.cat(parts) if isinstance(parts[0], Tensor) else tuple(map(torch.cat, zip(*parts, strict=True)))

    return sliced


def _as_operator(plain: Callable[..., Any]) -> Any:
    """A trace keeps it whole."""
    torch.library.custom_op(f"flatshot::{plain.__name__}", _in_slices(plain), mutates_args=()).register_fake(plain)
    return getattr(torch.ops.flatshot, plain.__name__).default


OPERATORS = {
    plain: _as_operator(plain) for plain in (patch_products, convolve_and_pool, convolve_chosen, correlate_chosen)
}


def pooled_convolution(x: Tensor, w: Tensor, padding: Sizes) -> Tensor:
    """`max_pool2d(conv2d(x, w, padding=padding), 2)`, for an `x` that needs no gradient."""
    if torch.is_autocast_enabled(x.device.type):
        x, w = (tensor.to(torch.get_autocast_dtype(x.device.type)) for tensor in (x, w))
    pooled: Tensor = _Chosen.apply(x, w, None, list(padding))  # type: ignore[no-untyped-call]
    return pooled


class _Chosen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, choices: Tensor | None, padding: Sizes) -> Any:
        if choices is None:
            pooled, choices = OPERATORS[convolve_and_pool](x, w, padding, 1)
        else:
            pooled = OPERATORS[convolve_chosen](x, w, choices, padding, 1)
        ctx.save_for_backward(x, choices)
        ctx.window, ctx.padding = list(w.shape[2:]), padding
        return pooled

    @staticmethod
    def backward(ctx: Any, y: Tensor) -> tuple[Tensor | None, ...]:
        x, choices = ctx.saved_tensors
        return None, _Transposed.apply(x, y, choices, ctx.window, ctx.padding), None, None  # type: ignore[no-untyped-call]


class _Transposed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, choices: Tensor, window: Sizes, padding: Sizes) -> Any:
        ctx.save_for_backward(x, choices)
        ctx.padding = padding
        return OPERATORS[correlate_chosen](x, y, choices, window, padding, 1)

    @staticmethod
    def backward(ctx: Any, w: Tensor) -> tuple[Tensor | None, ...]:
        x, choices = ctx.saved_tensors
        return None, _Chosen.apply(x, w, choices, ctx.padding), None, None, None  # type: ignore[no-untyped-call]
