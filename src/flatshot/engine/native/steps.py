"""A program as a list of steps, each of which reads some buffers and writes others."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from flatshot.engine.native.loops import only_if
from flatshot.engine.native.values import (
    LISTING,
    Index,
    Listing,
    Ramp,
    Value,
    Words,
    across_lanes,
    as_value,
    clamp,
    emit,
    from_lanes,
    type_of,
    width_of,
)

ALIGNMENT = 64
_WORK_WORTH_SHARING = 2**17


@dataclass(eq=False)
class Buffer:
    """Memory that one step writes, once and for all. Where it lies is decided last."""

    nbytes: int
    twin: "Buffer | None" = None
    """An earlier buffer with the same contents, which is read instead."""
    is_scratch: bool = False
    """Whether it serves one iteration of a kernel's outermost loop. Each thread then has its own."""
    part_of: "Buffer | None" = None
    offset: int = 0

    @property
    def aligned_bytes(self) -> int:
        return -(-self.nbytes // ALIGNMENT) * ALIGNMENT

    @property
    def whole(self) -> "Buffer":
        return self.part_of or self

    def load(self, offset: Index, dtype: torch.dtype) -> Value:
        if not _is_contiguous(offset):
            return from_lanes([self.load(offset.lanes(lane), dtype) for lane in range(offset.width)])
        stored, width = torch.int8 if dtype == torch.bool else dtype, width_of(offset)
        name = emit(f"load {type_of(stored, width)}, ptr {self._pointer(offset, stored)}, align {stored.itemsize}")
        return Value(name, stored, width).to(dtype)

    def store(self, offset: Index, value: Value) -> None:
        if not _is_contiguous(offset):
            for lane in range(offset.width):
                self.store(offset.lanes(lane), value.lanes(lane))
            return
        value = value.to(torch.int8 if value.dtype == torch.bool else value.dtype).widened(width_of(offset))
        address, kernel = self._pointer(offset, value.dtype), _kernel()
        assert not kernel.shares_next_loop, "every thread would write this"
        kernel.lines.append(f"store {value}, ptr {address}, align {value.dtype.itemsize}")
        kernel.written.add(self)

    def address(self, *, to_write: bool = False) -> Value:
        """For other code to read it at, or write."""
        if to_write:
            _kernel().written.add(self)
        return Value(emit(f"ptrtoint ptr {self._pointer(0, torch.int8)} to i64"), torch.int64)

    def _pointer(self, offset: Index, dtype: torch.dtype) -> str:
        first = as_value(offset.first if isinstance(offset, Ramp) else offset, torch.int64)
        return emit(f"getelementptr {type_of(dtype)}, ptr {_kernel().name_of(self.twin or self)}, {first}")


def _is_contiguous(offset: Index) -> bool:
    return width_of(offset) == 1 or (isinstance(offset, Ramp) and offset.step == 1)


FAULT = Buffer(1)
"""Set by a kernel that is given an index out of range."""


def checked(index: Value, size: int) -> Index:
    """An index from the data, made safe to read at."""
    safe = clamp(index := index.to(torch.int64), size)
    with only_if(across_lanes(safe.differs(index), lambda first, second: first | second)):
        FAULT.store(0, as_value(1, torch.int8))
    return safe


@dataclass(eq=False)
class Step:
    buffers: Sequence[Buffer]
    written: set[Buffer]
    source: str = ""
    """A kernel's parameters and its body. It takes its `buffers`, or if it has `shared_loops`, a `job`."""
    shared_loops: int = 0
    scratch_bytes: int = 0
    in_pytorch: Callable[[Callable[[Buffer], tuple[torch.Tensor, int]]], None] | None = None
    """Runs in place of a kernel, given a way to find each buffer: a tensor, and an offset in its storage in bytes."""

    def job(self, scratch: Sequence[Index], addresses: Sequence[Index]) -> list[Index]:
        """A counter for the threads and one for each loop; the scratch and its rows' size; and the buffers."""
        return [*[0] * (1 + self.shared_loops), *scratch, *addresses]


@dataclass
class Steps:
    in_order: list[Step] = field(default_factory=list)
    declarations: set[str] = field(default_factory=set)
    earlier: dict[Hashable, Step] = field(default_factory=dict)


class _Kernel(Listing):
    def __init__(self) -> None:
        super().__init__()
        self.names: dict[Buffer, str] = {}
        self.written: set[Buffer] = set()

    def name_of(self, buffer: Buffer) -> str:
        return self.names.setdefault(buffer, f"%buffer{len(self.names)}")

    def as_step(self) -> Step:
        if not self.shared_loops:
            parameters = ", ".join(f"ptr {name}" for name in self.names.values())
            return Step(list(self.names), self.written - {FAULT}, f"({parameters}) {body_of(self)}")
        given = [buffer for buffer in self.names if not buffer.is_scratch]
        job, first, size = Words("%job"), 1 + self.shared_loops, 0
        body, self.lines = self.lines, [""] * len(self.lines)  # So that new values get other names.
        with setting(LISTING, self):
            scratch = job[first] + job[first + 1] * job.take(0)
            for buffer, name in self.names.items():
                address = scratch + size if buffer.is_scratch else job[first + 2 + given.index(buffer)]
                self.lines.append(f"{name} = inttoptr {address} to ptr")
                size += buffer.aligned_bytes * buffer.is_scratch
        self.lines = self.lines[len(body) :] + body
        return Step(given, self.written & set(given) - {FAULT}, f"(ptr %job) {body_of(self)}", self.shared_loops, size)


STEPS: ContextVar[Steps] = ContextVar("steps")


def _kernel() -> _Kernel:
    listing = LISTING.get()
    assert isinstance(listing, _Kernel)
    return listing


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def kernel(work: float = 0, *, may_have_twin: bool = True) -> Iterator[None]:
    """What is emitted within this is one step. A kernel begun within another runs before it.

    Its outermost loops must be independent, of each other too, if it gives its `work` in values read or written.
    Threads may then share them.
    """
    with setting(LISTING, own := _Kernel()):
        own.shares_next_loop = work >= _WORK_WORTH_SHARING
        yield
    step, steps = own.as_step(), STEPS.get()
    steps.declarations |= own.declarations
    inputs = tuple(buffer.nbytes if buffer in step.written else buffer for buffer in step.buffers)
    if not may_have_twin or (twin := steps.earlier.setdefault((step.source, inputs), step)) is step:
        steps.in_order.append(step)
        return
    for buffer, earlier in zip(step.buffers, twin.buffers, strict=True):
        if buffer in step.written:
            buffer.twin = earlier


def body_of(listing: Listing) -> str:
    return "\n".join(["noinline nounwind {", *listing.variables, *listing.lines, "ret void", "}"])
