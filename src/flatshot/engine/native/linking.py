"""Joins steps into functions that run them on one task after another."""

import itertools
from collections.abc import Iterable, Sequence

import torch

from flatshot.engine.native.loops import loop
from flatshot.engine.native.machine import Library
from flatshot.engine.native.placement import Places
from flatshot.engine.native.steps import Step, body_of, setting
from flatshot.engine.native.values import LISTING, Listing, Value, emit


class Linker:
    """Collects a program's functions. Steps that differ only in their buffers share one."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def parts(self, steps: Sequence[Step], places: Places) -> list[str | Step]:
        """The name of a function for each run of kernels, and between them the steps that PyTorch takes."""
        parts: list[str | Step] = []
        for is_kernel, group in itertools.groupby(steps, lambda step: step.in_pytorch is None):
            in_a_row = list(group)
            parts += [self._name_of(self._driver(in_a_row, places))] if is_kernel else in_a_row
        return parts

    def library(self, declarations: Iterable[str]) -> Library:
        functions = (f"define void @{name}{function}" for function, name in self._names.items())
        return Library("\n".join([*sorted(declarations), *functions]))

    def _name_of(self, function: str) -> str:
        return self._names.setdefault(function, f"function{len(self._names)}")

    def _driver(self, steps: Sequence[Step], places: Places) -> str:
        """Its table has the address of each tensor of the call, and the bytes from one task's row to the next."""
        with setting(LISTING, listing := Listing()):
            for count in loop(Value("%tasks", torch.int64)):
                task = Value("%first", torch.int64) + count
                numbers = sorted({places[buffer][0] for step in steps for buffer in step.buffers})
                rows = {number: _in_table(2 * number) + _in_table(2 * number + 1) * task for number in numbers}
                for step in steps:
                    addresses = [rows[number] + offset for number, offset in map(places.__getitem__, step.buffers)]
                    pointers = ", ".join([f"ptr {emit(f'inttoptr {address} to ptr')}" for address in addresses])
                    listing.lines.append(f"call void @{self._name_of(step.source)}({pointers})")
        return f"(ptr %table, i64 %first, i64 %tasks) {body_of(listing)}"


def _in_table(number: int) -> Value:
    address = emit(f"getelementptr i64, ptr %table, i64 {number}")
    return Value(emit(f"load i64, ptr {address}, align 1"), torch.int64)
