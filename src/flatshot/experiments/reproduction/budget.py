"""How long cells take on this machine, and how to cut them down to a given time."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from flatshot.engine.runtime.timing import name_of
from flatshot.experiments import costs
from flatshot.experiments.config import FIT, SAME_PACE, Config, Settings, only, without
from flatshot.experiments.experiment import Experiment
from flatshot.experiments.recipes import pretraining_for, resolve
from flatshot.experiments.reproduction.definitions import Cell, digest
from flatshot.experiments.setup import choose_device
from flatshot.storage import runs
from flatshot.training.fitting import Plan

_SHARE_FOR_EVALUATING, _FEWEST_EPISODES, _SHORT_RUNS_VALIDATIONS = 0.2, 10, 4


def resolved(cell: Cell) -> Config:
    return resolve(cell.data, cell.settings)


def steps_of(cell: Cell) -> int:
    return resolved(cell).steps


def hardware(config: Config) -> str:
    device, threads = choose_device(config.device), torch.get_num_threads()
    return name_of(device) + (f", {threads} thread{'s' * (threads > 1)}" if device.type != "cuda" else "")


def with_steps(cell: Cell, steps: int, asked: Settings) -> Cell:
    """Fewer steps than the cell's own also bring in its `shortened` settings, unless others were `asked` for."""
    settings = cell.settings | {"steps": steps}
    if steps < steps_of(cell):
        settings |= {"validate_every": max(1, math.ceil(steps / _SHORT_RUNS_VALIDATIONS))}
        settings |= pretraining_for(steps, cell.settings, steps_of(cell)) | cell.shortened | without(asked, "steps")
    return replace(cell, settings=settings)


@dataclass(frozen=True)
class Pace:
    """In seconds."""

    step: float
    episode: float
    pretraining_step: float
    measuring: float


class Clock:
    """Times each kind of cell once and keeps the time in `folder`, so that the same command gets the same steps."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._paces: dict[str, Pace] = {}

    @property
    def seconds_measuring(self) -> float:
        return sum(pace.measuring for pace in self._paces.values())

    def pace(self, cell: Cell) -> Pace:
        config = resolved(cell)
        work = without(config.to_json(), SAME_PACE)
        name = digest(cell.data, work, bool(config.pretrain_steps), hardware(config))
        if not (path := self.folder / f"{name}.json").exists():
            experiment, began = Experiment.of(cell.data, config), time.monotonic()
            episode, step = costs.of_an_episode(experiment), costs.of_a_step(experiment)
            pretraining = costs.of_a_pretraining_step(experiment) if config.pretrain_steps else 0.0
            self.folder.mkdir(parents=True, exist_ok=True)
            runs.write_json(path, {"pace": vars(Pace(step, episode, pretraining, time.monotonic() - began))})
        return self._paces.setdefault(name, Pace(**runs.read_json(path)["pace"]))

    def training(self, cell: Cell) -> float:
        """Seconds of one run's steps."""
        pace, config = self.pace(cell), resolved(cell)
        return config.steps * pace.step + config.pretrain_steps * pace.pretraining_step

    def evaluating(self, cell: Cell) -> float:
        """Seconds of one run's validations and test."""
        config = resolved(cell)
        plan = Plan(**config.arguments(FIT))
        validations = 1 + math.ceil(plan.steps / plan.period)  # The first is of the starting weights.
        episodes = validations * plan.validation_episodes + config.episodes
        return episodes * self.pace(cell).episode

    def total(self, cell: Cell) -> float:
        return 0.0 if cell.is_timing else _runs(cell) * (self.training(cell) + self.evaluating(cell))


def _runs(cell: Cell) -> int:
    return cell.seeds + cell.trials


def fit_into(seconds: float, cells: Sequence[Cell], asked: Settings, clock: Clock) -> list[Cell]:
    """Every cell keeps the same share of its steps, and of its episodes, so that they can still be compared."""

    def cut(cell: Cell, step_share: float, episode_share: float) -> Cell:
        if cell.is_timing:
            return cell
        short = with_steps(cell, max(1, int((steps_of(cell) - 1) * min(1, step_share))), asked)
        counts = only(resolved(cell).settings, "episodes", "validation_episodes")
        fewer = {key: max(min(count, _FEWEST_EPISODES), int(count * episode_share)) for key, count in counts.items()}
        return replace(short, settings=short.settings | fewer | without(asked, "steps"))

    trained = [cell for cell in cells if not cell.is_timing]
    if sum(map(clock.total, trained)) <= seconds:
        return list(cells)
    # Shortened settings may have another pace, so the shares are found from cells that have them.
    evaluating = sum(_runs(cell) * clock.evaluating(cut(cell, 1, 1)) for cell in trained)
    seconds = max(seconds - clock.seconds_measuring, seconds / 2)
    episode_share = min(1.0, _SHARE_FOR_EVALUATING * seconds / evaluating)
    training = sum(_runs(cell) * clock.training(cut(cell, 1, 1)) for cell in trained)
    return [cut(cell, (seconds - episode_share * evaluating) / training, episode_share) for cell in cells]
