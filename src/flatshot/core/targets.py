"""What a task's targets are and what the outputs say of them, for the loss, the score and the predictor."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from flatshot.episodes import Episodes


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
    """Labels that the loss does not count."""
    are_logits: bool = True
    """False if `binary` outputs are probabilities."""
    is_episodic: bool = False
    """Whether each task numbers its own classes from 0, so that any further outputs are spare."""

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"shape": list(self.shape), "ignored": list(self.ignored)}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "TargetSpec":
        return cls(**values)._replace(shape=tuple(values["shape"]), ignored=tuple(values["ignored"]))


def ways_of_each(episodes: Episodes) -> Tensor | None:
    """`[tasks]`, if every support set shows the classes 0, 1 and so on with no gap, and the queries no others."""
    if episodes.support_y.is_floating_point() or episodes.support_y.ndim != 2:
        return None
    support, query = (
        each.y.long() if each.mask is None else torch.where(each.mask, each.y.long(), -1)
        for each in (episodes.support, episodes.query)
    )
    labels = support.clamp(min=-1).sort().values
    ways = labels[:, -1] + 1
    if episodes.support_mask is None and (ways != ways[0]).any():
        return None
    has_no_gap = (labels.diff(prepend=torch.full_like(labels[:, :1], -1)) <= 1).all()
    return ways if has_no_gap and (ways > 1).all() and (query < ways[:, None]).all() else None


def align(outputs: Tensor, targets: Tensor) -> Tensor:
    """Match `[n, 1]` outputs to `[n]` targets or the reverse, which a loss would silently broadcast to `[n, n]`."""
    if outputs.shape == (*targets.shape, 1) or targets.shape == (*outputs.shape, 1):
        return outputs.reshape(targets.shape)
    return outputs
