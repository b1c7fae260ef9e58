"""What is computed from one task: its predictions and losses. The engine batches and differentiates these."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from flatshot import keyed
from flatshot.engine import Task
from flatshot.episodes import Examples

# Stands for the logit of a class with no example. Minus infinity would make its gradient NaN.
_IMPOSSIBLE = -1e9


@dataclass(frozen=True)
class SupportLoss:
    """S, plus γ times the co-learner's own. With `minibatch`, on that many examples drawn afresh at each step."""

    co_weight: float = 0.0
    minibatch: int | None = None

    def __call__(self, task: Task) -> Tensor:
        if self.minibatch is not None and self.minibatch < len(task.support.y):
            ranks = keyed.uniform(keyed.derive(task.key, 2), len(task.support.y))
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
        outputs = task.query_outputs
        if self.head == "prototypes":
            weight, bias = _class_mean_head(task, self.ways)
            return F.linear(outputs.features, weight, bias) - torch.sum(outputs.features**2, 1, keepdim=True)
        if self.head == "matching":
            cosines = F.normalize(outputs.features, dim=1) @ F.normalize(task.support_outputs.features, dim=1).T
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
        outputs = task.query_outputs
        loss: Tensor = task.loss(self.prediction(task), task.query, outputs.structured)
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
        weight, bias = _class_mean_head(task, self.ways)
        return torch.cat([weight.flatten(), bias])


def _class_mean_head(task: Task, ways: int) -> tuple[Tensor, Tensor]:
    """−‖f − c‖² is 2c·f − ‖c‖², up to a term that all classes share."""
    features = task.support_outputs.features
    membership = _membership(task.support, ways).to(features.dtype)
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
