"""PyTorch's elementwise operators, as functions of values."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from flatshot.engine.native import functions
from flatshot.engine.native.functions import from_library, instruction
from flatshot.engine.native.values import Value, maximum, minimum, where

aten = torch.ops.aten
Table = dict[Any, Callable[..., Value]]


def larger(first: Value, second: Value) -> Value:
    """NaN if either is."""
    return where(second.differs(second), second, maximum(first, second))


def smaller(first: Value, second: Value) -> Value:
    """NaN if either is."""
    return where(second.differs(second), second, minimum(first, second))


def _clamp(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else larger(x, low)
    return x if high is None else smaller(x, high)


def _rsqrt(x: Value) -> Value:
    return 1 / instruction("sqrt", x)


def _sign(x: Value) -> Value:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: partial(instruction, "sqrt"),
    -0.5: _rsqrt,
    -1: lambda x: 1 / x,
    -1.5: lambda x: _rsqrt(x) / x,
    -2: lambda x: 1 / (x * x),
}

OF_FLOATS: Table = {
    aten.div: operator.truediv,
    aten.reciprocal: POWERS[-1],
    aten.sqrt: POWERS[0.5],
    aten.rsqrt: _rsqrt,
    aten.abs: partial(instruction, "fabs"),
    aten.copysign: partial(instruction, "copysign"),
    aten.floor: partial(instruction, "floor"),
    aten.exp: functions.exp,
    aten.tanh: functions.tanh,
    aten.erf: functions.erf,
    aten.cosh: lambda x: (functions.exp(x) + functions.exp(-x)) * 0.5,
    aten.sigmoid: lambda x: 1 / (1 + functions.exp(-x)),
    **{
        getattr(aten, name): partial(from_library, name)
        for name in ("log", "log1p", "expm1", "sin", "cos", "sinh", "pow")
    },
}
"""Here and in the next two, the operands take the result's dtype."""
OF_NUMBERS: Table = {
    aten.add: lambda x, y, alpha=1: x + y * alpha,
    aten.sub: lambda x, y, alpha=1: x - y * alpha,
    aten.rsub: lambda x, y, alpha=1: y - x * alpha,
    aten.mul: operator.mul,
    aten.neg: operator.neg,
    aten.sign: _sign,
    aten.sgn: _sign,
    aten.maximum: larger,
    aten.minimum: smaller,
    aten.clamp: _clamp,
    aten.clamp_min: larger,
    aten.clamp_max: smaller,
    aten.relu: lambda x: maximum(x, 0),
    aten.threshold_backward: lambda y, x, threshold: where(x <= threshold, 0, y),
}
OF_BITS: Table = {
    aten.bitwise_and: operator.and_,
    aten.bitwise_or: operator.or_,
    aten.bitwise_xor: operator.xor,
    aten.bitwise_not: lambda x: x ^ -1,
    aten.bitwise_right_shift: lambda x, bits: x >> where(bits < 0, 63, minimum(bits, 8 * x.dtype.itemsize - 1)),
    aten.logical_and: operator.and_,
    aten.logical_or: operator.or_,
    aten.logical_not: lambda x: x ^ True,
}
COMPARISONS: Table = {
    aten.lt: operator.lt,
    aten.le: operator.le,
    aten.gt: operator.gt,
    aten.ge: operator.ge,
    aten.eq: lambda x, y: x.equals(y),
    aten.ne: lambda x, y: x.differs(y),
}
