"""Decides which work is worth compiling or autotuning, from its shapes and amount, so that a run can be repeated."""

import functools
import math
import sys
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager

import torch

from flatshot.engine.autotuning.chooser import Chooser

# Of activations: some thousands of steps on Conv-4, which should repay a minute or two. Not measured on a GPU.
_BYTES_THAT_PAY = 2 * 10**12
# Below this a step's time goes to launching kernels, and does not shrink with their size.
_LEAST_BYTES_OF_A_STEP = 10**8
# The same two for machine code on a CPU, which takes some seconds to make.
_BYTES_THAT_PAY_ON_A_CPU, _LEAST_BYTES_ON_A_CPU = 10**9, 2 * 10**6


class Policy:
    """`autotune` is true for always and false for never. With `None` a GPU autotunes, or a CPU compiles, if it pays."""

    def __init__(self, autotune: bool | None, precision: str) -> None:
        self._autotune, self.chooser = autotune, _shared_chooser(precision, ())
        self._calls, self._worth_it, self._planned = Counter[Hashable](), set[Hashable](), dict[bool, int]()

    def keep(self, choices: Mapping[str, str]) -> None:
        """Take these from now on, wherever they pass their check."""
        self.chooser = _shared_chooser(self.chooser.precision, tuple(choices.items()))

    @contextmanager
    def planning(self, calls: int, *, trains: bool = True) -> Iterator[None]:
        """Within this, training or else evaluation is known to take so many calls in all."""
        before, self._planned = self._planned, self._planned | {trains: calls}
        try:
            yield
        finally:
            self._planned = before

    def compiles(self, work: Hashable, bytes_each: float, device: torch.device, *, trains: bool) -> bool:
        """Counts a call of `work`. Planned work is decided by its plan alone, and so alike when it is resumed."""
        if self._autotune is False or not has_machine_code(device, self.chooser.precision):
            return False
        self._calls[work] += 1
        calls = math.inf if self._autotune else self._planned.get(trains, self._calls[work])
        return repays_compiling(calls, bytes_each)

    def applies_to(self, work: Hashable) -> bool:
        return bool(self._autotune) or work in self._worth_it

    def begins_to_pay(self, work: Hashable, activations: float, device: torch.device, *, trains: bool) -> bool:
        """Counts a call of `work`, and says whether `applies_to` has just changed its answer."""
        if self._autotune is not None or device.type != "cuda" or work in self._worth_it:
            return False
        self._calls[work] += 1
        calls = max(self._calls[work], self._planned.get(trains, 0))
        if pays := calls * max(activations, _LEAST_BYTES_OF_A_STEP) >= _BYTES_THAT_PAY:
            self._worth_it.add(work)
        return pays


def repays_compiling(calls: float, bytes_each: float) -> bool:
    return calls * max(bytes_each, _LEAST_BYTES_ON_A_CPU) >= _BYTES_THAT_PAY_ON_A_CPU


def has_machine_code(device: torch.device, precision: str) -> bool:
    """bfloat16 is left to PyTorch's kernels. On Windows the loader has not been tried."""
    return device.type == "cpu" and precision != "bf16" and sys.platform != "win32"


@functools.lru_cache(maxsize=16)
def _shared_chooser(precision: str, kept: tuple[tuple[str, str], ...]) -> Chooser:
    """Learners that share a chooser share their programs too."""
    return Chooser(precision, dict(kept))
