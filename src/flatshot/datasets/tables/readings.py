"""How a column is spelled. A reading is fitted to the training table, and from then on reads each cell by itself."""

import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from flatshot.datasets.coded import Array, Coded, first_rows
from flatshot.datasets.tables.cells import (
    DAYS_BEFORE_1970,
    SECONDS_A_DAY,
    YEAR_LAST,
    Cell,
    as_name,
    as_retyped,
    days_by_order,
    filled,
    folded,
    is_gap,
    is_percentage,
    looks_like_date,
    number_by_mark,
    truth_by_mark,
    year_of,
)
from flatshot.datasets.tables.files import Table

_HEADROOM = 10
"""A number with a thousands mark is believed up to this many times the largest in training."""
_CLEARLY_NEARER = 4
_MOST_AS_FRACTION = 10
"""A column with larger numbers counts percentages as 12, and not as 0.12."""
_SPREADSHEET_DAYS = (10_000, 80_000)
"""From 1927 to 2119. A spreadsheet writes such a count for a date that has lost its format."""
_USUAL_YEARS, _YEARS_NEARER = (1989, 2019), 30
"""With nothing else to go by, years of two digits run from 1969, as POSIX has it, to 2039."""
_MOST_MICROSECONDS = 2**52
"""Since 1970. Up to here a float tells them all apart, also as seconds."""
_ISO_ADVICE = "write dates as 2024-01-31"


class _Unreadable(Exception):
    """What is wrong with a cell, and how to put it right."""


class Quantities(ABC):
    def read(self, table: Table, column: str, advice: str = "") -> Tensor:
        """Float64, with NaN for a gap."""
        return table.once((self, column), lambda: self._read(table, column, advice))

    def _read(self, table: Table, column: str, advice: str) -> Tensor:
        def value_of(cell: Cell) -> float:
            try:
                return math.nan if is_gap(cell) else self.value(cell, table, column)
            except _Unreadable as problem:
                raise table.refuse(column, cell, f"{problem}{advice}") from None

        cells, values = table.columns[column], self._in_bulk(table, column)
        if len(rest := np.flatnonzero(np.isnan(values))):
            values[rest] = (cells if len(rest) == len(cells) else cells.take(rest)).distinct.spread(value_of, float)
        return torch.from_numpy(values)

    @abstractmethod
    def value(self, cell: Cell, table: Table, column: str) -> float: ...

    @abstractmethod
    def _in_bulk(self, table: Table, column: str) -> Array:
        """What `value` would give, for the rows that need not ask it one by one, and NaN for the rest."""


@dataclass(frozen=True)
class Numbers(Quantities):
    """The fields settle the numbers that can be read two ways: `4.500`, `4,500`, and `12%` against 12 or 0.12."""

    mark: str | None = None
    """The decimal mark, if the training table showed one."""
    delimiter: str | None = None
    """The training file's."""
    largest: float | None = None
    smallest: float | None = None
    """In size, and not counting zero."""
    has_percent_signs: bool = False
    """If so, 12% is 12."""

    @classmethod
    def fit(cls, table: Table, column: str, rows: Tensor | None, advice: str) -> Self:
        shapes, mark = table.columns[column].shapes, _fit_mark(table, column)
        signed = any(map(is_percentage, shapes.values))
        sizes = np.fmax(abs(cls(mark, table.delimiter).read(table, column, advice).numpy()), 0)
        # The training table itself must stay readable, whatever its held-out rows hold.
        doubtful = sizes[shapes.spread(_is_doubtful, bool)].max() if any(map(_is_doubtful, shapes.values)) else 0
        if signed:
            sizes *= shapes.spread(is_percentage, bool)
        sizes = sizes if rows is None else sizes[rows.numpy()]
        smallest = float(np.where(sizes > 0, sizes, np.inf).min()) if sizes.any() else None
        return cls(mark, table.delimiter, float(max(sizes.max(), doubtful)), smallest, signed)

    def _in_bulk(self, table: Table, column: str) -> Array:
        cells = table.columns[column]
        values, shapes = cells.numbers(self.mark or "."), cells.shapes
        if self.largest is not None and any(map(self._may_rescale, shapes.values)):
            values[shapes.spread(self._may_rescale, bool)] = np.nan
        if any(map(_is_doubtful, shapes.values)):
            is_as_fitted = self.mark and table.delimiter in (None, self.delimiter)
            is_open = self._is_too_large(values) if is_as_fitted and not self._shows_other_mark(table, column) else True
            if np.any(is_open):
                values[shapes.spread(_is_doubtful, bool) & is_open] = np.nan
        return values

    def value(self, cell: Cell, table: Table, column: str) -> float:
        values = set((by_mark := number_by_mark(cell) or truth_by_mark(cell)).values())
        if not values or not all(map(math.isfinite, values)):
            raise _Unreadable("is not a finite number; correct or empty the cell")
        value = values.pop() if len(values) == 1 else self._settle(by_mark, table, column)
        if value is None:
            raise _Unreadable(_either_mark(by_mark))
        return self._rescaled(value, table) if value and self._may_rescale(cell) else value

    def _may_rescale(self, cell: Cell) -> bool:
        return is_percentage(cell) != self.has_percent_signs

    def _shows_other_mark(self, table: Table, column: str) -> bool:
        return bool(table.delimiter) and table.marks_in(column) == {".", ","} - {self.mark}

    def _settle(self, by_mark: dict[str, float], table: Table, column: str) -> float | None:
        small, large = sorted(by_mark.values(), key=abs)
        customary = by_mark["," if table.delimiter == ";" else "."]
        if self.mark is None:
            fits_only_as_thousands = self._nearer(small, large) == large and not self._is_too_large(large)
            if customary == large:
                return large if abs(large) <= (self.largest or 0) or fits_only_as_thousands else None
            if table.delimiter:
                return None if fits_only_as_thousands else small
            # Text in a frame has no delimiter to hint at its language.
            return small if self._is_too_large(large) or self.largest is None else None
        fitted = by_mark[self.mark]
        is_as_fitted = table.delimiter in (None, self.delimiter) or customary == fitted
        if is_as_fitted and not self._shows_other_mark(table, column):
            return None if fitted == large and self._is_too_large(large) else fitted
        # This file's language is not the training file's, so only the column's size can decide.
        return small if self._is_too_large(large) else None

    def _rescaled(self, value: float, table: Table) -> float:
        """For a cell that has a percent sign where training had none, or the reverse. Size and custom must agree."""
        if self.largest is None or self.smallest is None:
            if self.largest and self.largest < min(_MOST_AS_FRACTION, abs(value) / _CLEARLY_NEARER):
                raise _Unreadable(_either_scale(value, _shifted(value, -2), ""))
            return value
        other = _shifted(value, 2 if self.has_percent_signs else -2)
        if self.has_percent_signs:  # A workbook shows 0.12 as 12%.
            customary = other if table.is_workbook and abs(other) <= max(100, 2 * self.largest) else None
        else:
            customary = other if self.largest <= 1 else value if self.largest > _MOST_AS_FRACTION else None
        meant = {each for each in (customary, self._nearer(value, other)) if each is not None}
        if len(meant) != 1:
            raise _Unreadable(_either_scale(value, other, "%" * self.has_percent_signs))
        return meant.pop()

    def _is_too_large(self, value: Any) -> Any:
        return self.largest is not None and abs(value) > _HEADROOM * self.largest

    def _nearer(self, *values: float) -> float | None:
        """The one of two that is clearly nearer to the sizes in training."""
        if not (self.smallest and self.largest):
            return None
        (near, value), (far, _) = sorted((max(1, self.smallest / abs(x), abs(x) / self.largest), x) for x in values)
        return value if far >= _CLEARLY_NEARER * near else None


def _is_doubtful(cell: Cell) -> bool:
    return len(set(number_by_mark(cell).values())) > 1


def _fit_mark(table: Table, column: str) -> str | None:
    mark, cells = table.decimal_mark(column), table.columns[column].shapes.values
    if mark == "," or not any(map(_is_doubtful, cells)):
        return mark
    may_be_thousands = False
    if "." not in table.marks_in(column) and any(str(cell).isdigit() for cell in cells):
        cells = table.columns[column].distinct.values
        # A program that writes 4.500 for 4.5 writes 800.000 for 800.
        may_be_thousands = any(isinstance(cell, str) and cell.isdigit() and cell.strip("0") for cell in cells)
    for cell in filter(_is_doubtful, cells):
        by_mark = number_by_mark(cell)
        is_unmarked = mark is None and ("," in str(cell) or table.delimiter == ";")
        if is_unmarked or (may_be_thousands and "." in str(cell) and by_mark[","] % 10 == 0):
            raise table.refuse(column, cell, _either_mark(by_mark))
    return "."


def _either_mark(by_mark: dict[str, float]) -> str:
    small, large = sorted(by_mark.values(), key=abs)
    return f"could have a decimal or a thousands mark; write it as {large:.0f} or {small:.4f}"


def _either_scale(value: float, other: float, sign: str) -> str:
    training = "percent signs" if sign else "plain numbers"
    return f"could mean two things, as training had {training} here; write it as {value:g}{sign} or {other:g}{sign}"


def _shifted(value: float, places: int) -> float:
    """Exactly, since 100 × 0.07 is not 7."""
    return float(Decimal(str(value)).scaleb(places))


@dataclass(frozen=True)
class Dates(Quantities):
    """As days since 1899-12-30, which is how spreadsheets count."""

    order: str | None = None
    """Such as `d/m` or `m-d`, if the training table's dates end in their year and showed it."""
    first_year: int | None = None
    last_year: int | None = None
    """Of the training table's years that have four digits. They give the century of one that has two."""

    @classmethod
    def fit(cls, table: Table, column: str) -> Self:
        texts = list(map(str, filled(table.columns[column].days[0].values)))
        found = [parts for text in texts if (parts := YEAR_LAST.fullmatch(text))]
        short = [parts for parts in found if len(parts[4]) == 2]
        firsts, years = ({int(parts[place]) for parts in short} for place in (1, 4))
        if len(firsts) < len(years) > 2 and years <= set(range(1, 32)):
            raise table.refuse(column, short[0].string, f"could have the year first or last; {_ISO_ADVICE}")
        fitting = _orders(texts)
        if fitting and len(found) not in fitting.values():  # No order fits all, so each different cell has a vote.
            fitting = _orders(map(str, table.columns[column].distinct.values))
        best = [order for order, count in fitting.items() if count == max(fitting.values())]
        full = [int(year) for year in map(year_of, texts) if len(year) == 4]
        return cls(best[0] if len(best) == 1 else None, min(full, default=None), max(full, default=None))

    def _in_bulk(self, table: Table, column: str) -> Array:
        days, clocks = table.columns[column].days
        if clocks is None:
            return np.full(len(days), np.nan)
        values = np.full(len(days.values), np.nan)
        for place, cell in enumerate(days.values):
            with suppress(_Unreadable):
                values[place] = self.value(cell, table, column)
        own_clocks = clocks[first_rows(days.codes, len(values))]
        midnights = np.round((values - DAYS_BEFORE_1970) * SECONDS_A_DAY - own_clocks / 1e6)
        microseconds = (midnights * 1e6)[days.codes] + clocks
        microseconds[abs(microseconds) > _MOST_MICROSECONDS] = np.nan
        moved = microseconds / 1e6 / SECONDS_A_DAY + DAYS_BEFORE_1970
        return np.where(clocks == own_clocks[days.codes], values[days.codes], moved)

    def _century(self, year: str) -> str:
        if len(year) != 2:
            return ""
        first, last = (self.first_year, self.last_year) if self.first_year and self.last_year else _USUAL_YEARS
        (near, century), (far, _) = sorted(
            (max(0, first - int(each + year), int(each + year) - last), each) for each in ("19", "20")
        )
        if not (near == 0 < far or far - near >= _YEARS_NEARER):
            raise _Unreadable(f"could be of either century; {_ISO_ADVICE}")
        return century

    def value(self, cell: Cell, table: Table, column: str) -> float:
        counts = set(number_by_mark(cell).values())
        if len(counts) == 1 and _SPREADSHEET_DAYS[0] <= min(counts) < _SPREADSHEET_DAYS[1]:
            return min(counts)
        by_order = days_by_order(str(cell), self._century(year_of(str(cell))))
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


def _orders(texts: Iterable[str]) -> Counter[str]:
    return Counter(order for text in texts if YEAR_LAST.fullmatch(text) for order in days_by_order(text))


@dataclass(frozen=True)
class NumbersOrDates(Numbers):
    """For a run that recorded neither which of the two a column holds, nor its decimal mark."""

    def value(self, cell: Cell, table: Table, column: str) -> float:
        return Dates().value(cell, table, column) if looks_like_date(cell) else super().value(cell, table, column)

    def _settle(self, by_mark: dict[str, float], table: Table, column: str) -> float | None:
        small, large = sorted(by_mark.values(), key=abs)
        # Such a run was trained to go by the table's other numbers, and has little else to go by.
        if mark := table.decimal_mark(column):
            return None if by_mark[mark] == large and self._is_too_large(large) else by_mark[mark]
        may_be_thousands = self.largest and not self._is_too_large(large) and table.delimiter != ";"
        value = super()._settle(by_mark, table, column)
        return None if value == small and may_be_thousands else value


def holds_quantities(table: Table, column: str) -> bool:
    """Whether at least half of the column's different values are numbers or dates, so that the rest are mistakes."""
    # A sample that stands for several cells is a number or a date, so they could only add to its side.
    return _are_mostly_quantities(table.columns[column].samples) or _are_mostly_quantities(
        table.columns[column].distinct.values
    )


def _are_mostly_quantities(cells: list[Cell]) -> bool:
    cells = filled(cells)
    return 2 * sum(bool(number_by_mark(cell) or looks_like_date(cell)) for cell in cells) >= len(cells)


def fit_quantities(table: Table, column: str, rows: Tensor | None = None, advice: str = "") -> Quantities:
    """The spelling comes from the whole table, and the size of its numbers from `rows`."""
    if not any(map(looks_like_date, table.columns[column].samples)):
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

    @classmethod
    def of_column(cls, table: Table, column: str) -> Self:
        return table.once(("names", column), lambda: cls.fit(table.columns[column].distinct.values))

    def name(self, cell: Cell) -> str:
        return "" if self.are_numbers and is_gap(cell) else as_name(cell)

    def read(self, table: Table, column: str) -> Coded[str]:
        """Empty for a gap."""
        return table.once((self, column), lambda: self._read(table, column))

    def _read(self, table: Table, column: str) -> Coded[str]:
        cells = table.columns[column].distinct
        for cell in cells.values if self.alike else ():
            if not isinstance(cell, str) and as_retyped(self.name(cell)) in self.alike:
                problem = "stands for several codes of the training table; keep the column as text (dtype=str)"
                raise table.refuse(column, cell, problem)
        return cells.map(self.name)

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


def in_one_case(names: Coded[str]) -> Coded[str]:
    """Names that differ only in case or spacing, all in their commonest spelling."""
    folds = dict(zip(names.values, map(folded, names.values), strict=True))
    if len(set(folds.values())) == len(folds):
        return names
    counts = names.counts()
    commonest = {folds[name]: name for name in sorted(counts, key=lambda name: (counts[name], name))}
    return names.map(lambda name: commonest[folds[name]])
