"""Computes a convolution's batch norm, and the max-pool of that, with as little work on the full-size map as possible.

Pooling commutes with a shift and with a positive scale, so both can run on the pooled map. The norm's scale, or else
its sign, goes into the convolution's weights.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flatshot.engine.kernels import first_block
from flatshot.engine.kernels.convolution import Geometry, conv2d
from flatshot.engine.kernels.deferring import DeferringConvolution
from flatshot.engine.kernels.norms import Moments, Statistics, at_least_float32, per_channel, rescale

# Above this the allocator returns memory to the system, and page faults then cost more than the convolution.
_SLICE_BYTES = 8 * 2**20
# A smaller map is computed sooner than it is put off.
_LEAST_VALUES_DEFERRED = 2**16
_COVARIANCES_ALWAYS_CHEAP = 32**2


class Pool(NamedTuple):
    window: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    rounds_up: bool

    def __call__(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, *self)

    @property
    def halves(self) -> bool:
        return self == ([2, 2], [2, 2], [0, 0], [1, 1], False)


Pooled = Callable[[Pool], Tensor]
"""Gives any max-pool of one map."""


class Convolution:
    """One call of `conv2d`."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> None:
        self.x, self.weight, self.bias, self.geometry = x, weight, bias, geometry
        self.shape = len(x), len(weight), *geometry.output_size
        self.unbiased = self.when_read(weight)
        self.output = self.unbiased if bias is None else _shifted(self.unbiased, bias)

    def when_read(self, weight: Tensor) -> Tensor:
        with DeferringConvolution(self.shape) if math.prod(self.shape) >= _LEAST_VALUES_DEFERRED else nullcontext():
            return conv2d(self.x, weight, self.geometry)

    def weight_times(self, factors: Tensor) -> Tensor:
        return (self.weight * factors[:, None, None, None]).to(self.weight.dtype)

    @property
    def pixels(self) -> int:
        """Of all examples."""
        return self.shape[0] * math.prod(self.shape[2:])

    @property
    def patch_size(self) -> int:
        return math.prod(self.weight.shape[1:])

    @property
    def has_small_patches(self) -> bool:
        """As a first block has, whose input needs no gradient."""
        geometry, size = self.geometry, self.patch_size
        is_simple = geometry.groups == 1 and geometry.dilation == geometry.stride == [1, 1]
        is_small = size <= len(self.weight) and size**2 <= max(self.pixels, _COVARIANCES_ALWAYS_CHEAP)
        return is_simple and is_small and not self.x.requires_grad

    @property
    def has_few_weights(self) -> bool:
        """Whether scaling them is less work than scaling the map."""
        return self.has_small_patches or self.patch_size <= self.pixels


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float


def normalise(
    conv: Convolution, norm: Norm, given: Moments | None, statistics: Statistics, folded: bool
) -> tuple[Tensor, Pooled]:
    """The normalised map, and its pools. Unless its moments are `given`, `statistics` measures and keeps them.

    If `folded`, a first block is left in the operators of `first_block`, for which kernels can be chosen.
    """

    def kept(unbiased: Moments) -> Moments:
        statistics.keep(unbiased if conv.bias is None else unbiased._replace(mean=unbiased.mean + conv.bias))
        return unbiased

    if given is not None:
        moments = given if conv.bias is None else given._replace(mean=given.mean - conv.bias)
    elif conv.has_small_patches:
        moments = kept(_moments_from_patches(conv, statistics, folded))
    elif conv.has_few_weights and norm.weight is not None:
        sign = _sign(norm.weight)
        signed = conv2d(conv.x, conv.weight_times(sign), conv.geometry)
        moments = statistics.measure(at_least_float32(signed))
        kept(moments._replace(mean=moments.mean * sign))
        scale, shift = moments.affine(norm.weight * sign, norm.bias, norm.eps)
        return _rescaled(signed, scale, shift), lambda pool: _rescaled(pool(signed), scale, shift)
    else:
        return _on_the_map(conv.unbiased, *kept(statistics.measure(at_least_float32(conv.unbiased))).affine(*norm))
    scale, shift = moments.affine(*norm)
    if not conv.has_few_weights:
        return _on_the_map(conv.unbiased, scale, shift)
    return _in_the_weights(conv, scale, shift, folded)


def _on_the_map(x: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, Pooled]:
    def pooled(pool: Pool) -> Tensor:
        sign = _sign(scale)
        return _rescaled(pool(x * per_channel(sign.to(x.dtype), x)), scale * sign, shift)

    return _rescaled(x, scale, shift), pooled


def _in_the_weights(conv: Convolution, scale: Tensor, shift: Tensor, folded: bool) -> tuple[Tensor, Pooled]:
    weight = conv.weight_times(scale)
    scaled = conv.when_read(weight)

    def pooled(pool: Pool) -> Tensor:
        if folded and conv.has_small_patches and pool.halves:
            return first_block.pooled_convolution(conv.x, weight, conv.geometry.padding)
        at_once = max(1, _SLICE_BYTES // (math.prod(conv.shape[1:]) * conv.x.element_size()))
        if conv.x.is_cpu and len(conv.x) > at_once:
            return torch.cat([pool(conv2d(images, weight, conv.geometry)) for images in torch.split(conv.x, at_once)])
        return pool(scaled)

    return _shifted(scaled, shift), lambda pool: _shifted(pooled(pool), shift)


def _sign(values: Tensor) -> Tensor:
    """Never zero, so that it can be undone."""
    return torch.ones_like(values).copysign(values.detach())


def _shifted(x: Tensor, shift: Tensor) -> Tensor:
    return x + per_channel(shift.to(x.dtype), x)


def _rescaled(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return rescale(x, scale, shift).to(x.dtype)


def _moments_from_patches(conv: Convolution, statistics: Statistics, folded: bool) -> Moments:
    """A convolution is linear in its input patches: their mean μ and covariance Σ give its own, wᵀμ and wᵀΣw."""
    window, filters = list(conv.weight.shape[2:]), at_least_float32(conv.weight).flatten(1)
    patch_products = first_block.OPERATORS[first_block.patch_products] if folded else first_block.patch_products
    with torch.autocast(conv.x.device.type, enabled=False):
        x = conv.x.to(filters.dtype)
        centres = x.mean((0, 2, 3))  # Products about these lose nothing to cancellation.
        sums, products = patch_products(x, centres, window, conv.geometry.padding, 1)
        shares = statistics.shares(sums, count=conv.pixels)
        offset = (sums * shares).sum((0, 1))
        covariance = (products[:, 0] * shares).sum(0) - offset[:, None] * offset
        mean = offset + centres[:, None].expand(-1, math.prod(window)).flatten()
        # An edge filter's variance is a small difference of large terms, which a TensorFloat-32 product would lose.
        variance = ((filters[:, None] * covariance).sum(2) * filters).sum(1)
        return Moments((filters * mean).sum(1), variance.clamp(min=0))
