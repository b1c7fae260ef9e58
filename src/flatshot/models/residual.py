"""ResNet-12, the usual larger network of few-shot image classification."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from flatshot.core.errors import require_count
from flatshot.models.blueprints import CoLearner, built_in
from flatshot.models.convolutional import block

_SLOPE = 0.1


def _normed_convolution(channels: int, width: int, kernel: int) -> list[nn.Module]:
    return [nn.Conv2d(channels, width, kernel, padding=kernel // 2, bias=False), nn.BatchNorm2d(width)]


class ResidualBlock(nn.Module):
    """Three 3×3 convolutions beside a 1×1 shortcut."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_normed_convolution(channels, width, 3),
            nn.LeakyReLU(_SLOPE),
            *_normed_convolution(width, width, 3),
            nn.LeakyReLU(_SLOPE),
            *_normed_convolution(width, width, 3),
        )
        self.shortcut = nn.Sequential(*_normed_convolution(channels, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.leaky_relu(self.body(x) + self.shortcut(x), _SLOPE)


def _co_learner(model: Any) -> CoLearner:
    """Two blocks as wide as the first stage and a linear layer, on the last stage's output before it is pooled."""
    channels, width = model.head.in_features, model.block1.shortcut[0].out_channels
    layers = block(channels, width, pool=False), block(width, width, pool=isinstance(model.pool4, nn.MaxPool2d))
    head = nn.Linear(width, model.head.out_features)
    return CoLearner(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head), reads="pool4")


@built_in(_co_learner)
def resnet12(channels: int = 3, size: int | Sequence[int] = 84, ways: int = 5, *, width: int = 64) -> nn.Sequential:
    """ResNet-12: four residual blocks, a global mean and a linear head.

    Each block ends in 2×2 max-pooling while there is room. From
    [Oreshkin et al., 2018](https://arxiv.org/abs/1805.10123).

    Args:
        channels: Of the images, which come as `[examples, channels, height, width]`.
        size: Their side, or `(height, width)`.
        ways: The number of outputs, one for each class of an episode.
        width: The filters of the first block. The others have 2, 4 and 8 times as many.

    Examples:
        >>> import torch
        >>> import flatshot as fs
        >>> model = fs.models.resnet12(size=32, ways=5, width=4)
        >>> model(torch.rand(10, 3, 32, 32)).shape
        torch.Size([10, 5])
    """
    side = min(size) if isinstance(size, Sequence) else size
    for name, value in {"channels": channels, "size": side, "ways": ways, "width": width}.items():
        require_count(name, value)
    widths = [channels, width, 2 * width, 4 * width, 8 * width]
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number in (1, 2, 3, 4):
        layers[f"block{number}"] = ResidualBlock(widths[number - 1], widths[number])
        layers[f"pool{number}"] = nn.MaxPool2d(2) if side >> number else nn.Identity()
    layers.update(mean=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), head=nn.Linear(widths[-1], ways))
    return nn.Sequential(layers)
