"""What every exchangeable part of a method has: a name, settings, and tensors of its own."""

import copy
import dataclasses
import functools
import inspect
import json
import math
import sys
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Protocol, Self

from torch import Tensor, nn

from flatshot.core.errors import FlatshotError, require_count, require_known, require_rate
from flatshot.engine import Layout

_PROMISES = ("resizes", "takes_rows", "takes_padding")

NonNegative = Annotated[float, require_rate]
"""The type of a setting that is checked to be a finite number of at least 0."""
Count = Annotated[int, require_count]
"""The type of a setting that is checked to be a whole number of at least 1."""


@dataclass(frozen=True)
class Setup:
    """The sizes that a part makes its own tensors for.

    Attributes:
        inner_lr: The method's inner learning rate.
        inner_steps: The number of inner steps in training.
    """

    weights: Layout
    head: tuple[int, int] | None
    inner_lr: float
    inner_steps: int

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor that adapts, by name. For an outer direction, of each that it can offset."""
        return dict(zip(self.weights.names, self.weights.shapes, strict=True))

    @property
    def size(self) -> int:
        """P, the number of weights in `shapes`."""
        return self.weights.size

    @property
    def features(self) -> int:
        """The number of inputs of the model's head."""
        return self._known_head[0]

    @property
    def outputs(self) -> int:
        """The number of outputs of the model's head."""
        return self._known_head[1]

    @property
    def _known_head(self) -> tuple[int, int]:
        if self.head is None:
            raise FlatshotError(
                "a part of this method needs the size of the model's head, and no nn.Linear gives the model's outputs; "
                "name that layer with head=, or give the part its size as a setting"
            )
        return self.head


class Composition(Protocol):
    """What a part may ask of the method that it is in, to object to it."""

    @property
    def first_order(self) -> bool: ...

    @property
    def co_learner(self) -> float | None: ...

    @property
    def adapts_everything(self) -> bool:
        """Whether all that is meta-learned is where the inner loop starts."""


@dataclass(frozen=True)
class Part:
    """A frozen dataclass whose fields are settings of `flatshot.method`, saved with a run as JSON.

    A part goes by its class's name in lower case, or by `name=` in the class statement. It may own tensors, which are
    saved with the run too: see `build` and `initial_state`.

    Examples:
        >>> from dataclasses import dataclass
        >>> import flatshot as fs
        >>> @dataclass(frozen=True)
        ... class Decaying(fs.methods.Rates, name="decaying-rates"):
        ...     decay: float = 0.5
        ...
        ...     def descend(self, loop, weights, direction, step):
        ...         return weights - loop.inner_lr * self.decay**step * direction
        >>> fs.method("maml", rates="decaying-rates", decay=0.9).rates
        Decaying(decay=0.9)
    """

    kind: ClassVar[str]
    """Its name in options and saved runs."""
    kinds: ClassVar[dict[str, type[Any]]]
    """The parts of its family, by name."""
    reads_features: ClassVar[bool] = False
    """Set it to read the input of the model's head."""
    not_tuned: ClassVar[tuple[str, ...]] = ()
    """`tune` searches every setting that is a positive float, but for these."""
    resizes: ClassVar[bool] = False
    """Set it if the part's own tensors serve a head with another number of classes than they were made for."""
    takes_rows: ClassVar[bool] = False
    """Set it if its float settings and `loop.inner_lr` may be `[tasks, 1]`, and `learned` may lead with `tasks`.
    A population is then computed as one batch."""
    takes_padding: ClassVar[bool] = False
    """Set it if a head or an inner loss leaves padding out by itself. Padded tasks are then batched."""

    def __init_subclass__(cls, name: str | None = None, abstract: bool = False) -> None:
        cls.kind = name or cls.__name__.lower()
        for promise in _PROMISES:  # What holds of a parent's code need not hold of this one's.
            setattr(cls, promise, vars(cls).get(promise, False))
        if cls.__base__ is Part:
            cls.kinds = {}
        elif not abstract:
            if (other := cls.kinds.get(cls.kind)) and _definition(other) != _definition(cls):
                raise FlatshotError(
                    f"{cls.kind!r} is already the name of {other.__module__}.{other.__qualname__}; rename your class, "
                    f"or name it in its statement, as in class {cls.__name__}(..., name='my-{cls.kind}')"
                )
            cls.kinds[cls.kind] = cls

    def __post_init__(self) -> None:
        for name, hint in _hints(type(self)).items():
            if isinstance(value := getattr(self, name), list):  # As JSON gives a tuple back.
                object.__setattr__(self, name, _as_tuples(value))
            for check in filter(callable, getattr(hint, "__metadata__", ())):
                check(name, value)
            if hint in (int, float) and (isinstance(value, bool) or not isinstance(value, int | hint)):
                raise FlatshotError(f"{name} must be a {'whole ' * (hint is int)}number, not {value!r}")
            try:
                json.dumps(value), hash(getattr(self, name))
            except TypeError:
                raise FlatshotError(
                    f"{name} is saved with a run, so it must be a number, a string or a tuple of those, not "
                    f"{value!r:.60}; make tensors and modules in build"
                ) from None

    def build(self, setup: Setup) -> nn.Module | nn.Parameter | None:
        """What the part meta-learns, which its other methods read as `self.learned`.

        It is moved to the model's device and dtype, and its first values follow from the learner's seed. A module runs
        in `eval()` mode, and its buffers are constants.
        """
        return None

    def initial_state(self, setup: Setup) -> dict[str, Tensor]:
        """What the part carries from one outer step to the next, which it reads and assigns in `self.state`.

        Every task starts from the same state, and the mean of what they end with goes on. A solver, a rate rule and an
        inner direction get a row for each task, `[tasks, ...]`. A head and an inner loss see one task at a time, and
        what counts is what they assign at the weights that adaptation starts from. Evaluation and prediction start
        from the state and leave it unchanged. It is floating-point, in the model's dtype.
        """
        return {}

    def objections(self, method: Composition) -> Iterator[str]:
        """Each reason why it would mean nothing in `method`. The first becomes an error."""
        return iter(())

    @property
    def learned(self) -> Any:
        """What `build` returned, at the present meta-parameters and differentiable in them."""
        return self._own("learned")

    @property
    def state(self) -> dict[str, Tensor]:
        """What `initial_state` returned, as training has left it."""
        state: dict[str, Tensor] = self._own("state")
        return state

    def _own(self, name: str) -> Any:
        if (own := vars(self).get(f"_{name}")) is None:
            raise FlatshotError(
                f"{self.kind} reads self.{name}, which it has only while a learner runs it, and only if it defines "
                + ("build" if name == "learned" else "initial_state")
            )
        return own

    def bound(self, learned: Any, state: dict[str, Tensor]) -> Self:
        """A copy that has these tensors as its own."""
        twin = copy.copy(self)
        vars(twin).update(_learned=learned, _state=state or None)
        return twin

    @property
    def learns(self) -> bool:
        return type(self).build is not Part.build

    @property
    def has_state(self) -> bool:
        return type(self).initial_state is not Part.initial_state

    @property
    def has_tensors(self) -> bool:
        return self.learns or self.has_state

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith("flatshot.")

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _hints(type(self))}

    def tunable(self) -> dict[str, float]:
        floats = self.float_settings().items()
        return {name: value for name, value in floats if name not in self.not_tuned and 0 < value < math.inf}

    def float_settings(self) -> dict[str, float]:
        return {name: getattr(self, name) for name, hint in types_of(type(self)).items() if hint is float}

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **self.settings()}

    @classmethod
    def named(cls, kind: str, **settings: Any) -> Self:
        """The part of this family that is called `kind`."""
        require_known(cls.kind, kind, cls.kinds)
        part: Self = cls.kinds[kind](**settings)
        return part


def require_shape(value: object, shape: tuple[int, ...], who: str) -> None:
    """Of what a part gives. Broadcasting would turn many a wrong shape into a wrong number."""
    if not isinstance(value, Tensor) or value.shape != shape:
        given = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise FlatshotError(f"{who} must give a tensor of shape {list(shape)}, not {given}")


def types_of(kind: type[Part]) -> dict[str, Any]:
    """The type of each setting."""
    return {name: hint.__origin__ if hasattr(hint, "__metadata__") else hint for name, hint in _hints(kind).items()}


def _hints(kind: type[Part]) -> dict[str, Any]:
    return _hints_of_class(kind)  # type: ignore[arg-type]  # mypy takes the class for one of its instances.


@functools.cache
def _hints_of_class(kind: Any) -> dict[str, Any]:
    fields = [field.name for field in dataclasses.fields(kind)]
    try:
        hints = typing.get_type_hints(kind, include_extras=True)
    except NameError:  # Postponed annotations that name a function's own imports.
        hints = {field.name: field.type for field in dataclasses.fields(kind)}
    for name in inspect.get_annotations(kind).keys() & hints.keys() - set(fields):
        if ClassVar not in (hints[name], typing.get_origin(hints[name])):
            raise FlatshotError(f"{kind.__name__} needs @dataclass(frozen=True), or {name} would not be a setting")
    return {name: hints[name] for name in fields}


def _definition(kind: type) -> tuple[str, str]:
    """A notebook's cell that runs again, or a script that is also imported, defines the same part."""
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or kind.__module__, kind.__qualname__


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
