"""Layers' attributes at one moment, to be put in place for a while."""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_CONTAINERS = frozenset({list, dict, set, deque, OrderedDict, defaultdict})
_INTERNALS = frozenset(vars(nn.Module()))


class Snapshot:
    """Each layer's `__dict__`, and what its lists and dicts hold. Those stay the same objects, for a hook's sake."""

    def __init__(self, states: Mapping[nn.Module, dict[str, Any]], *, has_contents: bool = True) -> None:
        self._states = states
        owned = (state[name] for state in states.values() for name in state.keys() - _INTERNALS) if has_contents else ()
        self._contents = [(value, copy.copy(value)) for value in owned if type(value) in _CONTAINERS]

    @classmethod
    def of(cls, layers: Iterable[nn.Module]) -> "Snapshot":
        """Of layers that may go on to be trained or replaced. Their parameters and buffers are not copied."""
        slots = ("_modules", "_parameters", "_buffers")
        with torch.no_grad():
            return cls(
                {layer: own_state(layer) | {name: dict(vars(layer)[name]) for name in slots} for layer in layers}
            )

    @contextmanager
    def restored(self) -> Iterator[None]:
        """What the layers write to themselves within this is dropped."""
        states = {layer: layer.__dict__ for layer in self._states}
        contents = [(container, copy.copy(container)) for container, _ in self._contents]
        try:
            _put_in_place({layer: dict(state) for layer, state in self._states.items()}, self._contents)
            yield
        finally:
            _put_in_place(states, contents)


def own_state(layer: nn.Module) -> dict[str, Any]:
    """Its `__dict__`, with copies of the tensors that are plain attributes."""
    return {name: value.clone() if type(value) is Tensor else value for name, value in vars(layer).items()}


def _put_in_place(states: Mapping[nn.Module, dict[str, Any]], contents: Iterable[tuple[Any, Any]]) -> None:
    for layer, state in states.items():
        object.__setattr__(layer, "__dict__", state)
    for container, held in contents:
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(held)
