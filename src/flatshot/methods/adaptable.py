"""A model with all that it takes to adapt it. Both the learner and the predictor stand on this."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from flatshot.core import prng
from flatshot.core.devices import send
from flatshot.core.episodes import Episodes
from flatshot.core.errors import FlatshotError
from flatshot.core.targets import TargetSpec
from flatshot.core.torch_internals import flatten_all
from flatshot.engine import Assignment, Engine, Loss, Memo, Network, Workload, state
from flatshot.engine.runtime.precision import arithmetic
from flatshot.methods.bilevel import Bilevel
from flatshot.methods.inspection import first_episodes
from flatshot.methods.meta_model import MetaModel
from flatshot.methods.method import Method

_STEPS_KEYED_AT_ONCE = 64


class Owner(Protocol):
    """Such as a learner."""

    meta_model: MetaModel
    method: Method
    loss: Loss
    norm: str
    engine: Engine
    seed: int
    steps_taken: int
    memo: Memo


class Prepared(NamedTuple):
    problem: Bilevel
    workload: Workload
    theta: Tensor


@dataclass
class Adaptable:
    """`dataclasses.replace` gives the same layers under another method, norm or engine."""

    meta_model: MetaModel
    method: Method
    loss: Loss
    norm: str
    engine: Engine
    seed: int
    step: int
    """With the seed, it decides the tasks' dropout masks and other draws."""
    _memo: Memo = field(default_factory=Memo, init=False)

    @classmethod
    def of(cls, owner: Owner, norm: str | None = None) -> "Adaptable":
        meta_model, norm = owner.meta_model, norm or owner.norm
        adaptable = cls(meta_model, owner.method, owner.loss, norm, owner.engine, owner.seed, owner.steps_taken)
        adaptable._memo = owner.memo
        return adaptable

    @property
    def device(self) -> torch.device:
        return self.meta_model.first_trainable().device

    def keys(self, tasks: int) -> Tensor:
        """The key of each task, on the host."""
        return task_keys(self.seed, self.step, tasks)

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
        answers = self._memo.about((self.meta_model, self.loss))
        like = answers.get("like", self.meta_model.first_trainable)
        episodes.require_real_examples()
        if not episodes.suits(like):
            if trains and episodes.requires_grad:
                raise FlatshotError(
                    "the episodes require a gradient, which would not be given; make whatever computed them a part of "
                    "the model, or detach them"
                )
            episodes = self.own(episodes)
        if self.loss.spec is None:
            self.inspect(episodes)
            answers = self._memo.about((self.meta_model, self.loss))
        method, differentiated = self.method, training or differentiated
        ways = episodes.count_ways() if method.needs_classes else 0

        def pose() -> tuple[Bilevel, Assignment]:
            self.inspect(episodes)
            problem, network = Bilevel.of(self.meta_model, method, ways), self.network(training=training)
            trial = problem.trial(differentiated=differentiated)
            return problem, Assignment(self.engine, network, problem.partition, episodes, trial=trial, trains=trains)

        question = method, ways, self.norm, training, differentiated, trains, self.engine.circumstances(episodes)
        # The user's own choice of what adapts may read anything.
        problem, assignment = answers.get(question, pose) if method.adapts.is_built_in else pose()
        if not members:
            theta = _theta(problem, assignment.network)
            return Prepared(problem, assignment.workload(episodes, send(self.keys(len(episodes)), like.device)), theta)
        each = len(episodes) // len(members)
        theta = torch.stack([_theta(problem, member.network(training=training)) for member in members])
        keys = send(torch.cat([member.keys(each) for member in members]), like.device)
        workload = assignment.workload(episodes, keys, torch.arange(len(episodes), device=like.device) // each)
        return Prepared(problem, workload, theta)


def _theta(problem: Bilevel, network: Network) -> Tensor:
    state.shorten_embeddings(network)
    return flatten_all([network.tensors[name] for name in problem.theta.names])


def task_keys(seed: int, step: int, tasks: int) -> Tensor:
    run, place = divmod(step, _STEPS_KEYED_AT_ONCE)
    return _keys_of_run(seed, run, tasks)[place]


@functools.lru_cache(maxsize=128)
def _keys_of_run(seed: int, run: int, tasks: int) -> Sequence[Tensor]:
    """For each of a run of steps. To derive those of one step would take as long."""
    steps = range(run * _STEPS_KEYED_AT_ONCE, (run + 1) * _STEPS_KEYED_AT_ONCE)
    with torch.inference_mode(False):
        roots = torch.tensor([prng.root(seed, "dropout", step) for step in steps], device="cpu")
        return prng.derive(roots[:, None], torch.arange(tasks, device="cpu")).unbind()
