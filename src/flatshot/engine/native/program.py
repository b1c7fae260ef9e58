"""A compiled program, which runs a graph of one task on many."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, fx

from flatshot.engine.native import placement
from flatshot.engine.native.arrays import Array
from flatshot.engine.native.linking import Linker
from flatshot.engine.native.lowering import lower
from flatshot.engine.native.machine import Entry, Library
from flatshot.engine.native.steps import FAULT, Buffer, Step

# What a call of PyTorch costs: as much as so many batched operators, or the work on so much memory.
_OPERATORS_A_CALL, _BYTES_A_CALL = 3, 2**17


class _Argument(NamedTuple):
    number: int
    is_per_task: bool
    array: Array


class Compiled:
    """Its tensors are the arguments that it reads, its results, its constants, and room to work in."""

    def __init__(
        self,
        linker: Linker,
        steps: Sequence[Step],
        arguments: Sequence[_Argument],
        results: Sequence[Array],
        constants: Mapping[Buffer, Tensor],
    ) -> None:
        used = {buffer.whole for step in steps for buffer in step.buffers}
        self._arguments = [each for each in arguments if each.array.buffer in used]
        self._results, self._constants, self._can_fault = results, list(constants.values()), FAULT in used
        given = [*(each.array.buffer for each in self._arguments), *(each.buffer for each in results), *constants]
        self._places, self._room_bytes = placement.place(steps, given)
        self._table = struct.Struct(f"{2 * (len(given) + 1)}q")
        self._unlinked, self._steps = linker.parts(steps, self._places), len(steps)
        self._calls_of_pytorch = sum(isinstance(part, Step) for part in self._unlinked)

    def link(self, library: Library) -> None:
        self._library = library  # Its code lasts only as long as it does.
        self._parts = [library.entry(part) if isinstance(part, str) else part for part in self._unlinked]

    def is_worth_it_for(self, tasks: int) -> bool:
        """PyTorch is called for each task, and on small ones that soon costs more than a batched trace would."""
        calls = self._calls_of_pytorch
        return calls * tasks * _OPERATORS_A_CALL <= self._steps or calls * _BYTES_A_CALL <= self._room_bytes

    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        tasks = arguments[0].shape[0]
        results = [torch.empty((tasks, *each.shape), dtype=each.dtype, device="cpu") for each in self._results]
        room = torch.empty(self._room_bytes, dtype=torch.uint8, device="cpu")
        tensors = [_readable(arguments[each.number], each, tasks) for each in self._arguments]
        tensors += [(result, result.nbytes // tasks) for result in results]
        tensors += [(tensor, 0) for tensor in (*self._constants, room)]
        table = self._table.pack(*[number for tensor, step in tensors for number in (tensor.data_ptr(), step)])
        if self._can_fault:
            room.numpy()[0] = 0
        for first, count in ((task, 1) for task in range(tasks)) if self._calls_of_pytorch else [(0, tasks)]:
            for part in self._parts:
                self._run(part, table, tensors, first, count)
        if self._can_fault and room.numpy()[0]:
            raise IndexError("a label, or another index in the data, is out of range")
        return results

    def _run(self, part: Entry | Step, table: bytes, tensors: list[tuple[Tensor, int]], first: int, count: int) -> None:
        if not isinstance(part, Step):
            part(table, first, count)
        elif part.in_pytorch:
            part.in_pytorch(partial(self._memory_of, tensors, first))

    def _memory_of(self, tensors: Sequence[tuple[Tensor, int]], task: int, buffer: Buffer) -> tuple[Tensor, int]:
        number, offset = self._places[buffer]
        tensor, step = tensors[number]
        return tensor, int(tensor.storage_offset()) * tensor.itemsize + task * step + offset


def _readable(tensor: Tensor, argument: _Argument, tasks: int) -> tuple[Tensor, int]:
    """With each task's values in one piece, and the bytes from one task's to the next."""
    number, is_per_task, array = argument
    # Machine code would read past the end of anything else.
    if tensor.shape != (tasks,) * is_per_task + array.shape or tensor.dtype != array.dtype or not tensor.is_cpu:
        raise RuntimeError(f"argument {number} is not like the one that the program was compiled for")
    if not (tensor.is_contiguous() or (is_per_task and tensor[0].is_contiguous())):
        tensor = tensor.contiguous()
    return tensor, tensor.stride(0) * array.dtype.itemsize if is_per_task else 0


@dataclass(frozen=True)
class Stages:
    """A program in two calls. `first` gives the first result and the activations, and `second` the other results."""

    first: Compiled
    second: Compiled
    """It takes the activations after the other arguments."""
    kept_bytes: int
    """For each task."""

    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        result, kept = self.first(*arguments)
        return result, *self.second(*arguments, kept)

    def is_worth_it_for(self, tasks: int) -> bool:
        return self.first.is_worth_it_for(tasks) and self.second.is_worth_it_for(tasks)


def compile(module: fx.GraphModule, per_task: int) -> Compiled:
    """For arguments whose first `per_task` lead with a dimension of tasks."""
    lowered, linker = lower(module), Linker()
    program = Compiled(linker, lowered.steps, _arguments(lowered.inputs, per_task), lowered.outputs, lowered.constants)
    program.link(linker.library(lowered.declarations))
    return program


def compile_in_stages(module: fx.GraphModule, per_task: int, late: int) -> Stages:
    """For a graph whose first result does not depend on argument number `late`. The first stage does not read that."""
    lowered, linker = lower(module), Linker()
    arguments, (early_output, *late_outputs) = _arguments(lowered.inputs, per_task), lowered.outputs
    early, later = placement.split(lowered.steps, [each.buffer for each in (lowered.inputs[late], *late_outputs)])
    whole = placement.gather(placement.handed_on(early, later))
    kept = Array((whole.nbytes,), (1,), torch.uint8, whole)
    first = Compiled(linker, early, arguments, [early_output, kept], lowered.constants)
    second = Compiled(linker, later, [*arguments, _Argument(-1, True, kept)], late_outputs, lowered.constants)
    library = linker.library(lowered.declarations)
    first.link(library)
    second.link(library)
    return Stages(first, second, whole.nbytes)


def _arguments(inputs: Sequence[Array], per_task: int) -> list[_Argument]:
    return [_Argument(number, number < per_task, array) for number, array in enumerate(inputs)]
