"""Decides what the targets are from the loss, which defines that, and never from shapes that might only coincide."""

import torch
import torch.nn.functional as F
from torch import Tensor

from flatshot.core.targets import TargetSpec, ways_of_each
from flatshot.engine.losses import Loss, Structured
from flatshot.episodes import Episodes, Examples
from flatshot.errors import FlatshotError

_LABELS_TRIED = 16


def decide(loss: Loss, episodes: Episodes, outputs: Tensor, structured: Structured | None) -> TargetSpec:
    """`outputs` are the model's for the first task's support set."""
    y, known = episodes.support_y, loss.known
    spec = TargetSpec("other", tuple(y.shape[2:]), y.is_floating_point())
    if loss.function is None and spec.is_floating:
        spec = spec._replace(kind="values")
    elif loss.function is None:
        spec = spec._replace(kind="classes", class_axis=_only_class_axis(outputs, y[0]), ignored=(-100,))
    elif known is not None:
        ignored = (known.ignore_index,) if known.kind == "classes" else ()
        spec = spec._replace(kind=known.kind, ignored=ignored, are_logits=known.function is not F.binary_cross_entropy)
    elif not spec.is_floating:
        spec = _tried_as_classes(spec, loss, episodes, outputs, structured) or spec
    return spec._replace(is_episodic=spec.kind == "classes" and ways_of_each(episodes) is not None)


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


def _tried_as_classes(
    spec: TargetSpec, loss: Loss, episodes: Episodes, outputs: Tensor, structured: Structured | None
) -> TargetSpec | None:
    """Whether the user's own loss rewards the output that a label numbers, and which labels it does not count."""
    support = episodes.support_y
    seen = (support if episodes.support_mask is None else support[episodes.support_mask]).unique().tolist()
    for axis in _class_axes(outputs, support[0]):
        count = outputs.shape[axis]
        within = sorted({0, 1, *(label for label in seen if 0 <= label < count)})[:_LABELS_TRIED]
        beyond = [int(label) for label in seen if not 0 <= label < count]
        if count < 2 or len(beyond) > 1:
            continue
        rewards = {
            label: _reward(loss, outputs, structured, axis, torch.full_like(support[0], label)) for label in within
        }
        if min(rewards.values()) >= 0 and sum(rewards.values()) >= 2:
            ignored = (*beyond, *(label for label, reward in rewards.items() if not reward))
            return spec._replace(kind="classes", class_axis=axis, ignored=tuple(dict.fromkeys((-100, *ignored))))
    return None


@torch.no_grad()
def _reward(loss: Loss, outputs: Tensor, structured: Structured | None, axis: int, labels: Tensor) -> int:
    """1 if the loss is lower when the labels' own output is the largest than when the next one is, and −1 if higher."""
    count, label = outputs.shape[axis], int(labels.flatten()[0])

    def when_largest(number: int) -> Tensor:
        # Valid as probabilities too, so that no loss is taken out of its range.
        made = torch.full_like(outputs, 0.1 / (count - 1)).index_fill(axis, labels.new_tensor([number]).long(), 0.9)
        value: Tensor = loss(made, Examples(None, labels), structured)
        return value

    try:
        right, wrong = when_largest(label), when_largest((label + 1) % count)
        return 0 if right.isnan() or torch.isclose(right, wrong, rtol=1e-4, atol=0) else 1 if right < wrong else -1
    except Exception:  # Then it is no loss on class scores, and if it is at fault the audit says so.
        return -1
