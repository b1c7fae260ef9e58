"""Numbers that are known only when a kernel runs. Arithmetic on them appends instructions to that kernel."""

import math
import struct
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partialmethod
from typing import Any

import torch

TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int8: "i8",
    torch.bool: "i1",
}


class Unsupported(Exception):
    """PyTorch must compute this."""


class Listing:
    """The instructions of one function, in LLVM's language."""

    def __init__(self) -> None:
        self.variables: list[str] = []
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self.shares_next_loop, self.shared_loops = False, 0


LISTING: ContextVar[Listing] = ContextVar("listing")


def emit(instruction: str) -> str:
    """Returns the name of its result."""
    lines = LISTING.get().lines
    lines.append(f"%v{len(lines)} = {instruction}")
    return f"%v{len(lines) - 1}"


def type_of(dtype: torch.dtype, width: int = 1) -> str:
    if dtype not in TYPES:
        raise Unsupported(dtype)
    return TYPES[dtype] if width == 1 else f"<{width} x {TYPES[dtype]}>"


class Value:
    """One number, or a vector of `width` lanes. A single number stands for the same in every lane."""

    def __init__(self, name: str, dtype: torch.dtype, width: int = 1) -> None:
        self._name, self.dtype, self.width = name, dtype, width

    @property
    def name(self) -> str:
        return self._name

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until its kernel runs")

    def like(self, instruction: str) -> "Value":
        return Value(emit(instruction), self.dtype, self.width)

    def _arithmetic(self, of_floats: str, of_integers: str, other: "Operand", *, swapped: bool = False) -> "Value":
        first, second = alike(other, self) if swapped else alike(self, other)
        # `contract` allows a fused multiply-add, and nothing else that changes rounding.
        operation = f"{of_floats} contract" if first.dtype.is_floating_point else of_integers
        return first.like(f"{operation} {first}, {second.name}")

    def _compare(self, of_floats: str, of_integers: str, other: "Operand") -> "Value":
        first, second = alike(self, other)
        operation = f"fcmp {of_floats}" if first.dtype.is_floating_point else f"icmp {of_integers}"
        return Value(emit(f"{operation} {first}, {second.name}"), torch.bool, first.width)

    def __add__(self, other: "Operand") -> "Value":
        return self._arithmetic("fadd", "add", other)

    def __mul__(self, other: "Operand") -> "Value":
        return self._arithmetic("fmul", "mul", other)

    def __radd__(self, other: "Operand") -> "Value":
        return self + other

    def __rmul__(self, other: "Operand") -> "Value":
        return self * other

    def __neg__(self) -> "Value":
        return self * -1

    __sub__ = partialmethod(_arithmetic, "fsub", "sub")
    __rsub__ = partialmethod(_arithmetic, "fsub", "sub", swapped=True)
    __truediv__ = partialmethod(_arithmetic, "fdiv", "")
    __rtruediv__ = partialmethod(_arithmetic, "fdiv", "", swapped=True)
    # These two are for indices, which are never negative.
    __floordiv__ = partialmethod(_arithmetic, "", "udiv")
    __mod__ = partialmethod(_arithmetic, "", "urem")
    __and__ = __rand__ = partialmethod(_arithmetic, "", "and")
    __or__ = partialmethod(_arithmetic, "", "or")
    __xor__ = partialmethod(_arithmetic, "", "xor")
    __lshift__ = partialmethod(_arithmetic, "", "shl")
    __rshift__ = partialmethod(_arithmetic, "", "ashr")
    __lt__ = partialmethod(_compare, "olt", "slt")
    __le__ = partialmethod(_compare, "ole", "sle")
    __gt__ = partialmethod(_compare, "ogt", "sgt")
    __ge__ = partialmethod(_compare, "oge", "sge")
    equals = partialmethod(_compare, "oeq", "eq")
    differs = partialmethod(_compare, "une", "ne")

    def to(self, dtype: torch.dtype) -> "Value":
        """As `Tensor.to`."""
        own = self.dtype
        if dtype == own:
            return self
        if dtype == torch.bool:
            return self.differs(0)
        if own == torch.bool:
            cast = "uitofp" if dtype.is_floating_point else "zext"
        elif own.is_floating_point != dtype.is_floating_point:
            cast = "fptosi" if own.is_floating_point else "sitofp"
        else:
            wider, narrower = ("fpext", "fptrunc") if own.is_floating_point else ("sext", "trunc")
            cast = wider if dtype.itemsize > own.itemsize else narrower
        result = self.cast(cast, dtype)
        # Otherwise a NaN would give an index that slips through every check.
        return result.like(f"freeze {result}") if cast == "fptosi" else result

    def cast(self, instruction: str, dtype: torch.dtype) -> "Value":
        return Value(emit(f"{instruction} {self} to {type_of(dtype, self.width)}"), dtype, self.width)

    def lanes(self, first: int, count: int = 1) -> "Value":
        if self.width == 1:
            return self
        if count == 1:
            return Value(emit(f"extractelement {self}, i32 {first}"), self.dtype)
        chosen = ", ".join(f"i32 {lane}" for lane in range(first, first + count))
        return Value(emit(f"shufflevector {self}, {self.type} poison, <{count} x i32> <{chosen}>"), self.dtype, count)

    def widened(self, width: int) -> "Value":
        if width == self.width:
            return self
        assert self.width == 1
        kind = type_of(self.dtype, width)
        if not self.name.startswith("%"):
            return Value(f"splat ({self})", self.dtype, width)
        first = emit(f"insertelement {kind} poison, {self}, i32 0")
        every = emit(f"shufflevector {kind} {first}, {kind} poison, <{width} x i32> zeroinitializer")
        return Value(every, self.dtype, width)


Operand = Value | float
Index = Any
"""An `int`, or a `Value` of int64."""


class Ramp(Value):
    """Indices that are evenly spaced over the lanes. Knowing that, memory is read a vector at a time."""

    def __init__(self, first: Index, step: int, width: int) -> None:
        self.first, self.step, self.dtype, self.width = first, step, torch.int64, width

    @property
    def name(self) -> str:
        steps = ", ".join(f"i64 {lane * self.step}" for lane in range(self.width))
        lanes: Value = Value(f"<{steps}>", self.dtype, self.width) + self.first
        return lanes.name

    def __add__(self, other: Operand) -> Value:
        if isinstance(other, Ramp):
            return Ramp(self.first + other.first, self.step + other.step, self.width)
        return Ramp(self.first + other, self.step, self.width) if width_of(other) == 1 else super().__add__(other)

    def __radd__(self, other: Operand) -> Value:
        return self + other

    def __mul__(self, other: Operand) -> Value:
        if isinstance(other, int):
            return Ramp(self.first * other, self.step * other, self.width)
        return super().__mul__(other)

    def lanes(self, first: int, count: int = 1) -> Value:
        assert count == 1
        return as_value(self.first + first * self.step, self.dtype)


def width_of(*operands: Operand) -> int:
    return max((each.width for each in operands if isinstance(each, Value)), default=1)


def as_value(operand: Operand, dtype: torch.dtype) -> Value:
    if isinstance(operand, Value):
        return operand.to(dtype)
    if dtype.is_floating_point:
        rounded = torch.tensor(operand, dtype=dtype, device="cpu").item()
        return Value("0x" + struct.pack(">d", math.nan if math.isnan(rounded) else rounded).hex(), dtype)
    return Value(str(int(bool(operand) if dtype == torch.bool else operand)), dtype)


def alike(*operands: Operand) -> list[Value]:
    """At one width, and in the dtype of the first that has one. With none they are indices."""
    dtype = next((each.dtype for each in operands if isinstance(each, Value)), torch.int64)
    width = width_of(*operands)
    return [as_value(each, dtype).widened(width) for each in operands]


def where(condition: Value | bool, chosen: Operand, other: Operand) -> Value:
    first, second = alike(chosen, other)
    if isinstance(condition, bool):
        return first if condition else second
    condition, first, second = (each.widened(width_of(condition, first)) for each in (condition, first, second))
    return first.like(f"select {condition}, {first}, {second}")


def maximum(first: Value, second: Operand) -> Value:
    """NaN if `first` is."""
    return where(first < second, second, first)


def minimum(first: Value, second: Operand) -> Value:
    """NaN if `first` is."""
    return where(first > second, second, first)


def clamp(index: Index, size: int) -> Index:
    return min(max(index, 0), size - 1) if isinstance(index, int) else minimum(maximum(index, 0), size - 1)


def call(function: str, *operands: Value) -> Value:
    """A function of LLVM's or of the C library, whose result is like its operands."""
    first = operands[0]
    LISTING.get().declarations.add(f"declare {first.type} @{function}({', '.join([first.type] * len(operands))})")
    return first.like(f"call {first.type} @{function}({', '.join(map(str, operands))})")


def as_pointer(address: Index) -> str:
    return emit(f"inttoptr {as_value(address, torch.int64)} to ptr")


class Words:
    """The int64 values behind a pointer."""

    def __init__(self, pointer: str) -> None:
        self._pointer = pointer

    def __getitem__(self, number: int) -> Value:
        return Value(emit(f"load i64, ptr {self._at(number)}"), torch.int64)

    def __setitem__(self, number: int, word: Index) -> None:
        instruction = f"store {as_value(word, torch.int64)}, ptr {self._at(number)}"
        LISTING.get().lines.append(instruction)

    def take(self, counter: int) -> Value:
        """The next number, which no other thread gets."""
        return Value(emit(f"atomicrmw add ptr {self._at(counter)}, i64 1 monotonic"), torch.int64)

    def _at(self, number: int) -> str:
        return emit(f"getelementptr i64, ptr {self._pointer}, i64 {number}")


def from_lanes(lanes: Sequence[Value]) -> Value:
    if len(lanes) == 1:
        return lanes[0]
    vector = Value("poison", lanes[0].dtype, len(lanes))
    for number, lane in enumerate(lanes):
        vector = vector.like(f"insertelement {vector}, {lane}, i32 {number}")
    return vector


def across_lanes(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    if vector.width == 1:
        return vector
    half = 2 ** ((vector.width - 1).bit_length() - 1)
    if 2 * half == vector.width:
        return across_lanes(combine(vector.lanes(0, half), vector.lanes(half, half)), combine)
    parts = vector.lanes(0, half), vector.lanes(half, vector.width - half)
    return combine(*(across_lanes(part, combine) for part in parts))
