"""Decides what the targets are from the loss, which defines that, and never from shapes that might only coincide."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flatshot.core.episodes import Episodes, tensors_in
from flatshot.core.errors import FlatshotError
from flatshot.core.targets import TargetSpec, align, classes_shown
from flatshot.core.torch_internals import OperatorMode
from flatshot.engine.losses import Loss

_LABELS_TRIED = 16


Trial = Callable[[Tensor, Tensor], Tensor]
"""The loss of made-up `(outputs, targets)`, shaped as those of the first task's support set."""


def decide(loss: Loss, episodes: Episodes, outputs: Tensor, trial: Trial) -> TargetSpec:
    """`outputs` are the model's for the first task's support set."""
    y, known = episodes.support_y, loss.known
    spec = TargetSpec("other", tuple(y.shape[2:]), y.is_floating_point())
    if loss.function is None and spec.is_floating:
        spec = spec._replace(kind="values")
    elif loss.function is None:
        spec = spec._replace(kind="classes", class_axis=_only_class_axis(outputs, y[0]))
    elif known is not None:
        spec = spec._replace(kind=known.kind, are_logits=known.function is not F.binary_cross_entropy)
    elif align(outputs, y[0]).shape != outputs.shape:
        spec = spec._replace(is_aligned=_needs_aligning(trial, outputs, y[0]))
    elif not spec.is_floating:
        spec = _tried_as_classes(spec, episodes, outputs, trial) or spec
    if spec.kind != "classes":
        return spec
    ways, *others = classes_shown(episodes).unique().tolist()
    return spec._replace(is_episodic=episodes.ways is not None, ways=None if others or not ways else ways)


def _needs_aligning(trial: Trial, outputs: Tensor, targets: Tensor) -> bool:
    """Whichever way the loss is written for, the other way fails, or sets every output against every target."""
    if len(targets) == 1:
        outputs, targets = (torch.cat([each] * 3) for each in (outputs, targets))
    size = len(targets) * targets.numel()

    def broadcasts(given: Tensor) -> float:
        counter = _ResultsOfSize(size)
        try:
            with warnings.catch_warnings(action="ignore"), counter:
                trial(given, targets)
        except Exception:  # If the loss is at fault, the audit says so.
            return math.inf
        return counter.count

    as_given, aligned = broadcasts(outputs), broadcasts(align(outputs, targets))
    return aligned < as_given or (aligned == as_given and targets.is_floating_point())


class _ResultsOfSize(OperatorMode):
    def __init__(self, size: int) -> None:
        super().__init__()
        self._size, self.count = size, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.count += sum(tensor.numel() == self._size for tensor in tensors_in(result))
        return result


def _class_axes(outputs: Tensor, labels: Tensor) -> list[int]:
    """Of PyTorch's place for the classes and the last one, those that leave the labels' shape."""
    if outputs.ndim < 2:
        return []
    return [axis for axis in dict.fromkeys((1, outputs.ndim - 1)) if outputs.select(axis, 0).shape == labels.shape]


def _only_class_axis(outputs: Tensor, labels: Tensor) -> int:
    shapes = f"the model's outputs are {list(outputs.shape)} and the integer targets {list(labels.shape)}"
    match _class_axes(outputs, labels):
        case [axis]:
            return axis
        case []:
            raise FlatshotError(
                f"{shapes}, so there is no output for each class; name the loss, such as "
                "loss=F.binary_cross_entropy_with_logits for targets of 0 and 1, or loss=F.mse_loss for counts"
            )
        case _:
            raise FlatshotError(
                f"{shapes}, so the classes could be second or last; name the loss, such as loss=F.cross_entropy, "
                "which reads them second"
            )


def _tried_as_classes(spec: TargetSpec, episodes: Episodes, outputs: Tensor, trial: Trial) -> TargetSpec | None:
    """Whether the user's own loss rewards the output that a label numbers, and which labels it does not count."""
    support = episodes.support_y
    seen = (support if episodes.support_mask is None else support[episodes.support_mask]).unique().tolist()
    for axis in _class_axes(outputs, support[0]):
        count = outputs.shape[axis]
        within = sorted({0, 1, *(label for label in seen if 0 <= label < count)})[:_LABELS_TRIED]
        beyond = [int(label) for label in seen if not 0 <= label < count]
        if count < 2 or len(beyond) > 1:
            continue
        rewards = {label: _reward(trial, outputs, axis, torch.full_like(support[0], label)) for label in within}
        if min(rewards.values()) >= 0 and sum(rewards.values()) >= 2:
            ignored = (*beyond, *(label for label, reward in rewards.items() if not reward))
            return spec._replace(kind="classes", class_axis=axis, ignored=tuple(dict.fromkeys((-100, *ignored))))
    return None


def _reward(trial: Trial, outputs: Tensor, axis: int, labels: Tensor) -> int:
    """1 if the loss is lower when the labels' own output is the largest than when the next one is, and −1 if higher."""
    count, label = outputs.shape[axis], int(labels.flatten()[0])

    def with_largest(number: int) -> tuple[Tensor, Tensor]:
        # Valid as probabilities too, so that no loss is taken out of its range, and in the graph of the real outputs.
        made = torch.full_like(outputs, 0.1 / (count - 1))
        return made.index_fill(axis, torch.tensor([number], device=made.device), 0.9) + 0 * outputs.nan_to_num(
            0, 0, 0
        ), labels

    try:
        with warnings.catch_warnings(action="ignore"):
            right, wrong = trial(*with_largest(label)), trial(*with_largest((label + 1) % count))
        return 0 if right.isnan() or torch.isclose(right, wrong, rtol=1e-5, atol=0) else 1 if right < wrong else -1
    except Exception:  # Then it is no loss on class scores.
        return -1
