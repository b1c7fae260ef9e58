"""Runs cells, and keeps each one's result in a file of its own."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from flatshot.core.errors import require_count
from flatshot.datasets.benchmarks.photos import is_re_encoded
from flatshot.experiments.config import MAY_CHANGE, SAME_CELL, Settings, only, to_json, without
from flatshot.experiments.evaluate import evaluate
from flatshot.experiments.intervals import over_seeds
from flatshot.experiments.observer import Observer
from flatshot.experiments.own_code import OwnModel
from flatshot.experiments.reproduction.budget import Clock, fit_into, hardware, resolved, steps_of, with_steps
from flatshot.experiments.reproduction.definitions import Cell, Table, digest
from flatshot.experiments.settings import modules_of
from flatshot.experiments.setup import make_method
from flatshot.experiments.train import for_each_seed, train_unless_diverging
from flatshot.experiments.tuning import tune
from flatshot.storage import runs

Result = dict[str, Any]


class Reproduction:
    """`folder` gets the results by table, and in `runs` the trainings, which cells with equal settings share."""

    def __init__(self, folder: Path, asked: Settings, seeds: int | None, observer: Observer) -> None:
        if seeds is not None:
            require_count("seeds", seeds)
        self._folder, self._asked, self._seeds, self._observer = folder, asked, seeds, observer
        self._clock = Clock(folder / "runs" / "paces")

    def estimate(self, table: Table, cell: Cell) -> float:
        """Seconds, on this machine."""
        return self._clock.total(self._at_equal_time(table, self._sized(cell)))

    def run(self, chosen: Sequence[tuple[Table, Cell]], seconds: float | None = None) -> list[Result]:
        for _, cell in chosen:
            make_method(resolved(cell).settings)  # A mistake in the last cell should not wait for all the others.
        cells = [self._sized(cell) for _, cell in chosen]
        if seconds is not None:
            self._observer.say("timing a step of each cell")
            cells = fit_into(seconds, cells, self._asked, self._clock)
        results = []
        for (table, whole), cell in zip(chosen, cells, strict=True):
            results.append(self._describe(table, whole, cell) | self._measure(table, cell))
            keep(self._folder, whole, results[-1])
        return results

    def _sized(self, whole: Cell) -> Cell:
        cell = replace(whole, settings=whole.settings | without(self._asked, "steps"))
        if "steps" in self._asked:
            cell = with_steps(cell, self._asked["steps"], self._asked)
        elif cell.seconds is not None:
            (cell,) = fit_into(cell.seconds, [replace(cell, seeds=1)], self._asked, Clock(self._clock.folder))
        return replace(cell, seeds=self._seeds or whole.seeds)

    def _at_equal_time(self, table: Table, cell: Cell) -> Cell:
        if cell.equal_time in (None, cell.row):
            return cell
        (other,) = map(self._sized, table.select([f"{cell.equal_time}/{cell.column}"]))
        steps = max(1, round(steps_of(cell) * self._clock.pace(other).step / self._clock.pace(cell).step))
        return with_steps(replace(cell, shortened={}), steps, self._asked)

    def _measure(self, table: Table, cell: Cell) -> Result:
        if cell.is_timing:
            figure = {"mean": self._clock.training(cell), "ci95": None}
            return {"metric": "seconds", **figure, "scores": [], "steps": steps_of(cell), "seconds": None}
        tuned = self._tuned(cell)
        cell = self._at_equal_time(table, cell)
        outcomes = [self._outcome(cell, each) for each in for_each_seed(cell.data, cell.settings | tuned, cell.seeds)]
        ended = [outcome for outcome in outcomes if outcome]
        metric = "mse" if any("mse" in outcome for outcome in ended) else "accuracy"
        scores = [outcome.get(metric) for outcome in outcomes]
        figure = over_seeds(scores) | ({"ci95": outcomes[0].get("ci95")} if cell.seeds == 1 else {})
        seconds = round(sum(outcome["seconds"] for outcome in ended) / len(ended), 1) if ended else None
        about = {"steps": steps_of(cell), "tuned": tuned, "seconds": seconds}
        return {"metric": metric, **figure, "scores": scores, **about}

    def _tuned(self, cell: Cell) -> Settings:
        if not cell.trials:
            return {}
        folder = self._place(cell, cell.settings).with_suffix(".tuning")
        return to_json(tune(cell.data, folder, cell.settings, cell.trials, self._observer)["best"])

    def _outcome(self, cell: Cell, settings: Settings) -> Result:
        """CML and CML† are one training, tested twice."""
        folder = self._place(cell, training := without(settings, "predict_with"))
        outcome = train_unless_diverging(f"{cell.table} {cell.name}", cell.data, folder, training, self._observer)
        if outcome and "predict_with" in settings:
            own = {"model": model} if isinstance(model := settings.get("model"), OwnModel) else {}
            outcome |= evaluate(folder, only(settings, "predict_with", "device") | own, self._observer)
        return outcome

    def _place(self, cell: Cell, settings: Settings) -> Path:
        whole = resolved(replace(cell, settings=without(settings, MAY_CHANGE)))
        return self._folder / "runs" / f"{whole.method_name}-{digest(cell.data, whole.to_json())}"

    def _describe(self, table: Table, whole: Cell, cell: Cell) -> Result:
        """`command` runs the same steps again on any machine."""
        config, own = resolved(cell), resolved(whole)
        amounts = only(config.to_json(), "steps", "episodes", "validation_episodes").items()
        options = {key: value for key, value in amounts if value != own.settings[key]} | to_json(self._asked)
        options |= {"seeds": cell.seeds} if cell.seeds != whole.seeds else {}
        pairs = [*without(options, "imports").items(), *(("import", module) for module in modules_of(self._asked))]
        words = [word for key, value in pairs for word in _as_option(key.replace("_", "-"), value)]
        is_on_time = whole.seconds is not None and steps_of(cell) == steps_of(self._sized(whole))
        return {
            "table": cell.table,
            "cell": cell.name,
            "recipe": recipe_of(whole),
            "published": cell.published,
            "shortened": steps_of(cell) < steps_of(whole) and not (is_on_time and "steps" not in self._asked),
            "changed": to_json(without(self._asked, SAME_CELL)),
            "re_encoded": is_re_encoded(cell.data),
            **only(config.to_json(), "norm", "width", "episodes"),
            "first_seed": config.seed,
            "hardware": hardware(config),
            "torch": torch.__version__.partition("+")[0],
            "command": shlex.join(["flatshot", "reproduce", table.source, "--cell", cell.name, *words]),
        }


def _as_option(name: str, value: Any) -> list[str]:
    return [f"--{name}" if value else f"--no-{name}"] if isinstance(value, bool) else [f"--{name}", str(value)]


def recipe_of(cell: Cell) -> str:
    """Changes when the cell or the defaults under it do, and its stored result then no longer counts."""
    rules = replace(cell, settings=resolved(cell).to_json(), published=None, seeds=1, table="", row="", column="")
    return digest(vars(rules) | {"shortened": to_json(cell.shortened)})


def _file_of(folder: Path, cell: Cell) -> Path:
    return folder / cell.table / f"{quote(cell.row, safe='+')}.{quote(cell.column, safe='+')}.json"


def stored(folder: Path, cell: Cell) -> Result | None:
    result = runs.read_json(path) if (path := _file_of(folder, cell)).exists() else None
    return result if result and result["recipe"] == recipe_of(cell) else None


def keep(folder: Path, cell: Cell, result: Result) -> None:
    """A quick try never takes the place of a fuller result."""

    def fullness(result: Result) -> tuple[bool, int, int, int]:
        return not result["changed"], result["steps"], len(result["scores"]), result["episodes"]

    if (earlier := stored(folder, cell)) is None or fullness(result) >= fullness(earlier):
        _file_of(folder, cell).parent.mkdir(parents=True, exist_ok=True)
        runs.write_json(_file_of(folder, cell), result)
