"""Lets the settings of one method differ from row to row, so that a population is only more rows."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from flatshot.core.errors import FlatshotError
from flatshot.methods.method import IN_LOOP, IN_TASK, Method


def value_of(method: Method, setting: str) -> Any:
    """Of a setting such as `inner_lr` or `outer.alpha`, or `None` if the method has none."""
    role, _, name = setting.rpartition(".")
    return getattr(getattr(method, role) if role else method, name, None)


def differences(methods: Sequence[Method]) -> tuple[str, ...]:
    """The settings that differ among `methods`, which must be alike in all else."""
    first = methods[0]
    of_parts = (f"{role}.{name}" for role, part in first.parts.items() for name in part.float_settings())
    settings = "inner_lr", "co_learner", *of_parts
    varied = tuple(setting for setting in settings if len({value_of(method, setting) for method in methods}) > 1)
    for method in methods:
        values = [value_of(each, setting) for each in (first, method) for setting in varied]
        if None in values or _with(method, ("name", *varied), [first.name, *values[: len(varied)]]) != first:
            raise FlatshotError(
                "the members of a population may differ only in seed, learning rates, γ and their parts' float "
                "settings, such as α and δ"
            )
    return varied


def can_be_rows(methods: Sequence[Method]) -> bool:
    """Whether one batch can compute them all. What is written for one task or one meta-batch must then be alike."""
    first, varied = methods[0], differences(methods)
    if first.co_mode.needs_both_terms or (first.co_mode.adapts and "co_learner" in varied):
        return False
    if any(part.has_state for part in first.parts.values()):
        return False
    is_alike_in_task = {setting.partition(".")[0] for setting in varied}.isdisjoint([*IN_TASK, "adapts"])
    return is_alike_in_task and all(first.parts[role].takes_rows for role in (*IN_LOOP, "outer"))


def spread(method: Method, settings: Sequence[str], table: Tensor) -> Method:
    """`method` with each of `settings` as a `[rows, 1]` column of `table`, which broadcasts against rows of weights."""
    return _with(method, settings, table[..., None].unbind(1))


def _with(method: Method, settings: Sequence[str], values: Sequence[Any]) -> Method:
    """Unlike `dataclasses.replace` this skips the checks, which expect numbers."""
    method = copy.copy(method)
    for setting, value in zip(settings, values, strict=True):
        role, _, name = setting.rpartition(".")
        if role:
            vars(method)[role] = copy.copy(getattr(method, role))
        vars(getattr(method, role) if role else method)[name] = value
    return method
