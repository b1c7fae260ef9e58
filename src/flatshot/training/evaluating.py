"""Adapts a learner to episodes and scores it on their queries."""

import dataclasses
import math
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from flatshot.backbones.recorded import require_same_features
from flatshot.core.episodes import Episodes
from flatshot.core.errors import FlatshotError, require_count, require_known
from flatshot.datasets import Tasks
from flatshot.methods.adaptable import Adaptable
from flatshot.methods.adaptation import AfterAdapting
from flatshot.methods.objectives import Prediction, QueryLoss
from flatshot.prediction.widening import predict_one_by_one
from flatshot.training import trainable
from flatshot.training.evaluation import Evaluation, equal_batches
from flatshot.training.scores import METRICS, MetricFunction, as_metric, default_metric, score, without_spare
from flatshot.training.trainable import Trainable


def after_adapting(
    adaptable: Adaptable, episodes: Episodes, inner_steps: int | None, predict_with: str, *, as_loss: bool = False
) -> Tensor:
    """Each task's outputs for its queries, or its query loss."""
    method = adaptable.method
    method.require_predictor(predict_with)
    method = method if inner_steps is None else dataclasses.replace(method, test_steps=inner_steps)
    problem, workload, theta = adaptable.prepare(episodes, training=False)
    prediction = problem.prediction if predict_with == "head" else Prediction(by_co_learner=True)
    function = QueryLoss(prediction) if as_loss else prediction
    return workload.rows(AfterAdapting(problem, method.steps_at_test, function), theta)[0]


def evaluate(
    learner: Trainable,
    tasks: Tasks | Episodes,
    episodes: int,
    *,
    metric: str | MetricFunction | None,
    seed: int | None,
    inner_steps: int | None,
    norm: str | None,
    predict_with: str,
    report: Callable[[int], None] | None,
    inspect: Callable[[Episodes, Tensor], None] | None,
) -> Evaluation:
    """See `Learner.evaluate`."""
    require_count("episodes", episodes)
    if learner.origin and isinstance(tasks, Tasks) and tasks.origin:
        require_same_features(learner.origin.spec, tasks.origin.spec)
    spec = trainable.inspect(learner, tasks)
    metric = metric or learner.metric or default_metric(learner.loss)
    if not callable(metric):
        require_known("metric", metric, METRICS)
    ways = getattr(tasks, "ways", None)
    if is_wider := bool(ways and _needs_more_outputs(learner, ways)):
        if metric == "loss" and learner.loss.is_users_own:
            raise FlatshotError("more ways than were trained cannot be scored by your own loss; name a metric")
        norm = norm or ("running" if learner.norm == "running" else "support")
    adaptable = Adaptable.of(learner, norm)
    if isinstance(tasks, Episodes):
        batches, episodes = iter([tasks]), len(tasks)
    else:
        batches = equal_batches(trainable.placed(learner, tasks), episodes, learner.seed if seed is None else seed)

    def planning_for(batch: Episodes) -> AbstractContextManager[None]:
        return adaptable.engine.autotuning.planning(math.ceil(episodes / len(batch)), trains=False)

    def outputs_for(batch: Episodes) -> Tensor:
        with planning_for(batch):
            outputs = (predict_one_by_one if is_wider else after_adapting)(adaptable, batch, inner_steps, predict_with)
        return without_spare(outputs, spec, batch, ways)

    scores: list[Tensor] = []
    for batch in batches:
        outputs, wanted = None, slice(episodes - sum(map(len, scores)))
        if metric == "loss" and not is_wider:  # The loss may read more of the model's outputs than its logits.
            with planning_for(batch):
                values = after_adapting(adaptable, batch, inner_steps, predict_with, as_loss=True).cpu().double()
        else:
            outputs, function = outputs_for(batch), as_metric(learner.loss) if metric == "loss" else metric
            values = score(function, spec, outputs, adaptable.own(batch).query)
        if inspect is not None:
            inspect(batch[wanted], (outputs_for(batch) if outputs is None else outputs)[wanted])
        scores.append(values * (getattr(tasks, "unit", None) or 1) ** 2 if metric == "mse" else values)
        if report is not None:
            report(min(episodes, sum(map(len, scores))))
    return Evaluation(metric if isinstance(metric, str) else "score", adaptable.norm, torch.cat(scores)[:episodes])


def _needs_more_outputs(learner: Trainable, ways: int) -> bool:
    """Whether `fit` trained a head of its own for fewer classes than `ways`."""
    trained: int = (learner.origin and learner.origin.options.get("ways")) or ways
    head = learner.meta_model.head_name and learner.meta_model.head
    return not learner.method.needs_classes and ways > max(trained, getattr(head, "out_features", 0))
