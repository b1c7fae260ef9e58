"""Seconds that the parts of an experiment take on this machine, once warm. Measuring them changes its weights."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from flatshot.core.episodes import tensors_in
from flatshot.core.errors import DivergedError
from flatshot.engine.runtime.timing import times_of
from flatshot.experiments.experiment import Experiment

_SECONDS_OF_TIMING = 0.5
_PRETRAINING_STEPS, _CPU_BYTES, _GPU_BYTES = 8, 2**21, 2**28


def take_step(experiment: Experiment) -> None:
    learner = experiment.learner
    with suppress(DivergedError):
        tasks = experiment.training.to(learner.device)
        learner.step(tasks.sample(experiment.config.meta_batch, first=learner.steps_taken))


def of_a_step(experiment: Experiment) -> float:
    """With the drawing of its episodes."""
    experiment = replace(experiment, training=experiment.training.to(experiment.learner.device))
    with experiment.learner.engine.autotuning.planning(experiment.config.steps):  # It compiles if the run will.
        return _median(lambda: take_step(experiment), experiment)


def of_an_episode(experiment: Experiment) -> float:
    """In validation or testing."""
    learner = experiment.learner
    one = (tasks := experiment.data.val.to(learner.device)).sample(1)
    # Enough at once that the fixed cost of a call is small beside them. A graph's inputs say nothing of its work.
    size = sum(tensor.nbytes for tensor in tensors_in((one.support, one.query, one.context)))
    room = _CPU_BYTES if tasks.device.type == "cpu" else _GPU_BYTES
    count = max(2, min(experiment.config.validation_episodes, room // size))
    return _median(lambda: learner.evaluate(tasks, count), experiment) / count


def of_a_pretraining_step(experiment: Experiment) -> float:
    moments: list[float] = []
    brief = experiment.varied({"pretrain_steps": _PRETRAINING_STEPS})
    brief.pretrain(lambda _: moments.append(time.perf_counter()))
    return statistics.median(later - earlier for earlier, later in pairwise(moments))


def _median(work: Callable[[], object], experiment: Experiment) -> float:
    return statistics.median(times_of(work, experiment.learner.device, seconds=_SECONDS_OF_TIMING))
