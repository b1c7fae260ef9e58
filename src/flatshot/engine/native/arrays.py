"""Tensors as formulas of an index. Chains of them become one loop, with nothing stored in between."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor

from flatshot.engine.native.loops import Variable, loop, loops, vectors, width_for
from flatshot.engine.native.steps import Buffer, kernel
from flatshot.engine.native.values import Index, Operand, Value, across_lanes, as_value, clamp, where, width_of

Shape = tuple[int, ...]
Indices = Sequence[Index]


class Lazy:
    """`strides` are those that it is cheapest to read in, and zero along a dimension that does not matter."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    cost: int = 0
    """The operations that reading an element takes. What has none is never worth storing."""

    def at(self, index: Indices) -> Value:
        raise NotImplementedError

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> list[int]:
        """The dimensions, from the outermost."""
        return sorted(
            range(len(self.shape)), key=lambda dim: (self.shape[dim] > 1, -abs(self.strides[dim]) or -math.inf)
        )

    def write(self, target: "Array") -> None:
        """Within a kernel."""
        order = target.order
        if self.shape and self.strides[own := self.order[-1]] and self.shape[own] > 4 * self.shape[order[-1]]:
            order = [*(dim for dim in order if dim != own), own]
        for index in positions(target, order):
            target.put(index, self.at(index))

    @cached_property
    def stored(self) -> "Array":
        return self.stored_in(self.order)

    def stored_in(self, order: Sequence[int] | None = None) -> "Array":
        """Densely, with its dimensions in this `order` from the outermost, or else in their own."""
        array = Array.empty(self.shape, self.dtype, order)
        with kernel(self.size):
            self.write(array)
        return array

    def rearranged(self, shape: Sequence[int], dims: Sequence[int | None]) -> "Lazy":
        """Dimension k of the result is `dims[k]` of this. Along `None` it repeats, and a dimension left out is 1."""

        def at(index: Indices) -> Value:
            own = dict(zip(dims, index, strict=True))
            return self.at([own.get(dim, 0) for dim in range(len(self.shape))])

        strides = tuple(0 if dim is None else self.strides[dim] for dim in dims)
        return Formula(tuple(shape), strides, self.dtype, at, self.cost)

    def permute(self, *dims: int) -> Any:
        return self.rearranged([self.shape[dim] for dim in dims], [dim % len(dims) for dim in dims])

    def expand(self, shape: Sequence[int]) -> "Lazy":
        if tuple(shape) == self.shape:
            return self
        source = self.stored if self.cost and math.prod(shape) > self.size else self
        dims = range(len(self.shape) - len(shape), len(self.shape))
        return source.rearranged(shape, [dim if dim >= 0 and self.shape[dim] != 1 else None for dim in dims])

    def reshape(self, shape: Sequence[int]) -> "Lazy":
        if [size for size in shape if size != 1] == [size for size in self.shape if size != 1]:
            dims = (dim for dim, size in enumerate(self.shape) if size != 1)
            return self.rearranged(shape, [None if size == 1 else next(dims) for size in shape])
        try:
            array: Array = self.stored.viewed(lambda layout: layout.view(shape))
        except RuntimeError:
            array = self.stored_in().viewed(lambda layout: layout.view(shape))
        return array

    def padded(self, before: Sequence[int], shape: Sequence[int], fill: float = 0) -> "Lazy":
        """Placed at `before` in a tensor of this `shape`. A formula may read it past that shape too."""

        def at(index: Indices) -> Value:
            inner, is_inside = list(index), as_value(True, torch.bool)
            for dim, (start, size) in enumerate(zip(before, self.shape, strict=True)):
                if start > 0 or start + size < shape[dim]:
                    shifted = as_value(index[dim] + -start, torch.int64)
                    inner[dim] = clamp(shifted, size)
                    is_inside &= shifted.equals(inner[dim])
                else:
                    inner[dim] = index[dim] + -start
            return where(is_inside, self.at(inner), fill)

        return Formula(tuple(shape), self.strides, self.dtype, at, self.cost + 1)


@dataclass(eq=False)
class Formula(Lazy):
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    formula: Callable[[Indices], Value]
    cost: int = 1

    def at(self, index: Indices) -> Value:
        return self.formula(index)


@dataclass(eq=False)
class Array(Lazy):
    """A strided view of a buffer."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    buffer: Buffer
    offset: Index = 0

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> "Array":
        return cls(tuple(shape), _dense(shape, order), dtype, Buffer(math.prod(shape) * dtype.itemsize))

    @classmethod
    def scratch(cls, shape: Sequence[int], dtype: torch.dtype) -> "Array":
        """For one iteration of a kernel's outermost loop."""
        array = cls.empty(shape, dtype)
        array.buffer.is_scratch = True
        return array

    def at(self, index: Indices) -> Value:
        return self.buffer.load(self._offset_of(index), self.dtype)

    def put(self, index: Indices, value: Operand) -> None:
        self.buffer.store(self._offset_of(index), as_value(value, self.dtype))

    def _offset_of(self, index: Indices) -> Index:
        return sum((each * stride for each, stride in zip(index, self.strides, strict=False) if stride), self.offset)

    def __getitem__(self, index: Any) -> "Array":
        """At these indices of its first dimensions, which may be a loop's."""
        index = index if isinstance(index, tuple) else (index,)
        return self.strided(self.shape[len(index) :], self.strides[len(index) :], self._offset_of(index))

    def narrow(self, dim: int, start: Index, size: int) -> "Array":
        shape = [size if each == dim else own for each, own in enumerate(self.shape)]
        return self.strided(shape, self.strides, self.offset + start * self.strides[dim])

    def strided(self, shape: Sequence[int], strides: Sequence[int], offset: Index = None) -> "Array":
        return replace(
            self, shape=tuple(shape), strides=tuple(strides), offset=self.offset if offset is None else offset
        )

    def viewed(self, view: Callable[[Tensor], Any]) -> Any:
        """What one of PyTorch's view operators gives: an array, or a list of them."""

        def array(layout: Tensor) -> Array:
            return self.strided(layout.shape, layout.stride(), self.offset + layout.storage_offset())

        views = view(torch.empty_strided(self.shape, self.strides, device="meta"))
        return array(views) if isinstance(views, Tensor) else list(map(array, views))

    @property
    def stored(self) -> "Array":
        return self

    def stored_in(self, order: Sequence[int] | None = None) -> "Array":
        return self if self.is_dense(order) else super().stored_in(order)

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        strides = zip(self.shape, self.strides, _dense(self.shape, order), strict=True)
        return all(size == 1 or own == wanted for size, own, wanted in strides)

    def address(self, *, to_write: bool = False) -> Index:
        return self.buffer.address(to_write=to_write) + self.offset * self.dtype.itemsize

    def rearranged(self, shape: Sequence[int], dims: Sequence[int | None]) -> "Array":
        return self.strided(shape, [0 if dim is None else self.strides[dim] for dim in dims])


class Joined(Lazy):
    """`parts` side by side. They are written straight to where the whole is wanted."""

    def __init__(self, parts: Sequence[Lazy], dim: int, shape: Shape, dtype: torch.dtype) -> None:
        self._parts, self._dim, self.shape, self.dtype = parts, dim, shape, dtype
        self.strides = _dense(shape, [dim, *(each for each in parts[0].order if each != dim)])
        if parts[0].shape[dim] > 1:
            self.strides = _dense(shape, parts[0].order)

    def at(self, index: Indices) -> Value:
        return self.stored.at(index)

    def write(self, target: Array) -> None:
        start = 0
        for part in self._parts:
            part.write(target.narrow(self._dim, start, part.shape[self._dim]))
            start += part.shape[self._dim]


def _dense(shape: Sequence[int], order: Sequence[int] | None) -> Shape:
    strides, stride = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], stride = stride, stride * shape[dim]
    return tuple(strides)


def positions(like: Lazy, dims: Sequence[int], *, in_lanes: bool = True) -> Iterator[list[Index]]:
    """Loops over `dims` of `like`, from the outermost, with the last `in_lanes`. The other indices are zero."""
    last = dims[-1] if in_lanes and dims else None
    outer, size = [dim for dim in dims if dim != last and like.shape[dim] != 1], 1 if last is None else like.shape[last]
    for indices in loops([like.shape[dim] for dim in outer]):
        for lanes in vectors(size, width_for(size, like.dtype)):
            index = dict(zip((*outer, last), (*indices, lanes), strict=True))
            yield [index.get(dim, 0) for dim in range(len(like.shape))]


def constant(value: float, shape: Sequence[int], dtype: torch.dtype) -> Lazy:
    return Formula(tuple(shape), (0,) * len(shape), dtype, lambda _: as_value(value, dtype), cost=0)


def elementwise(function: Callable[..., Value], dtype: torch.dtype, *operands: Lazy) -> Lazy:
    """The operands broadcast."""
    shape = tuple(torch.broadcast_tensors(*(torch.empty(each.shape, device="meta") for each in operands))[0].shape)
    expanded = [operand.expand(shape) for operand in operands]
    leader = max(expanded, key=lambda each: math.prod(size for size, step in zip(shape, each.strides) if step))  # noqa: B905

    def at(index: Indices) -> Value:
        return function(*(each.at(index) for each in expanded)).to(dtype)

    return Formula(shape, leader.strides, dtype, at, 1 + sum(each.cost for each in expanded))


def summed(parts: Array) -> Array:
    """Over its first dimension."""
    return (parts if parts.shape[0] == 1 else reduced(parts, [0], operator.add, 0))[0]


def reduced(x: Lazy, dims: Sequence[int], combine: Callable[[Value, Value], Value], initial: float) -> Array:
    """With `dims` kept, at size 1. Each dimension has a total of its own, which keeps long sums accurate."""
    order = x.order
    result = Array.empty([1 if dim in dims else size for dim, size in enumerate(x.shape)], x.dtype, order)

    def total(index: list[Index], left: list[int]) -> Value:
        if not left:
            return x.at(index)
        dim, start = left[0], as_value(initial, x.dtype)
        size, totals = x.shape[dim], dict[int, Variable]()
        width = width_for(size, x.dtype) if dim == order[-1] else 1
        for lanes in filter(None, (width * (size >= width), size % width)):
            totals[lanes] = Variable(start.widened(max(lanes, width_of(*index))))
        for position in vectors(size, width) if width > 1 else loop(size):
            variable = totals[width_of(position)]
            variable.set(combine(variable.get(), total([*index[:dim], position, *index[dim + 1 :]], left[1:])))
        parts = [across_lanes(each.get(), combine) if width > 1 else each.get() for each in totals.values()]
        return reduce(combine, parts) if parts else start

    with kernel(x.size):
        kept = [dim for dim in order if dim not in dims]
        for index in positions(x, kept, in_lanes=bool(kept) and kept[-1] == order[-1]):
            result.put(index, total(index, [dim for dim in order if dim in dims]))
    return result
