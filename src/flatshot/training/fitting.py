"""The plan of a training, and one learner's progress through it."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from flatshot.core.episodes import map_tensors, tensors_in
from flatshot.core.errors import require_count, require_known
from flatshot.core.torch_internals import copy_all, lerp_all
from flatshot.datasets.tasks import Tasks
from flatshot.training.evaluation import Evaluation
from flatshot.training.stepping import Step
from flatshot.training.trainable import Trainable, default_schedule

_WARM_UP = 0.05

SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: min(1.0, 0.1 + done / _WARM_UP) * (1 + math.cos(math.pi * done)) / 2,
}
"""The outer rate's factor, by the share of the steps that is done. The cosine begins with a short warm-up."""


@dataclass(frozen=True)
class Plan:
    steps: int = 2000
    meta_batch: int = 4
    schedule: str | LRScheduler | None = None
    validate_every: int | None = None
    validation_episodes: int = 200
    checkpoints: str | PathLike[str] | None = None
    average: int | None = None

    def __post_init__(self) -> None:
        if self.average is not None:
            require_count("average", self.average)
        require_count("steps", self.steps, minimum=0)
        require_count("meta_batch", self.meta_batch)
        require_count("validate_every", self.period)
        require_count("validation_episodes", self.validation_episodes)
        if isinstance(self.schedule, str):
            require_known("schedule", self.schedule, SCHEDULES)

    @property
    def period(self) -> int:
        return max(100, self.steps // 10) if self.validate_every is None else self.validate_every


@dataclass
class Fit:
    """One learner's training in progress, as `report` gets it after every step."""

    plan: Plan
    step: int = 0
    """Steps done."""
    resumed_from: int | None = None
    history: list[dict[str, Any]] = field(default_factory=list)
    """A row for each period: its first and its mean loss, its mean squared gradient norm, the validation score, and
    the best step so far. The first row also has the `start_validation`."""
    validation: Evaluation | None = None
    """The latest period's."""
    start_validation: dict[str, Any] | None = None
    """That of the weights that training began with, as JSON values."""
    best_step: int | None = None
    """0 while the weights that training began with are the best."""
    best_merit: float = -math.inf
    best_weights: dict[str, Tensor] = field(default_factory=dict, repr=False)
    diverged: bool = False
    """A member of a population that diverges stops, and the others go on."""
    seconds: float = 0.0
    """Spent on the steps done and their validations, before any resumption too."""
    _recent: list[Tensor] = field(default_factory=list, repr=False)
    _averaged: list[Tensor] = field(default_factory=list, repr=False)

    @property
    def is_due(self) -> bool:
        return self.step % self.plan.period == 0 or self.step == self.plan.steps

    def advance(self, step: Step, *, checks: bool) -> None:
        learner = step.learner
        schedule = self.plan.schedule or default_schedule(learner)
        if isinstance(schedule, str):
            step.take(SCHEDULES[schedule](self.step / self.plan.steps), checks=checks)
        else:
            step.take(1.0, checks=checks)
            schedule.step()
        learner.episodes_seen += self.plan.meta_batch
        self.step += 1
        self._recent.append(step.outer.summary)
        if self.plan.average:
            weights = [parameter.detach() for parameter in learner.parameters()]
            self._averaged = self._averaged or [tensor.clone() for tensor in weights]
            lerp_all(self._averaged, weights, 1 / min(self.step, self.plan.average))

    @contextmanager
    def _on_average(self, learner: Trainable) -> Iterator[None]:
        """Within this the learner has the averaged weights, if there are any."""
        weights = [parameter.detach() for parameter in learner.parameters()] if self._averaged else []
        own = [tensor.clone() for tensor in weights]
        try:
            copy_all(weights, self._averaged)
            yield
        finally:
            copy_all(weights, own)

    def validate_start(self, learner: Trainable, validate: Tasks, start: dict[str, Tensor]) -> None:
        """Let the weights that training began with compete, before the first step or on resuming."""
        began, present = time.monotonic(), weights_of(learner)

        def validation_of(weights: dict[str, Tensor]) -> Evaluation:
            learner.load_state_dict(weights)
            return learner.evaluate(validate, self.plan.validation_episodes)

        try:
            if self.best_weights:  # From a checkpoint of format 1, whose scores may have been of another metric.
                self.best_merit = validation_of(self.best_weights).merit
            validation = validation_of(start)
        finally:
            learner.load_state_dict(present)
        self.start_validation = validation.to_json()
        if validation.merit > self.best_merit:
            self.best_step, self.best_merit, self.best_weights = 0, validation.merit, start
        self.seconds += time.monotonic() - began

    def record(self, learner: Trainable, validate: Tasks | None) -> None:
        """Add a row to the history, and keep the weights unless earlier ones validated better."""
        recent, self._recent = torch.stack(self._recent).cpu().double(), []
        loss, squared_gradient = recent.mean(0).tolist()
        row = {"step": self.step, "loss": loss, "first_loss": float(recent[0, 0]), "squared_gradient": squared_gradient}
        self.history.append(row)
        with self._on_average(learner):
            if validate is not None:
                self.validation = learner.evaluate(validate, self.plan.validation_episodes)
                row["validation"] = self.validation.to_json()
                if self.validation.merit >= self.best_merit:
                    self.best_step, self.best_merit = self.step, self.validation.merit
                row["best_step"] = self.best_step
                self.history[0]["start_validation"] = self.start_validation
            if self.best_step == self.step or (validate is None and self._averaged):
                self.best_weights = weights_of(learner)

    def state(self, learner: Trainable) -> dict[str, Any]:
        """All that changes in training. Episodes and dropout follow from the counts, so no generator is among it."""
        own = {name: getattr(self, name) for name in _SAVED}
        validation = self.validation and vars(self.validation)
        return {"fit": own, "validation": validation, "choices": learner.engine.choices} | self._state_of(learner)

    def _state_of(self, learner: Trainable) -> dict[str, Any]:
        schedule = self.plan.schedule
        return {
            "counts": (learner.steps_taken, learner.episodes_seen),
            "weights": learner.state_dict(),
            "optimizer": learner.optimizer.state_dict(),
            "scheduler": None if isinstance(schedule, str | None) else schedule.state_dict(),
        }

    def restore(self, learner: Trainable, state: dict[str, Any]) -> None:
        vars(self).update(state["fit"])
        self.resumed_from, self.validation = self.step, state["validation"] and Evaluation(**state["validation"])
        self._recent, self._averaged = map_tensors(lambda each: each.to(learner.device), (self._recent, self._averaged))
        learner.engine.keep_choices(state.get("choices", {}))
        self._load(learner, state)

    def way_back(self, learner: Trainable) -> Callable[[], None]:
        """A function that undoes every step from now on, as long as no period has been recorded."""
        step, recent, state = self.step, len(self._recent), self._state_of(learner) | {"averaged": self._averaged}
        # Left to itself, `deepcopy` takes several times as long over a tensor.
        state = copy.deepcopy(state, {id(tensor): tensor.detach().clone() for tensor in tensors_in(state)})

        # `report` may unfreeze a layer, and will again when the step is repeated.
        groups, flags = (
            list(learner.optimizer.param_groups),
            {each: each.requires_grad for each in learner.parameters()},
        )

        def go_back() -> None:
            learner.optimizer.param_groups[:] = groups
            for parameter, flag in flags.items():
                parameter.requires_grad_(flag)
            self.step, self._recent, self._averaged = step, self._recent[:recent], state["averaged"]
            self._load(learner, state)

        return go_back

    def _load(self, learner: Trainable, state: dict[str, Any]) -> None:
        learner.steps_taken, learner.episodes_seen = state["counts"]
        learner.load_state_dict(state["weights"])
        learner.optimizer.load_state_dict(state["optimizer"])
        if not isinstance(self.plan.schedule, str | None):
            self.plan.schedule.load_state_dict(state["scheduler"])


def weights_of(learner: Trainable) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in learner.state_dict().items()}


_SAVED = (
    *("step", "history", "start_validation", "best_step", "best_merit", "best_weights"),
    *("diverged", "seconds", "_recent", "_averaged"),
)
