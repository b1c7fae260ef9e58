"""Joins steps into functions that run them on one task after another.

Such a function takes a `table`, and any number of threads may call it together. Each takes a row of the room to work
in, and then tasks until none is left. With fewer tasks than threads, one thread calls it, and a crew shares each of
its large kernels.
"""

import itertools
from collections.abc import Iterable, Sequence

import torch

from flatshot.engine.native.arrays import Array
from flatshot.engine.native.loops import only_if, while_true
from flatshot.engine.native.machine import Library
from flatshot.engine.native.placement import Places
from flatshot.engine.native.steps import FAULT, Step, body_of, setting
from flatshot.engine.native.values import LISTING, Index, Listing, Words, as_pointer

_NEXT_TASK, _NEXT_THREAD, _END, _FAULT, _CREW, _START_THREADS, _ROWS = range(7)
_TABLE, _JOB = Words("%table"), Words("%job")


def table(
    tasks: range, fault: Index, crew: int, start_threads: Index, rows: Iterable[tuple[Index, int]]
) -> list[Index]:
    """`rows` has each tensor's address and the bytes from row to row. The last two are the room and the scratch."""
    return [tasks.start, 0, tasks.stop, fault, crew, start_threads, *itertools.chain.from_iterable(rows)]


def call(entry: Index, entries: Sequence[Index], threads: int) -> None:
    """`machine.run`, from within a kernel."""
    own = Array.empty((len(entries),), torch.int64)
    for number, each in enumerate(entries):
        own.put((number,), each)
    _start(as_pointer(entry), as_pointer(own.address()), entries[_START_THREADS], threads)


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
        numbers = {places[buffer][0] for step in steps for buffer in step.buffers if buffer is not FAULT} | {room + 1}
        with setting(LISTING, listing := Listing()):
            listing.variables.append(
                f"%job = alloca i64, i64 {max(len(each.job((0, 0), each.buffers)) for each in steps)}"
            )
            thread, end, fault = _TABLE.take(_NEXT_THREAD), _TABLE[_END], _TABLE[_FAULT]
            tensors = {key: (_TABLE[_ROWS + 2 * key], _TABLE[_ROWS + 2 * key + 1]) for key in sorted(numbers)}
            with while_true() as stop_unless:
                stop_unless((task := _TABLE.take(_NEXT_TASK)) < end)
                rows = {key: start + step * (thread if key >= room else task) for key, (start, step) in tensors.items()}
                for each in steps:
                    given = [fault if own is FAULT else rows[places[own][0]] + places[own][1] for own in each.buffers]
                    self._call(each, given, scratch=(rows[room + 1], tensors[room + 1][1]))
        return f"(ptr %table) {body_of(listing)}"

    def _call(self, step: Step, addresses: Sequence[Index], scratch: Sequence[Index]) -> None:
        function, lines = f"@{self._name_of(step.source)}", LISTING.get().lines
        if not step.shared_loops:
            pointers = ", ".join([f"ptr {as_pointer(address)}" for address in addresses])
            lines.append(f"call void {function}({pointers})")
            return
        for number, word in enumerate(step.job(scratch, addresses)):
            _JOB[number] = word
        lines.append(f"call void @{self._name_of(_with_crew())}(ptr {function}, ptr %job, ptr %table)")


def _with_crew() -> str:
    with setting(LISTING, listing := Listing()):
        crew = _TABLE[_CREW]
        with only_if(crew > 1):
            _start("%function", "%job", _TABLE[_START_THREADS], crew.to(torch.int32).name)
        with only_if(crew <= 1):
            _start("%function", "%job", None, 1)
    return f"(ptr %function, ptr %job, ptr %table) {body_of(listing)}"


def _start(function: str, argument: str, start_threads: Index, threads: int | str) -> None:
    if threads == 1:
        instruction = f"call void {function}(ptr {argument})"
    else:
        instruction = f"call void {as_pointer(start_threads)}(ptr {function}, ptr {argument}, i32 {threads}, i32 0)"
    LISTING.get().lines.append(instruction)
