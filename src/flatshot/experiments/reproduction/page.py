"""Results beside the published figures: as rows for a terminal, and as a page of Markdown."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from flatshot.core.errors import FlatshotError
from flatshot.experiments.intervals import paired_difference
from flatshot.experiments.reproduction.definitions import Cell, Table
from flatshot.experiments.reproduction.running import Result, stored
from flatshot.experiments.tables import Rows, estimate, markdown_table, markdown_text
from flatshot.storage import runs

_MARK = "<!-- Written by `flatshot reproduce --page`. Edit the tables or the results, and not this page. -->"
_OPENING = """# Results

Accuracy is in %, on the test classes. The published figure is in brackets. An interval is 95%: over seeds where there
are several, and otherwise over test episodes, which leaves out the variation between trainings. A *shortened* cell
took fewer steps than its table has. Times are of one seed's training, validation and test.
`flatshot reproduce all --page FILE` runs every cell, and so fills in those that are not run."""


def grid(cells: Sequence[Cell], results: Mapping[str, Result]) -> Rows:
    """`results` go by the cell's name."""
    rows = {cell.row: {"": cell.row} | {each.column: "" for each in cells} for cell in cells}
    for cell in cells:
        published = "" if cell.published in (None, "") else f" ({cell.published})"
        rows[cell.row][cell.column] = _figure(results.get(cell.name), published)
    return list(rows.values())


def _figure(result: Result | None, published: str) -> str:
    if result is None:
        return f"not run{published}"
    marks = {"shortened": result["shortened"], "re-encoded copy": result["re_encoded"]}
    remarks = [mark for mark, applies in marks.items() if applies]
    remarks += [f"{key} = {value}" for key, value in result["changed"].items()]
    return ", ".join([estimate(result, result["metric"]) + published, *remarks])


def differences(table: Table, results: Mapping[str, Result]) -> Rows:
    """Paired by seed, where both rows were run on the same seeds and for as long."""
    rows = []
    for column in dict.fromkeys(cell.column for cell in table.cells):
        for first, second in table.pairs:
            pair = [results.get(f"{row}/{column}") for row in (first, second)]
            if pair[0] and pair[1] and _terms(pair[0]) == _terms(pair[1]) and len(pair[0]["scores"]) > 1:
                metric = pair[0]["metric"]
                found = paired_difference(pair[0] | {"name": first}, pair[1] | {"name": second}, metric)
                about = {"Difference": f"{second} − {first}", "In": column}
                rows.append(about | {"Paired by seed": estimate(found, metric, "+"), "Verdict": found["verdict"]})
    return rows


def _terms(result: Result) -> tuple[object, ...]:
    return result["first_seed"], len(result["scores"]), result["command"].partition(result["cell"])[2]


def _details(results: Mapping[str, Result]) -> Rows:
    return [
        {
            "Command": result["command"],
            "Steps": f"{result['steps']:,}",
            "Width": str(result.get("width", "")),
            "Norm": result["norm"],
            "Seeds × episodes": f"{len(result['scores'])} × {result['episodes']}" if result["scores"] else "",
            "Time": "" if result["seconds"] is None else duration(result["seconds"]),
            "Hardware": f"{result['hardware']}, torch {result['torch']}",
        }
        | ({"Tuned": _tuned(result)} if any(each.get("tuned") for each in results.values()) else {})
        for result in results.values()
    ]


def _tuned(result: Result) -> str:
    return ", ".join(f"{key.replace('_', '-')} {value}" for key, value in result["tuned"].items())


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def page(folder: Path, tables: Sequence[Table]) -> str:
    parts = [_MARK, _OPENING]
    for table in tables:
        results = {cell.name: result for cell in table.cells if (result := stored(folder, cell))}
        parts += [f"## {markdown_text(table.name)}", markdown_text(f"{table.title}. {table.note}")]
        parts += [markdown_table(rows) for rows in (grid(table.cells, results), differences(table, results)) if rows]
        if results:
            parts += ["<details><summary>How each was run</summary>", markdown_table(_details(results)), "</details>"]
    return "\n\n".join(parts) + "\n"


def require_writable(path: Path) -> None:
    if path.is_file() and path.read_bytes().startswith(_MARK.encode()):
        return
    if path.exists():
        raise FlatshotError(f"{path} is not a page that flatshot wrote, so it is not overwritten; choose another name")
    runs.require_new(path)
