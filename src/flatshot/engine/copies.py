"""A copy of a module that shares nothing with it, even through a hook or a lambda."""

import copy
import functools
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType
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
    scripts = {
        id(function.__globals__): dict(function.__globals__)
        for function in functions
        if any(id(value) in held and not isinstance(value, FunctionType) for value in _globals_of(function).values())
    }
    for function in functions:
        closure = tuple(cells[id(cell)][1] for cell in function.__closure__ or ())
        names = scripts.get(id(function.__globals__), function.__globals__)
        if closure or names is not function.__globals__ or function.__defaults__ or function.__kwdefaults__:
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
            twin.__globals__.update(_within(memo, _globals_of(function)))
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
            named = *_contents_of(value.__closure__ or ()), *_globals_of(value).values()
            pending += [each for each in named if isinstance(each, FunctionType)]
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


def _globals_of(function: FunctionType) -> dict[str, Any]:
    """The layers and tensors that it names, and the functions of its own file."""
    script = function.__globals__
    return {
        name: value
        for name in _names_in(function.__code__)
        if isinstance(value := script.get(name), nn.Module | Tensor)
        or (isinstance(value, FunctionType) and value.__globals__ is script)
    }


def _names_in(code: CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each)),
    ]


def _within(memo: dict[int, Any], value: Any, *, opens_objects: bool = True) -> Any:
    """`value`, with whatever was copied replaced by its copy. An object is searched, but not the objects in it."""
    within = functools.partial(_within, memo, opens_objects=opens_objects)
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, MethodType):
        return value if (owner := within(value.__self__)) is value.__self__ else MethodType(value.__func__, owner)
    if isinstance(value, functools.partial):
        function, args, keywords = copies = within(own := (value.func, value.args, value.keywords))
        return value if copies is own else functools.partial(function, *args, **keywords)
    if type(value) not in (dict, list, tuple):
        attributes = getattr(value, "__dict__", None) if opens_objects else None
        if (changed := within(attributes, opens_objects=False)) is attributes or _is_shared(value):
            return value
        vars(twin := copy.copy(value)).update(changed)
        return twin
    items = list(value.values() if isinstance(value, dict) else value)
    twins = [within(item) for item in items]
    if all(twin is item for twin, item in zip(twins, items, strict=True)):
        return value
    return dict(zip(value, twins, strict=True)) if isinstance(value, dict) else type(value)(twins)
