"""Reads the tables. docs/reproducing.md describes their files."""

import hashlib
import json
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flatshot.core.errors import FlatshotError, require_count, require_known, require_rate
from flatshot.experiments.config import Settings
from flatshot.experiments.settings import gather

_HOME = Path(__file__).with_name("tables")
_ABOUT_A_TABLE = ("title", "note", "cpu_hours", "seeds", "trials", "timing", "pairs", "settings", "columns", "rows")
_ABOUT_A_CELL = ("data", "published", "seconds", "equal_time")


@dataclass(frozen=True)
class Cell:
    table: str
    row: str
    column: str
    data: str
    settings: Settings
    shortened: Settings
    """What changes when the steps are cut."""
    seeds: int
    trials: int
    """Of tuning, before any seed is run."""
    is_timing: bool
    """Its figure is the time of its steps, and not a score."""
    published: float | str | None = None
    seconds: float | None = None
    """The longest that one of its runs may take."""
    equal_time: str | None = None
    """A row. The cell trains for as long as that row's steps take."""

    @property
    def name(self) -> str:
        return f"{self.row}/{self.column}"


@dataclass(frozen=True)
class Table:
    name: str
    source: str
    """The name or file that it was read by."""
    title: str
    note: str
    cpu_hours: float | None
    """An estimate for all of it, on one core."""
    pairs: Sequence[Sequence[str]]
    """Rows whose difference is shown."""
    cells: Sequence[Cell]

    def select(self, names: Sequence[str]) -> list[Cell]:
        """A name is a row, a column or `row/column`. With none, every cell."""
        for name in names:
            require_known("cell", name, dict.fromkeys(each for cell in self.cells for each in _names_of(cell)))
        return [cell for cell in self.cells if not names or set(names) & set(_names_of(cell))]


def _names_of(cell: Cell) -> tuple[str, ...]:
    return cell.name, cell.row, cell.column


def every_table() -> list[Table]:
    return [read_table(name) for name in _read(_HOME / "index.toml")["tables"]]


def is_a_file(name: str) -> bool:
    return name.lower().endswith(".toml")


def read_table(name: str) -> Table:
    """One of flatshot's by its name, or your own by its file."""
    index = _read(_HOME / "index.toml")
    if not is_a_file(name):
        require_known("table", name, index["tables"])
    path = Path(name) if is_a_file(name) else _HOME / f"{name}.toml"
    try:
        book = _checked(_read(path))
        rows, columns = book["rows"], book["columns"]
        cells = [_cell(path.stem, book, index["protocols"], row, column) for row in rows for column in columns]
        about = book.get("title", path.stem), book.get("note", "").strip(), book.get("cpu_hours")
        return Table(path.stem, name, *about, book.get("pairs", ()), cells)
    except KeyError as error:
        raise FlatshotError(f"cannot use the table {path}: it gives no {error}") from None
    except (OSError, ValueError, TypeError) as error:
        raise FlatshotError(f"cannot use the table {path}: {getattr(error, 'strerror', error)}") from None


def _read(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text(encoding="utf-8-sig"))


def _checked(book: dict[str, Any]) -> dict[str, Any]:
    for key in book:
        require_known("key", key, _ABOUT_A_TABLE)
    parts = {"rows": book["rows"], "columns": book["columns"], "settings": book.get("settings", {})}
    for name, part in [*parts.items(), *dict(book["rows"]).items(), *dict(book["columns"]).items()]:
        if not isinstance(part, dict):
            raise FlatshotError(f"{name} must be a table of settings, as in {{ shots = 5 }}")
    for pair in book.get("pairs", ()):
        if not isinstance(pair, list) or len(pair) != 2:
            raise FlatshotError(f"a pair is a list of two rows, not {pair!r}")
        for row in pair:
            require_known("row", row, book["rows"])
    require_count("seeds", book.get("seeds", 1))
    require_count("trials", book.get("trials", 0), minimum=0)
    return book


def _cell(table: str, book: Mapping[str, Any], protocols: Mapping[str, Any], row: str, column: str) -> Cell:
    """The row wins over the column, that over the table, and that over the `protocol` that any of them names."""
    columns = list(book["columns"])
    values = book.get("settings", {}) | book["columns"][column] | book["rows"][row]
    for key, value in values.items():
        if isinstance(value, list):
            if len(value) != len(columns):
                raise FlatshotError(f"{key} in row {row} has {len(value)} values, for {len(columns)} columns")
            values[key] = value[columns.index(column)]
    while (protocol := values.pop("protocol", None)) is not None:
        require_known("protocol", protocol, protocols)
        values = protocols[protocol] | values
    about = {key: values.pop(key) for key in _ABOUT_A_CELL if key in values}
    shortened, seeds, trials = gather(values.pop("shortened", {})), book.get("seeds", 1), book.get("trials", 0)
    require_known("row", about.get("equal_time", row), book["rows"])
    require_rate("seconds", about.get("seconds", 0))
    is_timing = book.get("timing", False)
    return Cell(table, row, column, about.pop("data"), gather(values), shortened, seeds, trials, is_timing, **about)


def digest(*values: Any) -> str:
    """A short name for JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:10]
