"""Conv-4, the standard network of few-shot image classification."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from flatshot.core.errors import require_count, require_rate
from flatshot.models.blueprints import CoLearner, built_in


def block(channels: int, width: int, *, pool: bool) -> nn.Sequential:
    layers = OrderedDict(conv=nn.Conv2d(channels, width, 3, padding=1), norm=nn.BatchNorm2d(width), relu=nn.ReLU())
    return nn.Sequential(layers | ({"pool": nn.MaxPool2d(2)} if pool else {}))


class OnSphere(nn.Module):
    """Gives every feature vector the length `radius`, so that distances between them depend only on their cosines."""

    def __init__(self, radius: float) -> None:
        super().__init__()
        require_rate("radius", radius)
        self.radius = radius

    def forward(self, features: Tensor) -> Tensor:
        return self.radius * features * (features.square().sum(1, keepdim=True) + 1e-6).rsqrt()


def _co_learner(model: Any) -> CoLearner:
    """Two more blocks and a linear layer, on the last block's output before it is pooled."""
    width, head = model.block4.conv.out_channels, model.head
    blocks = block(width, width, pool=False), block(width, width, pool=isinstance(model.pool, nn.MaxPool2d))
    return CoLearner(nn.Sequential(*blocks, nn.Flatten(), nn.Linear(head.in_features, head.out_features)), reads="pool")


@built_in(_co_learner)
def conv4(
    channels: int = 3,
    size: int | Sequence[int] = 84,
    ways: int = 5,
    *,
    width: int = 64,
    extra_blocks: int = 0,
    radius: float = 0.0,
) -> nn.Sequential:
    """Conv-4: four blocks of 3×3 convolution, batch norm, ReLU and 2×2 max-pooling, then a linear head.

    Small images are pooled only while there is room. From [Vinyals et al., 2016](https://arxiv.org/abs/1606.04080).

    Args:
        channels: Of the images, which come as `[examples, channels, height, width]`.
        size: Their side, or `(height, width)`.
        ways: The number of outputs, one for each class of an episode.
        width: The filters of each convolution.
        extra_blocks: Unpooled blocks before the head. Three give the CML paper's More-MAML.
        radius: If above 0, the head reads features scaled to this length.

    Examples:
        >>> import torch
        >>> import flatshot as fs
        >>> model = fs.models.conv4(channels=1, size=28, ways=5, width=8)
        >>> model(torch.rand(10, 1, 28, 28)).shape
        torch.Size([10, 5])
    """
    rows, columns = size if isinstance(size, Sequence) else (size, size)
    for name, value in {"channels": channels, "size": min(rows, columns), "ways": ways, "width": width}.items():
        require_count(name, value)
    pools = min(4, int(min(rows, columns)).bit_length() - 1)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number in (1, 2, 3, 4):
        layers[f"block{number}"] = block(channels if number == 1 else width, width, pool=number <= min(pools, 3))
    layers["pool"] = nn.MaxPool2d(2) if pools == 4 else nn.Identity()
    for number in range(5, 5 + extra_blocks):
        layers[f"block{number}"] = block(width, width, pool=False)
    layers["flatten"] = nn.Flatten()
    if radius:
        layers["sphere"] = OnSphere(radius)
    layers["head"] = nn.Linear(width * (rows >> pools) * (columns >> pools), ways)
    return nn.Sequential(layers)
