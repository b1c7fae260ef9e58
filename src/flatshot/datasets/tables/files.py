"""CSV, Excel and Parquet files and data frames, as named columns of cells."""

import codecs
import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from flatshot.core.errors import FlatshotError
from flatshot.core.extras import need
from flatshot.datasets.coded import Array
from flatshot.datasets.tables.bulk import Cells, of_series, of_texts, of_values
from flatshot.datasets.tables.cells import Cell, as_cell, marks_shown
from flatshot.datasets.tables.delimited import split_columns

MOST_BYTES, MOST_CELLS = 500_000_000, 50_000_000
_WORKBOOKS, _PARQUET = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", *_WORKBOOKS, *_PARQUET)
_LAST_HEADER_ROW = 50
_DELIMITERS = "\t;|,"
"""The first wins a tie. A comma is the likeliest to be part of a cell."""
_SNIFFED_CHARACTERS = 2**17
_NO_DELIMITER = "\x1f"
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Table:
    source: str
    """What messages call it."""
    columns: dict[str, Cells]
    rows: Array
    """Each row's number, as a spreadsheet shows it. Parquet and data frames count from 1."""
    delimiter: str | None = None
    is_workbook: bool = False
    _kept: dict[Hashable, object] = field(default_factory=dict, init=False, repr=False, compare=False)

    def find(self, name: str) -> str:
        """The column that `name` means."""
        if (found := match_column(name, self.columns)) is None:
            raise FlatshotError(f"{self.source} has no column {name!r}; it has {_some(self.columns)}")
        return found

    def locate(self, column: str, cell: Cell) -> str:
        row = self.rows[self.columns[column].distinct.first_row(cell)]
        return f"{self.source}, row {row}, column {column!r}: {str(cell)[:40]!r}"

    def refuse(self, column: str, cell: Cell, problem: str) -> FlatshotError:
        return FlatshotError(f"{self.locate(column, cell)} {problem}")

    def marks_in(self, column: str) -> set[str]:
        """The decimal marks that the column's cells leave no doubt of."""
        return self.once(("marks", column), lambda: marks_shown(self.columns[column].shapes.values))

    def decimal_mark(self, column: str) -> str | None:
        """The column's one mark, or else the table's."""
        if len(marks := self.marks_in(column)) != 1:
            marks = self.once("marks", lambda: set[str]().union(*map(self.marks_in, self.columns)))
        return min(marks) if len(marks) == 1 else None

    def once(self, key: Hashable, compute: Callable[[], _Result]) -> _Result:
        """Keeps what takes a pass over a column, since fitting, encoding and the digest all ask for it."""
        if key not in self._kept:
            self._kept[key] = compute()
        return cast("_Result", self._kept[key])


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())


def match_column(name: str, columns: Collection[str]) -> str | None:
    """`name` itself, or else the only column that differs from it just by case, spaces or underscores."""
    if name in columns:
        return name
    alike = [column for column in columns if column_key(column) == column_key(name)]
    return alike[0] if len(alike) == 1 else None


def read_table(source: Any, needed: Sequence[str]) -> Table:
    """A file or a data frame. The `needed` columns tell the header from a title, and the right sheet from notes."""
    if not isinstance(source, str | os.PathLike):
        return _from_frame(_as_frame(source, needed), "the data frame")
    path = Path(source).expanduser()
    if not path.is_file():
        raise FlatshotError(f"there is no file {path}")
    if path.stat().st_size > MOST_BYTES:
        raise FlatshotError(f"{path} is larger than {MOST_BYTES // 10**6} MB, which is the limit for a table")
    try:
        if path.suffix.lower() in _PARQUET:
            return _read_parquet(path)
        return _read_workbook(path, needed) if path.suffix.lower() in _WORKBOOKS else _read_delimited(path, needed)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FlatshotError(f'{path}, line {line}, is not UTF-8 text; save the table as "CSV UTF-8"') from None
    except (FlatshotError, MemoryError):
        raise
    except Exception as error:  # Each library has its own errors for a damaged file.
        raise FlatshotError(f"cannot read {path} as a table: {str(error).splitlines()[0]}") from error


def _read_delimited(path: Path, needed: Sequence[str]) -> Table:
    data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    delimiter = _sniff_delimiter(codecs.utf_8_decode(data[: 4 * _SNIFFED_CHARACTERS])[0])
    _require_size(str(path), int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(delimiter))))
    if table := _read_regular(str(path), data, needed, delimiter):
        return table
    text = data.decode()
    grid = _split(path, text, delimiter)
    if (top := _find_header(grid, needed)) is not None and len(grid[top]) == 1:
        # In one column a comma is part of its cell, and a line of spaces is as empty as it is to pandas.
        return _from_grid(str(path), _split(path, re.sub(r"(?m)^ +$", "", text), _NO_DELIMITER), needed)
    return _from_grid(str(path), grid, needed, delimiter)


def _read_regular(source: str, data: bytes, needed: Sequence[str], delimiter: str) -> Table | None:
    """Without a step of Python for each row. `None` if a row is at fault, or is unusual enough to need one."""
    file = io.BytesIO(data)
    try:
        rows = enumerate(islice(_rows(map(bytes.decode, file), delimiter), _LAST_HEADER_ROW), 1)
        top, header = next((number, _as_names(row)) for number, row in rows if names_all(needed, row))
    except (csv.Error, UnicodeDecodeError, StopIteration):
        return None
    if (width := _width(header)) < 2:
        return None
    if (texts := split_columns(data, file.tell(), delimiter, len(header))) is None:
        return None
    columns = list(map(of_texts, texts))
    if any(_is_filled(cell) for column in columns[width:] for cell in column.shapes.values):
        return None
    is_kept = np.zeros(len(texts[0]), bool)
    for column in columns:
        if not is_kept.all():
            is_kept |= column.shapes.spread(_is_filled, bool)
    kept = np.flatnonzero(is_kept)
    columns = columns[:width] if is_kept.all() else [column.take(kept) for column in columns[:width]]
    return _named(source, header[:width], columns, kept + top + 1, delimiter)


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _split(path: Path, text: str, delimiter: str) -> list[list[str]]:
    grid: list[list[str]] = []
    try:
        grid.extend(_rows(io.StringIO(text), delimiter))
    except csv.Error as error:
        raise FlatshotError(f"{path}, row {len(grid) + 1}: {error}; check its quotation marks") from None
    return grid


def _sniff_delimiter(text: str) -> str:
    # CleverCSV's whole detector also guesses quotes and escapes, and misses more delimiters for it.
    score, dialect = need("clevercsv.detect_pattern").pattern_score, need("clevercsv.dialect").SimpleDialect
    return max(_DELIMITERS, key=lambda delimiter: score(text[:_SNIFFED_CHARACTERS], dialect(delimiter, '"', "")))


def _read_workbook(path: Path, needed: Sequence[str]) -> Table:
    with need("python_calamine").CalamineWorkbook.from_path(path) as book:
        sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
        _require_size(str(path), sum((sheet.total_height + 1) * (sheet.total_width + 1) for sheet in sheets.values()))
        grids = {name: sheet.to_python(skip_empty_area=False) for name, sheet in sheets.items()}
    fitting = [name for name, grid in grids.items() if _find_header(grid, needed) is not None]
    if len(fitting) > 1:
        raise FlatshotError(f"{path} has these columns in the sheets {_some(fitting)}; keep only the one to use")
    name = fitting[0] if fitting else max(grids, key=lambda name: len(grids[name]))
    return replace(_from_grid(f"{path}, sheet {name!r}", grids[name], needed), is_workbook=True)


def _read_parquet(path: Path) -> Table:
    need("pyarrow")
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        _require_size(str(path), file.metadata.num_rows * file.metadata.num_columns)
        # A gap would otherwise turn its column's long codes into floats, which lose digits.
        return _from_frame(file.read().to_pandas(integer_object_nulls=True), str(path))


def _as_frame(rows: Any, needed: Sequence[str]) -> Any:
    pandas = need("pandas")
    if isinstance(rows, pandas.DataFrame):
        return rows
    if isinstance(rows, pandas.Series):
        rows = rows.to_dict() if needed and names_all(needed, rows.index) else rows
    if isinstance(rows, Mapping) and not all(map(pandas.api.types.is_list_like, rows.values())):
        rows = [rows]
    if isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows):
        rows = [_with_keys(row, needed, number) for number, row in enumerate(rows, 1)]
    try:
        # As objects, or one row's gap would turn the others' long codes into floats.
        return pandas.DataFrame(dict(rows) if isinstance(rows, Mapping) else rows, dtype=object)
    except (TypeError, ValueError) as error:
        raise FlatshotError(f"expected a table's path, a data frame or a list of dicts: {error}") from None


def _with_keys(row: Mapping[Any, Any], needed: Sequence[str], number: int) -> dict[str, Any]:
    """pandas would make a gap of a key that only other rows have."""
    named = dict(zip(_as_names(row), row.values(), strict=True))
    for name in needed:
        if (key := match_column(name, named)) is None:
            raise FlatshotError(f"row {number} has no column {name!r} (a gap is None); it has {_some(named)}")
        named[name] = value = named.pop(key)
        if need("pandas").api.types.is_list_like(value):
            raise FlatshotError(f"row {number} has several values for {name!r}; give one dict for each row")
    return named


def _from_frame(frame: Any, source: str) -> Table:
    _require_size(source, frame.size)
    if any(frame.index.names):
        new = [place for place, name in enumerate(frame.index.names) if name not in frame.columns]
        frame = frame.reset_index(new) if new else frame
    columns = (of_series(column) for _, column in frame.items())
    return _named(source, list(map(str, frame.columns)), columns, np.arange(1, len(frame) + 1))


def _from_grid(source: str, grid: list[list[Any]], needed: Sequence[str], delimiter: str | None = None) -> Table:
    if (top := _find_header(grid, needed)) is None:
        likeliest = max(map(_as_names, grid[:_LAST_HEADER_ROW]), key=lambda row: sum(map(bool, row)), default=[])
        if not any(likeliest):
            raise FlatshotError(f"{source} is empty")
        lacking = next(name for name in needed if match_column(name, likeliest) is None)
        raise FlatshotError(f"{source} has no column {lacking!r}; it has {_some(filter(None, likeliest))}")
    header = _as_names(grid[top])
    width = _width(header)
    below = enumerate(grid[top + 1 :], top + 2)
    # In a table of one column, an empty cell is a row with a gap.
    body = {number: row for number, row in below if any(map(_is_filled, row)) or (width == 1 and row == [""])}
    for number, row in body.items():
        if len(row) < width or (delimiter and any(map(_is_filled, row[width:]))):
            raise FlatshotError(f"{source}, row {number}, has {len(row)} cells, and the header has {width}")
    columns = (of_values([row[place] for row in body.values()]) for place in range(width))
    return _named(source, header[:width], columns, np.array(list(body)), delimiter)


def _width(header: list[str]) -> int:
    return max((place for place, name in enumerate(header, 1) if name), default=0)


def _named(
    source: str, header: list[str], columns: Iterable[Cells], rows: Array, delimiter: str | None = None
) -> Table:
    """A column with no name is a row counter, as pandas and R write one, and is left out."""
    if not len(rows):
        raise FlatshotError(f"{source} has no rows below its header")
    header = _as_names(header)
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise FlatshotError(f"{source} has two columns named {repeated[0]!r}; rename one")
    named = {name: column for name, column in zip(header, columns, strict=True) if name}
    return Table(source, named, rows, delimiter)


def _find_header(grid: list[list[Any]], needed: Sequence[str]) -> int | None:
    return next((place for place, row in enumerate(grid[:_LAST_HEADER_ROW]) if names_all(needed, row)), None)


def names_all(needed: Sequence[str], header: Iterable[Any]) -> bool:
    names = _as_names(header)
    return all(match_column(name, names) for name in needed)


def _as_names(row: Iterable[Any]) -> list[str]:
    return [str(as_cell(value)) for value in row]


def _is_filled(value: Any) -> bool:
    """A row of dashes is a rule or has no units to give, and backticks end a table copied from Markdown."""
    return as_cell(value) not in ("", "-", "```")


def _require_size(source: str, cells: int) -> None:
    if cells > MOST_CELLS:
        raise FlatshotError(f"{source} has more than {MOST_CELLS:,} cells, which is the limit")


def _some(names: Iterable[str]) -> str:
    first = list(islice(names, 31))
    return ", ".join(repr(name[:40]) for name in first[:30]) + ", ..." * (len(first) > 30)
