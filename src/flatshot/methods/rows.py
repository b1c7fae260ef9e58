"""Lets the settings of one method differ from row to row, so that a population is only more rows."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from flatshot.core.errors import FlatshotError
from flatshot.methods.method import Method

VARIABLE = (
    "inner_lr",
    "co_learner",
    *(f"{level}.{name}" for level in ("inner", "outer") for name in ("alpha", "delta", "kappa")),
)


def value_of(method: Method, setting: str) -> Any:
    """`None` if the method has no such setting."""
    level, _, name = setting.rpartition(".")
    return getattr(getattr(method, level) if level else method, name, None)


def differences(methods: Sequence[Method]) -> tuple[str, ...]:
    """The settings that differ among `methods`, which must be alike in all else."""
    first = methods[0]
    varied = tuple(setting for setting in VARIABLE if len({value_of(method, setting) for method in methods}) > 1)
    for method in methods:
        values = [value_of(each, setting) for each in (first, method) for setting in varied]
        if None in values or _with(method, ("name", *varied), [first.name, *values[: len(varied)]]) != first:
            raise FlatshotError("the members of a population may differ only in seed, rates, α, δ, κ and γ")
    if len(methods) > 1 and (first.co_mode == "noise" or (first.co_mode == "adapts" and "co_learner" in varied)):
        raise FlatshotError(f"{first.name} cannot run as this population; train its members one by one")
    return varied


def spread(method: Method, settings: Sequence[str], table: Tensor) -> Method:
    """`method` with each of `settings` as a `[rows, 1]` column of `table`, which broadcasts against rows of weights."""
    return _with(method, settings, table[..., None].unbind(1))


def _with(method: Method, settings: Sequence[str], values: Sequence[Any]) -> Method:
    """Unlike `dataclasses.replace` this skips the checks, which expect numbers."""
    method = copy.copy(method)
    for setting, value in zip(settings, values, strict=True):
        level, _, name = setting.rpartition(".")
        if level:
            vars(method)[level] = copy.copy(getattr(method, level))
        vars(getattr(method, level) if level else method)[name] = value
    return method
