"""A comparison as tables of text, for the terminal, Markdown, LaTeX and the report."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

Rows = Sequence[Mapping[str, str]]

_RATES = {"inner_lr": "Inner LR", "inner_steps": "Inner steps", "outer_lr": "Outer LR"}
_LATEX = {
    "±": r"$\pm$",
    "−": "$-$",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
}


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
    return re.sub(r"[\\`*_\[\]<>|&!#$~]", r"\\\g<0>", " ".join(text.split()))


def markdown_table(rows: Rows) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(markdown_text, cells))} |" for cells in lines)


def latex(comparison: Mapping[str, Any]) -> str:
    """Needs the booktabs package."""

    def escape(text: str) -> str:
        return re.sub(r"[±−\\~^<>&%$#_{}]", lambda found: _LATEX.get(found[0], f"\\{found[0]}"), " ".join(text.split()))

    def table(rows: Rows) -> list[str]:
        header, *body = (
            " & ".join(map(escape, cells)) + r" \\" for cells in (rows[0], *(row.values() for row in rows))
        )
        columns = "l" + "r" * (len(rows[0]) - 1)
        return [
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            header,
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}",
        ]

    methods, differences = map(table, tables(comparison))
    opening = [r"\begin{table}", r"\centering", rf"\caption{{{escape(caption(comparison))}}}"]
    return "\n".join([*opening, *methods, r"\par\medskip", *differences, r"\end{table}", ""])
