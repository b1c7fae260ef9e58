"""Steps of `fit` that need no look at the learner, since none of the user's Python has run since the last."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from flatshot.core.episodes import Episodes
from flatshot.core.torch_internals import adams_kernel, flatten_all, is_pytorchs_alone, unflatten_as
from flatshot.engine import state
from flatshot.methods.adaptable import task_keys
from flatshot.training.optimizers import take_step
from flatshot.training.stepping import Step


@dataclass
class Cruise(Step):
    """One replayed step after another, with the results of ordinary ones. Each `.grad` is a piece of one vector."""

    _parameters: list[Tensor]
    _gradient: Tensor
    _step_optimizer: Callable[[float], None]

    @classmethod
    def after(cls, step: Step, episodes: Episodes) -> "Cruise | None":
        """From a step just taken, on to `episodes`. `None` if a step does more than replay and optimise."""
        learner, workload = step.learner, step.workload
        if workload.replay is None or learner.steps_taken <= learner.method.multi_step:
            return None
        network, parameters, optimizer = workload.network, step.parameters, learner.optimizer
        if state.live_norms(network) or state.bounded_embeddings(network) or not is_pytorchs_alone(optimizer):
            return None
        if not (episodes.suits(parameters[0]) and all(map(Tensor.is_contiguous, parameters))):
            return None
        gradient = step.outer.direction.clone()
        for parameter, piece in zip(parameters, unflatten_as(gradient, parameters), strict=True):
            parameter.grad = piece
        step_optimizer = adams_kernel(optimizer) or partial(take_step, optimizer)
        return cls(learner, step.problem, step.outer, workload, parameters, gradient, step_optimizer)

    def go_on(self, episodes: Episodes) -> bool:
        """Become the step on `episodes`, which have the shapes of the last, unless they have other classes."""
        if self.problem.ways and episodes.count_ways() != self.problem.ways:
            return False
        keys = task_keys(self.learner.seed, self.learner.steps_taken, len(episodes))
        (self.outer,) = self.workload.run_again(episodes, keys, flatten_all(self._parameters))
        return True

    def take(self, factor: float, *, checks: bool) -> None:
        if not math.isfinite(self.outer.total):
            super().take(factor, checks=True)  # It raises.
        self._gradient.copy_(self.outer.direction)
        self._move_on(self.outer.state_changes)
        self._step_optimizer(factor)
