"""`reproduce`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flatshot.cli.options import Json, with_settings
from flatshot.cli.output import Terminal, print_json, print_rows, printable
from flatshot.core.errors import FlatshotError
from flatshot.experiments.config import REPRODUCE, Settings

if TYPE_CHECKING:
    from flatshot.experiments.reproduction.definitions import Table

_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


@with_settings(REPRODUCE, "imports")
def reproduce(
    settings: Settings,
    name: Annotated[str | None, typer.Argument(help="A table, all, or a TOML file. With none they are listed.")] = None,
    cell: Annotated[list[str] | None, typer.Option(help="ROW/COLUMN, a row or a column. It may be repeated.")] = None,
    budget: Annotated[str | None, typer.Option(help="Shorten the runs to take this long in all: 90s, 5m, 2h.")] = None,
    seeds: Annotated[int | None, typer.Option(help="Runs of each cell, if not the table's own number.")] = None,
    estimate: Annotated[bool, typer.Option("--estimate", help="Only say how long each cell would take here.")] = False,
    out: Annotated[Path, typer.Option(help="A folder for results and runs. The same command resumes.")] = Path(
        "results"
    ),
    page: Annotated[Path | None, typer.Option(help="Write every result in that folder to this Markdown file.")] = None,
    as_json: Json = False,
) -> None:
    """Run a table of either paper, and print each result beside the published figure."""
    from flatshot.experiments.reproduction import page as pages
    from flatshot.experiments.reproduction.definitions import every_table, is_a_file, read_table
    from flatshot.experiments.reproduction.running import Reproduction
    from flatshot.storage import runs

    if name in (None, "all") and cell:
        raise FlatshotError("--cell needs the name of one table")
    tables = every_table() if name is None or name == "all" else [read_table(name)]
    if name is None and page is None:
        return print_rows([_listing(table, as_json) for table in tables], as_json=as_json)
    chosen = [(table, each) for table in tables if name for each in table.select(cell or ())]
    seconds = None if budget is None else _seconds(budget)
    if seconds is not None and "steps" in settings:
        raise FlatshotError("give --steps or --budget, but not both")

    reproduction = Reproduction(out, settings, seeds, Terminal())
    if estimate:
        times = [(each, reproduction.estimate(table, each)) for table, each in chosen]
        rows = [
            {"table": each.table, "cell": each.name}
            | ({"seconds": time} if as_json else {"time": pages.duration(time)})
            for each, time in times
        ]
        return print_rows(rows, as_json=as_json)
    if page is not None:
        pages.require_writable(page)
    results = reproduction.run(chosen, seconds)
    if page is not None:
        runs.replace_file(page, pages.page(out, tables if name and is_a_file(name) else every_table()).encode())
    if as_json:
        return print_json({"cells": results, "page": page and str(page)})
    for table in tables if name else ():
        _show(table, {result["cell"]: result for result in results if result["table"] == table.name})
    return print(printable(f"Wrote {page}")) if page else None


def _listing(table: "Table", as_json: bool) -> dict[str, Any]:
    about: dict[str, Any] = {"name": table.name, "title": table.title}
    if as_json:
        return about | {"cells": [cell.name for cell in table.cells], "cpu_hours": table.cpu_hours}
    return about | {"cells": len(table.cells), "CPU hours": table.cpu_hours}


def _seconds(budget: str) -> float:
    parts = re.fullmatch(r"\s*(\d*\.?\d+)\s*(s|m|min|h|)\s*", budget.lower())
    if parts is None or float(parts[1]) == 0:
        raise FlatshotError(f"--budget takes a time above zero, such as 90s, 5m or 2h; not {budget!r}")
    return float(parts[1]) * _UNITS[parts[2]]


def _show(table: "Table", results: dict[str, dict[str, Any]]) -> None:
    from flatshot.experiments.reproduction.page import differences, grid

    norms = " and ".join(sorted({result["norm"] for result in results.values()}))
    print(printable(f"{table.title}; {norms} norm. Ours with its 95% interval, and the published figure in brackets."))
    for rows in grid([cell for cell in table.cells if cell.name in results], results), differences(table, results):
        if rows:
            print_rows(rows, as_json=False)
            print()
