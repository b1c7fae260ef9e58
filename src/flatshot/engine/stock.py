"""Recognises modules that run none of the user's Python, whose attributes are therefore all that they read."""

import functools
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any

from torch import nn
from torch.nn.modules import module as hooks_for_all

from flatshot.engine.keys import constant

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_NOT_SETTINGS = frozenset(vars(nn.Module())) - {"training"} | {"_flat_weights", "_flat_weight_refs"}
_LIBRARIES = ("torch.nn.modules.", "flatshot.")


class _NotStock(Exception):
    pass


def settings_of(layers: Iterable[nn.Module]) -> Hashable | None:
    """Equal for stock layers that compute the same function of their tensors, and `None` if any is not stock."""
    if any(_hooks_for_all()):
        return None
    try:
        numbers = {id(None): -1}
        return tuple([_of_layer(layer, numbers) for layer in layers])
    except _NotStock:
        return None


def is_of_a_library(layer: nn.Module) -> bool:
    kind: Any = type(layer)
    return _is_library_class(kind, kind.forward)


def holders_of_settings(layers: Iterable[nn.Module]) -> Iterator[Collection[Any]]:
    """The dicts and lists of hooks and of settings that `settings_of` looks into."""
    yield from _hooks_for_all()
    for state in map(vars, filter(is_of_a_library, layers)):
        yield from (state[kind] for kind in _HOOKS)
        yield from _holders_in(state[name] for name in state.keys() - _NOT_SETTINGS)


def _holders_in(values: Iterable[Any]) -> Iterator[Collection[Any]]:
    for value in values:
        if isinstance(value, list | dict):
            yield value
        if isinstance(value, functools.partial):
            yield from _holders_in((value.args, value.keywords))
        elif isinstance(value, tuple | list | dict):
            yield from _holders_in(value.values() if isinstance(value, dict) else value)


def _hooks_for_all() -> list[dict[int, Any]]:
    return [getattr(hooks_for_all, f"_global{kind}") for kind in _HOOKS]


def _of_layer(layer: nn.Module, numbers: dict[int, int]) -> Hashable:
    """Its layers and tensors are numbered as they first appear, so that tied ones differ from separate ones."""
    state = layer.__dict__
    if not is_of_a_library(layer) or any(map(state.get, _HOOKS)):
        raise _NotStock
    parts = (("", layer), *state["_modules"].items(), *state["_parameters"].items(), *state["_buffers"].items())
    return (
        type(layer),
        *[(name, numbers.setdefault(id(part), len(numbers))) for name, part in parts],
        *[(name, _of_value(value)) for name, value in state.items() if name not in _NOT_SETTINGS],
    )


@functools.lru_cache(maxsize=1024)
def _is_library_class(kind: type, forward: Any) -> bool:
    """A patched `forward` may have copied the names of the real one, but not its globals."""
    homes = kind.__module__, getattr(forward, "__globals__", {}).get("__name__", "")
    return all(home.startswith(_LIBRARIES) for home in homes)


def _of_value(value: Any) -> Hashable:
    if (key := constant(value)) is not None:
        return key
    if isinstance(value, tuple | list | dict):
        return tuple([_of_value(item) for item in (value.items() if isinstance(value, dict) else value)])
    if isinstance(value, functools.partial):
        return _of_value((value.func, value.args, value.keywords))
    if callable(value) and getattr(nn.functional, getattr(value, "__name__", ""), None) is value:
        return value
    raise _NotStock
