"""What is computed from one task: its predictions and losses. The engine batches and differentiates these."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from flatshot.core import prng
from flatshot.core.errors import FlatshotError
from flatshot.engine import Task
from flatshot.methods.heads import Head, Linear, Support
from flatshot.methods.inner_losses import InnerLoss, TaskLoss
from flatshot.methods.meta_model import MetaModel, Outputs
from flatshot.methods.part_tensors import flat_state
from flatshot.methods.parts import require_shape

# Stands for the logit of a class with no example. Minus infinity would make its gradient NaN.
_IMPOSSIBLE = -1e9


@dataclass(frozen=True)
class PartFunction:
    """Something that one part of the method computes from a task."""

    role: ClassVar[str]
    part: Any

    def __call__(self, task: Task) -> Tensor:
        return self.compute(task, self.lent(task))

    def lent(self, task: Task) -> Any:
        return MetaModel.of(task.network).lend(self.role, self.part, task.tensors)

    def compute(self, task: Task, part: Any) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class StateAfter:
    """The flat state that a part is left with by one call."""

    function: PartFunction

    def __call__(self, task: Task) -> Tensor:
        self.function.compute(task, part := self.function.lent(task))
        return flat_state(part, MetaModel.of(task.network).tensors_of(self.function.role).state)


@dataclass(frozen=True)
class SupportLoss(PartFunction):
    """S, plus γ times the co-learner's own. With `minibatch`, on that many examples drawn afresh at each step."""

    role: ClassVar[str] = "inner_loss"
    part: InnerLoss = field(default_factory=TaskLoss)
    adapted: tuple[str, ...] = ()
    co_weight: float = 0.0
    minibatch: int | None = None
    step: int | None = None

    def compute(self, task: Task, part: InnerLoss) -> Tensor:
        task = task.for_loss() if part.takes_padding else task.for_loss().unpadded()
        if self.minibatch is not None and self.minibatch < len(task.support.y):
            ranks = prng.uniform(prng.derive(task.key, 2), len(task.support.y))
            if task.support.mask is not None:
                ranks = ranks + task.support.mask
            task = task.with_support(ranks.topk(self.minibatch).indices)
        support, outputs = _SupportPass(task, self.adapted, self.step), task.support_outputs
        with task.network.running_method(task.key):
            loss = part.value(support)
        if loss is not support.loss:
            require_shape(loss, (), f"{part.kind}.value")
        if self.co_weight:
            loss = loss + self.co_weight * task.loss(outputs.co_prediction, task.support, outputs.structured)
        return loss


class _SupportPass:
    def __init__(self, task: Task, adapted: tuple[str, ...], step: int | None) -> None:
        self._task, self._adapted, self._step = task, adapted, step
        self.outputs, self.labels = task.support_outputs.prediction, task.support.y
        self.loss = task.loss(self.outputs, task.support, task.support_outputs.structured)

    @cached_property
    def targets(self) -> Tensor:
        spec, outputs = self._task.network.loss.spec, self.outputs
        if self.labels.numel() == outputs.numel():
            return self.labels.reshape(outputs.shape).to(outputs.dtype)
        if spec is None or spec.kind != "classes":
            raise FlatshotError("the inner loss reads targets in the outputs' shape, which these have not; read labels")
        one_hot = self.labels[..., None] == torch.arange(outputs.shape[spec.class_axis], device=outputs.device)
        return one_hot.movedim(-1, spec.class_axis).to(outputs.dtype)

    @property
    def features(self) -> Tensor:
        return support_features(self._task)

    @property
    def weights(self) -> dict[str, Tensor]:
        return {name.removeprefix("model."): self._task.tensors[name] for name in self._adapted}

    @property
    def step(self) -> int:
        if self._step is None:
            raise FlatshotError("the inner loss reads support.step, so its class must set reads_step = True")
        return self._step


def support_features(task: Task) -> Tensor:
    features: Tensor | None = task.support_outputs.features
    if features is None:
        raise FlatshotError("a part of the method reads features, so its class must set reads_features = True")
    return features


@dataclass(frozen=True)
class Prediction(PartFunction):
    """The outputs for the queries: a metric head's scores, or else the model's own or the co-learner's."""

    role: ClassVar[str] = "head"
    part: Head = field(default_factory=Linear)
    ways: int = 0
    by_co_learner: bool = False

    def compute(self, task: Task, part: Head) -> Tensor:
        if not part.is_metric:
            return self.answer(part, task.query_outputs, None)
        task = task if part.takes_padding else task.unpadded()
        # The queries' pass comes last, since a hook may keep what the loss then reads.
        support, outputs = Support.of(support_features(task), task.support, self.ways), task.query_outputs
        with task.network.running_method(task.key):
            return self.answer(part, outputs, support)

    def answer(self, head: Head, outputs: Outputs, support: Support | None) -> Tensor:
        if support is None:
            answer = outputs.co_prediction if self.by_co_learner else outputs.prediction
            assert answer is not None
            return answer
        assert outputs.features is not None
        scores = head.scores(outputs.features, support)
        require_shape(scores, (outputs.features.shape[0], self.ways), f"{head.kind}.scores")
        return torch.where(support.one_hot.any(0), scores, _IMPOSSIBLE)


@dataclass(frozen=True)
class QueryLoss:
    """Q(ψ′, θ′) + γ Q(ψ′, φ)."""

    prediction: Prediction
    co_weight: float = 0.0
    head_weight: float = 1.0

    def __call__(self, task: Task) -> Tensor:
        task = task.for_loss()
        if self.prediction.part.is_metric and not self.prediction.part.takes_padding:
            task = task.unpadded()
        prediction, outputs = self.prediction(task), task.query_outputs
        loss: Tensor = task.loss(prediction, task.query, outputs.structured)
        if self.head_weight != 1:
            loss = self.head_weight * loss
        if self.co_weight:
            loss = loss + self.co_weight * task.loss(outputs.co_prediction, task.query, outputs.structured)
        return loss

    def terms(self, co_weight: float) -> tuple["QueryLoss", "QueryLoss"]:
        """The head's term alone, and the co-learner's."""
        return QueryLoss(self.prediction), QueryLoss(self.prediction, co_weight, head_weight=0.0)


@dataclass(frozen=True)
class HeadStart(PartFunction):
    """The flat weight and bias of the linear layer that a head makes for a task."""

    role: ClassVar[str] = "head"
    ways: int

    def compute(self, task: Task, part: Head) -> Tensor:
        task = task if part.takes_padding else task.unpadded()
        support = Support.of(support_features(task), task.support, self.ways)
        with task.network.running_method(task.key):
            weight, bias = part.checked_start(support)
        return torch.cat([weight.flatten(), torch.where(support.one_hot.any(0), bias, _IMPOSSIBLE)])
