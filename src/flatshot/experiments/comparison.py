"""Train several methods on the same episodes, over several seeds, and say which differences are real."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flatshot.core.errors import FlatshotError, require_count
from flatshot.core.extras import need
from flatshot.engine.runtime.memory import MemoryMeter
from flatshot.experiments import costs, tables
from flatshot.experiments.config import SHARED, Settings, only, to_json, without
from flatshot.experiments.experiment import Experiment
from flatshot.experiments.identity import copies_in, data_identity, settings_identity
from flatshot.experiments.intervals import over_seeds, paired_difference
from flatshot.experiments.observer import Observer
from flatshot.experiments.own_code import OwnModel
from flatshot.experiments.recipes import resolve
from flatshot.experiments.settings import gather
from flatshot.experiments.setup import Source, make_method, origin_of, taken_by
from flatshot.experiments.train import for_each_seed, train_unless_diverging
from flatshot.experiments.tuning import tune
from flatshot.methods import Method
from flatshot.storage import migrations, runs

COMPARISON, _PLAN = "comparison.json", "plan.json"
# Closer than `train` would validate, so that a short comparison has curves to plot.
_FEWEST_STEPS_BETWEEN = 20

Methods = Mapping[str, str | Method]
"""By what the tables call them."""


def by_label(methods: Sequence[str | Method] | Methods) -> Methods:
    if isinstance(methods, Mapping):
        return methods
    labelled: dict[str, str | Method] = {}
    for method in methods:
        label = method.name if isinstance(method, Method) else method
        if labelled.setdefault(label, method) != method:
            raise FlatshotError(f"two different methods are called {label}; give a dict from a label to each method")
    return labelled


def compare(
    source: Source,
    folder: Path,
    asked: Settings,
    methods: Methods,
    observer: Observer,
    *,
    seeds: int,
    sweep: Mapping[str, Sequence[Any]],
    seconds: float | None,
    trials: int,
) -> dict[str, Any]:
    """Each method, at each value in `sweep`, is tuned for `trials` and trained for equal steps or `seconds`."""
    require_count("seeds", seeds)
    require_count("the number of tuning trials", trials, minimum=0)
    if seconds is not None and (not seconds > 0 or "steps" in asked):
        raise FlatshotError("compare at equal --steps, or at equal --seconds above 0, but not both")
    if trials:
        need("optuna")
    arms = _arms(methods, asked, _points(sweep))
    first = _set_up(source, next(iter(arms.values())))
    arms = {name: _shared_with(settings, first) | settings for name, settings in arms.items()}
    metric, results = "mse" if first.data.test.ways is None else "accuracy", []
    budget = {"data": data_identity(first), "seconds": seconds, "trials": trials}
    measured = _begin(folder, source, arms, budget, copies_in(first))

    for name, settings in arms.items():
        if seconds is not None:
            settings = settings | {"steps": max(1, round(1000 * seconds / measured[name]["ms_per_step"]))}
        if trials:
            settings = settings | tune(source, folder / _place(name) / "tuning", settings, trials, observer)["best"]
        settings = {"validate_every": max(_FEWEST_STEPS_BETWEEN, settings["steps"] // 10)} | settings
        by_seed = {f"{_place(name)}/seed-{each['seed']}": each for each in for_each_seed(source, settings, seeds)}
        outcomes = [train_unless_diverging(name, source, folder / run, each, observer) for run, each in by_seed.items()]
        scores = [outcome.get(metric) for outcome in outcomes]
        about = {"name": name, "steps": settings["steps"], "runs": list(by_seed), "scores": scores}
        results.append(about | _rates(_set_up(source, settings)) | over_seeds(scores) | measured[name])

    comparison = {
        "data": origin_of(first.data.test).source or "Data in memory",
        "metric": metric,
        "norm": first.config.norm,
        "episodes": first.config.episodes,
        "seeds": seeds,
        "seconds": seconds,
        "trials": trials,
        "device": str(first.learner.device),
        "methods": results,
        "differences": [paired_difference(*pair, metric) for pair in itertools.combinations(results, 2)],
    }
    runs.write_json(folder / COMPARISON, comparison)
    tables.write_all(folder, comparison)
    return comparison


def _set_up(source: Source, settings: Settings) -> Experiment:
    return Experiment.of(source, resolve(source, settings))


def _place(name: str) -> str:
    """An arm's folder."""
    return re.sub(r'[ /\\:<>"|?*]|^\.', "-", name)


def _shared_with(settings: Settings, first: Experiment) -> Settings:
    """A recipe's width is for the built-in models."""
    shared = only(first.config.settings, SHARED)
    return without(shared, "width") if isinstance(settings.get("model"), OwnModel) else shared


def _begin(
    folder: Path, source: Source, arms: dict[str, Settings], budget: dict[str, Any], copies: int
) -> dict[str, dict[str, float]]:
    """Each arm's cost. It is measured once and kept, so that a comparison at equal time resumes with the same steps."""
    if clash := sorted(budget.keys() & arms.keys()):
        raise FlatshotError(f"a comparison cannot call a method {clash[0]!r}; choose another name")
    plan = budget | {name: settings_identity(_set_up(source, settings)) for name, settings in arms.items()}
    if not (folder / _PLAN).exists():
        runs.claim(folder)
        measured = {name: _cost_of_a_step(_set_up(source, settings)) for name, settings in arms.items()}
        runs.write_json(folder / _PLAN, {"plan": plan, "costs": measured})
    earlier = runs.read_json(folder / _PLAN)
    runs.require_same(folder, migrations.allowing_for_copies(earlier["plan"], plan, copies), plan)
    return dict(earlier["costs"])


def _points(sweep: Mapping[str, Sequence[Any]]) -> list[Settings]:
    """Every combination of the swept values."""
    for name, values in sweep.items():
        if name in ("method", "seed") or isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise FlatshotError(f"a sweep takes a setting other than method or seed, and a list of values; not {name}")
    return [gather(dict(zip(sweep, values, strict=True))) for values in itertools.product(*sweep.values())]


def _arms(methods: Methods, asked: Settings, points: Sequence[Settings]) -> dict[str, Settings]:
    """What is compared, by name. A method that has no use for the swept setting runs once."""
    arms: dict[str, Settings] = {}
    for (label, method), point in itertools.product(methods.items(), points):
        wanted = without(asked | point, "method")
        # A setting goes to the methods that take it. If none does it goes to all, which then say why not.
        by_any = {name for each in methods.values() for name in _taken_by(each, wanted)}
        settings = without(wanted, *by_any.difference(_taken_by(method, wanted))) | {"method": method}
        swept = [f"{key}={value}" for key, value in to_json(only(settings, *point)).items()]
        if arms.setdefault(name := " ".join([label, *swept]), settings) != settings:
            raise FlatshotError(f"two of the sweep's values are both called {name}; give each function its own name")
    if len(arms) < 2:
        raise FlatshotError("there is nothing to compare; give two --methods or more, or a --sweep")
    if len({_place(name).casefold() for name in arms}) < len(arms):
        raise FlatshotError(f"two of {', '.join(arms)} would share a folder; choose names that differ more")
    return arms


def _taken_by(method: str | Method, settings: Settings) -> Settings:
    if make_method({"method": method}).co_learner is None:  # Or the weight of another's co-learner would give it one.
        settings = without(settings, "co_learner")
    return taken_by({"method": method}, settings)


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
