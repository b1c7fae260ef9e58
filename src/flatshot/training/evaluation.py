"""Scores of episodes, and their mean with its interval."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from flatshot.core.episodes import Episodes, tensors_in
from flatshot.datasets.tasks import Tasks

_BATCH_BYTES, _BATCH_EPISODES = {"cpu": 2**26, "cuda": 2**30}, 1000


@dataclass(frozen=True)
class Evaluation:
    metric: str
    """`accuracy`, from 0 to 1, `mse`, the `loss` itself, or the `score` that a function of the user's gave."""
    norm: str
    scores: Tensor = field(repr=False, compare=False)
    """One for each episode."""

    @property
    def episodes(self) -> int:
        return len(self.scores)

    @property
    def mean(self) -> float:
        return float(self.scores.mean())

    @property
    def ci95(self) -> float:
        """Half the width of the mean's 95% interval over episodes. It leaves out the variation between trainings."""
        return half_interval(self.scores)

    @property
    def accuracy(self) -> float:
        return self._as("accuracy")

    @property
    def mse(self) -> float:
        return self._as("mse")

    def _as(self, metric: str) -> float:
        if metric != self.metric:
            raise AttributeError(
                f"this evaluation measured {self.metric}, not {metric}; read .mean, or pass metric={metric!r}"
            )
        return self.mean

    @property
    def merit(self) -> float:
        """Higher is better, whichever the metric."""
        if math.isnan(self.mean):
            return -math.inf
        return self.mean if self.metric == "accuracy" else -self.mean

    def to_json(self) -> dict[str, Any]:
        mean, ci95 = (value if math.isfinite(value) else None for value in (self.mean, self.ci95))
        return {self.metric: mean, "ci95": ci95, "episodes": self.episodes, "norm": self.norm}

    def __str__(self) -> str:
        return summarise(self.to_json())

    __repr__ = __str__


def metric_in(result: Mapping[str, Any]) -> str:
    return next(metric for metric in ("accuracy", "mse", "loss", "score") if metric in result)


def summarise(result: Mapping[str, Any]) -> str:
    """One line for a result in the form of `Evaluation.to_json`."""
    metric = metric_in(result)
    forms = (".2%", ".2%") if metric == "accuracy" else (".4g", ".2g")
    mean, ci95 = (
        "unbounded" if result[key] is None else format(result[key], form)
        for key, form in zip((metric, "ci95"), forms, strict=True)
    )
    return f"{metric} {mean} ± {ci95} (95% interval, {result['episodes']} episodes, {result['norm']} norm)"


def half_interval(values: Tensor) -> float:
    """Student's t interval for the mean of independent values."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return math.inf
    return float(stdtrit(len(values) - 1, 0.975) * values.std() / math.sqrt(len(values)))


def equal_batches(tasks: Tasks, episodes: int, seed: int) -> Iterator[Episodes]:
    """Equal, so that one traced program serves them all, at the price of a few spare episodes at the end."""
    one = tasks.sample(1, seed=seed)
    episode_bytes = sum(tensor.nbytes for tensor in tensors_in((one.support, one.query)))
    most = _BATCH_BYTES.get(tasks.device.type, _BATCH_BYTES["cpu"]) // episode_bytes
    size = math.ceil(episodes / math.ceil(episodes / min(max(most, 1), _BATCH_EPISODES)))
    return (tasks.sample(size, seed=seed, first=first) for first in range(0, episodes, size))
