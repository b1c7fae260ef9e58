"""An outer step, from when it is computed until it is in the parameters."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from flatshot.core.episodes import Episodes, Examples, map_tensors
from flatshot.core.errors import DivergedError
from flatshot.core.torch_internals import copy_all, unflatten_as
from flatshot.engine import Network, Workload, state
from flatshot.engine.runtime.precision import arithmetic
from flatshot.engine.snapshot import Snapshot
from flatshot.methods import Prototypes, Support
from flatshot.methods.adaptable import Adaptable
from flatshot.methods.bilevel import Bilevel
from flatshot.methods.outer import MetaBatch, OuterStep
from flatshot.training.optimizers import take_step
from flatshot.training.trainable import Trainable


@dataclass
class Step:
    """Computing it has changed nothing. `task` is the first of the learner's own in the workload."""

    learner: Trainable
    problem: Bilevel
    outer: OuterStep
    workload: Workload
    task: int = field(default=0, kw_only=True)

    @classmethod
    def of(cls, learner: Trainable, episodes: Episodes) -> "Step":
        problem, workload, theta = Adaptable.of(learner).prepare(episodes, training=True, trains=True)
        (outer,) = MetaBatch(problem, workload, learner.steps_taken).outer_steps(theta)
        return cls(learner, problem, outer, workload)

    @property
    def can_run_ahead(self) -> bool:
        """Whether waiting for its values would stall a device, and all that it changes is in the learner's tensors."""
        return self.workload.network.is_stock and not self.outer.loss.is_cpu

    @property
    def parameters(self) -> list[Tensor]:
        """Those in θ."""
        tensors = self._network.tensors
        return [tensors[name] for name in self.problem.theta.names]

    def take(self, factor: float, *, checks: bool) -> None:
        """Clear the gradients, accumulate, and step the optimiser with its rate times `factor`."""
        self.learner.zero_grad()
        (self.accumulate if checks else self._accumulate_unchecked)()
        take_step(self.learner.optimizer, factor)

    def accumulate(self) -> None:
        """Add the direction to each `.grad`, and advance the states of layers and parts, unless it has diverged."""
        total = self.outer.total
        if not self.can_run_ahead:
            self._require_finite(total)
            self._advance_layers()
        else:  # The device gets all its work before the wait.
            statistics = [each for layer in state.live_norms(self._network) for each in layer.buffers()]
            with ExitStack() as undo:
                undo.callback(copy_all, statistics, [each.clone() for each in statistics])
                self._advance_layers()
                self._require_finite(total)
                undo.pop_all()
        self._add(self.outer.direction, self.outer.state_changes)

    def _accumulate_unchecked(self) -> None:
        """For a caller who will check `outer.total` later, and can undo this."""
        # Some losses stop a GPU for good if NaN weights reach them.
        direction, changes = map_tensors(
            lambda tensor: tensor.nan_to_num(0, 0, 0), (self.outer.direction, self.outer.state_changes)
        )
        self._advance_layers()
        self._add(direction, changes)

    def _require_finite(self, total: Tensor) -> None:
        learner = self.learner
        if not math.isfinite(total):
            raise DivergedError(
                f"the loss or its gradient is not finite at step {learner.steps_taken + 1}, which was not applied; "
                f"look for NaN in the data, lower inner_lr ({learner.method.inner_lr}) or the outer rate, or set clip"
            )

    def _add(self, direction: Tensor, state_changes: dict[str, Tensor]) -> None:
        learner, parameters = self.learner, self.parameters
        learner._outer.keep_whole(self._network.tensors)
        for parameter, piece in zip(parameters, unflatten_as(direction.clone(), parameters), strict=True):
            if parameter.grad is not None:
                parameter.grad += piece
            else:  # Fused optimisers need a gradient that is laid out as its parameter.
                parameter.grad = piece if parameter.is_contiguous() else torch.empty_like(parameter).copy_(piece)
        self._move_on(state_changes)

    def _move_on(self, changes: dict[str, Tensor]) -> None:
        """Move the parts' states and the learner on by a step."""
        for role, change in changes.items():
            own = list(self.learner.meta_model.tensors_of(role).state.values())
            for tensor, piece in zip(own, unflatten_as(change, own), strict=True):
                tensor.add_(piece)
        self.learner.steps_taken += 1

    @property
    def _network(self) -> Network:
        """The workload of a population has another member's."""
        network, meta_model = self.workload.network, self.learner.meta_model
        return network if network.module is meta_model else replace(network, module=meta_model, loss=self.learner.loss)

    def _advance_layers(self) -> None:
        """Let the layers update what they keep, on one task."""
        learner, network, inputs = self.learner, self._network, self.workload.inputs
        if network.is_stock and not state.live_norms(network):
            return

        def forward(examples: Examples) -> None:
            outputs, loss = learner.meta_model(examples.x, inputs.context, each_layer_once=True), learner.loss
            if loss.is_users_own:  # It may keep state too, or use up what the model has collected for it.
                scores, features = outputs.prediction, outputs.features
                if learner.method.needs_classes:
                    scores = Prototypes().scores(features, Support.of(features, examples, int(examples.y.max()) + 1))
                with Snapshot(loss.aliases(), has_contents=False).restored():
                    loss(scores, examples, outputs.structured)

        support = map_tensors(lambda tensor: tensor[self.task], inputs.support)
        with arithmetic(learner.engine.precision, inputs.keys.device):
            state.advance(network, forward, support, Adaptable.of(learner).keys(1)[0])
