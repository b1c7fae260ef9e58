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
from flatshot.engine.native.steps import ALIGNMENT, FAULT, Buffer, Step, kernel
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
        self._scratch_bytes = max(step.scratch_bytes for step in steps)
        self._has_shared_kernels = any(step.shared_loops for step in steps)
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
        threads, crew = self._threads_for(tasks)
        results = [_empty(leading + each.shape, each.dtype) for each in self._results]
        tensors = [_readable(arguments[each.number], each, leading) for each in self._arguments]
        tensors += [(result, result.nbytes // tasks) for result in results]
        tensors += [(constant, 0) for constant in self._constants]
        tensors += [(_empty((count * size,), torch.int8), size) for count, size in self._rooms(threads, crew)]
        fault, rows = array.array("q", [0]), [(tensor.data_ptr(), step) for tensor, step in tensors]
        for some in (range(task, task + 1) for task in range(tasks)) if self.calls_of_pytorch else [range(tasks)]:
            for part in self._parts:
                if not isinstance(part, Step):
                    table = linking.table(some, fault.buffer_info()[0], crew, machine.start_threads(), rows)
                    machine.run(part, array.array("q", table), threads)
                elif part.in_pytorch:
                    part.in_pytorch(partial(self._memory_of, tensors, some.start))
        if fault[0]:
            raise IndexError("a label, or another index in the data, is out of range")
        return results

    def within_another(self, arguments: Sequence[Lazy], constants: dict[Buffer, Tensor]) -> list[Array]:
        """The call, as one step of a program that is being compiled. That gains a constant, to find this code by."""
        if self.calls_of_pytorch or self._constants or not self._has_tasks:
            raise Unsupported("only plain machine code can be called from another program")
        tasks = arguments[0].shape[0]
        (threads, crew), (entry,) = self._threads_for(tasks), self._parts
        given = [(_with_dense_rows(arguments[each.number], each.is_per_task), each) for each in self._arguments]
        results = [Array.empty((tasks, *each.shape), each.dtype) for each in self._results]
        addresses = Array.empty((2,), torch.int64)
        constants[addresses.buffer] = torch.tensor([machine.address_of(entry), machine.start_threads()], device="cpu")
        vars(constants[addresses.buffer])["owner"] = self  # The code must last as long as its address is kept.
        with kernel():
            rows = [
                (own.address(), own.strides[0] * own.dtype.itemsize if each.is_per_task else 0) for own, each in given
            ]
            rows += [(result.address(to_write=True), result.buffer.nbytes // tasks) for result in results]
            rows += [(Buffer(count * size).address(to_write=True), size) for count, size in self._rooms(threads, crew)]
            table = linking.table(range(tasks), FAULT.address(), crew, addresses.at((1,)), rows)
            linking.call(addresses.at((0,)), table, threads)
        return results

    def _threads_for(self, tasks: int) -> tuple[int, int]:
        """Those that take tasks, and those that share each one's kernels. The result is the same with any."""
        threads = machine.threads()
        if self.calls_of_pytorch or (self._has_shared_kernels and threads >= 2 * tasks):
            return 1, threads
        return max(1, min(tasks, threads, tasks * self._bytes_touched // _BYTES_WORTH_A_THREAD)), 1

    def _rooms(self, threads: int, crew: int) -> list[tuple[int, int]]:
        """The rows of the room and of the scratch, and their bytes."""
        return [(threads, self._room_bytes), (threads * crew, self._scratch_bytes)]

    def _memory_of(self, tensors: Sequence[tuple[Tensor, int]], task: int, buffer: Buffer) -> tuple[Tensor, int]:
        number, offset = self._places[buffer]
        tensor, step = tensors[number]
        row = 0 if number == len(tensors) - 2 else task  # The room has a row for each thread.
        return tensor, int(tensor.storage_offset()) * tensor.itemsize + row * step + offset


def _empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """NumPy asks for huge pages, which are quick to fault in. glibc also reuses its blocks better than aligned ones."""
    if (nbytes := math.prod(shape) * dtype.itemsize) <= _MOST_BYTES_FROM_PYTORCH:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = np.empty(nbytes + ALIGNMENT, np.int8)
    return torch.from_numpy(memory[-memory.ctypes.data % ALIGNMENT :][:nbytes]).view(dtype).view(shape)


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
