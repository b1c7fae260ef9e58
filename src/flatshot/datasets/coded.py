"""A long sequence of few different values, which are each worked on once."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
_Value = TypeVar("_Value", bound=Hashable)
_Other = TypeVar("_Other", bound=Hashable)


@dataclass(frozen=True, eq=False)
class Coded(Sequence[_Value], Generic[_Value]):
    values: list[_Value]
    """In the order in which they first appear."""
    codes: Array
    """Each row's place in `values`."""

    @staticmethod
    def of(items: Iterable[_Other]) -> "Coded[_Other]":
        places: dict[_Other, int] = {}
        codes = np.array([places.setdefault(item, len(places)) for item in items], np.intp)
        return Coded(list(places), codes)

    def map(self, function: Callable[[_Value], _Other]) -> "Coded[_Other]":
        mapped = Coded.of(map(function, self.values))
        return Coded(mapped.values, self.codes if len(mapped.values) == len(self.values) else mapped.codes[self.codes])

    def spread(self, function: Callable[[_Value], object], dtype: type) -> Array:
        """`function` of each row's value."""
        spread: Array = np.fromiter(map(function, self.values), dtype, len(self.values))[self.codes]
        return spread

    def take(self, rows: Array) -> "Coded[_Value]":
        codes = self.codes[rows]
        firsts = first_rows(codes, len(self.values))
        present = firsts.argsort()[: np.count_nonzero(firsts < len(codes))]
        places = np.empty(len(self.values), np.intp)
        places[present] = np.arange(len(present))
        return Coded([self.values[code] for code in present.tolist()], places[codes])

    def counts(self) -> dict[_Value, int]:
        return dict(zip(self.values, np.bincount(self.codes).tolist(), strict=True))

    def tolist(self) -> list[_Value]:
        items: list[_Value] = np.fromiter(self.values, object, len(self.values))[self.codes].tolist()
        return items

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, row: Any) -> Any:
        return self.values[self.codes[row]]

    def __iter__(self) -> Iterator[_Value]:
        return iter(self.tolist())

    def first_row(self, value: _Value) -> int:
        return int((self.codes == self.values.index(value)).argmax())


def first_rows(codes: Array, count: int) -> Array:
    """Where each of `count` codes first appears, or the number of rows if it does not."""
    firsts = np.full(count, len(codes))
    np.minimum.at(firsts, codes, np.arange(len(codes)))
    return firsts
