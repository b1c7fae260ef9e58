"""Evaluate a saved run, on its own data or on other data."""

from pathlib import Path
from typing import Any

from flatshot.core.errors import FlatshotError, require_known
from flatshot.datasets import Tasks
from flatshot.experiments.config import DATA, EVALUATE, Settings, only
from flatshot.experiments.listing import Listing
from flatshot.experiments.observer import Observer
from flatshot.experiments.opening import open_run, recorded_config
from flatshot.experiments.run_tasks import tasks_for
from flatshot.experiments.setup import origin_of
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
    learner, description = open_run(folder, asked, takes=EVALUATE), runs.read_description(folder)
    config = recorded_config(description, asked)
    if config.norm == "running" and _lacks_statistics(learner, description):
        raise FlatshotError(f"{folder} stored no statistics as it trained, and --norm running needs them; leave it out")
    tasks = tasks_for(learner, split, source, observer, **only(asked, DATA))
    listing = Listing(tasks, seed := asked.get("seed", learner.seed))
    with observer.stage("evaluating", config.episodes) as advance:
        evaluation = learner.evaluate(
            tasks,
            config.episodes,
            seed=seed,
            norm=config.norm,
            predict_with=config.predict_with,
            report=advance,
            inspect=listing.add if list_queries else None,
        )
    about = {"method": learner.method.name, "data": origin_of(tasks).source, "split": split, "run": str(folder)}
    return report_of(evaluation, tasks) | about | ({"queries": listing.rows} if list_queries else {})


def _lacks_statistics(learner: Learner, description: dict[str, Any]) -> bool:
    """Whether a norm that training was to keep statistics for has seen no batch."""
    frozen = {name.rpartition(".")[0] for name in description["frozen_norms"]}
    return learner.norm != "running" and any(
        name.endswith(".num_batches_tracked") and name.rpartition(".")[0] not in frozen and not count
        for name, count in learner.meta_model.named_buffers()
    )


def report_of(evaluation: Evaluation, tasks: Tasks) -> dict[str, Any]:
    """As JSON values. A table's values also get their error in the target's own units."""
    result = evaluation.to_json()
    return result | {"rmse": result["mse"] ** 0.5} if tasks.unit and result["mse"] is not None else result
