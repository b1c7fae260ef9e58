"""Several learners that train at once, as more rows of one batched computation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from flatshot.core.episodes import Episodes
from flatshot.core.errors import FlatshotError
from flatshot.datasets.tasks import Tasks
from flatshot.engine import state
from flatshot.engine.survey import Request
from flatshot.methods.adaptable import Adaptable
from flatshot.methods.outer import MetaBatch
from flatshot.methods.rows import can_be_rows
from flatshot.training.fitting import Fit, Plan
from flatshot.training.learner import Learner
from flatshot.training.loop import fit_together
from flatshot.training.stepping import Step
from flatshot.training.trainable import inspect


class Population:
    """Learners that differ only in their seeds, first weights, optimisers, `inner_lr`, γ and their parts' floats.

    Each keeps its own optimiser state and outer offset, and ends as if it had been trained alone. They are computed as
    one batch if every part allows that (`Part.takes_rows`) and a CPU does not compile them, and otherwise in turn.

    Args:
        members: Each with its own copy of the model.

    Examples:
        >>> import flatshot as fs
        >>> members = [fs.Learner(fs.models.mlp(), fs.method("maml", inner_lr=rate)) for rate in (0.001, 0.01)]
        >>> [fit.step for fit in fs.Population(members).fit(fs.datasets.load("sinusoid").train, steps=2)]
        [2, 2]
    """

    def __init__(self, members: Sequence[Learner]) -> None:
        if not members:
            raise FlatshotError("a population needs at least one learner")
        self.members = list(members)
        self._can_be_rows = can_be_rows([member.method for member in members])
        _require_alike(self.members)

    def fit(
        self,
        tasks: Tasks,
        steps: int = 2000,
        *,
        validate: Tasks | None = None,
        report: Callable[[Fit], None] | None = None,
        **plan: Any,
    ) -> list[Fit]:
        """`Learner.fit` for every member, with the same arguments. One that diverges stops, and its `Fit` says so."""
        if not isinstance(plan.get("schedule"), str | None):
            raise FlatshotError("a scheduler belongs to one optimiser; give a population the name of a schedule")
        for member in self.members:
            inspect(member, tasks)
        return fit_together(self.members, self._outer_steps, Plan(steps, **plan), tasks, validate, report)

    def _outer_steps(self, episodes: Episodes) -> list[Step]:
        leader = max(self.members, key=lambda member: member.steps_taken)
        each = len(episodes) // len(self.members)
        members = list(map(Adaptable.of, self.members))
        # Machine code takes one task at a time, so one batch would save nothing, and would leave the cache.
        is_compiled = leader.engine.autotuning.compiles("any work", 0, leader.device, trains=True)
        if is_compiled or not (self._can_be_rows and _compute_alike(members, episodes[:1])):
            return [Step.of(member, episodes[place * each :][:each]) for place, member in enumerate(self.members)]
        problem, workload, theta = Adaptable.of(leader).prepare(episodes, training=True, trains=True, members=members)
        batch = MetaBatch(problem, workload, leader.steps_taken, [member.method for member in self.members])
        outer = batch.outer_steps(theta)
        return [
            Step(member, problem, outer[place], workload, task=place * each)
            for place, member in enumerate(self.members)
        ]


def _compute_alike(members: list[Adaptable], episode: Episodes) -> bool:
    """Whether one member's layers can serve for all in this step. Otherwise each computes its own."""
    settings = {member.network(training=True).stock_settings() for member in members}
    if None not in settings:
        return len(settings) == 1
    prepared = [member.prepare(episode, training=True, trains=True) for member in members]
    problem = prepared[0][0]
    requests = [
        Request(each, differentiated=True) for each in (problem.trial(differentiated=True).loss, problem.query_loss)
    ]
    first, *others = ([workload.survey.tape(request) for request in requests] for _, workload, _ in prepared)
    same_calls = all(tape.computes_as(other) for tapes in others for tape, other in zip(first, tapes, strict=True))
    return same_calls and _have_equal_constants(members)


def _have_equal_constants(members: list[Adaptable]) -> bool:
    """Frozen parameters and buffers, but for the parts' states and the statistics that no pass reads."""

    def constants(member: Adaptable) -> list[torch.Tensor]:
        network = member.network(training=True)
        kept = [buffer for layer in state.live_norms(network) for buffer in layer.buffers()]
        unread = set(
            map(id, (*kept, *(each for own in member.meta_model.parts.values() for each in own.buffers(False))))
        )
        return [each for each in network.tensors.values() if not each.requires_grad and id(each) not in unread]

    first, *others = map(constants, members)
    return all(all(map(torch.equal, first, other)) for other in others)


def _require_alike(members: list[Learner]) -> None:
    def shape(member: Learner) -> object:
        network = Adaptable.of(member).network(training=True)
        tensors = [(name, tensor.shape, tensor.requires_grad) for name, tensor in network.tensors.items()]
        layers = network.stock_settings() or [type(layer) for layer in network.layers]
        return layers, tensors, member.loss.name, member.norm, member.steps_taken

    trained = [parameter for member in members for parameter in member.parameters() if parameter.requires_grad]
    if len(set(trained)) < len(trained):
        raise FlatshotError("each member of a population needs its own copy of the model")
    for member in members[1:]:
        if shape(member) != shape(members[0]):
            raise FlatshotError(
                "the members of a population need the same layers, loss, norm and number of steps taken"
            )
    if not _have_equal_constants(list(map(Adaptable.of, members))):
        raise FlatshotError("the members of a population need the same frozen parameters and buffers")
