"""What each of PyTorch's operators is, on lazy tensors.

A rule takes `like`, which has the result's shape and dtype, and then the operator's arguments. It raises
`Unsupported` for those that it does not cover.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flatshot.engine.kernels import first_block
from flatshot.engine.kernels.convolution import Geometry
from flatshot.engine.native import convolution, pooling
from flatshot.engine.native.arrays import Formula, Indices, Joined, Lazy, constant, elementwise, reduced
from flatshot.engine.native.elementwise import COMPARISONS, OF_BITS, OF_FLOATS, OF_NUMBERS, POWERS, larger, smaller
from flatshot.engine.native.products import matrix_product
from flatshot.engine.native.steps import checked
from flatshot.engine.native.values import Unsupported, Value, as_value, where

aten = torch.ops.aten
Rule = Callable[..., Any]
RULES: dict[Any, Rule] = {}
"""By overload, or by operator where the rule is for all of its overloads."""


def _rule(*operators: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def _require(condition: object) -> None:
    if not condition:
        raise Unsupported


def _lazy(operand: Any, dtype: torch.dtype) -> Lazy:
    return operand if isinstance(operand, Lazy) else constant(operand, (), dtype)


def _apply(function: Callable[..., Value], dtype: torch.dtype, result: torch.dtype, *args: Any) -> Lazy:
    """`function` of the arguments in `dtype`. One that is `None` stays so."""

    def of_values(*values: Value) -> Value:
        given = iter(values)
        return function(*(None if each is None else next(given).to(dtype) for each in args))

    return elementwise(of_values, result, *(_lazy(each, dtype) for each in args if each is not None))


def _elementwise(function: Rule, covers: Callable[[torch.dtype], bool], like: Tensor, *args: Any, **named: Any) -> Lazy:
    _require(covers(like.dtype) and named.keys() <= {"alpha"})
    return _apply(function, like.dtype, like.dtype, *args, *named.values())


def _compare(function: Rule, like: Tensor, *args: Any) -> Lazy:
    likes = [
        torch.empty(each.shape, dtype=each.dtype, device="meta") if isinstance(each, Lazy) else each for each in args
    ]
    dtype = torch.result_type(*likes)
    return _apply(function, torch.int8 if dtype == torch.bool else dtype, torch.bool, *args)


for _table, _covers in (
    (OF_FLOATS, lambda dtype: dtype.is_floating_point),
    (OF_NUMBERS, lambda dtype: dtype != torch.bool),
    (OF_BITS, lambda dtype: not dtype.is_floating_point),
):
    RULES |= {name: partial(_elementwise, function, _covers) for name, function in _table.items()}
RULES |= {name: partial(_compare, function) for name, function in COMPARISONS.items()}


@_rule(aten.pow.Tensor_Scalar)
def _power(like: Tensor, x: Lazy, exponent: float) -> Any:
    _require(like.dtype.is_floating_point)
    if exponent in POWERS:
        return _apply(POWERS[exponent], like.dtype, like.dtype, x)
    return RULES[aten.pow](like, x, exponent)


@_rule(aten.where.self)
def _where(like: Tensor, condition: Lazy, chosen: Any, other: Any) -> Lazy:
    def choose(first: Value, second: Value, is_first: Value) -> Value:
        return where(is_first, first.to(like.dtype), second.to(like.dtype))

    return elementwise(choose, like.dtype, _lazy(chosen, like.dtype), _lazy(other, like.dtype), condition)


@_rule(aten.masked_fill)
def _masked_fill(like: Tensor, x: Lazy, mask: Lazy, fill: Any) -> Any:
    return _where(like, mask, fill, x)


@_rule(aten._to_copy, aten.clone, aten.lift_fresh_copy, aten.alias, aten.detach, torch.ops.prims.convert_element_type)
def _convert(like: Tensor, x: Lazy, *_: Any, **__: Any) -> Lazy:
    return x if x.dtype == like.dtype else elementwise(lambda value: value, like.dtype, x)


@_rule(aten.zeros, aten.zeros_like, aten.new_zeros, aten.empty, aten.empty_like, aten.new_empty, aten.new_empty_strided)
def _zeros(like: Tensor, *_: Any, **__: Any) -> Lazy:
    return constant(0, like.shape, like.dtype)


@_rule(aten.ones, aten.ones_like, aten.new_ones)
def _ones(like: Tensor, *_: Any, **__: Any) -> Lazy:
    return constant(1, like.shape, like.dtype)


@_rule(aten.full, aten.full_like, aten.new_full, aten.fill.Scalar, aten.scalar_tensor)
def _full(like: Tensor, *args: Any, **_: Any) -> Lazy:
    return constant(args[-1], like.shape, like.dtype)


@_rule(aten.arange.default)
def _count(like: Tensor, *_: Any, **__: Any) -> Lazy:
    return Formula(tuple(like.shape), (1,), like.dtype, lambda index: as_value(index[0], like.dtype), cost=0)


@_rule(aten.permute)
def _permute(like: Tensor, x: Lazy, dims: Sequence[int]) -> Any:
    return x.permute(*dims)


@_rule(aten.expand)
def _expand(like: Tensor, x: Lazy, *_: Any, **__: Any) -> Lazy:
    return x.expand(like.shape)


@_rule(aten.reshape, aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.t, aten.transpose.int)
def _reshape(like: Tensor, x: Lazy, *_: Any) -> Lazy:
    """`simplify` leaves a transpose only where it has nothing to swap."""
    return x.reshape(like.shape)


def _view(view: Any, like: Any, x: Lazy, *args: Any) -> Any:
    return x.stored.viewed(lambda layout: view(layout, *args))


for _each in (aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.unbind, aten.unfold, aten.diagonal):
    RULES[_each] = partial(_view, _each)


@_rule(aten.cat)
def _join(like: Tensor, parts: Sequence[Lazy], dim: int = 0) -> Lazy:
    return Joined([part for part in parts if math.prod(part.shape)], dim % like.ndim, tuple(like.shape), like.dtype)


@_rule(aten.stack)
def _stack(like: Tensor, parts: Sequence[Lazy], dim: int = 0) -> Any:
    shape = [1 if each == dim % like.ndim else size for each, size in enumerate(like.shape)]
    return _join(like, [part.reshape(shape) for part in parts], dim)


@_rule(aten.slice_backward)
def _among_zeros(like: Tensor, y: Lazy, _: Any, dim: int, start: int, stop: int, step: int) -> Any:
    _require(step == 1 and math.prod(y.shape))
    dim, size = dim % like.ndim, like.shape[dim]
    start = slice(start, stop).indices(size)[0]
    before, after = (
        constant(0, (*y.shape[:dim], count, *y.shape[dim + 1 :]), y.dtype)
        for count in (start, size - start - y.shape[dim])
    )
    return _join(like, [before, y, after], dim)


@_rule(aten.select_backward)
def _one_among_zeros(like: Tensor, y: Lazy, shape: Any, dim: int, index: int) -> Any:
    start, kept = index % shape[dim], [1 if each == dim % like.ndim else size for each, size in enumerate(shape)]
    return _among_zeros(like, y.reshape(kept), shape, dim, start, start + 1, 1)


@_rule(aten.constant_pad_nd)
def _pad(like: Tensor, x: Lazy, amounts: Sequence[int], fill: float = 0) -> Lazy:
    _require(math.prod(x.shape))
    return x.stored.padded([0] * (like.ndim - len(amounts) // 2) + list(amounts[-2::-2]), like.shape, fill)


def _reduce(combine: Rule, initial: float, like: Tensor, x: Lazy, dims: Any = None, *_: Any, **__: Any) -> Lazy:
    _require(like.dtype.is_floating_point or math.isfinite(initial))
    return reduced(_convert(like, x), _dims(x, dims), combine, initial).reshape(like.shape)


def _dims(x: Lazy, dims: int | Sequence[int] | None) -> list[int]:
    named = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return [dim % len(x.shape) for dim in named] if x.shape else []


RULES[aten.amax], RULES[aten.amin] = partial(_reduce, larger, -math.inf), partial(_reduce, smaller, math.inf)
RULES[aten.any.dim] = RULES[aten.any.default] = partial(_reduce, operator.or_, False)
RULES[aten.all.dim] = RULES[aten.all.default] = partial(_reduce, operator.and_, True)


@_rule(aten.sum)
def _sum(like: Tensor, *args: Any, **_: Any) -> Lazy:
    _require(like.dtype != torch.bool)
    return _reduce(operator.add, 0, like, *args)


@_rule(aten.mean)
def _mean(like: Tensor, x: Lazy, *args: Any, **_: Any) -> Lazy:
    return _apply(operator.truediv, like.dtype, like.dtype, _sum(like, x, *args), math.prod(x.shape) // like.numel())


@_rule(aten.var_mean.correction)
def _variance_and_mean(likes: Any, x: Lazy, dims: Any = None, *, correction: Any = None, **_: Any) -> Any:
    like, x = likes[0], x.stored
    count = math.prod(x.shape) // like.numel()
    mean = _apply(operator.truediv, x.dtype, x.dtype, reduced(x, _dims(x, dims), operator.add, 0), count).stored
    squares = _sum(like, elementwise(lambda each, centre: POWERS[2](each - centre), x.dtype, x, mean), dims)
    divisor = max(0, count - (1 if correction is None else correction))
    return _apply(operator.truediv, x.dtype, x.dtype, squares, divisor), mean.reshape(like.shape)


@_rule(aten.var.correction)
def _variance(like: Tensor, *args: Any, **options: Any) -> Any:
    return _variance_and_mean([like], *args, **options)[0]


@_rule(aten.gather)
def _gather(like: Tensor, x: Lazy, dim: int, places: Lazy, **_: Any) -> Lazy:
    _require(x.shape and places.shape)
    source, dim = x.stored, dim % like.ndim

    def at(index: Indices) -> Value:
        return source.at([*index[:dim], checked(places.at(index), x.shape[dim]), *index[dim + 1 :]])

    return Formula(places.shape, places.strides, x.dtype, at, places.cost + 4)


@_rule(aten.embedding)
def _rows(like: Tensor, table: Lazy, rows: Lazy, *_: Any, from_end: bool = False) -> Lazy:
    _require(rows.dtype in (torch.int64, torch.int32))
    source, count = table.stored, table.shape[0]

    def at(index: Indices) -> Value:
        row = rows.at(index[: len(rows.shape)])
        row = where(row < 0, row + count, row) if from_end else row
        return source.at([checked(row, count), *index[len(rows.shape) :]])

    return Formula(tuple(like.shape), (0,) * len(rows.shape) + source.strides[1:], table.dtype, at, rows.cost + 4)


@_rule(aten.index.Tensor)
def _index(like: Tensor, x: Lazy, indices: Sequence[Lazy | None]) -> Any:
    _require(len(indices) == 1)
    return _rows(like, x, indices[0], from_end=True)


def _scatter_one(combine: Rule, like: Tensor, x: Lazy, dim: int, places: Lazy, source: Any) -> Lazy:
    """For one place along `dim`, as a label is."""
    _require(x.shape and like.dtype != torch.bool)
    dim, source = dim % like.ndim, _lazy(source, like.dtype)
    _require(places.shape == (*x.shape[:dim], 1, *x.shape[dim + 1 :]) and source.shape in ((), places.shape))
    safe = elementwise(partial(checked, size=x.shape[dim]), torch.int64, places)
    own = Formula(x.shape, (0,) * like.ndim, torch.int64, lambda index: as_value(index[dim], torch.int64), cost=0)
    return elementwise(
        lambda old, new, place, here: where(place.equals(here), combine(old, new), old),
        like.dtype,
        x,
        source,
        safe,
        own,
    )


RULES[aten.scatter.value] = RULES[aten.scatter.src] = partial(_scatter_one, lambda old, new: new)
RULES[aten.scatter_add] = partial(_scatter_one, operator.add)


@_rule(aten.mm.default, aten.bmm.default)
def _product(like: Tensor, a: Lazy, b: Lazy) -> Lazy:
    _require(like.dtype.is_floating_point and a.shape[-1])
    return matrix_product(a, b)


@_rule(aten.dot.default)
def _dot(like: Tensor, a: Lazy, b: Lazy) -> Any:
    return _sum(like, elementwise(operator.mul, like.dtype, a, b))


@_rule(aten.addmm.default)
def _affine(like: Tensor, bias: Lazy, a: Lazy, b: Lazy, **scales: Any) -> Lazy:
    _require(not scales)
    return elementwise(operator.add, like.dtype, _product(like, a, b), bias)


def _geometry(x: Lazy, w: Lazy, stride: Any, padding: Any, dilation: Any, transposed: bool, _: Any, groups: int) -> Any:
    _require(len(x.shape) == 4 and len(stride) == len(padding) == 2 and x.dtype.is_floating_point)
    _require(groups == 1 and not transposed and set(dilation) == {1})
    return Geometry(x.shape, w.shape, list(stride), list(padding), [1, 1], 1)


@_rule(aten.convolution.default)
def _convolution(like: Tensor, x: Lazy, w: Lazy, bias: Lazy | None, *options: Any) -> Any:
    _require(bias is None)
    return convolution.forward(_geometry(x, w, *options), x, w)


@_rule(aten.convolution_backward.default)
def _convolution_backward(like: Any, y: Lazy, x: Lazy, w: Lazy, _: Any, *options: Any) -> Any:
    geometry, (of_x, of_w, of_bias) = _geometry(x, w, *options[:-1]), options[-1]
    _require(not of_bias)
    return (
        convolution.input_gradient(geometry, w, y) if of_x else None,
        convolution.weight_gradient(geometry, x, y) if of_w else None,
        None,
    )


def _window(
    x: Lazy, window: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), up: bool = False
) -> tuple[int, int]:
    """That of a pool whose windows lie side by side."""
    _require(len(x.shape) == 4 and x.dtype.is_floating_point and list(stride or window) == list(window))
    _require(not any(padding) and set(dilation) == {1} and not up)
    return window[0], window[-1]


@_rule(aten.max_pool2d_with_indices.default)
def _max_pool(like: Sequence[Tensor], x: Lazy, *options: Any) -> Any:
    _require(max(options[0]) <= 4)  # Its kernel spells out each pixel of a window.
    return pooling.max_pool(x, _window(x, *options), like[0].shape)


@_rule(aten.max_pool2d_with_indices_backward.default)
def _unpool(like: Tensor, y: Lazy, x: Lazy, *options: Any) -> Lazy:
    return pooling.unpool(y, options[-1], _window(x, *options[:-1]), like.shape)


@_rule(aten.avg_pool2d.default)
def _average_pool(like: Tensor, x: Lazy, *options: Any) -> Any:
    (height, width), (rows, columns) = _averaged_window(x, *options), like.shape[2:]
    covered = x.stored.narrow(2, 0, rows * height).narrow(3, 0, columns * width)
    windows = covered.viewed(lambda layout: layout.unflatten(3, (columns, width)).unflatten(2, (rows, height)))
    return _mean(like, windows, [3, 5])


@_rule(aten.avg_pool2d_backward.default)
def _spread(like: Tensor, y: Lazy, x: Lazy, *options: Any) -> Lazy:
    (height, width), y = _averaged_window(x, *options), y.stored

    def at(index: Indices) -> Value:
        return y.at((*index[:2], index[2] // height, index[3] // width)) * (1 / (height * width))

    covered = Formula((*y.shape[:2], y.shape[2] * height, y.shape[3] * width), x.strides, y.dtype, at)
    return covered.padded([0] * 4, like.shape)


def _averaged_window(
    x: Lazy, window: Any, stride: Any = (), padding: Any = (0,), up: bool = False, *rest: Any
) -> tuple[int, int]:
    _require(rest[1:] in ((), (None,)))  # Another divisor.
    return _window(x, window, stride, padding, (1,), up)


def _first_geometry(x: Lazy, filters: int, window: Sequence[int], padding: Sequence[int], groups: int) -> Geometry:
    _require(groups == 1)
    return Geometry(x.shape, (filters, x.shape[1], *window), [1, 1], list(padding), [1, 1], 1)


@_rule(first_block.OPERATORS[first_block.patch_products])
def _patch_products(like: Any, x: Lazy, centres: Lazy, *options: Any) -> Any:
    return pooling.patch_products(_first_geometry(x, 0, *options), x, centres)


@_rule(first_block.OPERATORS[first_block.convolve_and_pool])
def _convolve_and_pool(like: Any, x: Lazy, w: Lazy, *options: Any) -> Any:
    return pooling.convolve_and_pool(_first_geometry(x, w.shape[0], w.shape[2:], *options), x, w)


@_rule(first_block.OPERATORS[first_block.convolve_chosen])
def _convolve_chosen(like: Any, x: Lazy, w: Lazy, choices: Lazy, *options: Any) -> Any:
    return pooling.convolve_chosen(_first_geometry(x, w.shape[0], w.shape[2:], *options), x, w, choices)


@_rule(first_block.OPERATORS[first_block.correlate_chosen])
def _correlate_chosen(like: Any, x: Lazy, y: Lazy, choices: Lazy, *options: Any) -> Any:
    return pooling.correlate_chosen(_first_geometry(x, y.shape[1], *options), x, y, choices)
