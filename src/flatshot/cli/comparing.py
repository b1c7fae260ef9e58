"""`compare`, `tune` and `report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from flatshot.cli.options import Data, Json, with_settings
from flatshot.cli.output import Terminal, print_json, print_rows, printable
from flatshot.core.errors import FlatshotError
from flatshot.experiments.config import CODE, Settings


@with_settings()
def compare(
    data: Data,
    out: Annotated[Path, typer.Option(help="A folder for the runs and the tables. The same command resumes it.")],
    settings: Settings,
    methods: Annotated[str | None, typer.Option(help="Their names, with commas between them.")] = None,
    seeds: Annotated[int, typer.Option(help="Runs of each method.")] = 3,
    sweep: Annotated[list[str] | None, typer.Option(help="A setting and its values, such as delta=0.01,0.1,2.")] = None,
    seconds: Annotated[float | None, typer.Option(help="Give each run this long, instead of equal steps.")] = None,
    trials: Annotated[int, typer.Option("--tune", help="First tune each method, for this many trials.")] = 0,
    as_json: Json = False,
) -> None:
    """Train methods on the same episodes over several seeds, and say which differences are real."""
    from flatshot.experiments import comparison, tables

    names = [name.strip() for name in methods.split(",")] if methods else [settings.get("method", "dgs-maml")]
    result = comparison.compare(
        data,
        out,
        settings,
        comparison.by_label(names),
        Terminal(),
        seeds=seeds,
        sweep=dict(map(_sweep, sweep or ())),
        seconds=seconds,
        trials=trials,
    )
    if as_json:
        return print_json(result)
    print(printable(tables.caption(result)))
    for rows in tables.tables(result):
        print()
        print_rows(rows, as_json=False)
    return None


def _sweep(text: str) -> tuple[str, Sequence[str]]:
    from flatshot.experiments.settings import Text

    name, _, values = (part.strip() for part in text.partition("="))
    if not values:
        raise FlatshotError(f"--sweep takes a setting and its values, as in delta=0.01,0.1; not {text!r}")
    return name, [Text(value.strip()) for value in values.split(",")]


@with_settings()
def tune(
    data: Data,
    settings: Settings,
    out: Annotated[Path, typer.Option(help="The study's folder. The same command resumes it.")] = Path("tuning"),
    trials: Annotated[int, typer.Option(help="Trainings in all, with any that are done.")] = 20,
    as_json: Json = False,
) -> None:
    """Search the learning rates and other numbers that no option fixes, and write a config for `train`."""
    from flatshot.experiments.tuning import tune
    from flatshot.training.evaluation import summarise

    result = tune(data, out, settings, trials, Terminal())
    if as_json:
        return print_json(result)
    best = ", ".join(f"{name} = {value}" for name, value in result["best"].items())
    print(f"Best of {result['trials']} trials: {best}; validation {summarise(result['validation'])}")
    if result["best_step"] == 0:
        print("That is the score of its starting weights: no step of training validated as well.")
    return print(printable(f"Train with --config {result['config']}"))


@with_settings(CODE, "device")
def report(
    folder: Annotated[Path, typer.Argument(help="A run or a comparison.")], settings: Settings, as_json: Json = False
) -> None:
    """Write FOLDER/report.html: results, curves and diagnostics on one page that works offline."""
    from flatshot.report import write_report

    page = str(write_report(folder, settings, Terminal()))
    return print_json({"report": page}) if as_json else print(printable(page))
