"""What the inner loop changes: the score, the loss around the weights, and each layer's representation."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flatshot.analysis.sharpness import cosine
from flatshot.core import prng
from flatshot.core.episodes import Episodes, tensors_in
from flatshot.core.errors import FlatshotError
from flatshot.datasets import Tasks
from flatshot.engine import Batch, Engine, Task
from flatshot.methods.adaptable import Adaptable
from flatshot.methods.adaptation import AfterAdapting, adapt
from flatshot.methods.bilevel import Bilevel
from flatshot.methods.directions import inverse_norm
from flatshot.methods.objectives import QueryLoss
from flatshot.training.evaluation import Evaluation
from flatshot.training.learner import Learner


class Landscape(NamedTuple):
    distances: list[float]
    before: list[float]
    """The mean query loss along a line through θ."""
    after: list[float]
    """And through each task's adapted weights."""


def score_by_inner_steps(
    learner: Learner, tasks: Tasks | Episodes, steps: Iterable[int] = (0, 1, 2, 3, 5, 10), episodes: int = 100
) -> dict[int, Evaluation]:
    """An evaluation on the same episodes for each number of inner steps.

    Args:
        learner: Of a method with an inner loop.
        tasks: Such as `data.val`, or episodes of your own.
        steps: The numbers of inner steps.
        episodes: How many to draw from `tasks`.
    """
    _require_inner_loop(learner)
    return {count: learner.evaluate(tasks, episodes, inner_steps=count) for count in steps}


def landscape(learner: Learner, episodes: Episodes, distances: Sequence[float] | None = None) -> Landscape:
    """Slices along one random direction, in which each tensor moves by `distance` times its own norm.

    Args:
        learner: Of a method with an inner loop.
        episodes: A batch of tasks, such as `data.val.sample(4)`.
        distances: By default 21, from −0.5 to 0.5.
    """
    _require_inner_loop(learner)
    distances = tuple(step / 20 for step in range(-10, 11)) if distances is None else tuple(distances)
    problem, workload, theta = Adaptable.of(learner).prepare(episodes, training=False)
    key = torch.tensor(prng.root(learner.seed, "landscape"), device=theta.device)
    line = prng.normal(key, problem.partition.adapted.size).to(theta)
    before, after = (
        workload.rows(_Slice(problem, steps, distances), theta, line)[0].mean(0).tolist()
        for steps in (0, learner.method.steps_at_test)
    )
    return Landscape(list(distances), before, after)


@dataclass(frozen=True)
class _Slice:
    problem: Bilevel
    steps: int
    distances: tuple[float, ...]

    @torch.no_grad()
    def __call__(self, batch: Batch, theta: Tensor, line: Tensor) -> tuple[Tensor]:
        centre, sizes = adapt(self.problem, theta, batch, self.steps), self.problem.partition.adapted.sizes
        pieces = zip(torch.split(line, sizes), torch.split(centre.adapted, sizes, dim=1), strict=True)
        line = torch.cat([piece * inverse_norm(piece) * own.norm(dim=1, keepdim=True) for piece, own in pieces], dim=1)
        points = (centre._replace(adapted=centre.adapted + distance * line) for distance in self.distances)
        return (torch.stack([batch.value(QueryLoss(self.problem.prediction), point, 0) for point in points], dim=1),)


def cka(learner: Learner, episodes: Episodes) -> dict[str, float]:
    """Linear CKA (Kornblith et al., 2019) of the queries' outputs before and after adaptation, by the model's children.

    It is 1 where adaptation at most rotates or scales them.

    Args:
        learner: Of a method with an inner loop.
        episodes: A batch of tasks, such as `data.val.sample(4)`.
    """
    _require_inner_loop(learner)
    plain = replace(Adaptable.of(learner), engine=Engine("plain"))
    problem, workload, theta = plain.prepare(episodes, training=False)
    layers = dict(learner.model.named_children()) or {"model": learner.model}
    before, after = (
        workload.rows(AfterAdapting(problem, steps, _Similarities(tuple(layers.values()))), theta)[0].transpose(0, 1)
        for steps in (0, learner.method.steps_at_test)
    )
    return {
        name: sum(map(cosine, first, second)) / len(episodes)
        for name, first, second in zip(layers, before, after, strict=True)
        if first.any()
    }


@dataclass(frozen=True)
class _Similarities:
    """Each layer's centred Gram matrix of the real queries, or zeros if its output has no row for each."""

    layers: tuple[nn.Module, ...]

    def __call__(self, task: Task) -> Tensor:
        latest: dict[nn.Module, Any] = {}
        with ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(
                    layer.register_forward_hook(lambda layer, _, output: latest.update({layer: output}))
                )
            prediction = task.query_outputs.prediction
        real = torch.ones_like(prediction.reshape(len(prediction), -1)[:, :1])
        if task.query.mask is not None:
            real = real * task.query.mask[:, None]
        matrices = []
        for layer in self.layers:
            output = next((each for each in tensors_in(latest.get(layer)) if each.shape[:1] == real.shape[:1]), real)
            rows = output.reshape(len(real), -1)
            rows = (rows - (rows * real).sum(0) / real.sum()) * real
            matrices.append(rows @ rows.T)
        return torch.stack(matrices)


def _require_inner_loop(learner: Learner) -> None:
    if learner.method.is_metric:
        raise FlatshotError(f"{learner.method.name} has no inner loop to look at")
