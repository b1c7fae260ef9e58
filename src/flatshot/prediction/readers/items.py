"""A user's inputs, once they have been found and checked."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flatshot.core.episodes import map_tensors
from flatshot.core.errors import FlatshotError

_BATCH = 64


@dataclass(frozen=True)
class Items:
    """Inputs that have been found and checked. Images are not yet decoded."""

    values: Any
    """A list of images or texts, or nested tensors."""
    names: Sequence[str]
    targets: Sequence[Any] | None = None
    groups: Sequence[str] | None = None

    def __len__(self) -> int:
        return len(self.names)

    def labelled(self, y: Iterable[Any]) -> "Items":
        targets = y.tolist() if hasattr(y, "tolist") else list(y)
        if len(targets) != len(self):
            raise FlatshotError(f"there are {len(self)} examples and {len(targets)} targets; each needs one")
        return replace(self, targets=targets)

    def take(self, places: Sequence[int]) -> "Items":
        def some(values: Sequence[Any] | None) -> Any:
            return None if values is None else [values[place] for place in places]

        values = some(self.values) if isinstance(self.values, list) else map_tensors(lambda x: x[places], self.values)
        return Items(values, some(self.names), some(self.targets), some(self.groups))

    def batches(self) -> Iterator["Items"]:
        return (self.take(list(range(first, min(first + _BATCH, len(self))))) for first in range(0, len(self), _BATCH))
