"""Meta-Curvature: a learned linear map of each tensor's gradient."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from flatshot.methods.loop import InnerLoop
from flatshot.methods.parts import Count, Setup
from flatshot.methods.rates import Rates
from flatshot.methods.registry import register


@dataclass(frozen=True)
class Curvature(Rates):
    """w − β · G ×₁ Mₒ ×₂ Mᵢ ×₃ M_f, for each tensor's direction G as `[outputs, inputs, filter]`.

    From [Park and Oliva, 2019](https://arxiv.org/abs/1902.03356). The matrices start as the identity. A vector, such as
    a bias, gets a diagonal one. A head with another number of classes gets the mean of Mₒ's diagonal.

    Args:
        largest_matrix: A longer axis, such as an embedding's rows, gets a diagonal matrix too.
    """

    largest_matrix: Count = 1024
    resizes: ClassVar[bool] = True

    def build(self, setup: Setup) -> nn.Module:
        def identity(size: int, shape: tuple[int, ...]) -> Tensor:
            return torch.eye(size) if len(shape) > 1 and size <= self.largest_matrix else torch.ones(size)

        return nn.ModuleList(
            nn.ParameterList(identity(size, shape) for size in _axes(shape)) for shape in setup.shapes.values()
        )

    def descend(self, loop: InnerLoop, weights: Tensor, direction: Tensor, step: int) -> Tensor:
        mapped = {}
        for (name, tensor), matrices in zip(loop.named(direction).items(), self.learned, strict=True):
            tensor = tensor.reshape(len(tensor), *_axes(tensor.shape[1:]))
            for matrix in matrices:  # Each axis goes to the end in turn, so they all come back in order.
                tensor = _times(tensor.movedim(1, -1), matrix)
            mapped[name] = tensor
        return weights - loop.inner_lr * loop.flat(mapped)


def _axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:2], math.prod(shape[2:])) if len(shape) > 2 else tuple(shape) or (1,)


def _times(rows: Tensor, matrix: Tensor) -> Tensor:
    if len(matrix) != rows.shape[-1]:
        return rows * (matrix if matrix.ndim == 1 else matrix.diagonal()).mean()
    return rows * matrix if matrix.ndim == 1 else rows @ matrix.T


register("meta-curvature", "Learns a map of each tensor's gradient", "Park and Oliva, 2019", rates=Curvature())
