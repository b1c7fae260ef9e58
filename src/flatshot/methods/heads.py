"""How class scores come from features. A head is written for one task."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flatshot.core.episodes import Examples
from flatshot.core.errors import FlatshotError
from flatshot.methods.parts import NonNegative, Part, require_shape


class Support(NamedTuple):
    """One task's support set, as a head sees it."""

    features: Tensor
    """`[examples, D]`: the input of the model's own head, or the outputs of a model that has none."""
    labels: Tensor
    """`[examples]`, from 0."""
    one_hot: Tensor
    """`[examples, ways]`, in the features' dtype. A class may have no example, and then its score is never read. With
    `takes_padding` a row may be zeros."""

    @classmethod
    def of(cls, features: Tensor, examples: Examples, ways: int) -> "Support":
        one_hot = examples.y[:, None] == torch.arange(ways, device=examples.y.device)
        one_hot = one_hot if examples.mask is None else one_hot & examples.mask[:, None]
        return cls(features, examples.y, one_hot.to(features.dtype))

    @property
    def class_means(self) -> Tensor:
        """`[ways, D]`."""
        return self.one_hot.T @ self.features / self.one_hot.sum(0).clamp(min=1)[:, None]


@dataclass(frozen=True)
class Head(Part):
    """Scores queries against the support set, with no inner loop. Subclass it and write `scores`.

    If the scores are linear in the query's features, write `start` instead. A predictor then calls it once and keeps
    the layer, so it can be exported whichever operators made that.
    """

    is_metric: ClassVar[bool] = True
    """Whether it takes the place of the inner loop."""
    needs_classes: ClassVar[bool] = True
    """Whether it is made from each support set's classes."""
    favours_large_classes: ClassVar[bool] = False
    """Set it, and a predictor repeats the examples of the smaller classes until all are of one size."""
    keeps_its_place: ClassVar[bool] = False
    """Whether a head that starts afresh stays where it is among the adapted weights, rather than going last."""

    def scores(self, queries: Tensor, support: Support) -> Tensor:
        """`[queries, ways]`: logits, each row from its own query alone.

        Args:
            queries: `[queries, D]` features.
            support: The examples' features and labels.
        """
        return F.linear(queries, *self.checked_start(support))

    def start(self, support: Support) -> tuple[Tensor, Tensor]:
        """The `[ways, D]` weight and `[ways]` bias of a linear layer for this task."""
        raise NotImplementedError

    def checked_start(self, support: Support) -> tuple[Tensor, Tensor]:
        layer: object = self.start(support)
        if not isinstance(layer, tuple | list) or len(layer) != 2:
            raise FlatshotError(f"{self.kind}.start must give a weight and a bias, as a pair of tensors")
        (weight, bias), ways = layer, support.one_hot.shape[1]
        require_shape(weight, (ways, support.features.shape[1]), f"{self.kind}.start, as the weight,")
        require_shape(bias, (ways,), f"{self.kind}.start, as the bias,")
        return weight, bias

    @property
    def is_one_layer(self) -> bool:
        """Whether its scores are those of the layer that `start` gives."""
        return self.is_metric and type(self).scores is Head.scores


@dataclass(frozen=True)
class LinearStart(Head, abstract=True):
    """Starts the model's own linear head afresh for each task, before the inner loop. Subclass it and write `start`."""

    is_metric: ClassVar[bool] = False


@dataclass(frozen=True)
class Linear(Head):
    """The model's own outputs."""

    is_metric: ClassVar[bool] = False
    needs_classes: ClassVar[bool] = False
    favours_large_classes: ClassVar[bool] = True


@dataclass(frozen=True)
class ClassMeans(LinearStart, name="class-means"):
    """2c and −‖c‖² from the class means c: Proto-MAML ([Triantafillou et al., 2020](https://arxiv.org/abs/1903.03096)).

    It starts as `Prototypes`, since −‖f − c‖² is 2c·f − ‖c‖² up to a term that all classes share.
    """

    takes_padding: ClassVar[bool] = True

    def start(self, support: Support) -> tuple[Tensor, Tensor]:
        means = support.class_means
        return 2 * means, -means.square().sum(1)


@dataclass(frozen=True)
class Prototypes(Head):
    """Minus the squared distance to each class's mean ([Snell et al., 2017](https://arxiv.org/abs/1703.05175))."""

    takes_padding: ClassVar[bool] = True

    def scores(self, queries: Tensor, support: Support) -> Tensor:
        return F.linear(queries, *ClassMeans().start(support)) - torch.sum(queries**2, 1, keepdim=True)


@dataclass(frozen=True)
class Matching(Head):
    """The log of a softmax over cosines, summed by class ([Vinyals et al., 2016](https://arxiv.org/abs/1606.04080)).

    Args:
        temperature: Divides the cosines.
    """

    temperature: NonNegative = 1.0
    takes_padding: ClassVar[bool] = True
    not_tuned: ClassVar[tuple[str, ...]] = ("temperature",)
    favours_large_classes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature < 0.02:
            raise FlatshotError("a temperature below 0.02 would overflow the attention")

    def scores(self, queries: Tensor, support: Support) -> Tensor:
        cosines = F.normalize(queries, dim=1) @ F.normalize(support.features, dim=1).T
        votes = (cosines / self.temperature).exp() @ support.one_hot
        return (torch.where(support.one_hot.any(0), votes, 1) / votes.sum(1, keepdim=True)).log()
