"""`predict` and `export`."""

from pathlib import Path
from typing import Annotated

import typer

from flatshot.cli.options import Json, with_settings
from flatshot.cli.output import Terminal, print_json, print_rows
from flatshot.experiments.config import CODE, Settings

Run = Annotated[Path, typer.Argument(help="A run's folder, or a saved predictor's.")]
Support = Annotated[
    Path | None, typer.Option(help="Examples to adapt a run to: a folder of class folders, or a table.")
]


@with_settings(CODE, "device", takes_set=True)
def predict(
    run: Run,
    settings: Settings,
    inputs: Annotated[list[str] | None, typer.Argument(help="Images or folders of them, tables, or texts.")] = None,
    support: Support = None,
    out: Annotated[Path | None, typer.Option(help="Write a new CSV file, with every class's probability.")] = None,
    save: Annotated[Path | None, typer.Option(help="Keep the adapted predictor in this new folder.")] = None,
    as_json: Json = False,
) -> None:
    """Adapt a run to your examples, and give each input's class or value."""
    from flatshot.experiments.predict import GroupPredictors
    from flatshot.experiments.tables import write_csv
    from flatshot.storage import runs

    if not inputs and (out or not save):
        raise typer.BadParameter("give something to predict", param_hint="INPUTS")
    if out:
        runs.require_new(out)
    if save:
        runs.require_unused(save)
    predictors = GroupPredictors(run, support, settings)
    rows = predictors.rows(inputs or [])
    if blank := sum(row["prediction"] is None for row in rows):
        Terminal().say(f"blank texts, which get no prediction: {blank:,}")
    if save:
        predictors.predictor().save(save)
        Terminal().say(f"saved the predictor in {save}")
    if out:
        write_csv(out, rows)
        Terminal().say(f"wrote {len(rows):,} predictions to {out}")
    if as_json:
        print_json(rows)
    elif rows and not out:
        shown = [{key: "" if row[key] is None else row[key] for key in row if key != "probabilities"} for row in rows]
        print_rows(shown, as_json=False)


@with_settings(CODE, takes_set=True)
def export(
    run: Run,
    settings: Settings,
    out: Annotated[Path, typer.Option(help="The new .onnx file.")],
    support: Support = None,
    as_json: Json = False,
) -> None:
    """Write an adapted predictor as ONNX."""
    from flatshot.experiments.predict import GroupPredictors

    about = GroupPredictors(run, support, settings | {"device": "cpu"}).predictor().export(out)
    if as_json:
        print_json({"file": str(out)} | about)
    else:
        print(f"wrote {out}: {', '.join(about['inputs'])} in, {about['output']} out")
