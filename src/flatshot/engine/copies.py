"""A copy of a module that shares nothing with it, even through a hook or a lambda."""

import copy
import functools
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

from torch import Tensor, nn

Copied = TypeVar("Copied")


def independent_copy(original: Copied) -> Copied:
    """As `copy.deepcopy`, which would leave a function reading the original's layers, and refuse a cached result.

    What cannot be copied, such as an open file, is shared.
    """
    memo: dict[int, Any] = {}
    held = {id(value): value for value in _held_by(original, memo)}
    functions = [value for value in held.values() if isinstance(value, FunctionType)]
    cells = {id(cell): (cell, CellType()) for function in functions for cell in function.__closure__ or ()}
    for value in held.values():
        if isinstance(value, Tensor) and value.grad_fn is not None:
            memo[id(value)] = value.detach().clone()
    for function in functions:
        reads_layers = any(id(value) in held for value in _layers_among_globals(function).values())
        closure = tuple(cells[id(cell)][1] for cell in function.__closure__ or ())
        names = dict(function.__globals__) if reads_layers else function.__globals__
        if closure or reads_layers or function.__defaults__ or function.__kwdefaults__:
            memo[id(function)] = FunctionType(function.__code__, names, function.__name__, None, closure)
    copied = copy.deepcopy(original, memo)

    for cell, twin in cells.values():
        for contents in _contents_of([cell]):
            twin.cell_contents = _within(memo, contents)
    for function in functions:
        if (twin := memo.get(id(function), function)) is function:
            continue
        vars(twin).update(vars(function))
        twin.__defaults__, twin.__kwdefaults__ = _within(memo, (function.__defaults__, function.__kwdefaults__))
        if twin.__globals__ is not function.__globals__:
            twin.__globals__.update(_within(memo, _layers_among_globals(function)))
    return copied


def _held_by(root: object, shared: dict[int, Any]) -> Iterator[Any]:
    """Each object that a deep copy would reach, and the user's functions that those call. Notes what is `shared`."""
    pending, seen = [root], set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType):
            if (value.__module__ or "").partition(".")[0] in ("torch", "flatshot"):
                continue
            pending += [each for each in _contents_of(value.__closure__ or ()) if isinstance(each, FunctionType)]
        elif isinstance(value, functools.partial):
            pending += [value.func, value.args, value.keywords]
        elif isinstance(value, MethodType):
            pending.append(value.__self__)
        elif isinstance(value, dict | list | tuple | set | deque):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, nn.Module):
            pending += vars(value).values()
        elif not isinstance(value, Tensor):
            if _is_shared(value):
                shared[id(value)] = value
                continue
            pending += getattr(value, "__dict__", {}).values()
        yield value


def _is_shared(value: object) -> bool:
    try:
        return copy.copy(value) is value
    except TypeError:
        return True


def _contents_of(cells: Iterable[CellType]) -> Iterator[Any]:
    for cell in cells:
        with suppress(ValueError):  # It is empty.
            yield cell.cell_contents


def _layers_among_globals(function: FunctionType) -> dict[str, Any]:
    found = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    return {name: value for name, value in found.items() if isinstance(value, nn.Module | Tensor)}


def _within(memo: dict[int, Any], value: Any) -> Any:
    """`value`, with whatever was copied replaced by its copy."""
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _within(memo, value.__self__))
    if type(value) not in (dict, list, tuple):
        return value
    items = list(value.values() if isinstance(value, dict) else value)
    copies = [_within(memo, item) for item in items]
    if all(twin is item for twin, item in zip(copies, items, strict=True)):
        return value
    return dict(zip(value, copies, strict=True)) if isinstance(value, dict) else type(value)(copies)
