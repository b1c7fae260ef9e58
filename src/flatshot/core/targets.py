"""What a task's targets are and what the outputs say of them, for the loss, the score and the predictor."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from flatshot.core.episodes import Episodes


class TargetSpec(NamedTuple):
    """Decided on a learner's first episodes, and kept in its run."""

    kind: Literal["classes", "binary", "values", "other"]
    """`classes` have an output each, and the largest wins. A `binary` target, 0 or 1, has one output, and so has each
    of the `values`, which it estimates. The outputs for `other` targets mean something to the user's own loss alone."""
    shape: tuple[int, ...] = ()
    """Of one example's target: () for a single label, and longer for a tag at each token or a vector of values."""
    is_floating: bool = False
    """Floating-point `classes` are a distribution over them."""
    class_axis: int = 1
    """Where the classes are in one task's outputs, `[examples, ...]`."""
    ignored: tuple[int, ...] = ()
    """Labels that the user's own loss does not count."""
    are_logits: bool = True
    """False if `binary` outputs are probabilities."""
    is_aligned: bool = False
    """Whether the user's own loss needs `[n, 1]` outputs reshaped to `[n]` targets, or the reverse, to pair them."""
    is_episodic: bool = False
    """Whether the tasks are known each to number their own classes from 0."""
    ways: int | None = None
    """The classes of every one of the first tasks, if they all showed the same. Any further outputs are spare."""

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"shape": list(self.shape), "ignored": list(self.ignored)}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "TargetSpec":
        return cls(**values)._replace(shape=tuple(values["shape"]), ignored=tuple(values["ignored"]))


def classes_shown(episodes: Episodes) -> Tensor:
    """`[tasks]`: k where a support set shows the labels 0 to k − 1 and its queries have no others, and otherwise 0."""
    if episodes.support_y.is_floating_point() or episodes.support_y.ndim != 2:
        return episodes.support_y.new_zeros(len(episodes), dtype=torch.int64)
    support, query = (
        each.y.long() if each.mask is None else torch.where(each.mask, each.y.long(), -1)
        for each in (episodes.support, episodes.query)
    )
    labels = support.clamp(min=-1).sort().values
    ways = labels[:, -1] + 1
    has_no_gap = (labels.diff(prepend=torch.full_like(labels[:, :1], -1)) <= 1).all(1)
    return torch.where(has_no_gap & (ways > 1) & (query < ways[:, None]).all(1), ways, 0)


def align(outputs: Tensor, targets: Tensor) -> Tensor:
    """Match `[n, 1]` outputs to `[n]` targets or the reverse, which a loss would silently broadcast to `[n, n]`."""
    if outputs.shape == (*targets.shape, 1) or targets.shape == (*outputs.shape, 1):
        return outputs.reshape(targets.shape)
    return outputs
