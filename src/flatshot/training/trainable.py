"""What training keeps, and the outer step that changes it. The loop and the learner are built on this."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from flatshot.core.episodes import Episodes, Examples, map_tensors
from flatshot.core.errors import DivergedError, FlatshotError
from flatshot.core.targets import TargetSpec
from flatshot.datasets import Origin, Tasks
from flatshot.engine import Engine, Layout, Loss, Workload, state
from flatshot.engine.runtime.precision import arithmetic
from flatshot.engine.snapshot import Snapshot
from flatshot.methods import Method, Prototypes, Support
from flatshot.methods.adaptable import Adaptable
from flatshot.methods.meta_model import MetaModel
from flatshot.methods.outer import MetaBatch, OuterStep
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


def outer_step(learner: Trainable, episodes: Episodes) -> tuple[Layout, list[OuterStep]]:
    """How θ is laid out, and the learner's step: a list of one, as a population gives one for each member."""
    with arithmetic(learner.engine.precision, learner.device):
        problem, workload, theta = Adaptable.of(learner).prepare(episodes, training=True, trains=True)
        outer = MetaBatch(problem, workload, learner.steps_taken).outer_step(theta)
        advance_layers(learner, workload, 0, outer)
    return problem.theta, [outer]


def advance_layers(learner: Trainable, workload: Workload, task: int, outer: OuterStep) -> None:
    """Let the layers update what they keep, on one of the workload's tasks, unless the step will be refused."""
    if not outer.is_finite:
        return
    meta_model, loss, network, inputs = learner.meta_model, learner.loss, workload.network, workload.inputs
    if network.module is not meta_model:
        network = replace(network, module=meta_model, loss=loss)

    def forward(examples: Examples) -> None:
        outputs = meta_model(examples.x, inputs.context, each_layer_once=True)
        if loss.is_users_own:  # It may keep state too, or use up what the model has collected for it.
            scores, features = outputs.prediction, outputs.features
            if learner.method.needs_classes:
                scores = Prototypes().scores(features, Support.of(features, examples, int(examples.y.max()) + 1))
            with Snapshot(loss.aliases(), has_contents=False).restored():
                loss(scores, examples, outputs.structured)

    with arithmetic(learner.engine.precision, inputs.keys.device):
        state.advance(network, forward, map_tensors(lambda tensor: tensor[task], inputs.support), inputs.keys[task])


def accumulate(learner: Trainable, layout: Layout, outer: OuterStep) -> None:
    """Add the step's direction to each `.grad`, and let the parts' states go on."""
    if not outer.is_finite:
        raise DivergedError(
            f"the loss or its gradient is not finite at step {learner.steps_taken + 1}, which was not applied; "
            f"look for NaN in the data, lower inner_lr ({learner.method.inner_lr}) or the outer rate, or set clip"
        )
    parameters = dict(learner.meta_model.named_parameters())
    learner._outer.keep_whole(parameters)
    for name, piece in layout.unflatten(outer.direction).items():
        if (parameter := parameters[name]).grad is None:
            parameter.grad = torch.empty_like(parameter).copy_(piece)
        else:
            parameter.grad += piece
    for role, change in outer.state_changes.items():
        own = learner.meta_model.tensors_of(role).state
        for name, piece in Layout.of(own, own).unflatten(change).items():
            own[name] += piece
    learner.steps_taken += 1
