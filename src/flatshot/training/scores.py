"""Each episode's score, from the outputs for its queries."""

from collections.abc import Callable

import torch
from torch import Tensor

from flatshot.core.episodes import Episodes, Examples
from flatshot.core.errors import FlatshotError
from flatshot.core.targets import TargetSpec, align, classes_shown
from flatshot.engine.losses import Loss, masked_mean, per_example, require_outputs_for

METRICS = ("accuracy", "mse", "loss")
MetricFunction = Callable[[Tensor, Tensor], Tensor | float]
"""`(outputs, targets)` of one task to a number."""

_OWN_METRIC = "give evaluate a function as its metric"


def default_metric(loss: Loss) -> str:
    """Only a loss that is known says what the outputs mean."""
    return "loss" if (known := loss.known) is None else "mse" if known.kind == "values" else "accuracy"


def as_metric(loss: Loss) -> MetricFunction:
    return lambda outputs, targets: loss(outputs, Examples(None, targets))


def without_spare(outputs: Tensor, spec: TargetSpec, episodes: Episodes, ways: int | None) -> Tensor:
    """Outputs beyond the `ways` of all tasks are dropped, and those beyond a task's own can never win."""
    if spec.kind != "classes" or outputs.ndim != 3:
        return outputs
    if ways := ways or episodes.ways:
        return outputs[..., :ways]
    shown = classes_shown(episodes).to(outputs.device)[:, None, None]
    # Labels may also mean the same in every task, and then a class that a task lacks can still be predicted.
    is_numbered = shown > 0 if spec.is_episodic else shown == (spec.ways or -1)
    return outputs.masked_fill(is_numbered & (torch.arange(outputs.shape[2]).to(shown) >= shown), -torch.inf)


def score(metric: str | MetricFunction, spec: TargetSpec, outputs: Tensor, query: Examples) -> Tensor:
    """`[tasks]` in float64: the `accuracy`, the `mse`, or a function's value, over each task's real queries."""
    y = query.y.to(outputs.device)
    mask = y.new_ones(y.shape[:2], dtype=torch.bool) if query.mask is None else query.mask.to(y.device)
    if not isinstance(metric, str):
        values = [float(metric(own[real], targets[real])) for own, targets, real in zip(outputs, y, mask, strict=True)]
        return torch.tensor(values, dtype=torch.float64)
    outputs, y, mask = outputs.cpu(), y.cpu(), mask.cpu()
    if metric == "mse":
        return masked_mean((_one_for_each(outputs, y, metric) - y).square().double(), mask)
    if spec.kind == "binary":
        outputs = _one_for_each(outputs, y, metric)
        right = ((outputs > (0 if spec.are_logits else 0.5)) == (y > 0.5)) & ~outputs.isnan()
        return masked_mean(right.double(), mask)
    if spec.kind != "classes":
        raise FlatshotError(
            "accuracy needs to know which outputs mean which class, and the loss does not show that; "
            f"use a cross-entropy of PyTorch's as the loss, or {_OWN_METRIC}"
        )
    return _accuracy(spec, outputs.movedim(spec.class_axis + 1, -1), y, mask)


def _accuracy(spec: TargetSpec, outputs: Tensor, y: Tensor, mask: Tensor) -> Tensor:
    """The share of the labels that count whose output is the largest. The classes are last in `outputs`."""
    labels = y.argmax(spec.class_axis + 1) if y.is_floating_point() else y.long()
    if labels.shape != outputs.shape[:-1]:
        raise FlatshotError(f"the outputs are for labels of {list(outputs.shape[1:-1])}, not {list(labels.shape[1:])}")
    counts = per_example(mask, labels) & ~torch.isin(labels, labels.new_tensor(spec.ignored))
    require_outputs_for(labels[counts], outputs.shape[-1])
    if not (totals := counts.flatten(1).sum(1)).all():
        raise FlatshotError("every query of an episode has a label that the loss ignores, so it has no accuracy")
    # `argmax` takes NaN for the largest value, and would give a diverged model chance accuracy.
    right = (outputs.argmax(-1) == labels) & ~outputs.isnan().any(-1) & counts
    return right.flatten(1).sum(1).double() / totals


def _one_for_each(outputs: Tensor, y: Tensor, metric: str) -> Tensor:
    if (outputs := align(outputs, y)).shape != y.shape:
        raise FlatshotError(
            f"{metric} needs an output for each target, and they are {list(outputs.shape[1:])} and "
            f"{list(y.shape[1:])}; {_OWN_METRIC}"
        )
    return outputs
