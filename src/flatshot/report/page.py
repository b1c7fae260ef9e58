"""Puts the findings into the page. The template escapes all text."""

import base64
from importlib import resources
from pathlib import Path
from typing import Any

from flatshot.core.extras import need
from flatshot.experiments import tables
from flatshot.experiments.comparison import COMPARISON
from flatshot.experiments.config import Settings
from flatshot.experiments.observer import Observer
from flatshot.report.findings import TASKS, Findings, examine
from flatshot.report.plots import plots
from flatshot.storage import runs
from flatshot.training.evaluation import summarise


def write_report(folder: Path, asked: Settings, observer: Observer) -> Path:
    """For a comparison, the diagnostics are of each method's first seed."""
    jinja, _ = need("jinja2"), need("matplotlib")
    comparison, chosen = _contents(folder)
    found = []
    with observer.stage("diagnosing", len(chosen)) as advance:
        for name, run in chosen.items():
            found.append(examine(name, run, asked))
            advance(len(found))
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    page = jinja.Template(template, autoescape=True, trim_blocks=True).render(
        title=folder.resolve().name,
        caption=tables.caption(comparison) if comparison else _caption(found[0]),
        results=tables.tables(comparison) if comparison else [],
        tasks=TASKS,
        sharpness=[row for run in found if (row := _sharpness(run))],
        bounds=[row for run in found if (row := _pac_bayes(run))],
        plots=[(plot, base64.b64encode(plot.svg()).decode()) for plot in plots(found)],
        runs=found,
    )
    runs.replace_file(folder / "report.html", page.encode("utf-8", "backslashreplace"))
    return folder / "report.html"


def _contents(folder: Path) -> tuple[dict[str, Any] | None, dict[str, Path]]:
    if not (folder / COMPARISON).exists():
        return None, {runs.read_description(folder)["method"]["name"]: folder}
    comparison = runs.read_json(folder / COMPARISON)
    finished = [arm for arm in comparison["methods"] if arm["scores"][0] is not None]
    return comparison, {arm["name"]: folder / arm["runs"][0] for arm in finished}


def _caption(run: Findings) -> str:
    result = run.description.get("result")
    if not result:
        return run.name
    kept = (
        " No step validated as well as the starting weights, which were kept." if result.get("best_step") == 0 else ""
    )
    return f"{run.name} on {result['data']}: test {summarise(result)}.{kept}"


def _sharpness(run: Findings) -> dict[str, str] | None:
    if not ((sharpness := run.results.get("sharpness")) and (curvature := run.results.get("curvature"))):
        return None
    return {
        "Method": run.name,
        "Gap at δ = 0": f"{run.results['gap_without_delta']:.3g}",
        "δ": f"{run.delta:g}",
        "Surrogate gap": f"{sharpness.surrogate_gap:.3g}",
        "Cosine of g and g_p": f"{sharpness.cosine:.3f}",
        "Top eigenvalue": f"{curvature.top_eigenvalue:.4g}",
        "Trace": f"{curvature.trace:.4g} ± {curvature.trace_ci95:.3g}",
        "Smoothness L (an estimate)": f"{curvature.smoothness:.4g}",
    }


def _pac_bayes(run: Findings) -> dict[str, str] | None:
    if not (bound := run.results.get("pac_bayes")):
        return None
    return {
        "Method": run.name,
        "Bound on the error": f"{bound.bound:.1%}" + (" (vacuous)" if bound.vacuous else ""),
        "Measured error": f"{bound.error:.1%}",
        "σ": f"{bound.spread:g}",
        "KL": f"{bound.divergence:,.0f}",
        "Training tasks": f"{bound.tasks:,}",
    }
