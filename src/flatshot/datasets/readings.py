"""How a column is spelled. A reading is fitted to the training table, and from then on reads each cell by itself."""

import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from flatshot.datasets.cells import (
    YEAR_LAST,
    Cell,
    as_name,
    as_retyped,
    days_by_order,
    filled,
    folded,
    is_gap,
    looks_like_date,
    number_by_mark,
)
from flatshot.datasets.table_files import Table

_HEADROOM = 10
"""A number with a thousands mark is believed up to this many times the largest in training."""
_SPREADSHEET_DAYS = (10_000, 80_000)
"""From 1927 to 2119. A spreadsheet writes such a count for a date that has lost its format."""
_ISO_ADVICE = "write dates as 2024-01-31"


class _Unreadable(Exception):
    """What is wrong with a cell, and how to put it right."""


class Quantities(ABC):
    def read(self, table: Table, column: str, advice: str = "") -> Tensor:
        """Float64, with NaN for a gap."""
        values = {}
        for cell in filled(table.columns[column]):
            try:
                values[cell] = self.value(cell, table.delimiter)
            except _Unreadable as problem:
                raise table.refuse(column, cell, f"{problem}{advice}") from None
        return torch.tensor([values.get(cell, math.nan) for cell in table.columns[column]], dtype=torch.float64)

    @abstractmethod
    def value(self, cell: Cell, delimiter: str | None) -> float: ...


@dataclass(frozen=True)
class Numbers(Quantities):
    """The fields settle cells like `4.500` and `4,500`, which are the only numbers that can be read two ways."""

    mark: str | None = None
    """The decimal mark, if the training table showed one."""
    delimiter: str | None = None
    """The training file's."""
    largest: float | None = None

    @classmethod
    def fit(cls, table: Table, column: str, rows: Tensor | None, advice: str) -> Self:
        """The mark is the one that the column's other numbers use, or else the table's."""
        shown = table.decimal_marks[column], set[str]().union(*table.decimal_marks.values())
        mark = next((min(marks) for marks in shown if len(marks) == 1), None)
        by_mark = {cell: number_by_mark(cell) for cell in filled(table.columns[column])}
        doubtful = {cell: values for cell, values in by_mark.items() if len(set(values.values())) > 1}
        if doubtful and mark is None:
            for cell, values in doubtful.items():
                if "," in str(cell) or table.delimiter == ";":
                    raise table.refuse(column, cell, _either_mark(*sorted(values.values(), key=abs)))
            mark = "."
        sizes = cls(mark, table.delimiter).read(table, column, advice).nan_to_num().abs()
        # The training table itself must stay readable, whatever its held-out rows hold.
        as_read = [abs(values[mark or "."]) for values in doubtful.values()]
        return cls(mark, table.delimiter, max([float((sizes if rows is None else sizes[rows]).max()), *as_read]))

    def value(self, cell: Cell, delimiter: str | None) -> float:
        values = set((by_mark := number_by_mark(cell)).values())
        if not values or not all(map(math.isfinite, values)):
            raise _Unreadable("is not a finite number; correct or empty the cell")
        if len(values) == 1:
            return values.pop()
        small, large = sorted(values, key=abs)
        if (value := self._settle(by_mark, small, large, delimiter)) is None:
            raise _Unreadable(_either_mark(small, large))
        return value

    def _settle(self, by_mark: dict[str, float], small: float, large: float, delimiter: str | None) -> float | None:
        customary = by_mark["," if delimiter == ";" else "."]
        is_too_large = self.largest is not None and abs(large) > _HEADROOM * self.largest
        if self.mark is None:
            if customary == large:
                return large if abs(large) <= (self.largest or 0) else None
            # Text in a frame has no delimiter to hint at its language.
            return small if delimiter or is_too_large or self.largest is None else None
        fitted = by_mark[self.mark]
        if delimiter in (None, self.delimiter) or customary == fitted:
            return None if fitted == large and is_too_large else fitted
        # This file's custom is not the training file's, so only the column's size can decide.
        return small if is_too_large else None


def _either_mark(small: float, large: float) -> str:
    return f"could have a decimal or a thousands mark; write it as {large:.0f} or {small:.4f}"


@dataclass(frozen=True)
class Dates(Quantities):
    """As days since 1899-12-30, which is how spreadsheets count."""

    order: str | None = None
    """Such as `d/m` or `m-d`, if the training table's dates end in their year and showed it."""

    @classmethod
    def fit(cls, table: Table, column: str) -> Self:
        found = [parts for cell in filled(table.columns[column]) if (parts := YEAR_LAST.fullmatch(str(cell)))]
        short = [parts for parts in found if len(parts[4]) == 2]
        firsts, years = ({int(parts[place]) for parts in short} for place in (1, 4))
        if len(firsts) < len(years) > 2 and years <= set(range(1, 32)):
            raise table.refuse(column, short[0].string, f"could have the year first or last; {_ISO_ADVICE}")
        if years & set(range(50, 69)) and max(years) > 68:
            latest = max(short, key=lambda parts: (int(parts[4]) - 69) % 100)
            raise table.refuse(column, latest.string, f"could be of either century; {_ISO_ADVICE}")
        fitting = Counter(order for parts in found for order in days_by_order(parts.string))
        best = [order for order, count in fitting.items() if count == max(fitting.values())]
        return cls(best[0] if len(best) == 1 else None)

    def value(self, cell: Cell, delimiter: str | None) -> float:
        counts = set(number_by_mark(cell).values())
        if len(counts) == 1 and _SPREADSHEET_DAYS[0] <= min(counts) < _SPREADSHEET_DAYS[1]:
            return min(counts)
        by_order = days_by_order(str(cell))
        if self.order in by_order:
            return by_order[self.order]
        if not by_order:
            raise _Unreadable(f"is not a date; {_ISO_ADVICE}")
        if self.order and self.order[::-1] in by_order:
            first = "day" if self.order.startswith("d") else "month"
            raise _Unreadable(f"does not have the {first} first, as the training table has; {_ISO_ADVICE}")
        if "d.m" in by_order:  # No country writes points with the month first.
            return by_order["d.m"]
        if len(days := set(by_order.values())) > 1:
            raise _Unreadable(f"could have the day or the month first; {_ISO_ADVICE}")
        return days.pop()


@dataclass(frozen=True)
class NumbersOrDates(Numbers):
    """For a run that did not record which of the two a column holds."""

    def value(self, cell: Cell, delimiter: str | None) -> float:
        return Dates().value(cell, delimiter) if looks_like_date(cell) else super().value(cell, delimiter)


def holds_quantities(table: Table, column: str) -> bool:
    """Whether at least half of the column's different values are numbers or dates, so that the rest are mistakes."""
    cells = filled(table.columns[column])
    return 2 * sum(bool(number_by_mark(cell) or looks_like_date(cell)) for cell in cells) >= len(cells)


def fit_quantities(table: Table, column: str, rows: Tensor | None = None, advice: str = "") -> Quantities:
    """The spelling comes from the whole table, and the size of its numbers from `rows`."""
    if not any(map(looks_like_date, filled(table.columns[column]))):
        return Numbers.fit(table, column, rows, advice)
    dates = Dates.fit(table, column)
    dates.read(table, column, advice)
    return dates


@dataclass(frozen=True)
class Names:
    """Classes, groups or categories."""

    are_numbers: bool = False
    """If so, `NA` and `None` are gaps. Otherwise they are names."""
    alike: tuple[str, ...] = ()
    """What pandas would make of two different names, such as 1234 of 01234 and 1234. These match only as spelled."""

    @classmethod
    def fit(cls, cells: Iterable[Cell]) -> Self:
        cells = set(cells)
        reading = cls(are_numbers=bool(present := filled(cells)) and all(map(number_by_mark, present)))
        retyped = Counter(map(as_retyped, {folded(reading.name(cell)) for cell in cells}))
        return replace(reading, alike=tuple(sorted(name for name, count in retyped.items() if count > 1)))

    def name(self, cell: Cell) -> str:
        return "" if self.are_numbers and is_gap(cell) else as_name(cell)

    def read(self, table: Table, column: str) -> list[str]:
        """Empty for a gap."""
        names = {cell: self.name(cell) for cell in dict.fromkeys(table.columns[column])}
        for cell, name in names.items():
            if not isinstance(cell, str) and self.alike and as_retyped(name) in self.alike:
                problem = "stands for several codes of the training table; keep the column as text (dtype=str)"
                raise table.refuse(column, cell, problem)
        return [names[cell] for cell in table.columns[column]]

    def match(self, names: Iterable[str], known: Iterable[str]) -> dict[str, str]:
        """The `known` name that each of `names` means, if any: in any case, and as pandas may have retyped either."""
        known = set(known)
        by_fold, retyped = {folded(name): name for name in sorted(known)}, defaultdict(list)
        for name in by_fold.values():
            retyped[as_retyped(name)].append(name)
        matches = {}
        for name in set(names):
            key = as_retyped(name)
            if folded(name) in by_fold:
                matches[name] = next(each for each in (name, name.casefold(), by_fold[folded(name)]) if each in known)
            # NA may have become an empty cell, but never None.
            elif key not in self.alike and len(retyped[key]) == 1 and (key or "" in (name, *retyped[key])):
                matches[name] = retyped[key][0]
        return matches


def in_one_case(names: list[str]) -> list[str]:
    """Names that differ only in case or spacing, all in their commonest spelling."""
    counts = Counter(names)
    commonest = {folded(name): name for name in sorted(counts, key=lambda name: (counts[name], name))}
    return [commonest[folded(name)] for name in names]
