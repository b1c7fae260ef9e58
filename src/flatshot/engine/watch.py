"""Keeps what has been worked out about a module for as long as its layers stay as they are."""

from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any, TypeVar

from torch import nn

from flatshot.engine import stock

Answer = TypeVar("Answer")

_MOST_ANSWERS = 16
_OF_A_LAYER = attrgetter("__class__", "__class__.forward", "__dict__", "_modules", "_parameters", "_buffers")
_OF_A_TENSOR = attrgetter("shape", "dtype", "device", "requires_grad")


class Watch:
    """Sees any change to the layers of `modules`, to their tensors but for the values, and to what stock layers read.

    It compares by identity, in loops that run in C, and so takes about a microsecond a layer.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules, self._layers = modules, [layer for module in modules for layer in module.modules()]
        slots = [slot for layer in self._layers for slot in (layer._parameters, layer._buffers)]
        self._tensors = [tensor for slot in slots for tensor in slot.values() if tensor is not None]
        holders = [*slots, *(layer._modules for layer in self._layers), *stock.holders_of_settings(self._layers)]
        self._empty, self._filled = [each for each in holders if not each], [each for each in holders if each]
        self._views = [each.values() if isinstance(each, dict) else each for each in self._filled]
        self._dicts = [each for each in self._filled if isinstance(each, dict)]
        self._objects, self._descriptions = self._look()

    def sees_no_change(self, modules: Sequence[nn.Module]) -> bool:
        if modules != self._modules or any(self._empty):
            return False
        objects, descriptions = self._look()
        return descriptions == self._descriptions and all(map(is_, objects, self._objects))

    def _look(self) -> tuple[list[Any], list[Any]]:
        """What must be the same objects, and what need only be equal."""
        objects = [*chain.from_iterable(map(_OF_A_LAYER, self._layers)), *chain.from_iterable(self._views)]
        names = chain.from_iterable(self._dicts)
        return objects, [*map(len, self._filled), *names, *map(_OF_A_TENSOR, self._tensors)]


class Answers:
    """To questions about modules that have not changed."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    def get(self, question: Hashable, work_out: Callable[[], Answer]) -> Answer:
        answer: Answer | None = self._known.get(question)
        if answer is None:
            if len(self._known) >= _MOST_ANSWERS:
                self._known = {}
            answer = self._known[question] = work_out()
        return answer


class Memo:
    """Keeps the answers about some modules until those change. A copy starts empty."""

    _kept: tuple[Watch, Answers] | None = None

    def __reduce__(self) -> Any:
        return Memo, ()

    def about(self, modules: Sequence[nn.Module]) -> Answers:
        if (kept := self._kept) is None or not kept[0].sees_no_change(modules):
            kept = self._kept = Watch(modules), Answers()
        return kept[1]
