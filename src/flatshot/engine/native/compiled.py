"""Machine code for a graph of one task, which runs it on many."""

import array
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flatshot.engine.native import linking, machine, placement
from flatshot.engine.native.arrays import Array, Lazy
from flatshot.engine.native.steps import FAULT, Buffer, Step, kernel
from flatshot.engine.native.values import Unsupported

# What a call of PyTorch costs: as much as so many batched operators, or the work on so much memory.
_OPERATORS_A_CALL, _BYTES_A_CALL = 3, 2**17
_BYTES_WORTH_A_THREAD = 2**18
_MOST_BYTES_FROM_PYTORCH = 2**20


class Argument(NamedTuple):
    number: int
    is_per_task: bool
    array: Array


class Compiled:
    """Called as any program is. With no argument per task there is one task, and no dimension for it."""

    def __init__(
        self,
        linker: linking.Linker,
        steps: Sequence[Step],
        arguments: Sequence[Argument],
        results: Sequence[Array],
        constants: Mapping[Buffer, Tensor],
    ) -> None:
        used = {buffer.whole for step in steps for buffer in step.buffers}
        self._has_tasks = arguments[0].is_per_task
        self._arguments = [each for each in arguments if each.array.buffer in used]
        self._results, self._constants = results, list(constants.values())
        given = [*(each.array.buffer for each in self._arguments), *(each.buffer for each in results), *constants]
        self._places, self._room_bytes = placement.place(steps, given)
        self._steps, self._bytes_touched = len(steps), sum(each.nbytes for step in steps for each in step.buffers)
        self._unlinked = linker.parts(steps, self._places, room=len(given))
        self.calls_of_pytorch = sum(isinstance(part, Step) for part in self._unlinked)

    def link(self, library: machine.Library) -> None:
        self._library = library  # Its code lasts only as long as it does.
        self._parts = [library.entry(part) if isinstance(part, str) else part for part in self._unlinked]

    def is_worth_it_for(self, tasks: int) -> bool:
        """PyTorch is called for each task, and on small ones that soon costs more than a batched trace would."""
        calls = self.calls_of_pytorch
        return calls * tasks * _OPERATORS_A_CALL <= self._steps or calls * _BYTES_A_CALL <= self._room_bytes

    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        leading = arguments[0].shape[: self._has_tasks]
        tasks = leading.numel()
        threads = self._threads_for(tasks)
        results = [_empty(leading + each.shape, each.dtype) for each in self._results]
        tensors = [_readable(arguments[each.number], each, leading) for each in self._arguments]
        tensors += [(result, result.nbytes // tasks) for result in results]
        tensors += [(constant, 0) for constant in self._constants]
        tensors.append((_empty((threads * self._room_bytes,), torch.int8), self._room_bytes))
        fault = array.array("q", [0])
        rows = [(tensor.data_ptr(), step) for tensor, step in tensors]
        for first, end in ((task, task + 1) for task in range(tasks)) if self.calls_of_pytorch else [(0, tasks)]:
            for part in self._parts:
                if not isinstance(part, Step):
                    machine.run(
                        part, array.array("q", linking.table(first, end, fault.buffer_info()[0], rows)), threads
                    )
                elif part.in_pytorch:
                    part.in_pytorch(partial(self._memory_of, tensors, first))
        if fault[0]:
            raise IndexError("a label, or another index in the data, is out of range")
        return results

    def within_another(self, arguments: Sequence[Lazy], constants: dict[Buffer, Tensor]) -> list[Array]:
        """The call, as one step of a program that is being compiled. That gains a constant, to find this code by."""
        if self.calls_of_pytorch or self._constants or not self._has_tasks:
            raise Unsupported("only plain machine code can be called from another program")
        tasks = arguments[0].shape[0]
        threads, (entry,) = self._threads_for(tasks), self._parts
        assert not isinstance(entry, Step)
        given = [(_with_dense_rows(arguments[each.number], each.is_per_task), each) for each in self._arguments]
        results = [Array.empty((tasks, *each.shape), each.dtype) for each in self._results]
        addresses = Array.empty((2,), torch.int64)
        constants[addresses.buffer] = torch.tensor(machine.addresses(entry), device="cpu")
        vars(constants[addresses.buffer])["owner"] = self  # The code must last as long as its address is kept.
        with kernel():
            rows = [
                (own.address(), own.strides[0] * own.dtype.itemsize if each.is_per_task else 0) for own, each in given
            ]
            rows += [(result.address(to_write=True), result.buffer.nbytes // tasks) for result in results]
            rows.append((Buffer(threads * self._room_bytes).address(to_write=True), self._room_bytes))
            linking.call(addresses, linking.table(0, tasks, FAULT.address(), rows), threads)
        return results

    def _threads_for(self, tasks: int) -> int:
        wanted = 1 if self.calls_of_pytorch else min(tasks, tasks * self._bytes_touched // _BYTES_WORTH_A_THREAD)
        return max(1, min(wanted, machine.threads()))

    def _memory_of(self, tensors: Sequence[tuple[Tensor, int]], task: int, buffer: Buffer) -> tuple[Tensor, int]:
        number, offset = self._places[buffer]
        tensor, step = tensors[number]
        row = 0 if number == len(tensors) - 1 else task  # The room has a row for each thread.
        return tensor, int(tensor.storage_offset()) * tensor.itemsize + row * step + offset


def _empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """NumPy asks for huge pages, which are quick to fault in. glibc also reuses its blocks better than aligned ones."""
    if (nbytes := math.prod(shape) * dtype.itemsize) <= _MOST_BYTES_FROM_PYTORCH:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = np.empty(nbytes + placement.ALIGNMENT, np.int8)
    return torch.from_numpy(memory[-memory.ctypes.data % placement.ALIGNMENT :][:nbytes]).view(dtype).view(shape)


def _readable(tensor: Tensor, argument: Argument, leading: torch.Size) -> tuple[Tensor, int]:
    """With each task's values in one piece, and the bytes from one task's to the next."""
    number, is_per_task, like = argument
    # Machine code would read past the end of anything else.
    if tensor.shape != (leading + like.shape if is_per_task else like.shape) or tensor.dtype != like.dtype:
        raise RuntimeError(f"argument {number} is not like the one that the program was compiled for")
    if not tensor.is_cpu or tensor.is_neg():
        tensor = tensor.cpu().resolve_neg()
    if not (tensor.is_contiguous() or (is_per_task and tensor[0].is_contiguous())):
        tensor = tensor.contiguous()
    return tensor, tensor.stride(0) * like.dtype.itemsize if is_per_task else 0


def _with_dense_rows(argument: Lazy, is_per_task: bool) -> Array:
    return argument if is_per_task and isinstance(argument, Array) and argument[0].is_dense() else argument.stored_in()
