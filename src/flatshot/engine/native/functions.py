"""Elementary functions. The C library takes one number at a time, so in float32 the common ones are series."""

import math
from collections.abc import Sequence

import torch

from flatshot.engine.native.values import Value, alike, call, from_lanes, maximum, minimum, where

_EXPONENT_BIAS, _FRACTION_BITS = 127, 23
# Above this the exponential is infinite in float32, and below its negative it is zero.
_LARGEST_POWER = 105.0
# ln 2 in two parts, the first so short that its products are exact.
_LN_2 = 355 / 512, math.log(2) - 355 / 512
# Abramowitz and Stegun, formula 7.1.26.
_ERF_SCALE, _ERF_TERMS = 0.3275911, (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
_TANH_TERMS = (1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925, 21844 / 6081075)
_NEAR_ZERO = 0.4


def instruction(name: str, *operands: Value) -> Value:
    """One that processors have for whole vectors, such as `sqrt`."""
    x, *others = alike(*operands)
    return call(f"llvm.{name}.{f'v{x.width}' * (x.width > 1)}f{8 * x.dtype.itemsize}", x, *others)


def from_library(name: str, *operands: Value) -> Value:
    values, suffix = alike(*operands), "f" * (operands[0].dtype == torch.float32)
    return from_lanes([call(name + suffix, *(each.lanes(lane) for each in values)) for lane in range(values[0].width)])


def exp(x: Value) -> Value:
    if x.dtype != torch.float32:
        return from_library("exp", x)
    x = minimum(maximum(x, -_LARGEST_POWER), _LARGEST_POWER)
    doublings = instruction("rint", x * (1 / math.log(2)))
    result = _polynomial(x - doublings * _LN_2[0] - doublings * _LN_2[1], [1 / math.factorial(k) for k in range(8)])
    count = doublings.to(torch.int32)
    for half in (count >> 1, count - (count >> 1)):  # Each is within float32's range, though the whole may not be.
        result *= ((half + _EXPONENT_BIAS) << _FRACTION_BITS).cast("bitcast", torch.float32)
    return result


def tanh(x: Value) -> Value:
    if x.dtype != torch.float32:
        return from_library("tanh", x)
    return where(instruction("fabs", x) < _NEAR_ZERO, x * _polynomial(x * x, _TANH_TERMS), 1 - 2 / (exp(2 * x) + 1))


def erf(x: Value) -> Value:
    if x.dtype != torch.float32:
        return from_library("erf", x)
    size = instruction("fabs", x)
    terms = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(6)]
    far = 1 - _polynomial(1 / (1 + _ERF_SCALE * size), _ERF_TERMS) * exp(-x * x)
    return where(size < _NEAR_ZERO, x * _polynomial(x * x, terms), where(x < 0, -far, far))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """From the constant term up."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result
