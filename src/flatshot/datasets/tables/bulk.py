"""A column's cells. Those that differ only in their digits are spelled alike, so one is examined for them all."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from flatshot.core.extras import need
from flatshot.datasets.coded import Array, Coded, first_rows
from flatshot.datasets.tables.cells import Cell, as_cell, is_gap, number_by_mark

_FEWEST_IN_BULK = 100
_SAMPLED, _FEW_DIFFERENT = 1000, 0.05
# Short enough to be finite, with nothing but digits that counts towards its value.
_SHORT_NUMBER = re.compile(r"[-+0-9.,' \xa0\u202f$€£¥%]{1,60}([eE][-+]?[0-9]{1,2})?")
_DATE_AND_CLOCK = re.compile(
    r" *\d{1,4}[-/.]\d\d?[-/.]\d{1,4}[ T](\d\d?):(\d\d)(?::(\d\d)(?:\.(\d{1,6}))?)?(?:Z|[+-]\d\d:?\d\d| Uhr)? *",
    re.ASCII,
)
_ZERO = ord("0")


class Cells:
    """Of any kind. The subclasses give the same answers without visiting each different cell."""

    def __init__(self, cells: Coded[Cell]) -> None:
        self._cells = cells

    def __len__(self) -> int:
        return len(self._cells)

    def take(self, rows: Array) -> "Cells":
        return Cells(self._cells.take(rows))

    @cached_property
    def distinct(self) -> Coded[Cell]:
        return self._cells

    @cached_property
    def shapes(self) -> Coded[Cell]:
        """For each row the first cell like it, with other digits at most. It is a number under the same marks."""
        return self.distinct

    @cached_property
    def days(self) -> tuple[Coded[Cell], Array | None]:
        """For each row the first cell like it, with another time of day at most; and those times, in microseconds."""
        return self.distinct, None

    @cached_property
    def samples(self) -> list[Cell]:
        """Every different cell, except that one number stands for its shape and one time for its day."""
        return self.distinct.values

    def numbers(self, mark: str) -> Array:
        """The finite numbers that can be read at once, and NaN for the rest. `mark` is for those that allow both."""
        return np.full(len(self), np.nan)

    def gaps(self) -> Array:
        gaps = np.isnan(self.numbers("."))
        gaps[gaps] = self.take(np.flatnonzero(gaps)).distinct.spread(is_gap, bool)
        return gaps


class NumberCells(Cells):
    """Stored as numbers, with NaN for a gap."""

    def __init__(self, numbers: Array) -> None:
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def take(self, rows: Array) -> Cells:
        return NumberCells(self._numbers[rows])

    @cached_property
    def distinct(self) -> Coded[Cell]:
        codes, numbers = need("pandas").factorize(self._numbers, use_na_sentinel=False)
        return Coded(list(map(_number_as_cell, numbers.tolist())), codes)

    @cached_property
    def shapes(self) -> Coded[Cell]:
        gaps = np.isnan(self._numbers)
        codes = (gaps != gaps[:1]).astype(np.intp)
        firsts = self._numbers[np.unique([0, codes.argmax()])] if len(self) else self._numbers
        return Coded(list(map(_number_as_cell, firsts.tolist())), codes)

    @cached_property
    def samples(self) -> list[Cell]:
        return self.shapes.values

    def numbers(self, mark: str) -> Array:
        return np.where(np.isinf(self._numbers), np.nan, self._numbers.astype(float) + 0.0)  # −0 is 0.


class TextCells(Cells):
    """Held as an Arrow array of `large_string`, without nulls."""

    def __init__(self, texts: Any) -> None:
        self._texts = texts
        self._numbers: dict[str, Array] = {}

    def __len__(self) -> int:
        return len(self._texts)

    def take(self, rows: Array) -> Cells:
        return TextCells(self._texts.take(rows))

    @cached_property
    def distinct(self) -> Coded[Cell]:
        encoded = self._texts.dictionary_encode()
        return Coded(encoded.dictionary.to_pylist(), encoded.indices.to_numpy().astype(np.intp)).map(as_cell)

    @cached_property
    def shapes(self) -> Coded[Cell]:
        return Coded(list(map(as_cell, self._shapes.values)), self._shapes.codes)

    @cached_property
    def _shapes(self) -> Coded[str]:
        """With their spaces. A leading zero is part of a shape, since 0.500 has no thousands mark and 4.500 may."""
        offsets, data = self._bytes()
        is_digit = data - _ZERO < 10
        follows_digit = np.concatenate([[False], is_digit])
        follows_digit[offsets] = False
        is_masked = is_digit & (follows_digit[:-1] | (data != _ZERO))
        return self._alike(offsets, data | np.negative(is_masked.view(np.uint8)))  # 255 is in no UTF-8 text.

    @cached_property
    def days(self) -> tuple[Coded[Cell], Array | None]:
        layouts = self._shapes.map(_places_of_clock)
        if not any(layouts.values):
            return self.distinct, None
        offsets, data = self._bytes()
        clocks, masked = np.zeros(len(self), np.int64), data.copy()
        for code, layout in enumerate(layouts.values):
            if layout:
                starts = offsets[rows := np.flatnonzero(layouts.codes == code)]
                hours, minutes, seconds, fraction = (_digits(data, starts, places) for places in layout)
                fits = (hours < 24) & (minutes < 60) & (seconds < 60)
                whole = (hours * 60 + minutes) * 60 + seconds
                clocks[rows], starts = whole * 10**6 + fraction * 10 ** (6 - len(layout[-1])), starts[fits]
                for place in (place for places in layout for place in places):
                    masked[place:][starts] = _ZERO
        days = self._alike(offsets, masked)
        return Coded(list(map(as_cell, days.values)), days.codes), clocks

    @cached_property
    def samples(self) -> list[Cell]:
        are_numbers = self._shapes.map(lambda text: bool(_marks_in_bulk(text)))
        if True not in are_numbers.values:
            return self.days[0].values
        numbers = [as_cell(text) for text in self._shapes.values if _marks_in_bulk(text)]
        return numbers + self.take(np.flatnonzero(~are_numbers.spread(bool, bool))).days[0].values

    def numbers(self, mark: str) -> Array:
        if mark not in self._numbers:
            self._numbers[mark] = numbers = np.full(len(self), np.nan)
            marks = [mark if mark in (own := _marks_in_bulk(text)) else own for text in self._shapes.values]
            for each in set(marks) - {""}:
                chosen = np.array(marks) == each
                spelled = {letter for place in np.flatnonzero(chosen) for letter in self._shapes.values[place]}
                rows = chosen[self._shapes.codes]
                np.copyto(numbers, self._parsed(rows, each, spelled), where=rows)
        return self._numbers[mark].copy()

    def _parsed(self, rows: Array, mark: str, letters: set[str]) -> Array:
        arrow, replaced = need("pyarrow"), need("pyarrow.compute").replace_substring
        texts = _from_buffers(arrow.large_string(), *self._bytes(), rows)
        for letter in letters - {*"0123456789-eE", mark}:
            texts = replaced(texts, letter, "")
        if mark == "," and mark in letters:
            texts = replaced(texts, ",", ".")
        parsed: Array = texts.cast(arrow.float64()).to_numpy(zero_copy_only=False)
        return parsed

    def _bytes(self) -> tuple[Array, Array]:
        """Where each cell starts, and the last ends; and the cells' bytes, end to end."""
        _, offsets, data = self._texts.buffers()
        offsets = np.frombuffer(offsets, np.int64)[self._texts.offset :][: len(self) + 1]
        return offsets, np.frombuffer(data or b"", np.uint8)[: offsets[-1]]

    def _alike(self, offsets: Array, masked: Array) -> Coded[str]:
        """For each row, the first text that has the same bytes in `masked`."""
        encoded = _from_buffers(need("pyarrow").large_binary(), offsets, masked).dictionary_encode()
        codes = encoded.indices.to_numpy().astype(np.intp)
        return Coded(self._texts.take(first_rows(codes, len(encoded.dictionary))).to_pylist(), codes)


def _from_buffers(kind: Any, offsets: Array, data: Array, is_valid: Array | None = None) -> Any:
    arrow = need("pyarrow")
    validity = None if is_valid is None else arrow.py_buffer(np.packbits(is_valid, bitorder="little"))
    return arrow.Array.from_buffers(kind, len(offsets) - 1, [validity, *map(arrow.py_buffer, (offsets, data))])


def _number_as_cell(number: float) -> Cell:
    return as_cell(number) if number == number else ""


def _marks_in_bulk(text: str) -> str:
    return "".join(number_by_mark(as_cell(text))) if _SHORT_NUMBER.fullmatch(text) else ""


def _places_of_clock(text: str) -> tuple[range, ...]:
    """Of the digits of its hours, minutes, seconds and fraction."""
    found = _DATE_AND_CLOCK.fullmatch(text)
    return tuple(range(*found.span(part)) for part in (1, 2, 3, 4)) if found else ()


def _digits(data: Array, starts: Array, places: range) -> Array:
    numbers = np.zeros(len(starts), np.int64)
    for place in places:
        numbers = numbers * 10 + (data[place:][starts] - _ZERO)
    return numbers


def of_texts(texts: Any) -> Cells:
    """From an Arrow array of `large_string`. A column of few different cells is quickest to read by those."""
    if isinstance(texts, need("pyarrow").ChunkedArray):
        texts = texts.combine_chunks()
    cells = TextCells(texts := texts.fill_null(""))
    sample = texts.take(np.arange(0, len(texts), 1 + len(texts) // _SAMPLED))
    return Cells(cells.distinct) if len(sample.unique()) <= _FEW_DIFFERENT * len(sample) else cells


def of_values(values: Sequence[Any]) -> Cells:
    if len(values) >= _FEWEST_IN_BULK and set(map(type, values)) == {str}:
        with suppress(UnicodeEncodeError):  # Arrow cannot hold half of a surrogate pair.
            return of_texts(need("pyarrow").array(values, "large_string"))
    return Cells(Coded.of(map(as_cell, values)))


def of_series(column: Any) -> Cells:
    """From a column of a pandas data frame."""
    pandas, dtype = need("pandas"), column.dtype
    if isinstance(dtype, np.dtype) and (dtype.kind in "iu" or dtype in (np.float32, np.float64)):
        return NumberCells(column.to_numpy())
    if isinstance(dtype, pandas.StringDtype) and dtype.storage != "python":
        return of_texts(need("pyarrow").array(column).cast("large_string"))
    is_time = dtype.kind == "M" and not isinstance(dtype, pandas.ArrowDtype)
    if not (is_time or dtype.kind in "bm" or isinstance(dtype, pandas.CategoricalDtype)):
        return of_values(_as_objects(column))
    codes, different = pandas.factorize(column, use_na_sentinel=False)
    if is_time and str(getattr(dtype, "tz", "UTC")) == "UTC" and not (different.nanosecond > 0).any():
        return of_texts(_as_printed(different).take(codes))
    return Cells(Coded(_as_objects(pandas.Series(different)), codes).map(as_cell))


def _as_objects(column: Any) -> list[Any]:
    objects: list[Any] = column.astype(object).where(column.notna(), "").tolist()
    return objects


def _as_printed(times: Any) -> Any:
    """As `str` gives each of these pandas times, which have no zone but UTC and no nanoseconds."""
    arrow, compute = need("pyarrow"), need("pyarrow.compute")
    texts = arrow.array(times.tz_localize(None).as_unit("us")).cast("large_string")
    texts = compute.replace_substring(texts, ".000000", "")
    return compute.binary_replace_slice(texts, 99, 99, "+00:00") if times.tz else texts
