"""Results as tables: for the terminal, Markdown, LaTeX, spreadsheets and the report."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tabulate import LATEX_ESCAPE_RULES, DataRow, TableFormat, tabulate  # type: ignore[import-untyped]

from flatshot.storage import runs

Rows = Sequence[Mapping[str, str]]

_RATES = {"inner_lr": "Inner LR", "inner_steps": "Inner steps", "outer_lr": "Outer LR"}
# What tabulate leaves alone. A row that began with either of the last two would give arguments to the line break.
_LATEX_SIGNS = str.maketrans({"±": r"$\pm$", "−": "$-$", "[": "{[}", "*": "{*}"})
# Unpadded, so that one new result changes one line of a page.
_ROW = DataRow("| ", " | ", " |")
_MARKDOWN = TableFormat(None, lambda widths, _: "|" + " --- |" * len(widths), None, None, _ROW, _ROW, 0, None)


def write_all(folder: Path, comparison: Mapping[str, Any]) -> None:
    runs.replace_file(folder / "comparison.md", markdown(comparison).encode())
    runs.replace_file(folder / "comparison.tex", latex(comparison).encode())
    columns = ("name", "mean", "ci95", "steps", "ms_per_step", "peak_mib", *_RATES)
    write_csv(folder / "comparison.csv", [{key: row[key] for key in columns} for row in comparison["methods"]])
    write_csv(folder / "differences.csv", comparison["differences"])


def caption(comparison: Mapping[str, Any]) -> str:
    budget = f"equal time ({comparison['seconds']:g} s)" if comparison["seconds"] else "equal steps"
    tuning = f"{comparison['trials']} tuning trials each" if comparison["trials"] else "no tuning"
    return (
        f"{comparison['data']}, {comparison['norm']} norm, {budget}, {tuning}, on {comparison['device']}. "
        f"Means and 95% intervals over {comparison['seeds']} seeds of {comparison['episodes']} test episodes."
    )


def estimate(row: Mapping[str, Any], metric: str, sign: str = "") -> str:
    """A `mean` with its `ci95`."""
    if row["mean"] is None:
        return "diverged"
    scale, form = (100, ".2f") if metric == "accuracy" else (1, "#.3g")
    interval = "" if row["ci95"] is None else f" ± {scale * row['ci95']:{form}}"
    return f"{scale * row['mean']:{sign}{form}}{interval}"


def tables(comparison: Mapping[str, Any]) -> tuple[Rows, Rows]:
    """One of the methods, and one of their paired differences."""
    metric = comparison["metric"]
    heading = "Accuracy, %" if metric == "accuracy" else "MSE"
    methods = [
        {
            "Method": row["name"],
            heading: estimate(row, metric),
            **{title: "-" if row.get(key) is None else f"{row[key]:g}" for key, title in _RATES.items()},
            "Steps": str(row["steps"]),
            "ms a step": f"{row['ms_per_step']:.1f}",
            "Peak MiB": f"{row['peak_mib']:.1f}",
        }
        for row in comparison["methods"]
    ]
    differences = [
        {
            "Difference": f"{row['second']} − {row['first']}",
            heading: estimate(row, metric, "+"),
            "Verdict": row["verdict"],
        }
        for row in comparison["differences"]
    ]
    return methods, differences


def markdown(comparison: Mapping[str, Any]) -> str:
    return "\n\n".join([markdown_text(caption(comparison)), *map(markdown_table, tables(comparison))]) + "\n"


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&!#$~]", r"\\\g<0>", _one_line(text))


def markdown_table(rows: Rows) -> str:
    return _laid_out(rows, markdown_text, tablefmt=_MARKDOWN, stralign=None)


def latex(comparison: Mapping[str, Any]) -> str:
    """Needs the booktabs package."""
    methods, differences = (
        _laid_out(rows, _one_line, tablefmt="latex_booktabs", stralign="right", colalign=["left"])
        for rows in tables(comparison)
    )
    title = _one_line(caption(comparison)).translate(str.maketrans(LATEX_ESCAPE_RULES))
    opening = [r"\begin{table}", r"\centering", rf"\caption{{{title}}}"]
    return "\n".join([*opening, methods, r"\par\medskip", differences, r"\end{table}", ""]).translate(_LATEX_SIGNS)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _laid_out(rows: Rows, escape: Callable[[str], str], **style: Any) -> str:
    header, *body = ([escape(cell) for cell in cells] for cells in (rows[0], *(row.values() for row in rows)))
    return str(tabulate(body, header, disable_numparse=True, **style))


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Each of a row's `probabilities` gets a column. The byte-order mark tells Excel that this is UTF-8."""

    def cells(row: Mapping[str, Any]) -> dict[str, Any]:
        chances = {f"probability of {name}": chance for name, chance in row.get("probabilities", {}).items()}
        return {key: _as_text(value) for key, value in row.items() if key != "probabilities"} | chances

    flat, text = list(map(cells, rows)), io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in flat for key in row)))
    writer.writeheader()
    writer.writerows(flat)
    runs.replace_file(path, text.getvalue().encode("utf-8-sig", "backslashreplace"))


def _as_text(value: Any) -> Any:
    """A leading apostrophe stops a spreadsheet from running text as a formula. A negative number needs none."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*(?!-[\d.]+\Z)[=+@-]|[\t\r]", value) else value
