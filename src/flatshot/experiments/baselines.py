"""What no meta-learning achieves on the same episodes and the same inputs."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from flatshot.core.episodes import Episodes
from flatshot.core.targets import TargetSpec
from flatshot.datasets import GroupTasks, Splits, Tasks
from flatshot.training.evaluation import Evaluation
from flatshot.training.scores import score

Baseline = Callable[[Episodes], Tensor]

_PENALTIES = (0.001, 0.01, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
_VALIDATION_EPISODES, _BATCH = 100, 5


def baselines(data: Splits, episodes: int, seed: int) -> dict[str, Evaluation]:
    """Each one's result on the first test `episodes`. The linear model's penalty is chosen on validation episodes."""
    ways = data.test.ways
    ridges: list[Baseline] = [partial(ridge, ways=ways, penalty=penalty) for penalty in _PENALTIES]
    merits = [evaluation.merit for evaluation in _evaluate(ridges, data.val, _VALIDATION_EPISODES, seed)]
    chosen: dict[str, Baseline] = {}
    if ways:
        chosen["nearest class mean"] = partial(nearest_class_mean, ways=ways)
    if isinstance(data.test, GroupTasks):
        chosen["commonest class" if ways else "support mean"] = partial(support_mean, ways=ways)
        if data.test.is_timed:
            chosen["latest in the support set"] = partial(latest, ways=ways)
    chosen["linear model"] = ridges[merits.index(max(merits))]
    results = _evaluate(list(chosen.values()), data.test, episodes, seed)
    return dict(zip(chosen, results, strict=True))


def _evaluate(baselines: list[Baseline], tasks: Tasks, episodes: int, seed: int) -> list[Evaluation]:
    metric, spec = ("accuracy", TargetSpec("classes")) if tasks.ways else ("mse", TargetSpec("values"))
    scored = []
    for first in range(0, episodes, _BATCH):
        batch = tasks.sample(min(_BATCH, episodes - first), seed=seed, first=first)
        scored.append([score(metric, spec, baseline(batch), batch.query) for baseline in baselines])
    return [
        Evaluation(metric, "support", torch.cat(each) * (tasks.unit or 1) ** 2) for each in zip(*scored, strict=True)
    ]


def support_mean(episodes: Episodes, ways: int | None) -> Tensor:
    targets, real = _support(episodes, ways)
    return _mean(targets, real).expand(-1, episodes.query_y.shape[1], -1)


def latest(episodes: Episodes, ways: int | None) -> Tensor:
    targets, real = _support(episodes, ways)
    last = real.sum(1, keepdim=True).long() - 1
    return targets.take_along_dim(last, dim=1).expand(-1, episodes.query_y.shape[1], -1)


def nearest_class_mean(episodes: Episodes, ways: int) -> Tensor:
    targets, real = _support(episodes, ways)
    membership = (targets * real).mT
    sizes = membership.sum(2, keepdim=True)
    means = membership @ episodes.support_x.flatten(2) / sizes.clamp(min=1)
    return -torch.cdist(episodes.query_x.flatten(2), means).masked_fill(sizes.mT == 0, torch.inf)


def ridge(episodes: Episodes, ways: int | None, penalty: float) -> Tensor:
    """Least squares with an intercept, on one-hot classes or values. `penalty` is relative to the inputs' variance."""
    targets, real = _support(episodes, ways)
    known, wanted = episodes.support_x.flatten(2), episodes.query_x.flatten(2)
    centre, level = _mean(known, real), _mean(targets, real)
    known = (known - centre) * real
    gram, cross = (known @ known.mT).double(), (wanted @ known.mT - centre @ known.mT).double()
    variance = _mean(gram.diagonal(dim1=1, dim2=2)[..., None], real).clamp(min=1e-12)
    weights = torch.linalg.solve(gram + penalty * variance * torch.eye(gram.shape[1]), (targets - level).double())
    return level + torch.bmm(cross, weights).float()


def _support(episodes: Episodes, ways: int | None) -> tuple[Tensor, Tensor]:
    """`[tasks, examples, outputs]` targets, and `[tasks, examples, 1]` ones where an example is real."""
    y, mask = episodes.support_y, episodes.support_mask
    targets = F.one_hot(y, ways).float() if ways else y.reshape(*y.shape[:2], -1)
    return targets, torch.ones(*y.shape[:2], 1) if mask is None else mask[..., None].float()


def _mean(values: Tensor, real: Tensor) -> Tensor:
    return (values * real).sum(1, keepdim=True) / real.sum(1, keepdim=True)
