"""A model after its inner loop, with everything that it took from the support set held still."""

import dataclasses
import threading
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from flatshot.core.episodes import Episodes, Nested, map_tensors
from flatshot.core.errors import FlatshotError
from flatshot.engine import Batch, Engine, Loss, Network, Task
from flatshot.engine.kernels.norms import Moments, Statistics
from flatshot.engine.runtime.precision import arithmetic
from flatshot.engine.runtime.workload import Job
from flatshot.engine.snapshot import Snapshot
from flatshot.methods import Method, Reptile
from flatshot.methods.bilevel import Adaptation, AfterAdapting, Bilevel
from flatshot.methods.meta_model import MetaModel, Outputs
from flatshot.methods.objectives import Prediction
from flatshot.methods.solvers import Unrolled

if TYPE_CHECKING:
    from flatshot.training.learner import Learner

# A pass lends its weights to the learner's own layers, so two must not overlap.
_ONE_AT_A_TIME = threading.RLock()
_MEANS_MARGIN = 2.0
"""The logit by which a class's mean leads a typical other one's. Chosen on validation classes."""


@dataclass(frozen=True)
class Adapted:
    """Computes a query's outputs from that query alone, whichever norm the run was trained with."""

    assembly: MetaModel
    """Only its layers are used. The values are those of `weights`."""
    norm: str
    prediction: Prediction
    weights: dict[str, Tensor]
    support: dict[str, Tensor]
    """Each batch norm's statistics and, for a method that compares them, the examples' features and classes."""
    snapshot: Snapshot
    """Of the assembly, whose layers may train on."""

    def __call__(self, x: Nested) -> Tensor:
        support = self.support
        given = [Moments(*support[name].unbind()) for name in sorted(support) if name.startswith("norm")]
        task = SimpleNamespace(
            query_outputs=self.run(x, Statistics(self.norm, None, given)),
            support_outputs=SimpleNamespace(features=support.get("features")),
            support=SimpleNamespace(y=support.get("classes"), mask=None),
        )
        return self.prediction(cast(Task, task))

    @property
    def device(self) -> torch.device:
        return next(iter(self.weights.values())).device

    @torch.no_grad()
    def run(self, x: Nested, statistics: Statistics) -> Outputs:
        key = torch.zeros((), dtype=torch.int64)
        with _ONE_AT_A_TIME, self.snapshot.restored(), arithmetic("full", self.device):
            network = Network(self.assembly, Loss(), self.norm, training=False, frozen_norms=self.assembly.frozen_norms)
            with network.using(self.weights, statistics, key):
                outputs: Outputs = self.assembly(map_tensors(torch.clone, x), None)
        return outputs


def adapt_to(learner: "Learner", method: Method, x: Nested, y: Tensor, predict_with: str) -> Adapted:
    """Run `method`'s inner loop, from the learner's weights, on one support set."""
    norm = "running" if learner.norm == "running" else "support"
    twin = _shallow_copy(learner, method=method, norm=norm, engine=Engine("plain"))
    twin.assembly = with_features(learner.assembly) if method.head != "linear" else learner.assembly
    examples = map_tensors(lambda tensor: tensor[None], (x, y))
    with _ONE_AT_A_TIME:
        problem, workload, theta = twin.prepare(Episodes(*examples, *examples), training=False)
        job: Job = AfterAdapting(problem, method.steps_at_test, None)
        if method.head == "class-means" != learner.method.head:
            job = partial(_after_widening, problem, learner.assembly.linear_head())
        own, shared = workload.rows(job, theta)
    weights = workload.network.tensors | problem.partition.shared.unflatten(shared[0])
    weights |= problem.partition.adapted.unflatten(own[0])
    weights = {name: tensor.detach().clone() for name, tensor in weights.items()}

    prediction = problem.prediction if predict_with == "head" else Prediction("co-learner")
    with _ONE_AT_A_TIME:
        adapted = Adapted(twin.assembly, norm, prediction, weights, {}, Snapshot.of(twin.assembly.modules()))
    statistics = Statistics(norm, None)
    features = adapted.run(x, statistics).features
    support = {f"norm{number:05}": torch.stack(moments) for number, moments in enumerate(statistics.measured)}
    if method.is_metric and features is not None:
        support |= {"features": features, "classes": y}
    return dataclasses.replace(adapted, support=support)


@torch.no_grad()
def _after_widening(problem: Bilevel, trained: nn.Linear, batch: Batch, theta: Tensor) -> tuple[Tensor, Tensor]:
    """The inner loop, from a head with more outputs than were trained: the trained ones in turn, plus class means.

    The body has learned to adapt under the trained outputs, and the means tell apart the classes that share one.
    Features that were not trained for distances have any scale, so the distance between the means is taken as the unit.
    """
    loop, ways = Adaptation(problem, batch, theta, problem.method.steps_at_test), problem.ways
    size = ways * (trained.in_features + 1)
    body, from_means = loop.start[0, :-size], loop.start[0, -size:]
    distance = torch.pdist(from_means[:-ways].view(ways, -1) / 2).square().mean().clamp(min=1e-12)
    rows = torch.arange(ways) % trained.out_features
    head = torch.cat([trained.weight[rows].flatten(), trained.bias[rows]]) + _MEANS_MARGIN * from_means / distance
    loop.start = torch.cat([body, head])[None]
    weights = loop.finish()
    return weights.adapted, weights.shared[None]


def inspected(learner: "Learner", x: Nested, y: Tensor) -> "Learner":
    """A twin of a learner that has seen no episodes, which has decided on these examples what its targets are."""
    twin: Learner = _shallow_copy(learner)
    twin.assembly, twin.loss = _shallow_copy(learner.assembly), Loss(learner.loss.function)
    twin.loss.written_for = learner.loss.written_for
    examples = map_tensors(lambda tensor: tensor[None], (x, y.to(learner.device)))
    with _ONE_AT_A_TIME:
        twin.loss.spec = twin.inspect(Episodes(*examples, *examples))._replace(is_episodic=True)
    return twin


def output_shape(learner: "Learner", x: Nested) -> list[int]:
    """Of the model's outputs for one input."""
    with _ONE_AT_A_TIME, learner.assembly.bare():
        untouched = Adapted(
            learner.assembly,
            learner.norm,
            Prediction(),
            tensors_of(learner),
            {},
            Snapshot.of(learner.assembly.modules()),
        )
    two = map_tensors(lambda each: each[:2], x)
    return list(untouched.run(two, Statistics(learner.norm, None)).prediction.shape[1:])


def tensors_of(learner: "Learner") -> dict[str, Tensor]:
    return learner.network(training=False).tensors


def for_more_classes(learner: "Learner") -> Method:
    """The learner's method, with a head that is made from the support set and so suits any number of classes."""
    method, assembly = learner.method, learner.assembly
    head = assembly.head_name and assembly.head
    if (
        not isinstance(head, nn.Linear)
        or head.bias is None
        or assembly.names_in(head) == assembly.names_in(assembly.model)
    ):
        return Method(method.name, head="prototypes", inner_steps=0)
    # The co-learner has a fixed number of outputs, and Reptile's Adam is defined only for the model's own head.
    solver = Unrolled() if isinstance(method.solver, Reptile) else method.solver
    changed = dataclasses.replace(method, head="class-means", solver=solver, co_learner=None, co_mode="fixed")
    if assembly.adapted_names(changed) != assembly.adapted_names(method):
        return dataclasses.replace(changed, rates="fixed")  # Learned rates are laid out for other weights.
    return changed


def with_features(assembly: MetaModel) -> MetaModel:
    """The same layers, also giving the head's input."""
    twin: MetaModel = _shallow_copy(assembly, uses_head=True)
    return twin


def _shallow_copy(module: nn.Module, **changes: Any) -> Any:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=dict(module._modules), **changes)
    return twin


def needs_more_outputs(learner: "Learner", ways: int) -> bool:
    """Whether `fit` trained a head of its own for fewer classes than `ways`."""
    trained: int = (learner.origin and learner.origin.options.get("ways")) or ways
    head = learner.assembly.head_name and learner.assembly.head
    return learner.method.head == "linear" and ways > max(trained, getattr(head, "out_features", 0))


def predict_one_by_one(
    learner: "Learner", episodes: Episodes, *, inner_steps: int | None, norm: str, predict_with: str
) -> Tensor:
    """As `Learner.forward`, for more classes than the head has: each episode gets what a predictor would give."""
    if norm == "transductive" or predict_with != "head" or episodes.context is not None:
        raise FlatshotError("more ways than were trained need the head, a norm that is not transductive, and no graph")
    method, episodes = for_more_classes(learner), episodes.to(learner.device, learner.assembly.first_trainable().dtype)
    if inner_steps is not None and not method.is_metric:
        method = dataclasses.replace(method, test_steps=inner_steps)
    tasks = zip(episodes.support_x, episodes.support_y, episodes.query_x, strict=True)
    twin = _shallow_copy(learner, norm=norm)
    return torch.stack([adapt_to(twin, method, x, y, "head")(queries) for x, y, queries in tasks])
