"""What is meta-learned on top of ready features: a backbone's, a text's or a table's."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flatshot.core.errors import require_count
from flatshot.models.blueprints import built_in
from flatshot.models.dense import mlp

_FIRST_LENGTH = 3.0


class Reweighting(nn.Module):
    """A gain for each feature and a low-rank correction, at a learned length. At first it keeps every direction."""

    def __init__(self, size: int, rank: int) -> None:
        super().__init__()
        self.gain, self.length = nn.Parameter(torch.ones(size)), nn.Parameter(torch.tensor([_FIRST_LENGTH]))
        self.down, self.up = nn.Linear(size, rank, bias=False), nn.Linear(rank, size, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        x = F.normalize(x, dim=-1)
        return self.length * F.normalize(self.gain * x + self.up(self.down(x)), dim=-1)


@built_in()
def adapter(inputs: int, outputs: int, *, width: int = 32) -> nn.Sequential:
    """A learned reweighting of ready features, and a linear head.

    At first it keeps every direction, so training starts from the features' own quality.

    Args:
        inputs: The number of features, which come as `[examples, inputs]`.
        outputs: The number of classes, or of values to predict.
        width: The rank of the correction that is added to the reweighted features.

    Examples:
        >>> import torch
        >>> import flatshot as fs
        >>> fs.backbones.adapter(inputs=384, outputs=5)(torch.rand(10, 384)).shape
        torch.Size([10, 5])
    """
    for name, value in {"inputs": inputs, "outputs": outputs, "width": width}.items():
        require_count(name, value)
    head = nn.Linear(inputs, outputs)
    nn.init.zeros_(head.weight)
    return nn.Sequential(OrderedDict(reweighting=Reweighting(inputs, width), head=head))


def with_adapter(tail: nn.Module, inputs: int, outputs: int, width: int) -> nn.Sequential:
    """A backbone's `tail`, set free to learn, and an `adapter` after it."""
    layers = dict(adapter(inputs, outputs, width=width).named_children())
    return nn.Sequential(OrderedDict(tail=tail.requires_grad_(), **layers))


class Anchored(nn.Module):
    """From `[examples, 2, features]`, an input beside an anchor, to the change in value between the two."""

    def __init__(self, body: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.body, self.head = body, head

    def forward(self, pairs: Tensor) -> Tensor:
        here, there = self.body(pairs).unbind(1)
        change: Tensor = self.head(here - there)
        return change


@built_in()
def anchored_mlp(inputs: int, outputs: int = 1, *, width: int = 40) -> Anchored:
    """An `mlp` for a table's values. It predicts changes, so it gains nothing by memorising a group's level.

    Args:
        inputs: The number of features. Each input comes beside its anchor's, as `[examples, 2, inputs]`.
        outputs: The number of values to predict.
        width: The units of each of the two hidden layers.

    Examples:
        >>> import torch
        >>> import flatshot as fs
        >>> fs.backbones.anchored_mlp(inputs=7)(torch.rand(10, 2, 7)).shape
        torch.Size([10, 1])
    """
    *body, head = mlp(inputs, outputs, width=width)
    return Anchored(nn.Sequential(*body), head)
