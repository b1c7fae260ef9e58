"""Evaluate a saved run, on its own data or on other data."""

from pathlib import Path
from typing import Any

from flatshot.core.errors import FlatshotError, require_known
from flatshot.datasets import Tasks
from flatshot.engine.state import live_norms
from flatshot.experiments.listing import Listing
from flatshot.experiments.observer import Observer
from flatshot.experiments.run_tasks import tasks_for
from flatshot.experiments.settings import DATA, Settings
from flatshot.experiments.setup import choose_device, origin_of
from flatshot.storage import runs
from flatshot.training.evaluation import Evaluation
from flatshot.training.loading import load


def evaluate(
    folder: Path,
    asked: Settings,
    *,
    source: str | None = None,
    split: str = "test",
    observer: Observer | None = None,
    list_queries: bool = False,
) -> dict[str, Any]:
    """With nothing asked, this repeats the run's own test. Returns JSON values, with the `queries` if listed."""
    require_known("split", split, ("val", "test"))
    learner = load(folder, device=choose_device(asked.device))
    own = Settings.of(runs.read_description(folder).get("settings", {})).pick("episodes", "predict_with")
    options: dict[str, Any] = {"episodes": 600}
    options |= own | asked.pick("episodes", "predict_with", "inner_steps", "norm", "seed")
    observer = observer or Observer()
    norms = live_norms(learner.network(training=False))
    if asked.norm == "running" and any(not layer.get_buffer("num_batches_tracked") for layer in norms):
        raise FlatshotError(f"{folder} stored no statistics as it trained, and --norm running needs them; leave it out")
    tasks = tasks_for(learner, split, source, observer, **asked.given(DATA))
    listing = Listing(tasks, options.get("seed", learner.seed))
    with observer.stage("evaluating", options["episodes"]) as advance:
        evaluation = learner.evaluate(tasks, report=advance, inspect=listing.add if list_queries else None, **options)
    about = {"method": learner.method.name, "data": origin_of(tasks).source, "split": split, "run": str(folder)}
    return report_of(evaluation, tasks) | about | ({"queries": listing.rows} if list_queries else {})


def report_of(evaluation: Evaluation, tasks: Tasks) -> dict[str, Any]:
    """As JSON values. A table's values also get their error in the target's own units."""
    result = evaluation.to_json()
    return result | {"rmse": result["mse"] ** 0.5} if tasks.unit and result["mse"] is not None else result
