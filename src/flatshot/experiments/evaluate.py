"""Evaluate a saved run, on its own data or on other data."""

from pathlib import Path
from typing import Any

from flatshot.core.errors import FlatshotError, require_known
from flatshot.datasets import Tasks
from flatshot.engine.state import live_norms
from flatshot.experiments.config import CODE, DATA, EVALUATE, METHOD, Settings, only, without
from flatshot.experiments.listing import Listing
from flatshot.experiments.observer import Observer
from flatshot.experiments.opening import open_run, recorded_config
from flatshot.experiments.run_tasks import tasks_for
from flatshot.experiments.setup import make_method, origin_of
from flatshot.storage import runs
from flatshot.training.evaluation import Evaluation
from flatshot.training.learner import Learner


def evaluate(
    folder: Path,
    asked: Settings,
    observer: Observer,
    *,
    source: str | None = None,
    split: str = "test",
    list_queries: bool = False,
) -> dict[str, Any]:
    """With nothing asked, this repeats the run's own test. Returns JSON values, with the `queries` if listed."""
    require_known("split", split, ("val", "test"))
    learner, config = open_run(folder, asked), recorded_config(runs.read_description(folder), asked)
    _change_method(learner, without(asked, EVALUATE, CODE))
    norms = live_norms(learner.network(training=False))
    if config.norm == "running" and any(not layer.get_buffer("num_batches_tracked") for layer in norms):
        raise FlatshotError(f"{folder} stored no statistics as it trained, and --norm running needs them; leave it out")
    tasks = tasks_for(learner, split, source, observer, **only(asked, DATA))
    listing = Listing(tasks, seed := asked.get("seed", learner.seed))
    with observer.stage("evaluating", config.episodes) as advance:
        evaluation = learner.evaluate(
            tasks,
            config.episodes,
            seed=seed,
            inner_steps=config.inner_steps,
            norm=config.norm,
            predict_with=config.predict_with,
            report=advance,
            inspect=listing.add if list_queries else None,
        )
    about = {"method": learner.method.name, "data": origin_of(tasks).source, "split": split, "run": str(folder)}
    return report_of(evaluation, tasks) | about | ({"queries": listing.rows} if list_queries else {})


def _change_method(learner: Learner, changes: Settings) -> None:
    """Only a number that the method is computed with can change once it is trained."""
    for name, value in changes.items():
        if name not in only(changes, METHOD) or isinstance(value, str | list):
            raise FlatshotError(f"{name} is decided by training, so evaluate cannot change it")
    if changes:
        learner.method = make_method(changes | {"method": learner.method})


def report_of(evaluation: Evaluation, tasks: Tasks) -> dict[str, Any]:
    """As JSON values. A table's values also get their error in the target's own units."""
    result = evaluation.to_json()
    return result | {"rmse": result["mse"] ** 0.5} if tasks.unit and result["mse"] is not None else result
