"""Runs convolution, batch norm, ReLU and max-pooling with as little work on the full-size map as possible."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flatshot.engine.kernels.convolution import conv2d
from flatshot.engine.kernels.norms import Moments, Statistics, channel_mean, per_channel, rescale
from flatshot.engine.stock import is_stock

# Above this the allocator returns memory to the system, and page faults then cost more than the convolution.
_SLICE_BYTES = 8 * 2**20


def run_sequential(layers: nn.Sequential, statistics: Statistics, x: Tensor) -> Tensor:
    """Stands in for `nn.Sequential.forward`, fusing each block that it finds."""
    remaining = list(layers)
    while remaining:
        if block := _as_block(remaining[:4], x):
            x, remaining = _run_block(*block, statistics, x), remaining[4:]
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


def _run_block(conv: nn.Conv2d, norm: nn.BatchNorm2d, pool: nn.MaxPool2d, statistics: Statistics, x: Tensor) -> Tensor:
    """Pooling commutes with ReLU, with a shift and with a positive scale, so all three run on the pooled map."""

    def convolve(images: Tensor, scale: Tensor) -> Tensor:
        weight = conv.weight * scale[:, None, None, None]
        return conv2d(images, weight, None, conv.stride, conv.padding, conv.dilation, conv.groups)

    # Measured statistics leave the convolution's bias out, since the mean would cancel it.
    moments = statistics.known(norm.running_mean, norm.running_var)
    if moments is not None and statistics.uses_stored(norm.running_mean) and conv.bias is not None:
        moments = moments._replace(mean=moments.mean - conv.bias)
    if moments is None and _has_small_patches(conv, x):
        moments = statistics.keep(_moments_from_patches(conv, statistics, x))

    if moments is not None:
        scale, shift = moments.affine(norm.weight, norm.bias, norm.eps)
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


def _moments_from_patches(conv: nn.Conv2d, statistics: Statistics, x: Tensor) -> Moments:
    """A convolution is linear in its input patches: their mean μ and covariance Σ give its own, wᵀμ and wᵀΣw."""
    (height, width), (top, left) = conv.kernel_size, map(int, conv.padding)
    with torch.autocast(x.device.type, enabled=False):
        padded = F.pad(x.to(conv.weight.dtype), (left, left, top, top))
        patches = padded.unfold(2, height, 1).unfold(3, width, 1).permute(0, 1, 4, 5, 2, 3).flatten(4).flatten(1, 3)
        shares = statistics.shares(patches)
        mean = channel_mean(patches, shares)
        centred = patches - mean[:, None]
        covariance = (centred @ centred.mT * shares).sum(0)
        filters = conv.weight.flatten(1)
        return Moments(filters @ mean, (filters @ covariance * filters).sum(1).clamp(min=0))


def _slices(x: Tensor, conv: nn.Conv2d) -> tuple[Tensor, ...]:
    if x.device.type != "cpu":
        return (x,)
    map_bytes = x[0, 0].numel() * conv.out_channels * x.element_size()
    return torch.split(x, max(1, _SLICE_BYTES // map_bytes))
