"""Ordinary training on all the training classes at once, to give meta-learning a body to start from."""

from collections.abc import Callable, Collection
from functools import partial
from os import PathLike
from typing import Self

import torch
from torch import Tensor, nn

from flatshot import methods
from flatshot.core import prng
from flatshot.core.episodes import Episodes
from flatshot.core.errors import FlatshotError
from flatshot.datasets import Augmented, ClassTasks, Tasks
from flatshot.engine.copies import independent_copy
from flatshot.models import seeded
from flatshot.training.fitting import Fit
from flatshot.training.learner import Learner
from flatshot.training.trainable import inspect

BATCHES, EXAMPLES = 2, 32
"""A step's batches, and the examples that each normalises together."""
_SUPPORT = 8
_RATE, _DECAY = 0.002, 0.5


def pretrain(
    learner: Learner,
    tasks: Tasks,
    steps: int,
    *,
    augment: Collection[str] = (),
    checkpoints: str | PathLike[str] | None = None,
    report: Callable[[Fit], None] | None = None,
) -> None:
    """Train all of the learner's model but its head, in place, to tell the classes of `tasks` apart.

    It takes `steps` steps of AdamW under a cosine, through a head of its own that is then dropped.

    Args:
        learner: Its model must end in an `nn.Linear`.
        tasks: Tasks that are classes, such as a benchmark's `data.train`.
        steps: Each is two batches of 32 examples.
        augment: Names of augmentations, as for `datasets.Augmented`.
        checkpoints: A folder. The same call then resumes from where an earlier one stopped.
        report: Called after every step.
    """
    if not isinstance(tasks, ClassTasks):
        raise FlatshotError("pre-training needs tasks that are classes, such as a benchmark's data.train")
    inspect(learner, tasks)
    head, name = learner.meta_model.linear_head(), str(learner.meta_model.head_name)
    classifier = independent_copy(learner.model)
    with seeded(prng.root(learner.seed, "pretraining")):
        classifier.set_submodule(name, nn.Linear(head.in_features, len(tasks.classes)).to(head.weight))
    teacher = Learner(
        classifier,
        methods.method("maml", inner_steps=0),
        norm="running" if learner.norm == "running" else "transductive",
        optimizer=partial(torch.optim.AdamW, lr=_RATE, weight_decay=_DECAY, fused=True),
        head=name,
        seed=learner.seed,
        engine=learner.engine,
    )
    teacher.meta_model.frozen_norms = learner.meta_model.frozen_norms
    batches = Augmented(_Batches(tasks), augment) if augment else _Batches(tasks)
    teacher.fit(batches, steps, meta_batch=BATCHES, schedule="cosine", checkpoints=checkpoints, report=report)
    body = {key: value for key, value in classifier.state_dict().items() if not key.startswith(f"{name}.")}
    learner.model.load_state_dict(body, strict=False)
    learner.seconds_trained += teacher.seconds_trained
    learner.trained_classes = sorted({*learner.trained_classes, *tasks.classes})


class _Batches(Tasks):
    """Queries from any class, labelled with its number. Nothing adapts, so the support set serves only the norms."""

    def __init__(self, tasks: ClassTasks) -> None:
        self._tasks, self.split, self.origin, self.device = tasks, "pretraining", tasks.origin, tasks.device

    def draw(self, keys: Tensor) -> Episodes:
        classes, examples = self._tasks.choose_from_all(keys, EXAMPLES + 2)
        support, query = self._tasks.store[examples[:, :_SUPPORT]], self._tasks.store[examples[:, 2:]]
        return Episodes(support, classes[:, :_SUPPORT], query, classes[:, 2:], context=self._tasks.context)

    def to(self, device: torch.device | str) -> Self:
        return type(self)(self._tasks.to(device))
