"""What training keeps. The outer step, the loop and the learner are built on this."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from flatshot.core.episodes import Episodes
from flatshot.core.errors import FlatshotError
from flatshot.core.targets import TargetSpec
from flatshot.datasets import Origin, Tasks
from flatshot.engine import Engine, Loss, Memo
from flatshot.methods import Method
from flatshot.methods.adaptable import Adaptable
from flatshot.methods.meta_model import MetaModel
from flatshot.training.evaluation import Evaluation
from flatshot.training.optimizers import OuterOptimizer

_EPISODES_INSPECTED = 8


class Trainable(nn.Module, ABC):
    meta_model: MetaModel
    """The model, with whatever the method adds to it."""
    method: Method
    loss: Loss
    metric: str | None
    norm: str
    seed: int
    engine: Engine
    memo: Memo
    steps_taken: int = 0
    episodes_seen: int = 0
    seconds_trained: float = 0.0
    origin: Origin | None = None
    """The data that `fit` last trained on."""
    trained_classes: list[str]
    history: list[dict[str, Any]]
    """A row for each period of the last `fit`."""
    _outer: OuterOptimizer

    @property
    def device(self) -> torch.device:
        return self.meta_model.first_trainable().device

    @property
    def optimizer(self) -> Optimizer:
        """The outer optimiser. The default one follows the model if a layer is replaced."""
        return self._outer.made_for(self, self.method.solver)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As any module's. That names each parameter, which takes longer than a small model's step."""
        if not set_to_none:
            super().zero_grad(set_to_none)
            return
        layers: list[Any] = [self]
        for layer in layers:
            if layer is not None:
                layers += layer._modules.values()
                for parameter in layer._parameters.values():
                    if parameter is not None:
                        parameter.grad = None

    @abstractmethod
    def evaluate(self, tasks: Tasks | Episodes, episodes: int = 600) -> Evaluation: ...

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """All but the weights that it takes to make this learner again, as JSON values."""


def default_schedule(learner: Trainable) -> str:
    """The learning rate of the user's own optimiser is left alone."""
    return "constant" if learner._outer.is_users_own else learner.method.solver.schedule


def placed(learner: Trainable, tasks: Tasks) -> Tasks:
    """The tasks, on the learner's device."""
    if not isinstance(tasks, Tasks):
        raise FlatshotError(f"expected tasks such as data.train or data.test, not a {type(tasks).__name__}")
    return tasks if tasks.device == learner.device else tasks.to(learner.device)


def inspect(learner: Trainable, tasks: Tasks | Episodes) -> TargetSpec:
    """What the targets are. The first call decides that, and confirms the head, by running the model."""
    if isinstance(tasks, Episodes):
        return Adaptable.of(learner).inspect(tasks)
    if learner.loss.spec is None:
        Adaptable.of(learner).inspect(placed(learner, tasks).sample(_EPISODES_INSPECTED))
    return learner.loss.spec_for(None)
