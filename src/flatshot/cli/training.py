"""`train` and `evaluate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from flatshot.cli.options import Data, Json, with_settings
from flatshot.cli.output import Terminal, print_json, printable
from flatshot.experiments.config import CODE, EVALUATE, Settings


@with_settings()
def train(
    data: Data,
    out: Annotated[Path, typer.Option(help="The run's folder. The same command resumes a run that was stopped.")],
    settings: Settings,
    as_json: Json = False,
) -> None:
    """Meta-train, keep the weights that validate best, and test them. Defaults suit the data set and the method."""
    from flatshot.core import ranks
    from flatshot.experiments.observer import Observer
    from flatshot.experiments.setup import choose_device
    from flatshot.experiments.train import train

    with ranks.joined(choose_device(settings.get("device"))):
        if ranks.own() == 0:
            _show(train(data, out, settings, Terminal()), as_json)
        else:
            train(data, out, settings, Observer())


@with_settings(EVALUATE, CODE, takes_set=True)
def evaluate(
    run: Annotated[Path, typer.Argument(help="A run's folder.")],
    settings: Settings,
    data: Annotated[str | None, typer.Option(help="Other data than the run's own.")] = None,
    split: Annotated[str, typer.Option(help="test, or val to choose settings on.")] = "test",
    listing: Annotated[
        Path | None, typer.Option("--list", help="Write each query and its prediction to this new CSV file.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Test a run. What is not given is the run's own."""
    from flatshot.experiments.evaluate import evaluate
    from flatshot.experiments.tables import write_csv
    from flatshot.storage import runs

    if listing:
        runs.require_new(listing)
    result = evaluate(run, settings, Terminal(), source=data, split=split, list_queries=bool(listing))
    if listing:
        write_csv(listing, result.pop("queries"))
    _show(result, as_json)


def _show(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return print_json(result)
    print(printable(f"{result['method']} on {result['data']}: {result.get('split', 'test')} {_summary(result)}"))
    for name, baseline in result.get("baselines", {}).items():
        print(f"  {name}: {_summary(baseline, brief=True)}")
    if result.get("best_step") == 0:
        print("No step validated as well as the weights that training began with, so those were kept and tested.")
    if winners := result.get("beaten_by"):
        print(f"Meta-learning did not help here. As good or better: {', '.join(winners)}.")
    return None


def _summary(result: dict[str, Any], *, brief: bool = False) -> str:
    from flatshot.training.evaluation import summarise

    line = summarise(result)
    return (line.partition(" (")[0] if brief else line) + (f", rmse {result['rmse']:.4g}" if "rmse" in result else "")
