"""Lists of uneven length, such as each group's rows, worked on all at once."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Ragged(NamedTuple):
    """The lists end to end. None is empty."""

    values: Tensor
    starts: Tensor
    sizes: Tensor

    @classmethod
    def of(cls, lists: Iterable[Tensor]) -> "Ragged":
        lists = list(lists)
        return cls.sized(torch.cat(lists), torch.from_numpy(np.array(list(map(Tensor.numel, lists)))))

    @classmethod
    def sized(cls, values: Tensor, sizes: Tensor) -> "Ragged":
        return cls(values, sizes.cumsum(0) - sizes, sizes)

    def pick(self, lists: Tensor, places: Tensor) -> Tensor:
        return self.values[self.starts[lists, None] + places]

    def owners(self) -> Tensor:
        """The list that each value is in."""
        return torch.repeat_interleave(self.sizes)

    def looked_up(self, table: Tensor) -> "Ragged":
        return self._replace(values=table.index_select(0, self.values))

    def varies(self) -> Tensor:
        """Whether each list has two different values."""
        values, starts = self.values.numpy(), self.starts.numpy()
        return torch.from_numpy(np.maximum.reduceat(values, starts) > np.minimum.reduceat(values, starts))

    def sorted_by(self, keys: Tensor) -> "Ragged":
        """Each list in the order of `keys[value]`. Equal ones stay in theirs."""
        ranks = np.unique(self.looked_up(keys).values.numpy(), return_inverse=True)[1]
        order = stable_order(ranks)
        order = order[stable_order(self.owners().numpy()[order])]
        return self._replace(values=torch.from_numpy(self.values.numpy()[order]))

    def centred(self) -> Tensor:
        """Each value less the mean of its list. Lists of one size are taken together."""
        centred = torch.empty_like(self.values)
        for size in self.sizes.unique().tolist():
            places = self.starts[self.sizes == size, None] + torch.arange(size)
            centred[places] = (lists := self.values[places]) - lists.mean(1, keepdim=True)
        return centred


def stable_order(codes: NDArray[Any]) -> NDArray[Any]:
    """A stable `argsort` of numbers below 2³¹, several times as fast."""
    order: NDArray[Any] = np.sort(codes.astype(np.int64) << 32 | np.arange(len(codes))) & 2**32 - 1
    return order
