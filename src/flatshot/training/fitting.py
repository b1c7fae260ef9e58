"""The training loop, for one learner or for a population."""

import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from flatshot.core.episodes import Episodes, map_tensors
from flatshot.core.errors import DivergedError, FlatshotError, NoImprovementWarning, require_count, require_known
from flatshot.datasets.tasks import Tasks, identity_of
from flatshot.engine import Layout
from flatshot.methods.outer import OuterStep
from flatshot.storage.checkpoints import Checkpoints
from flatshot.training.evaluation import Evaluation
from flatshot.training.trainable import Trainable, accumulate, default_schedule, placed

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

    def advance(self, learner: Trainable, layout: Layout, outer: OuterStep) -> None:
        learner.zero_grad()
        accumulate(learner, layout, outer)
        self._step_optimizer(learner)
        learner.episodes_seen += self.plan.meta_batch
        self.step += 1
        self._recent.append(torch.stack([outer.loss, outer.gradient @ outer.gradient]))
        if self.plan.average:
            weights = [parameter.detach() for parameter in learner.parameters()]
            self._averaged = self._averaged or [tensor.clone() for tensor in weights]
            torch._foreach_lerp_(self._averaged, weights, 1 / min(self.step, self.plan.average))

    @contextmanager
    def _on_average(self, learner: Trainable) -> Iterator[None]:
        """Within this the learner has the averaged weights, if there are any."""
        weights = [parameter.detach() for parameter in learner.parameters()] if self._averaged else []
        own = [tensor.clone() for tensor in weights]
        try:
            _copy(weights, self._averaged)
            yield
        finally:
            _copy(weights, own)

    def _step_optimizer(self, learner: Trainable) -> None:
        schedule, groups = self.plan.schedule or default_schedule(learner), learner.optimizer.param_groups
        if not isinstance(schedule, str):
            learner.optimizer.step()
            schedule.step()
            return
        rates = [group["lr"] for group in groups]
        try:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate * SCHEDULES[schedule](self.step / self.plan.steps)
            learner.optimizer.step()
        finally:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate

    def validate_start(self, learner: Trainable, validate: Tasks, start: dict[str, Tensor]) -> None:
        """Let the weights that training began with compete, before the first step or on resuming."""
        began, present = time.monotonic(), _weights_of(learner)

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
                self.best_weights = _weights_of(learner)

    def state(self, learner: Trainable) -> dict[str, Any]:
        """All that changes in training. Episodes and dropout follow from the counts, so no generator is among it."""
        schedule = self.plan.schedule
        return {
            "fit": {name: getattr(self, name) for name in _SAVED},
            "validation": self.validation and vars(self.validation),
            "counts": (learner.steps_taken, learner.episodes_seen),
            "weights": learner.state_dict(),
            "optimizer": learner.optimizer.state_dict(),
            "scheduler": None if isinstance(schedule, str | None) else schedule.state_dict(),
        }

    def restore(self, learner: Trainable, state: dict[str, Any]) -> None:
        vars(self).update(state["fit"])
        self.resumed_from, self.validation = self.step, state["validation"] and Evaluation(**state["validation"])
        self._recent, self._averaged = map_tensors(lambda each: each.to(learner.device), (self._recent, self._averaged))
        learner.steps_taken, learner.episodes_seen = state["counts"]
        learner.load_state_dict(state["weights"])
        learner.optimizer.load_state_dict(state["optimizer"])
        if not isinstance(self.plan.schedule, str | None):
            self.plan.schedule.load_state_dict(state["scheduler"])


def _weights_of(learner: Trainable) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in learner.state_dict().items()}


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


_SAVED = (
    *("step", "history", "start_validation", "best_step", "best_merit", "best_weights"),
    *("diverged", "seconds", "_recent", "_averaged"),
)
_NOT_IDENTITY = ("engine", "imports", "steps_taken", "episodes_seen")
OuterSteps = Callable[[Episodes], tuple[Layout, Sequence[OuterStep]]]
"""From the learners' meta-batches, end to end, to each learner's step."""


def fit_together(
    learners: Sequence[Trainable],
    outer_steps: OuterSteps,
    plan: Plan,
    tasks: Tasks,
    validate: Tasks | None,
    report: Callable[[Fit], None] | None,
) -> list[Fit]:
    given = {"data": tasks, "validation data": validate}  # Before they move, since devices round differently.
    tasks, validate = placed(learners[0], tasks), validate and placed(learners[0], validate)
    members = [(learner, Fit(plan)) for learner in learners]
    for learner in learners:
        learner.origin, learner.trained_classes = tasks.origin, sorted({*learner.trained_classes, *tasks.classes})
    checkpoints = _checkpoints_for(learners, plan, given)

    def keep(step: int, *, now: bool) -> None:
        if checkpoints is not None:
            checkpoints.keep(step, lambda: [fit.state(learner) for learner, fit in members], now=now)

    with checkpoints.held() if checkpoints else nullcontext():
        for step in range(_begin(members, checkpoints, plan, validate), plan.steps):
            began = time.monotonic()
            try:
                keys = [tasks.keys(plan.meta_batch, seed=each.seed, first=each.episodes_seen) for each in learners]
                layout, outer = outer_steps(tasks.draw(torch.cat(keys)))
            except BaseException:
                keep(step, now=step > 0)  # Nothing has changed since the last step ended.
                raise
            for (learner, fit), own in zip(members, outer, strict=True):
                if not fit.diverged:
                    _take_step(learner, fit, layout, own, validate, others=[other for _, other in members])
                    fit.seconds += time.monotonic() - began
                if report is not None and not fit.diverged:
                    report(fit)
            keep(step + 1, now=step + 1 == plan.steps)

    for learner, fit in members:
        learner.history = fit.history
        learner.seconds_trained += fit.seconds
        if fit.best_weights:
            learner.load_state_dict(fit.best_weights)
    if all(fit.best_step == 0 for _, fit in members):
        message = "no step validated as well as the weights that training began with, so those were kept"
        warnings.warn(message, NoImprovementWarning, stacklevel=3)
    return [fit for _, fit in members]


def _take_step(
    learner: Trainable, fit: Fit, layout: Layout, outer: OuterStep, validate: Tasks | None, others: list[Fit]
) -> None:
    try:
        fit.advance(learner, layout, outer)
    except DivergedError:
        fit.diverged = True
        if all(other.diverged for other in others):
            raise
    else:
        if fit.is_due:
            fit.record(learner, validate)


def _checkpoints_for(learners: Sequence[Trainable], plan: Plan, tasks: dict[str, Tasks | None]) -> Checkpoints | None:
    """Only the number of steps, where the data lies and how the engine computes may differ when training goes on."""
    if plan.checkpoints is None:
        return None
    schedule = plan.schedule if isinstance(plan.schedule, str | None) else type(plan.schedule).__name__
    identity: dict[str, Any] = {"meta_batch": plan.meta_batch, "schedule": schedule}
    identity |= {"validation_episodes": plan.validation_episodes, "average": plan.average}
    data = {name: each and identity_of(each) for name, each in tasks.items()}
    for number, learner in enumerate(learners):
        own = learner.describe() | data | {"optimizer": type(learner.optimizer).__name__}
        own["rate"] = float(learner.optimizer.defaults["lr"])
        own["shapes"] = {name: list(tensor.shape) for name, tensor in learner.state_dict().items()}
        own = {key: value for key, value in own.items() if key not in _NOT_IDENTITY}
        identity |= {f"member {number + 1}": own} if len(learners) > 1 else own
    return Checkpoints(Path(plan.checkpoints), identity, distributed=learners[0].engine.distributed)


def _begin(
    members: list[tuple[Trainable, Fit]], checkpoints: Checkpoints | None, plan: Plan, validate: Tasks | None
) -> int:
    """Resume if there is a checkpoint, and validate the start if that is still to do. Returns the steps done."""
    if validate is None or not plan.steps:
        return _resume(members, checkpoints, plan)
    starts = [_weights_of(learner) for learner, _ in members]
    done = _resume(members, checkpoints, plan)
    for (learner, fit), start in zip(members, starts, strict=True):
        if fit.start_validation is None and done < plan.steps:
            fit.validate_start(learner, validate, start)
    return done


def _resume(members: list[tuple[Trainable, Fit]], checkpoints: Checkpoints | None, plan: Plan) -> int:
    """The number of steps that are already done."""
    if checkpoints is None or (states := checkpoints.latest()) is None:
        return 0
    done: int = max(state["fit"]["step"] for state in states)
    if done > plan.steps:
        raise FlatshotError(f"the training in {plan.checkpoints} has taken {done} steps, more than these {plan.steps}")
    for (learner, fit), state in zip(members, states, strict=True):
        fit.restore(learner, state)
    return done
