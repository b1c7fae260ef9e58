"""Train several methods on the same episodes, over several seeds, and say which differences are real."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from flatshot import methods
from flatshot.core.errors import DivergedError, FlatshotError, require_count, require_known
from flatshot.core.extras import need
from flatshot.engine.runtime.memory import MemoryMeter
from flatshot.experiments import costs
from flatshot.experiments.intervals import over_seeds, paired_difference
from flatshot.experiments.observer import Observer
from flatshot.experiments.settings import METHOD, Settings
from flatshot.experiments.setup import Experiment, origin_of, seeded, set_up
from flatshot.experiments.train import train
from flatshot.experiments.tune import tune
from flatshot.storage import migrations, runs

COMPARISON, _PLAN = "comparison.json", "plan.json"
# A recipe may give a method its own values of these. Here all get the first method's.
_COMMON = (
    "steps",
    "meta_batch",
    "train_ways",
    "train_shots",
    "train_queries",
    "model",
    "width",
    "validate_every",
    "episodes",
    "seed",
)
# Closer than `train` would validate, so that a short comparison has curves to plot.
_FEWEST_STEPS_BETWEEN = 20


def compare(
    source: str,
    folder: Path,
    asked: Settings,
    names: Sequence[str],
    *,
    seeds: int = 3,
    sweep: Sequence[Settings] = (),
    seconds: float | None = None,
    trials: int = 0,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """Each method, at each setting in `sweep`, is tuned for `trials` and trained for equal steps or `seconds`."""
    observer = observer or Observer()
    require_count("seeds", seeds)
    require_count("the number of tuning trials", trials, minimum=0)
    if seconds is not None and (not seconds > 0 or asked.steps is not None):
        raise FlatshotError("compare at equal --steps, or at equal --seconds above 0, but not both")
    if trials:
        need("optuna")
    arms = _arms(names, asked, sweep)
    first = set_up(source, next(iter(arms.values())))
    arms = {name: Settings(**first.settings.pick(*_COMMON)) | settings for name, settings in arms.items()}
    metric, results = "mse" if first.data.test.ways is None else "accuracy", []
    budget = {"data": first.data_identity, "seconds": seconds, "trials": trials}
    measured = _begin(folder, source, arms, budget, first.copies)

    for name, settings in arms.items():
        place = Path(name.replace(" ", "-").replace("/", "-"))
        if seconds is not None:
            settings = replace(settings, steps=max(1, round(1000 * seconds / measured[name]["ms_per_step"])))
        if trials:
            settings |= Settings.read(
                Path(tune(source, folder / place / "tuning", settings, trials, observer)["config"])
            )
        if settings.validate_every is None:
            settings = replace(settings, validate_every=max(_FEWEST_STEPS_BETWEEN, (settings.steps or 0) // 10))
        by_seed = {place / f"seed-{each.seed}": each for each in seeded(source, settings, seeds)}
        scores = [_score(source, folder / run, each, metric, observer) for run, each in by_seed.items()]
        about = {"name": name, "steps": settings.steps, "runs": [run.as_posix() for run in by_seed], "scores": scores}
        results.append(about | _rates(set_up(source, settings)) | over_seeds(scores) | measured[name])

    comparison = {
        "data": origin_of(first.data.test).source,
        "metric": metric,
        "norm": first.settings.norm,
        "episodes": first.settings.episodes,
        "seeds": seeds,
        "seconds": seconds,
        "trials": trials,
        "device": str(first.learner.device),
        "methods": results,
        "differences": [paired_difference(*pair, metric) for pair in itertools.combinations(results, 2)],
    }
    runs.write_json(folder / COMPARISON, comparison)
    return comparison


def _begin(
    folder: Path, source: str, arms: dict[str, Settings], budget: dict[str, Any], copies: int
) -> dict[str, dict[str, float]]:
    """Each arm's cost. It is measured once and kept, so that a comparison at equal time resumes with the same steps."""
    plan = budget | {name: set_up(source, settings).settings_identity for name, settings in arms.items()}
    if not (folder / _PLAN).exists():
        runs.claim(folder)
        measured = {name: _cost_of_a_step(set_up(source, settings)) for name, settings in arms.items()}
        runs.write_json(folder / _PLAN, {"plan": plan, "costs": measured})
    earlier = runs.read_json(folder / _PLAN)
    runs.require_same(folder, migrations.allowing_for_copies(earlier["plan"], plan, copies), plan)
    return dict(earlier["costs"])


def _arms(names: Sequence[str], asked: Settings, sweep: Sequence[Settings]) -> dict[str, Settings]:
    """What is compared, by name. A method that has no use for the swept setting runs once."""
    for name in names:
        require_known("method", name, methods.METHODS)
    arms = {}
    for name, point in itertools.product(names, sweep or [Settings()]):
        settings = _for_method(name, names, asked | point)
        swept = [f"{key}={value}" for key, value in settings.pick(*point.given()).items()]
        arms[" ".join([name, *swept])] = settings
    if len(arms) < 2:
        raise FlatshotError("there is nothing to compare; give two --methods or more, or a --sweep")
    return arms


def _for_method(name: str, names: Sequence[str], asked: Settings) -> Settings:
    """A setting goes to the methods that take it. If none does it goes to all, which then say why not."""
    parts = asked.pick("inner", "outer")

    def takes(name: str, key: str, value: Any) -> bool:
        if key == "co_learner":
            return methods.method(name).co_learner is not None
        try:
            methods.method(name, **parts | {key: 0.0 if value == "auto" else value})
        except FlatshotError:
            return False
        return True

    unused: dict[str, Any] = {
        key: None
        for key, value in replace(asked, method=None).given(METHOD).items()
        if not takes(name, key, value) and any(takes(other, key, value) for other in names)
    }
    return replace(asked, method=name, **unused)


def _score(source: str, folder: Path, settings: Settings, metric: str, observer: Observer) -> float | None:
    observer.say(f"{folder.parent.name}, seed {settings.seed}")
    try:
        result = train(source, folder, settings, observer)
    except DivergedError as error:
        observer.say(str(error))
        return None
    if result.get("best_step") == 0:
        observer.say("no step validated as well as the starting weights, so the score is theirs")
    score: float | None = result[metric]
    return score


def _rates(experiment: Experiment) -> dict[str, float | None]:
    """A method that does not adapt has no inner ones."""
    method = experiment.learner.method
    return {
        "inner_lr": None if method.is_metric else method.inner_lr,
        "inner_steps": None if method.is_metric else method.inner_steps,
        "outer_lr": experiment.learner.optimizer.defaults["lr"],
    }


def _cost_of_a_step(experiment: Experiment) -> dict[str, float]:
    milliseconds = 1000 * costs.of_a_step(experiment)
    with MemoryMeter() as meter:
        costs.take_step(experiment)
    return {"ms_per_step": milliseconds, "peak_mib": meter.peak / 2**20}
