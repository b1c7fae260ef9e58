"""A kernel's control flow. The body of `for index in loop(n)` is written once, and runs `n` times."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from flatshot.engine.native import machine
from flatshot.engine.native.values import LISTING, Index, Ramp, Value, Words, as_value, emit, minimum

_MOST_SHARES = 64


class Variable:
    """A value that a loop changes."""

    def __init__(self, initial: Value) -> None:
        variables, self._like = LISTING.get().variables, initial
        self._address = f"%variable{len(variables)}"
        variables.append(f"{self._address} = alloca {initial.type}")
        self.set(initial)

    def get(self) -> Value:
        return self._like.like(f"load {self._like.type}, ptr {self._address}")

    def set(self, value: Value) -> None:
        LISTING.get().lines.append(f"store {value.widened(self._like.width)}, ptr {self._address}")


def loop(count: Index) -> Iterator[Index]:
    """A `count` that is known only when the kernel runs must be above zero."""
    if LISTING.get().shares_next_loop:
        yield from _shared(count)
        return
    if isinstance(count, int) and count <= 1:
        yield from range(count)
        return
    counter, lines = Variable(as_value(0, torch.int64)), LISTING.get().lines
    label = f"loop{len(lines)}"
    lines += [f"br label %{label}", f"{label}:"]
    yield (index := counter.get())
    counter.set(following := index + 1)
    lines += [f"br {following < count}, label %{label}, label %after{label}", f"after{label}:"]


def _shared(count: int) -> Iterator[Index]:
    """Each thread takes a few iterations at a time, until none is left."""
    if not count:
        return
    listing, at_once = LISTING.get(), math.ceil(count / _MOST_SHARES)
    listing.shares_next_loop, listing.shared_loops = False, listing.shared_loops + 1
    with while_true() as stop_unless:
        stop_unless((first := Words("%job").take(listing.shared_loops) * at_once) < count)
        for number in loop(minimum(count - first, at_once) if count % at_once else at_once):
            yield first + number
    listing.shares_next_loop = True


def loops(counts: Sequence[int]) -> Iterator[tuple[Index, ...]]:
    if not counts:
        yield ()
        return
    for first in loop(counts[0]):
        for others in loops(counts[1:]):
            yield first, *others


def blocks(count: int, size: int) -> Iterator[tuple[Index, int]]:
    """The start and size of each. A shorter last block has the body written a second time."""
    for number in loop(count // size):
        yield number * size, size
    if rest := count % size:
        for _ in loop(1):  # If the blocks are shared, one thread takes this.
            yield count - rest, rest


def vectors(count: int, width: int) -> Iterator[Index]:
    """The indices below `count`, `width` lanes at a time."""
    for start, size in blocks(count, width):
        yield Ramp(start, 1, size) if size > 1 else start


def width_for(count: int, dtype: torch.dtype) -> int:
    """Several registers at once keep the processor busy, and a width that divides `count` keeps the code short."""
    lanes = machine.lanes(dtype)
    return next((width for width in (4 * lanes, 2 * lanes, lanes) if count % width == 0), 2 * lanes)


@contextmanager
def while_true() -> Iterator[Callable[[Value], None]]:
    """Gives a function that leaves the loop unless its condition holds."""
    lines = LISTING.get().lines
    label = f"loop{len(lines)}"
    lines += [f"br label %{label}", f"{label}:"]
    yield lambda holds: lines.extend([f"br {holds}, label %on{label}, label %after{label}", f"on{label}:"])
    lines += [f"br label %{label}", f"after{label}:"]


@contextmanager
def only_if(condition: Value) -> Iterator[None]:
    frozen, lines = emit(f"freeze {condition}"), LISTING.get().lines
    label = f"branch{len(lines)}"
    lines += [f"br i1 {frozen}, label %{label}, label %after{label}", f"{label}:"]
    yield
    lines += [f"br label %after{label}", f"after{label}:"]
