"""What is computed from one task: its predictions and losses. The engine batches and differentiates these."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flatshot.core import prng
from flatshot.core.episodes import Examples
from flatshot.engine import Task

# Stands for the logit of a class with no example. Minus infinity would make its gradient NaN.
_IMPOSSIBLE = -1e9


@dataclass(frozen=True)
class SupportLoss:
    """S, plus γ times the co-learner's own. With `minibatch`, on that many examples drawn afresh at each step."""

    co_weight: float = 0.0
    minibatch: int | None = None

    def __call__(self, task: Task) -> Tensor:
        task = task.for_loss()
        if self.minibatch is not None and self.minibatch < len(task.support.y):
            ranks = prng.uniform(prng.derive(task.key, 2), len(task.support.y))
            if task.support.mask is not None:
                ranks = ranks + task.support.mask
            task = task.with_support(ranks.topk(self.minibatch).indices)
        outputs = task.support_outputs
        loss: Tensor = task.loss(outputs.prediction, task.support, outputs.structured)
        if self.co_weight:
            loss = loss + self.co_weight * task.loss(outputs.co_prediction, task.support, outputs.structured)
        return loss


@dataclass(frozen=True)
class Prediction:
    """The outputs for the queries, from the `linear` head, the `co-learner`, `prototypes` or `matching`."""

    head: str = "linear"
    ways: int = 0
    temperature: float = 1.0

    def __call__(self, task: Task) -> Tensor:
        # The queries' pass comes last, since a hook may keep what the loss then reads.
        known: Any = task.support_outputs.features if self.head in ("prototypes", "matching") else None
        outputs = task.query_outputs
        if self.head == "prototypes":
            return to_class_means(outputs.features, known, task.support, self.ways)
        if self.head == "matching":
            cosines = F.normalize(outputs.features, dim=1) @ F.normalize(known, dim=1).T
            return _votes(cosines / self.temperature, _membership(task.support, self.ways))
        prediction: Tensor = outputs.co_prediction if self.head == "co-learner" else outputs.prediction
        return prediction


@dataclass(frozen=True)
class QueryLoss:
    """Q(ψ′, θ′) + γ Q(ψ′, φ)."""

    prediction: Prediction
    co_weight: float = 0.0
    head_weight: float = 1.0

    def __call__(self, task: Task) -> Tensor:
        task = task.for_loss()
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
class ClassMeanHead:
    """The flat weight and bias of a linear layer that ranks classes by distance to their means."""

    ways: int

    def __call__(self, task: Task) -> Tensor:
        weight, bias = _class_mean_head(task.support_outputs.features, task.support, self.ways)
        return torch.cat([weight.flatten(), bias])


def to_class_means(features: Tensor, of_support: Tensor, support: Examples, ways: int) -> Tensor:
    """Minus the squared distance from each of `features` to each class's mean."""
    return F.linear(features, *_class_mean_head(of_support, support, ways)) - torch.sum(features**2, 1, keepdim=True)


def _class_mean_head(features: Tensor, support: Examples, ways: int) -> tuple[Tensor, Tensor]:
    """−‖f − c‖² is 2c·f − ‖c‖², up to a term that all classes share."""
    membership = _membership(support, ways).to(features.dtype)
    sizes = membership.sum(0)
    means = membership.T @ features / sizes.clamp(min=1)[:, None]
    return 2 * means, torch.where(sizes > 0, -means.square().sum(1), _IMPOSSIBLE)


def _votes(similarities: Tensor, membership: Tensor) -> Tensor:
    """Log-probabilities: a softmax over the support set, summed over each class."""
    attention = similarities.exp()
    votes = attention @ membership.to(attention.dtype)
    present = membership.any(0)
    return torch.where(present, (torch.where(present, votes, 1) / votes.sum(1, keepdim=True)).log(), _IMPOSSIBLE)


def _membership(support: Examples, ways: int) -> Tensor:
    """`[examples, ways]`: true where a real example belongs to a class."""
    membership = support.y[:, None] == torch.arange(ways, device=support.y.device)
    return membership if support.mask is None else membership & support.mask[:, None]
