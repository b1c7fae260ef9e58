"""Keeps what has been worked out about a module for as long as its layers stay as they are."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any, TypeVar

from torch import Tensor, nn

from flatshot.engine import stock

Answer = TypeVar("Answer")

_MOST_ANSWERS = 16
_SLOTS, _FORWARD = attrgetter("_modules", "_parameters", "_buffers"), attrgetter("forward")
_OF_A_TENSOR = attrgetter("shape", "dtype", "device", "requires_grad")


class Watch:
    """Sees any change to the layers of `modules`, to their tensors but for the values, and to what stock layers read.

    It compares by identity, in loops that run in C, and so takes about a microsecond a layer.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules, self._layers = modules, [layer for module in modules for layer in module.modules()]
        self._classes = list({type(layer) for layer in self._layers})
        self._own_layers = [layer for layer in self._layers if not stock.is_of_a_library(layer)]
        slots = [slot for layer in self._layers for slot in _SLOTS(layer)]
        self._tensors = [each for slot in slots for each in slot.values() if isinstance(each, Tensor)]
        holders = [*slots, *stock.holders_of_settings(self._layers)]
        self._empty, filled = [each for each in holders if not each], [each for each in holders if each]
        states = [vars(layer) for layer in self._layers if stock.is_of_a_library(layer)]
        self._contents = [each.values() if isinstance(each, dict) else each for each in (*filled, *states)]
        self._named = [each for each in filled if isinstance(each, dict)]
        self._objects, self._descriptions = list(self._find_objects()), self._describe()

    def sees_no_change(self, modules: Sequence[nn.Module]) -> bool:
        if modules != self._modules or any(self._empty) or self._describe() != self._descriptions:
            return False
        return all(map(is_, self._find_objects(), self._objects))

    def _find_objects(self) -> Iterator[Any]:
        """What must stay the same objects: 1 equals 1.0, and tensors are compared by their values."""
        return chain(map(vars, self._layers), *map(_SLOTS, self._own_layers), *self._contents)

    def _describe(self) -> list[Any]:
        """What must stay equal."""
        kinds = *map(type, self._layers), *map(_FORWARD, self._classes), *map(_OF_A_TENSOR, self._tensors)
        return [*kinds, *map(len, self._contents), *chain(*self._named)]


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
