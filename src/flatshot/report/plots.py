"""The report's plots, as SVG."""

import io
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from flatshot.core.extras import need
from flatshot.report.findings import Findings
from flatshot.training.evaluation import metric_in

# Names from users' data must not be read as mathematics.
_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "svg.hashsalt": "flatshot"}


class Line(NamedTuple):
    run: int
    label: str
    x: Sequence[Any]
    y: Sequence[float | None]
    dashed: bool = False


class Plot(NamedTuple):
    title: str
    note: str
    x_label: str
    y_label: str
    lines: list[Line]
    logarithmic: bool = False

    def svg(self) -> bytes:
        with need("matplotlib").rc_context(_STYLE):
            figure = need("matplotlib.figure").Figure(figsize=(5.2, 3.4), layout="constrained")
            axes = figure.subplots()
            for line in self.lines:
                y = [float("nan") if value is None else value for value in line.y]
                axes.plot(line.x, y, ".--" if line.dashed else ".-", color=f"C{line.run}", label=line.label)
            axes.set(xlabel=self.x_label, ylabel=self.y_label, yscale="log" if self.logarithmic else "linear")
            if self.logarithmic:
                axes.yaxis.set_major_formatter("{x:g}")
                axes.yaxis.set_minor_formatter("")
            if isinstance(self.lines[0].x[0], str):
                axes.tick_params("x", labelrotation=30)
            axes.legend(frameon=False, fontsize="small")
            figure.savefig(
                image := io.BytesIO(), format="svg", facecolor="white", metadata={"Date": None, "Creator": None}
            )
        return image.getvalue()


def plots(runs: Sequence[Findings]) -> list[Plot]:
    """Each run has one colour throughout."""

    def each(diagnostic: str) -> Iterator[tuple[int, str, Any]]:
        return ((i, run.name, run.results[diagnostic]) for i, run in enumerate(runs) if run.results.get(diagnostic))

    def curve(index: int, run: Findings, *keys: str) -> Line:
        start = [{"step": 0, "validation": row["start_validation"]} for row in run.history if "start_validation" in row]
        rows = [row for row in (*start, *run.history) if keys[0] in row]
        values = [row[keys[0]][keys[1]] if keys[1:] else row[keys[0]] for row in rows]
        return Line(index, run.name, [row["step"] for row in rows], values)

    scores = (row["validation"] for run in runs for row in run.history if "validation" in row)
    metric = next(map(metric_in, scores), "score")
    candidates = [
        Plot(
            "Training loss",
            "The outer loss, with the co-learner's term where there is one.",
            "outer step",
            "loss",
            [curve(i, run, "loss") for i, run in enumerate(runs)],
        ),
        Plot(
            "Validation",
            "The weights that did best here are the ones kept.",
            "outer step",
            metric,
            [curve(i, run, "validation", metric) for i, run in enumerate(runs)],
        ),
        Plot(
            "Score against inner steps",
            "On validation episodes.",
            "inner steps",
            metric,
            [
                Line(i, name, list(by), [one.mean for one in by.values()])
                for i, name, by in each("score_by_inner_steps")
            ],
        ),
        Plot(
            "Loss landscape",
            "The query loss along one random direction. Dashed: before adaptation. Solid: after.",
            "distance, in each tensor's own norm",
            "query loss",
            [
                line
                for i, name, slices in each("landscape")
                for line in (
                    Line(i, "", slices.distances, slices.before, True),
                    Line(i, name, slices.distances, slices.after),
                )
            ],
        ),
        Plot(
            "Gradient norm and its bound",
            "Solid: measured. Dashed: 4L₀/(γT) + L²α², where the smoothness L is an estimate at the final weights. The "
            "bound is for plain descent on exact gradients, so here it is a yardstick and no promise.",
            "outer steps T",
            "mean squared gradient norm",
            [
                line
                for i, name, curves in each("convergence")
                for line in (
                    Line(i, name, curves.steps, curves.measured),
                    Line(i, "", curves.steps, curves.bound, True),
                )
            ],
            logarithmic=True,
        ),
        Plot(
            "What adaptation changes",
            "CKA of each layer's outputs before and after adaptation. 1 is no change.",
            "",
            "CKA",
            [Line(i, name, list(layers), list(layers.values())) for i, name, layers in each("cka")],
        ),
        Plot(
            "Do the head and the co-learner agree?",
            "The cosine of their meta-gradients on each layer. CML's theorem needs it positive on the body.",
            "",
            "cosine",
            [Line(i, name, list(by), [one.cosine for one in by.values()]) for i, name, by in each("head_agreement")],
        ),
        Plot(
            "The two heads' gradient norms",
            "Solid: the head. Dashed: the co-learner.",
            "",
            "norm",
            [
                line
                for i, name, by in each("head_agreement")
                for line in (
                    Line(i, name, list(by), [one.head_norm for one in by.values()]),
                    Line(i, "", list(by), [one.co_learner_norm for one in by.values()], True),
                )
            ],
        ),
    ]
    return [plot._replace(lines=lines) for plot in candidates if (lines := [line for line in plot.lines if line.x])]
