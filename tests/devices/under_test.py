"""The device under test, which is a real GPU or the simulated one, and twins of a learner on it and on the CPU."""

import copy
import os
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import pytest
import simulated_device
import torch

import flatshot as fs
from flatshot.core.episodes import map_tensors

SWITCH = "FLATSHOT_SIMULATED_DEVICE"
IS_SIMULATED = SWITCH in os.environ
also_without_float64 = pytest.mark.parametrize("device", ["float64", "float32"][: 1 + IS_SIMULATED], indirect=True)
# Adam would turn the rounding of a gradient that is zero into a whole step.
DESCENT = partial(torch.optim.SGD, lr=0.02, momentum=0.5)


@dataclass(frozen=True)
class Device:
    place: torch.device
    dtype: torch.dtype
    """Its widest."""

    def twins(self, model, method="maml", *, path="tuned", chunk=None, **options):
        """A learner on the device, and the same on the CPU's plain path."""
        model, options = model.to(self.dtype), {"optimizer": DESCENT} | options
        there = fs.Learner(copy.deepcopy(model).to(self.place), method, engine=fs.Engine(path, chunk=chunk), **options)
        return there, fs.Learner(copy.deepcopy(model), method, engine=fs.Engine("plain"), **options)

    @property
    def path(self):
        """Tracing is most of a test's time, and the run with float64 has checked the traces."""
        return "tuned" if self.dtype == torch.float64 else "plain"

    def assert_close(self, there, here, tolerance=1e-7):
        tolerance = tolerance if self.dtype == torch.float64 else 1e-3
        torch.testing.assert_close(map_tensors(torch.Tensor.cpu, there), here, rtol=tolerance, atol=tolerance)


@contextmanager
def waits():
    """Gives a list that gains a line whenever the host waits for the device."""
    if IS_SIMULATED:
        with simulated_device.waits() as places:
            yield places
        return
    places = []

    def note(message, category, filename, lineno, *_):
        if "called a synchronizing" in str(message):
            places.append(f"{filename}:{lineno}")

    with warnings.catch_warnings():
        warnings.filterwarnings("always", "called a synchronizing")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode("default")


def waits_by_step(learner, tasks, steps, **plan):
    """Fits, and returns where the host waited in each step."""
    by_step = []
    with waits() as places:

        def report(fit):
            by_step.append(list(places))
            places.clear()

        learner.fit(tasks, steps, report=report, **plan)
    return by_step
