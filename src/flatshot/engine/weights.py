"""Weights as flat vectors, so that a method is a few lines of tensor arithmetic."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """The order and shapes of named tensors in a flat vector."""

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], names: Iterable[str]) -> "Layout":
        names = tuple(names)
        return cls(names, tuple(tuple(tensors[name].shape) for name in names))

    def __add__(self, other: "Layout") -> "Layout":
        return Layout(self.names + other.names, self.shapes + other.shapes)

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @cached_property
    def size(self) -> int:
        return sum(self.sizes)

    def flatten(self, tensors: Mapping[str, Tensor], *leading: int) -> Tensor:
        """One vector, or one for each index of the `leading` dimensions."""
        if not self.names:
            return next(iter(tensors.values())).new_empty(*leading, 0)
        return torch.cat([tensors[name].reshape(*leading, -1) for name in self.names], dim=-1)

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of the named tensors, keeping any leading dimensions."""
        pieces = flat.split(self.sizes, dim=-1) if self.names else ()
        return {
            name: piece.reshape((*flat.shape[:-1], *shape))
            for name, shape, piece in zip(self.names, self.shapes, pieces, strict=True)
        }


class Partition(NamedTuple):
    """Which parameters `Weights` holds. The module's other parameters and its buffers are constants."""

    adapted: Layout
    shared: Layout


class Weights(NamedTuple):
    adapted: Tensor
    """`[tasks, P]`: a row for each task."""
    shared: Tensor
    """`[R]`: meta-learned, but not adapted. `[tasks, R]` if the tasks belong to different learners."""
