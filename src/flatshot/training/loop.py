"""The training loop, for one learner or for a population."""

import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flatshot.core.episodes import Episodes
from flatshot.core.errors import DivergedError, FlatshotError, NoImprovementWarning
from flatshot.datasets.tasks import Tasks, identity_of
from flatshot.storage.checkpoints import Checkpoints
from flatshot.training.cruising import Cruise
from flatshot.training.drawing import MetaBatches
from flatshot.training.fitting import Fit, Plan, weights_of
from flatshot.training.stepping import Step
from flatshot.training.trainable import Trainable, placed

STEPS_BETWEEN_CHECKS = 50
_NOT_IDENTITY = ("engine", "imports", "steps_taken", "episodes_seen")
OuterSteps = Callable[[Episodes], Sequence[Step]]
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
    steps_in_all = learners[0].steps_taken + plan.steps
    with checkpoints.held() if checkpoints else nullcontext(), ExitStack() as plans:
        for learner in learners:
            plans.enter_context(learner.engine.autotuning.planning(steps_in_all))
        done = _begin(members, checkpoints, plan, validate)
        _Loop(members, outer_steps, plan, tasks, validate, report, checkpoints).run(done)

    for learner, fit in members:
        learner.history = fit.history
        learner.seconds_trained += fit.seconds
        if fit.best_weights:
            learner.load_state_dict(fit.best_weights)
    if all(fit.best_step == 0 for _, fit in members):
        message = "no step validated as well as the weights that training began with, so those were kept"
        warnings.warn(message, NoImprovementWarning, stacklevel=3)
    return [fit for _, fit in members]


@dataclass
class _Loop:
    """Takes the steps, and applies none that is not finite.

    To check each would leave a GPU idle while the next is prepared. So a lone learner runs ahead, and its steps are
    checked together before anything depends on them. If one was bad, it goes back and takes them again with checks.
    """

    members: list[tuple[Trainable, Fit]]
    outer_steps: OuterSteps
    plan: Plan
    tasks: Tasks
    validate: Tasks | None
    report: Callable[[Fit], None] | None
    checkpoints: Checkpoints | None
    _unchecked: list[Tensor] = field(default_factory=list)
    _last: Step | None = None
    """The step before, if nothing has run since that could change the learner."""
    _go_back: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self._batches = MetaBatches(self.tasks, self.plan.meta_batch)

    def run(self, done: int) -> None:
        # Only the first rank writes checkpoints, so it would go back alone.
        is_alone = len(self.members) == 1 and not self.members[0][0].engine.distributed
        may_cruise = is_alone and self.report is None and isinstance(self.plan.schedule, str | None)
        try:
            for number in range(done, self.plan.steps):
                began = time.monotonic()
                try:
                    steps = self._compute()
                except BaseException:
                    self._keep(number, now=number > 0)  # Nothing has changed since the last step ended.
                    raise
                for (learner, fit), step in zip(self.members, steps, strict=True):
                    if not fit.diverged:
                        # The first step may add parameters to the optimiser, which going back would not undo.
                        self._take(fit, step, ahead=is_alone and number > done and step.can_run_ahead)
                        if fit.is_due and not fit.diverged:
                            fit.record(learner, self.validate)
                        self._last = step if may_cruise and self._batches.is_steady and not fit.is_due else None
                        fit.seconds += time.monotonic() - began
                    if self.report and not fit.diverged:
                        self.report(fit)
                self._keep(number + 1, now=number + 1 == self.plan.steps)
        finally:
            self._check()

    def _compute(self) -> Sequence[Step]:
        if len(self.members) == 1:
            ((learner, fit),) = self.members
            episodes = self._batches.at(learner.seed, learner.episodes_seen, self.plan.steps - fit.step)
            if (last := self._last) is not None:
                self._last = cruise = last if isinstance(last, Cruise) else Cruise.after(last, episodes)
                if cruise is not None and cruise.go_on(episodes):
                    return [cruise]
            return self.outer_steps(episodes)
        count = self.plan.meta_batch
        keys = [self.tasks.keys(count, seed=each.seed, first=each.episodes_seen) for each, _ in self.members]
        return self.outer_steps(self.tasks.draw(torch.cat(keys)))

    def _take(self, fit: Fit, step: Step, *, ahead: bool) -> None:
        if ahead:
            if not self._unchecked:
                self._go_back = fit.way_back(step.learner)
            self._unchecked.append(step.outer.total)
            fit.advance(step, checks=False)
            if fit.is_due or len(self._unchecked) == STEPS_BETWEEN_CHECKS:
                self._check()
            return
        self._check()
        try:
            fit.advance(step, checks=True)
        except DivergedError:
            fit.diverged = True
            if all(other.diverged for _, other in self.members):
                raise

    def _check(self) -> None:
        totals, self._unchecked = self._unchecked, []
        if not totals or torch.stack(totals).isfinite().all():
            return
        ((_, fit),) = self.members
        self._go_back()
        for again in range(len(totals)):
            if again and self.report:
                self.report(fit)
            self._take(fit, *self._compute(), ahead=False)

    def _keep(self, step: int, *, now: bool) -> None:
        def states() -> list[dict[str, Any]]:
            began = time.monotonic()
            if self._unchecked:
                self._check()
                self.members[0][1].seconds += time.monotonic() - began
            return [fit.state(learner) for learner, fit in self.members]

        if self.checkpoints is not None:
            self.checkpoints.keep(step, states, now=now)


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
    starts = [weights_of(learner) for learner, _ in members]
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
