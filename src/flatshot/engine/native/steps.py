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
    across_lanes,
    as_value,
    clamp,
    emit,
    from_lanes,
    type_of,
    width_of,
)


@dataclass(eq=False)
class Buffer:
    """Memory that one step writes, once and for all. Where it lies is decided last."""

    nbytes: int
    twin: "Buffer | None" = None
    """An earlier buffer with the same contents, which is read instead."""
    part_of: "Buffer | None" = None
    offset: int = 0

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
        kernel.lines.append(f"store {value}, ptr {address}, align {value.dtype.itemsize}")
        kernel.written.add(self)

    def address(self, *, to_write: bool = False) -> Value:
        """For other code to read it at, or write."""
        if to_write:
            _kernel().written.add(self)
        return Value(emit(f"ptrtoint ptr {self._pointer(0, torch.int8)} to i64"), torch.int64)

    def _pointer(self, offset: Index, dtype: torch.dtype) -> str:
        buffers, first = _kernel().buffers, offset.first if isinstance(offset, Ramp) else offset
        number = buffers.setdefault(self.twin or self, len(buffers))
        return emit(f"getelementptr {type_of(dtype)}, ptr %buffer{number}, {as_value(first, torch.int64)}")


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
    """A kernel's parameters, which are its `buffers`, and its body."""
    in_pytorch: Callable[[Callable[[Buffer], tuple[torch.Tensor, int]]], None] | None = None
    """Runs in place of a kernel, given a way to find each buffer: a tensor, and an offset in its storage in bytes."""


@dataclass
class Steps:
    in_order: list[Step] = field(default_factory=list)
    declarations: set[str] = field(default_factory=set)
    earlier: dict[Hashable, Step] = field(default_factory=dict)


class _Kernel(Listing):
    def __init__(self) -> None:
        super().__init__()
        self.buffers: dict[Buffer, int] = {}
        self.written: set[Buffer] = set()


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
def kernel(*, may_be_shared: bool = True) -> Iterator[None]:
    """What is emitted within this is one step. A kernel begun within another runs before it."""
    with setting(LISTING, own := _Kernel()):
        yield
    parameters = ", ".join(f"ptr %buffer{number}" for number in own.buffers.values())
    step = Step(list(own.buffers), own.written - {FAULT}, f"({parameters}) {body_of(own)}")
    steps = STEPS.get()
    steps.declarations |= own.declarations
    inputs = tuple(buffer.nbytes if buffer in step.written else buffer for buffer in step.buffers)
    if not may_be_shared or (twin := steps.earlier.setdefault((step.source, inputs), step)) is step:
        steps.in_order.append(step)
        return
    for buffer, earlier in zip(step.buffers, twin.buffers, strict=True):
        if buffer in step.written:
            buffer.twin = earlier


def body_of(listing: Listing) -> str:
    return "\n".join(["noinline nounwind {", *listing.variables, *listing.lines, "ret void", "}"])
