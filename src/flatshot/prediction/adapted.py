"""A model after its inner loop, with everything that it took from the support set held still."""

from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from flatshot.core.episodes import Episodes, Examples, Nested, map_tensors
from flatshot.core.turns import Turns
from flatshot.engine import Engine, Loss, Network
from flatshot.engine.autotuning.policy import repays_compiling
from flatshot.engine.copies import independent_copy
from flatshot.engine.kernels.norms import Moments, Statistics
from flatshot.engine.runtime.precision import arithmetic
from flatshot.methods import Support
from flatshot.methods.adaptable import Adaptable, Prepared
from flatshot.methods.adaptation import AfterAdapting
from flatshot.methods.meta_model import MetaModel, Outputs
from flatshot.methods.objectives import HeadStart, Prediction

_KEY = torch.zeros((), dtype=torch.int64)


@dataclass(frozen=True)
class Adapted:
    """Computes a query's outputs from that query alone, whichever norm the run was trained with."""

    meta_model: MetaModel
    """A copy that no learner has. It computes with `weights`."""
    norm: str
    prediction: Prediction
    weights: dict[str, Tensor]
    support: dict[str, Tensor]
    """Each batch norm's statistics and, for a metric head, its layer or else the examples' features and classes."""
    _turns: Turns = field(default_factory=Turns, repr=False, compare=False)

    @torch.no_grad()
    def __call__(self, x: Nested) -> Tensor:
        kept, prediction = self.support, self.prediction
        given = [Moments(*kept[name].unbind()) for name in sorted(kept) if name.startswith("norm")]
        with self._turns, arithmetic("full", self.device):
            outputs = self.run(x, Statistics(self.norm, None, given))
            if not prediction.part.is_metric:
                return prediction.answer(prediction.part, outputs, None)
            if prediction.part.is_one_layer:
                assert outputs.features is not None
                return F.linear(outputs.features, kept["weight"], kept["bias"])
            support = Support.of(kept["features"], Examples(None, kept["classes"]), prediction.ways)
            with self._network.running_method(_KEY):
                return prediction.answer(self.meta_model.lend("head", prediction.part, self.weights), outputs, support)

    @property
    def device(self) -> torch.device:
        return next(iter(self.weights.values())).device

    @property
    def _network(self) -> Network:
        return Network(self.meta_model, Loss(), self.norm, training=False, frozen_norms=self.meta_model.frozen_norms)

    @torch.no_grad()
    def run(self, x: Nested, statistics: Statistics) -> Outputs:
        with self._turns, arithmetic("full", self.device), self._network.using(self.weights, statistics, _KEY):
            outputs: Outputs = self.meta_model(map_tensors(torch.clone, x), None)
        return outputs


def own_copy(adaptable: Adaptable) -> Adaptable:
    """With layers of its own, a norm that keeps queries apart, and no tracing, which one task seldom repays."""
    meta_model, loss = independent_copy((adaptable.meta_model, adaptable.loss))
    norm = "running" if adaptable.norm == "running" else "support"
    return replace(adaptable, meta_model=meta_model, loss=loss, norm=norm, engine=Engine("plain"))


def as_episode(x: Nested, y: Tensor) -> Episodes:
    """The examples as one task's support set. They are its queries too, on which the engine tries the model."""
    examples = map_tensors(lambda tensor: tensor.detach()[None], (x, y))
    return Episodes(*examples, *examples)


def adapt_to(own: Adaptable, x: Nested, y: Tensor, *, by_co_learner: bool = False) -> Adapted:
    """Run the inner loop on one support set. `own` comes from `own_copy`, and the result keeps its layers."""
    problem, workload, theta = _prepared(own, as_episode(x, y))
    rows, shared = workload.rows(AfterAdapting(problem, own.method.steps_at_test, None), theta)
    weights = workload.network.tensors | problem.partition.shared.unflatten(shared[0])
    weights |= problem.partition.adapted.unflatten(rows[0])
    weights = {name: tensor.detach() for name, tensor in weights.items()}

    prediction = Prediction(by_co_learner=True) if by_co_learner else problem.prediction
    adapted, statistics = Adapted(own.meta_model, own.norm, prediction, weights, {}), Statistics(own.norm, None)
    features = adapted.run(x, statistics).features
    support = {f"norm{number:05}": torch.stack(moments) for number, moments in enumerate(statistics.measured)}
    if prediction.part.is_one_layer:
        (layer,) = workload.rows(AfterAdapting(problem, 0, HeadStart(prediction.part, problem.ways)), theta)[0]
        support |= {
            "weight": layer[: -problem.ways].view(problem.ways, -1).clone(),
            "bias": layer[-problem.ways :].clone(),
        }
    elif own.method.is_metric and features is not None:
        support |= {"features": features, "classes": y.to(features.device)}
    return replace(adapted, support=support)


def _prepared(own: Adaptable, episode: Episodes) -> Prepared:
    # As in training, a model that reads weights from elsewhere is refused: those would be the learner's, unadapted.
    prepared, steps = own.prepare(episode, training=False, trains=True), own.method.steps_at_test
    if not (prepared.theta.is_cpu and repays_compiling(steps, prepared.workload.task_bytes)):
        return prepared
    with (engine := Engine()).autotuning.planning(steps):
        return replace(own, engine=engine).prepare(episode, training=False, trains=True)


def output_shape(own: Adaptable, x: Nested) -> list[int]:
    """Of the model's outputs for one input."""
    untouched = Adapted(own.meta_model, own.norm, Prediction(), own.network(training=False).tensors, {})
    with own.meta_model.bare():
        outputs = untouched.run(map_tensors(lambda each: each[:2], x), Statistics(own.norm, None))
    return list(outputs.prediction.shape[1:])
