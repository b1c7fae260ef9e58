"""Decides which work is worth autotuning, from its shapes and how often it comes, so that a run can be repeated."""

import functools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager

import torch

from flatshot.engine.autotuning.chooser import Chooser

# Of activations: some thousands of steps on Conv-4, which should repay a minute or two. Not measured on a GPU.
_BYTES_THAT_PAY = 2 * 10**12
# Below this a step's time goes to launching kernels, and does not shrink with their size.
_LEAST_BYTES_OF_A_STEP = 10**8


class Policy:
    """`autotune` is true for always, false for never, and `None` for on a GPU, once it pays."""

    def __init__(self, autotune: bool | None, precision: str) -> None:
        self._autotune, self.chooser = autotune, _shared_chooser(precision, ())
        self._calls, self._worth_it, self._planned_steps = Counter[Hashable](), set[Hashable](), 0

    def keep(self, choices: Mapping[str, str]) -> None:
        """Take these from now on, wherever they pass their check."""
        self.chooser = _shared_chooser(self.chooser.precision, tuple(choices.items()))

    @contextmanager
    def planning(self, steps: int) -> Iterator[None]:
        self._planned_steps = steps
        try:
            yield
        finally:
            self._planned_steps = 0

    def applies_to(self, work: Hashable) -> bool:
        return bool(self._autotune) or work in self._worth_it

    def begins_to_pay(self, work: Hashable, activations: float, device: torch.device, *, trains: bool) -> bool:
        """Counts a call of `work`, and says whether `applies_to` has just changed its answer."""
        if self._autotune is not None or device.type != "cuda" or work in self._worth_it:
            return False
        self._calls[work] += 1
        calls = max(self._calls[work], self._planned_steps if trains else 0)
        if pays := calls * max(activations, _LEAST_BYTES_OF_A_STEP) >= _BYTES_THAT_PAY:
            self._worth_it.add(work)
        return pays


@functools.lru_cache(maxsize=16)
def _shared_chooser(precision: str, kept: tuple[tuple[str, str], ...]) -> Chooser:
    """Learners that share a chooser share their programs too."""
    return Chooser(precision, dict(kept))
