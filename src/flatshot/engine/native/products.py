"""Matrix products, a tile of registers at a time."""

import math
import operator
from collections.abc import Iterator

import torch

from flatshot.engine.native import machine
from flatshot.engine.native.arrays import Array, Indices, Lazy, elementwise
from flatshot.engine.native.loops import Variable, blocks, loops, vectors
from flatshot.engine.native.steps import kernel
from flatshot.engine.native.values import Index, Ramp, Value, across_lanes, as_value, width_of

# A second factor up to this size stays in the cache as it lies.
_BYTES_LEFT_UNPACKED = 2**17
# With fewer rows than this, to transpose the second factor costs more than to sum across lanes.
_ROWS_WORTH_REARRANGING = 20
# Each panel of columns reads the whole first factor, which is slow if that is large and transposed.
_COLUMNS_WORTH_REARRANGING = 128
# So many multiply-adds are under way at once.
_IN_FLIGHT = 8
# So many take as long as one value read or written.
_TERMS_A_VALUE = 8
_MOST_PARTS = 16


def matrix_product(a: Lazy, b: Lazy) -> Lazy:
    """`a @ b`, whose leading dimensions are the same."""
    *leading, rows, terms = a.shape
    columns, swap = b.shape[-1], (*range(len(leading)), -1, -2)
    if terms == 1:
        return elementwise(operator.mul, a.dtype, a, b)
    a, b = a.stored, b.stored
    is_narrow = columns < machine.lanes(a.dtype) / 2
    if is_narrow and rows > columns and a.strides[-2] == 1:
        return matrix_product(b.permute(*swap), a.permute(*swap)).permute(*swap)  # type: ignore[no-any-return]
    product = Array.empty((*leading, rows, columns), a.dtype)
    is_short = is_narrow or rows < _ROWS_WORTH_REARRANGING
    by_dots = is_short and a.strides[-1] == b.strides[-2] == 1 and terms >= 2 * machine.lanes(a.dtype)
    if not by_dots and b.strides[-1] != 1 and not _is_large(b.shape[-2:], b.dtype):
        b = b.stored_in()
    if a.strides[-1] != 1 and _is_large(a.shape[-2:], a.dtype) and columns >= _COLUMNS_WORTH_REARRANGING:
        a = a.stored_in()
    with kernel(work_of(product, terms)):
        for index in loops(leading):
            (_dots if by_dots else multiply)(product[index], a[index], b[index])
    return product


def work_of(product: Lazy, terms: int) -> float:
    """As `kernel` counts it."""
    return product.size * max(1, terms / _TERMS_A_VALUE)


def parts_for(worth: float) -> int:
    """Threads share a long sum in parts. Their number follows from its shape alone, and so does the result."""
    return min(max(1, int(worth)), _MOST_PARTS)


def multiply(product: Array, a: Array, b: Array, *, adds: bool = False) -> None:
    """`product[*rows, column]` gets, or `adds`, the sum of `a[*rows, *terms] * b[*terms, column]`. Within a kernel."""
    *outer_rows, rows, columns = product.shape
    width = _panel_width(rows, columns, b.dtype)
    if not _is_large(b.shape, b.dtype) or (b.strides[-1] == 1 and math.prod(product.shape[:-1]) < 8):
        for outer in loops(outer_rows):
            for start, size in blocks(columns, width):
                _panel(product[outer].narrow(1, start, size), a[outer], b.narrow(len(b.shape) - 1, start, size), adds)
        return
    for start, size in blocks(columns, width):
        packed = Array.scratch((*b.shape[:-1], size), b.dtype)
        for term in loops(b.shape[:-1]):
            for lanes in _registers(0, size, b.dtype):
                packed.put((*term, lanes), b.at((*term, start + lanes)))
        for outer in loops(outer_rows):
            _panel(product[outer].narrow(1, start, size), a[outer], packed, adds)


def _panel(product: Array, a: Array, b: Array, adds: bool) -> None:
    rows, width = product.shape
    registers = _registers(0, width, b.dtype)
    for first, height in blocks(rows, _tile_height(rows, width, b.dtype)):
        sums = [[_zeros(width_of(lanes), b.dtype) for lanes in registers] for _ in range(height)]
        for term in loops(b.shape[:-1]):
            factors = [b.at((*term, lanes)) for lanes in registers]
            for row, totals in enumerate(sums):
                scale = a.narrow(0, first, height).at((row, *term))
                for total, factor in zip(totals, factors, strict=True):
                    total.set(total.get() + scale * factor)
        for row, totals in enumerate(sums):
            for total, lanes in zip(totals, registers, strict=True):
                index = first + row, lanes
                product.put(index, total.get() + product.at(index) if adds else total.get())


def _dots(product: Array, a: Array, b: Array) -> None:
    """For factors that both lie along their terms, as a linear layer's do."""
    (rows, terms), width = a.shape, machine.lanes(a.dtype)
    whole = terms - terms % width
    for first_column, columns in blocks(b.shape[1], 4):
        for first_row, height in blocks(rows, _even(rows, (machine.processor().registers - 4) // 4)):
            places = [(first_row + row, first_column + column) for column in range(columns) for row in range(height)]
            sums = [_zeros(width, a.dtype) for _ in places]

            def terms_at(term: Index, places: list[Indices] = places) -> Iterator[Value]:  # type: ignore[assignment]
                return (a.at((row, term)) * b.at((term, column)) for row, column in places)

            for term in vectors(whole, width):
                for total, each in zip(sums, terms_at(term), strict=True):
                    total.set(total.get() + each)
            totals = [across_lanes(total.get(), operator.add) for total in sums]
            if whole < terms:
                rests = terms_at(*_registers(whole, terms - whole, a.dtype))
                totals = [total + across_lanes(rest, operator.add) for total, rest in zip(totals, rests, strict=True)]
            for place, result in zip(places, totals, strict=True):
                product.put(place, result)


def _panel_width(rows: int, columns: int, dtype: torch.dtype) -> int:
    lanes = machine.lanes(dtype)

    def time(width: int) -> float:
        """Of one term. A tile is held up by its multiply-adds, its loads or their latency."""
        total = 0.0
        for size in _sizes(columns, width):
            registers = math.ceil(size / lanes)
            heights = _sizes(rows, _tile_height(rows, size, dtype))
            total += sum(max(height * registers, height + registers, _IN_FLIGHT) + 1 for height in heights)
        return total * (1.03 if columns % width else 1)  # A last, narrower panel doubles the code.

    return min((lanes * registers for registers in range(1, 6)), key=time)


def _tile_height(rows: int, width: int, dtype: torch.dtype) -> int:
    registers = math.ceil(width / machine.lanes(dtype))
    return _even(rows, min(12, (machine.processor().registers - 1) // registers - 1))


def _even(count: int, most: int) -> int:
    """A size up to `most` for as few blocks as may be, with the last as full as may be."""
    return math.ceil(count / math.ceil(count / most))


def _sizes(count: int, size: int) -> list[int]:
    return [size] * (count // size) + [count % size] * (count % size > 0)


def _registers(first: int, count: int, dtype: torch.dtype) -> list[Index]:
    """`count` indices, in as many lanes at a time as one register has."""
    lanes = machine.lanes(dtype)
    sizes = zip(range(first, first + count, lanes), _sizes(count, lanes), strict=True)
    return [Ramp(start, 1, size) if size > 1 else start for start, size in sizes]


def _zeros(width: int, dtype: torch.dtype) -> Variable:
    return Variable(as_value(0, dtype).widened(width))


def _is_large(shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    return math.prod(shape) * dtype.itemsize > _BYTES_LEFT_UNPACKED
