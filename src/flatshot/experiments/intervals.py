"""Intervals over seeds.

Each seed has its own first weights, training episodes and test episodes, and all methods share a seed's. The seeds'
scores are thus independent draws that carry both sources of noise, and their differences are paired.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from flatshot.training.evaluation import half_interval


def over_seeds(values: Sequence[float | None]) -> dict[str, Any]:
    """The mean and its 95% interval, each `None` where there is none: after a divergence, or from one seed."""
    scores = torch.tensor([math.nan if value is None else value for value in values], dtype=torch.float64)
    estimate = {"mean": float(scores.mean()), "ci95": half_interval(scores)}
    return {key: value if math.isfinite(value) else None for key, value in estimate.items()}


def paired_difference(first: dict[str, Any], second: dict[str, Any], metric: str) -> dict[str, Any]:
    """`second` less `first`, from their `scores` by seed, and what may be concluded."""
    pairs = zip(first["scores"], second["scores"], strict=True)
    difference = over_seeds([None if None in pair else pair[1] - pair[0] for pair in pairs])
    if difference["ci95"] is None:
        verdict = "unknown: a run diverged" if difference["mean"] is None else "unknown: one seed has no interval"
    elif abs(difference["mean"]) <= difference["ci95"]:
        verdict = "within noise"
    else:
        verdict = f"{(second if (difference['mean'] > 0) == (metric == 'accuracy') else first)['name']} is better"
    return {"first": first["name"], "second": second["name"], **difference, "verdict": verdict}
