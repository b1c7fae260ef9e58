"""What is timed: a model, the size of its tasks, and its inner loop. Inputs are random."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import flatshot as fs

INNER_LR, ALPHA, DELTA = 0.01, 0.05, 0.01


@dataclass(frozen=True)
class Workload:
    title: str
    model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    tasks: int
    support: int
    queries: int
    ways: int | None
    inner_steps: int = 5

    @property
    def loss(self) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
        return F.cross_entropy if self.ways else F.mse_loss

    @property
    def is_small(self) -> bool:
        """Whether it is an MLP on vectors."""
        return len(self.shape) == 1

    def source(self) -> fs.datasets.Tasks:
        """What `fit` draws a small workload's episodes from: sine waves, or 100 classes of 100 examples."""
        if not self.ways:
            return fs.datasets.load("sinusoid", shots=self.support, queries=self.queries).train
        size = {"ways": self.ways, "shots": self.support // self.ways, "queries": self.queries // self.ways}
        return fs.datasets.from_arrays(torch.rand(10_000, *self.shape), torch.arange(10_000) % 100, **size).train

    def episodes(self) -> fs.Episodes:
        def examples(count: int) -> tuple[torch.Tensor, torch.Tensor]:
            x = torch.rand(self.tasks, count, *self.shape)
            return x, (torch.arange(count) % self.ways).repeat(self.tasks, 1) if self.ways else x.sin()

        return fs.Episodes(*examples(self.support), *examples(self.queries))


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.first_norm, self.second_norm = nn.BatchNorm2d(width), nn.BatchNorm2d(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(x + self.second_norm(self.second(F.relu(self.first_norm(self.first(x))))))


def residual_net() -> nn.Module:
    stages = [layer for _ in range(3) for layer in (nn.Conv2d(32, 32, 2, stride=2), ResidualBlock(32))]
    return nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), *stages, nn.Flatten(), nn.Linear(32 * 16, 5))


class HandwrittenConv4(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(channels, 48, 3, padding=1) for channels in (3, 48, 48, 48))
        self.norms, self.head = nn.ModuleList(nn.BatchNorm2d(48) for _ in range(4)), nn.Linear(48 * 4, 7)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = F.max_pool2d(F.relu(norm(conv(x))), 2)
        return self.head(x.flatten(1))


def transformer() -> nn.Module:
    layers = [nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Linear(8, 32), *layers, nn.Flatten(), nn.Linear(32 * 12, 5))


def conv4_workload(
    title: str, channels: int, size: int, ways: int, shots: int, queries: int, tasks: int, width: int = 64
):
    model = partial(fs.models.conv4, channels, size, ways, width=width)
    return Workload(title, model, (channels, size, size), tasks, ways * shots, ways * queries, ways)


WORKLOADS = {
    "omniglot": conv4_workload("Omniglot 20-way 1-shot", 1, 28, ways=20, shots=1, queries=5, tasks=16),
    "mini-1": conv4_workload("mini-ImageNet 5-way 1-shot", 3, 84, ways=5, shots=1, queries=15, tasks=4),
    "mini-5": conv4_workload("mini-ImageNet 5-way 5-shot", 3, 84, ways=5, shots=5, queries=15, tasks=4),
    "sinusoid": Workload("Sinusoid", fs.models.mlp, (1,), tasks=25, support=10, queries=10, ways=None, inner_steps=1),
    "table": Workload("A table, 20-32-32-3", partial(fs.models.mlp, 20, 3, width=32), (20,), 16, 15, 30, ways=3),
    "features": Workload("A linear head on 384 features", partial(nn.Linear, 384, 5), (384,), 8, 25, 25, ways=5),
    "odd-conv": conv4_workload(
        "Conv-4, 48 filters, 40×40, 7-way 2-shot", 3, 40, ways=7, shots=2, queries=3, tasks=3, width=48
    ),
    "handwritten": Workload(
        "The 48-filter Conv-4 in a hand-written forward", HandwrittenConv4, (3, 40, 40), 3, 14, 21, ways=7
    ),
    "residual": Workload("A residual net", residual_net, (3, 32, 32), tasks=4, support=5, queries=25, ways=5),
    "transformer": Workload("A small transformer", transformer, (12, 8), tasks=8, support=5, queries=25, ways=5),
}
