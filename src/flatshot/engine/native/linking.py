"""Joins steps into functions that run them on one task after another.

Such a function takes a `table`, and any number of threads may call it together. Each takes a row of the room to work
in, and then tasks until none is left.
"""

import itertools
from collections.abc import Iterable, Sequence

import torch

from flatshot.engine.native.arrays import Array
from flatshot.engine.native.loops import while_true
from flatshot.engine.native.machine import Library
from flatshot.engine.native.placement import Places
from flatshot.engine.native.steps import FAULT, Step, body_of, setting
from flatshot.engine.native.values import LISTING, Index, Listing, Value, emit

_NEXT_TASK, _NEXT_THREAD, _END, _FAULT, _ROWS = range(5)


def table(first: int, end: int, fault: Index, rows: Iterable[tuple[Index, int]]) -> list[Index]:
    """For the tasks from `first` up to `end`. `rows` has each tensor's address, and the bytes from row to row."""
    return [first, 0, end, fault, *itertools.chain.from_iterable(rows)]


def call(addresses: Array, entries: Sequence[Index], threads: int) -> None:
    """`machine.run`, from within a kernel."""
    own = Array.empty((len(entries),), torch.int64)
    for number, entry in enumerate(entries):
        own.put((number,), entry)
    function, team, argument = map(_pointer, (addresses.at((0,)), addresses.at((1,)), own.address()))
    LISTING.get().lines.append(
        f"call void {team}(ptr {function}, ptr {argument}, i32 {threads}, i32 0)"
        if threads > 1
        else f"call void {function}(ptr {argument})"
    )


class Linker:
    """Collects a program's functions. Steps that differ only in their buffers share one."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def parts(self, steps: Sequence[Step], places: Places, room: int) -> list[str | Step]:
        """The name of a function for each run of kernels, and between them the steps that PyTorch takes."""
        parts: list[str | Step] = []
        for is_kernel, group in itertools.groupby(steps, lambda step: step.in_pytorch is None):
            in_a_row = list(group)
            parts += [self._name_of(self._driver(in_a_row, places, room))] if is_kernel else in_a_row
        return parts

    def library(self, declarations: Iterable[str]) -> Library:
        functions = (f"define void @{name}{function}" for function, name in self._names.items())
        return Library("\n".join([*sorted(declarations), *functions]))

    def _name_of(self, function: str) -> str:
        return self._names.setdefault(function, f"function{len(self._names)}")

    def _driver(self, steps: Sequence[Step], places: Places, room: int) -> str:
        numbers = sorted({places[buffer][0] for step in steps for buffer in step.buffers if buffer is not FAULT})
        with setting(LISTING, listing := Listing()):
            thread, end, fault = _take(_NEXT_THREAD), _read(_END), _read(_FAULT)
            tensors = {number: (_read(_ROWS + 2 * number), _read(_ROWS + 2 * number + 1)) for number in numbers}
            with while_true() as stop_unless:
                stop_unless((task := _take(_NEXT_TASK)) < end)
                rows = {key: start + step * (thread if key == room else task) for key, (start, step) in tensors.items()}
                for each in steps:
                    addresses = [
                        fault if own is FAULT else rows[places[own][0]] + places[own][1] for own in each.buffers
                    ]
                    pointers = ", ".join([f"ptr {_pointer(address)}" for address in addresses])
                    listing.lines.append(f"call void @{self._name_of(each.source)}({pointers})")
        return f"(ptr %table) {body_of(listing)}"


def _pointer(address: Value) -> str:
    return emit(f"inttoptr {address} to ptr")


def _in_table(number: int) -> str:
    return emit(f"getelementptr i64, ptr %table, i64 {number}")


def _read(number: int) -> Value:
    return Value(emit(f"load i64, ptr {_in_table(number)}"), torch.int64)


def _take(counter: int) -> Value:
    """The next number, which no other thread gets."""
    return Value(emit(f"atomicrmw add ptr {_in_table(counter)}, i64 1 monotonic"), torch.int64)
