"""Runs convolution, batch norm, ReLU and max-pooling with as little work on the full-size map as possible."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flatshot.engine.kernels import first_block
from flatshot.engine.kernels.convolution import conv2d
from flatshot.engine.kernels.norms import Moments, Statistics, per_channel, rescale
from flatshot.engine.stock import is_stock

# Above this the allocator returns memory to the system, and page faults then cost more than the convolution.
_SLICE_BYTES = 8 * 2**20


def run_sequential(layers: nn.Sequential, statistics: Statistics, folded: bool, x: Tensor) -> Tensor:
    """Stands in for `nn.Sequential.forward`, fusing each block that it finds.

    If `folded`, a first block is left in the operators of `first_block`, for which kernels can be chosen.
    """
    remaining = list(layers)
    while remaining:
        if block := _as_block(remaining[:4], x):
            x, remaining = _run_block(*block, statistics, folded, x), remaining[4:]
        else:
            x = remaining.pop(0)(x)
    return x


def _as_block(layers: list[nn.Module], x: Tensor) -> tuple[nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d] | None:
    match layers:
        case [nn.Conv2d() as conv, nn.BatchNorm2d() as norm, nn.ReLU(), nn.MaxPool2d() as pool] | [
            nn.Conv2d() as conv,
            nn.BatchNorm2d() as norm,
            nn.MaxPool2d() as pool,
            nn.ReLU(),
        ]:
            stock = all(map(is_stock, layers)) and x.ndim == 4 and not pool.return_indices
            if stock and conv.padding_mode == "zeros" and not isinstance(conv.padding, str):
                return conv, norm, pool
    return None


def _run_block(
    conv: nn.Conv2d, norm: nn.BatchNorm2d, pool: nn.MaxPool2d, statistics: Statistics, folded: bool, x: Tensor
) -> Tensor:
    """Pooling commutes with ReLU, with a shift and with a positive scale, so all three run on the pooled map."""

    def scaled(scale: Tensor) -> Tensor:
        return conv.weight * scale[:, None, None, None]

    def convolve(images: Tensor, scale: Tensor) -> Tensor:
        return conv2d(images, scaled(scale), None, conv.stride, conv.padding, conv.dilation, conv.groups)

    # Measured statistics leave the convolution's bias out, since the mean would cancel it.
    moments = statistics.known(norm.running_mean, norm.running_var)
    if moments is not None and statistics.uses_stored(norm.running_mean) and conv.bias is not None:
        moments = moments._replace(mean=moments.mean - conv.bias)
    if moments is None and _has_small_patches(conv, x):
        moments = statistics.keep(_moments_from_patches(conv, statistics, folded, x))

    if moments is not None:
        scale, shift = moments.affine(norm.weight, norm.bias, norm.eps)
        if folded and _has_small_patches(conv, x) and _halves(pool):
            x = first_block.pooled_convolution(x, scaled(scale), list(map(int, conv.padding)))
        else:
            pooled = [pool(convolve(images, scale)) for images in _slices(x, conv)]
            x = torch.cat(pooled) if len(pooled) > 1 else pooled[0]
        return F.relu(x + per_channel(shift.to(x.dtype), x))

    sign = conv.weight.new_ones(conv.out_channels)
    if norm.affine:
        sign = torch.where(norm.weight < 0, -sign, sign)
    x = convolve(x, sign)
    mean, variance = statistics.measure(x.to(conv.weight.dtype))
    scale, shift = statistics.keep(Moments(mean * sign, variance)).affine(norm.weight, norm.bias, norm.eps)
    return F.relu(rescale(pool(x), scale * sign, shift)).to(x.dtype)


def _has_small_patches(conv: nn.Conv2d, x: Tensor) -> bool:
    simple = conv.groups == 1 and conv.dilation == conv.stride == (1, 1) and not x.requires_grad
    return simple and conv.weight[0].numel() <= conv.out_channels


def _halves(pool: nn.MaxPool2d) -> bool:
    return (pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode) == (2, 2, 0, 1, False)


def _moments_from_patches(conv: nn.Conv2d, statistics: Statistics, folded: bool, x: Tensor) -> Moments:
    """A convolution is linear in its input patches: their mean μ and covariance Σ give its own, wᵀμ and wᵀΣw."""
    window, padding = list(conv.kernel_size), list(map(int, conv.padding))
    pixels = math.prod(first_block.geometry_of(x, conv.weight.shape, padding, 1).output_size)
    patch_products = first_block.OPERATORS[first_block.patch_products] if folded else first_block.patch_products
    with torch.autocast(x.device.type, enabled=False):
        x = x.to(conv.weight.dtype)
        centres = x.mean((0, 2, 3))  # Products about these lose nothing to cancellation.
        sums, products = patch_products(x, centres, window, padding, 1)
        shares = statistics.shares(sums, count=len(x) * pixels)
        offset = (sums * shares).sum((0, 1))
        covariance = (products[:, 0] * shares).sum(0) - offset[:, None] * offset
        mean, filters = offset + centres[:, None].expand(-1, math.prod(window)).flatten(), conv.weight.flatten(1)
        # An edge filter's variance is a small difference of large terms, which a TensorFloat-32 product would lose.
        variance = ((filters[:, None] * covariance).sum(2) * filters).sum(1)
        return Moments((filters * mean).sum(1), variance.clamp(min=0))


def _slices(x: Tensor, conv: nn.Conv2d) -> tuple[Tensor, ...]:
    if x.device.type != "cpu":
        return (x,)
    map_bytes = x[0, 0].numel() * conv.out_channels * x.element_size()
    return torch.split(x, max(1, _SLICE_BYTES // map_bytes))
