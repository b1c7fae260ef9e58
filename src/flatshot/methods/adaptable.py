"""A model with all that it takes to adapt it. Both the learner and the predictor stand on this."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from flatshot.core import prng
from flatshot.core.devices import send
from flatshot.core.episodes import Episodes
from flatshot.core.errors import FlatshotError
from flatshot.core.targets import TargetSpec
from flatshot.engine import Engine, Loss, Network, Workload, state
from flatshot.engine.runtime.precision import arithmetic
from flatshot.methods.bilevel import Bilevel
from flatshot.methods.inspection import first_episodes
from flatshot.methods.meta_model import MetaModel
from flatshot.methods.method import Method


class Owner(Protocol):
    """Such as a learner."""

    meta_model: MetaModel
    method: Method
    loss: Loss
    norm: str
    engine: Engine
    seed: int
    steps_taken: int


class Prepared(NamedTuple):
    problem: Bilevel
    workload: Workload
    theta: Tensor


@dataclass(frozen=True)
class Adaptable:
    """`dataclasses.replace` gives the same layers under another method, norm or engine."""

    meta_model: MetaModel
    method: Method
    loss: Loss
    norm: str
    engine: Engine
    key: int
    """The root of the tasks' dropout masks and other draws."""

    @classmethod
    def of(cls, owner: Owner) -> "Adaptable":
        key = prng.root(owner.seed, "dropout", owner.steps_taken)
        return cls(owner.meta_model, owner.method, owner.loss, owner.norm, owner.engine, key)

    @property
    def device(self) -> torch.device:
        return self.meta_model.first_trainable().device

    def keys(self, tasks: int) -> Tensor:
        """The key of each task, on the host."""
        return prng.derive(self.key, torch.arange(tasks))

    def network(self, *, training: bool) -> Network:
        return Network(self.meta_model, self.loss, self.norm, training, self.meta_model.frozen_norms)

    def own(self, episodes: Episodes) -> Episodes:
        """On the model's device, in its dtype, and apart from any graph that made them."""
        like = self.meta_model.first_trainable()
        episodes.require_real_examples()
        return episodes.to(like.device, like.dtype).detach()

    def inspect(self, episodes: Episodes) -> TargetSpec:
        """What the targets are. The first call decides that, and confirms the head, by running the model."""
        if self.loss.spec is None:
            with torch.inference_mode(False), torch.enable_grad(), arithmetic("full", self.device):
                self.loss.spec = first_episodes.inspect(self.network(training=False), self.method, self.own(episodes))
        return self.loss.spec_for(episodes.support_y)

    def prepare(
        self,
        episodes: Episodes,
        *,
        training: bool,
        differentiated: bool = False,
        trains: bool = False,
        members: Sequence["Adaptable"] = (),
    ) -> Prepared:
        """The method's equations for this model, the engine made ready for `episodes`, and the present θ.

        Outside `training`, say if the result will be `differentiated`. If it `trains` the model, a gradient that
        would be lost is refused. The `members` of a population each get an equal run of the episodes, and a row of θ.
        """
        if not isinstance(episodes, Episodes):
            raise FlatshotError(f"expected flatshot.Episodes, not a {type(episodes).__name__}; tasks have .sample(n)")
        if trains and episodes.requires_grad:
            raise FlatshotError(
                "the episodes require a gradient, which would not be given; make whatever computed them a part of the "
                "model, or detach them"
            )
        episodes, everyone = self.own(episodes), members or [self]
        device, each = episodes.support_y.device, len(episodes) // len(everyone)
        self.inspect(episodes)
        problem = Bilevel.of(self.meta_model, self.method, episodes.count_ways() if self.method.needs_classes else 0)
        network = self.network(training=training)
        networks = [member.network(training=training) for member in members] or [network]
        state.shorten_embeddings([layer for own in networks for layer in own.layers])
        workload = self.engine.prepare(
            network,
            problem.partition,
            episodes,
            send(torch.cat([member.keys(each) for member in everyone]), device),
            trial=problem.trial(differentiated=training or differentiated),
            trains=trains,
            members=torch.arange(len(episodes), device=device) // each if members else None,
        )
        with torch.no_grad():
            rows = [problem.theta.flatten(own.tensors) for own in networks]
            return Prepared(problem, workload, torch.stack(rows) if members else rows[0])
