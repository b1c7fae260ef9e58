"""Records what the user's Python does with tensors, which is all that a trace of it can depend on.

Whatever that Python reads (an attribute, a global, a file) can change a result only through the PyTorch calls that it
makes, their constants, or a tensor from outside. The first two are a trace's key, and the last are among its inputs.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flatshot.core.episodes import map_tensors, tensors_in
from flatshot.core.torch_internals import OperatorMode, is_any_autocast_enabled, set_grad_enabled
from flatshot.engine.kernels.stand_ins import SeesNoStandIns, Swap
from flatshot.engine.keys import Key, constant, signature
from flatshot.engine.tracing.recording import MADE_IN_A_TRACE

_PROPERTIES = (
    "shape ndim nbytes itemsize dtype device layout requires_grad _version "
    "is_cpu is_cuda is_meta is_nested is_sparse is_leaf"
)
_METHODS = "size dim ndimension numel nelement __len__ element_size is_floating_point is_complex stride is_contiguous"
_READS_NO_VALUES = frozenset(
    {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()}
    | {getattr(Tensor, name) for name in _METHODS.split()}
    | {torch.is_floating_point, torch.is_complex, torch.numel, torch.result_type, set_grad_enabled}
    | {Tensor.__hash__, Tensor.is_inference}
    | {torch.ops.prim.device.default, torch.ops.aten.detach.default}  # Autograd's own, seen only in a trace.
)
_FROM_PYTHON_VALUES = frozenset({torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor})
_ARITHMETIC = frozenset(
    {getattr(owner, name) for owner in (torch, Tensor) for name in ("add", "sub", "mul", "div")}
    | {Tensor.add_, Tensor.sub_, Tensor.mul_, Tensor.div_, Tensor.__rsub__, Tensor.__rdiv__}
)


@dataclass
class Tape:
    """One pass of the user's Python."""

    calls: list[tuple[Hashable, ...]] = field(default_factory=list)
    """Each function with its constants."""
    wiring: list[int] = field(default_factory=list)
    """Which input or earlier result each tensor argument was."""
    numbers: list[float] = field(default_factory=list)
    """The constants of plain arithmetic, which `calls` leaves out. A trace can take any of them as an input."""
    outside: list[Tensor] = field(default_factory=list)
    """The tensors that it read but was not given."""
    is_opaque: bool = False
    """Whether Python looked at a tensor's values, or did anything else that `calls` cannot account for."""
    backward: list[Hashable] = field(default_factory=list)
    """The operators of its derivatives, if those run the user's Python too."""

    def key(self) -> Key:
        return Key(*self.calls, tuple(self.wiring), *self.backward)

    def functions(self) -> frozenset[Hashable]:
        return frozenset([call[0] for call in self.calls] + [each for each in self.backward if isinstance(each, type)])

    def require_repeated(self, again: "Tape") -> None:
        """The wiring may differ, since whether a call returns its own argument depends on strides."""
        if again.is_opaque or (again.calls, again.numbers) != (self.calls, self.numbers):
            raise RuntimeError("the function made other calls when it was run again")

    def computes_as(self, other: "Tape") -> bool:
        alike = not self.is_opaque and (self.key(), self.numbers) == (other.key(), other.numbers)
        return alike and all(map(torch.equal, self.outside, other.outside))


class Recorder(SeesNoStandIns):
    """Writes the `tape` of what runs within it, on `inputs`.

    The tape is the same with any stand-ins, so it is recorded with the cheapest and serves a trace with the fused ones.
    For a trace, the tensors from `outside` are replaced in their order, and `numbers` by their place on the tape.
    """

    def __init__(
        self, inputs: Iterable[Tensor], outside: Sequence[Tensor] | None = None, numbers: Mapping[int, Tensor] = {}
    ) -> None:
        super().__init__()
        self.tape, self._outside, self._numbers = Tape(), outside, numbers
        # Each entry keeps its tensor alive, so that no id is used twice.
        self._known: dict[int, tuple[int, Tensor, Tensor]] = {}
        for tensor in inputs:
            self._know(tensor, tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _READS_NO_VALUES:
            return func(*args, **kwargs)
        if func in _FROM_PYTHON_VALUES and not tensors_in((args[func is Tensor.new_tensor :], kwargs)):
            made = self._from_outside(func(*args, **kwargs)).clone()  # The code may go on to write to it.
            self._know(made, made)
            return made

        called, compute = func if type(func) is Swap else (func, func)
        call, tensors_read = [called, torch.is_grad_enabled(), _autocast()], len(self.tape.wiring)
        if func in _ARITHMETIC and not kwargs and _is_tensor_and_number(*args):
            tensor, number = self._read(args[0], call), self._numbers.get(len(self.tape.numbers))
            self.tape.numbers.append(float(args[1]))
            result = func(tensor, args[1] if number is None else number.to(tensor.dtype))
        else:
            result = compute(*self._read(args, call), **(kwargs and self._read(kwargs, call)))
        self.tape.calls.append(tuple(call))

        for tensor in (results := tensors_in(result)):
            if id(tensor) not in self._known:
                self._know(tensor, tensor)
        is_users = isinstance(func, FunctionType) and not func.__module__.startswith("torch")
        is_value = not results and func is not Tensor.__setitem__ and len(self.tape.wiring) > tensors_read
        self.tape.is_opaque |= is_users or is_value
        return result

    def given_or_made(self) -> list[Tensor]:
        """Every tensor so far that is not from outside."""
        outside = set(map(id, self.tape.outside))
        return [tensor for _, tensor, _ in self._known.values() if id(tensor) not in outside]

    def _read(self, value: Any, call: list[Hashable]) -> Any:
        """Add `value` to `call`, and return what the function gets in its place."""
        if isinstance(value, Tensor):
            number, _, used = self._known.get(id(value)) or self._know(value, self._from_outside(_real(value)))
            call.append(Tensor)
            self.tape.wiring.append(number)
            return used
        if isinstance(value, dict):
            call.append(tuple(value))
            return {name: self._read(item, call) for name, item in value.items()}
        if isinstance(value, slice):
            call.append(slice)
            return slice(*self._read((value.start, value.stop, value.step), call))
        if isinstance(value, tuple | list):
            call.append((type(value), len(value)))
            return getattr(value, "_make", type(value))([self._read(item, call) for item in value])
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            call.append((value.dtype, value.shape, value.tobytes()))
            return value if self._outside is None else value.copy()  # A trace keeps it.
        call.append(key := constant(value))
        self.tape.is_opaque |= key is None
        return value

    def _from_outside(self, tensor: Tensor) -> Tensor:
        is_plain = type(tensor) in (Tensor, nn.Parameter, *MADE_IN_A_TRACE)
        self.tape.is_opaque |= not is_plain or tensor.layout != torch.strided
        self.tape.calls.append((Tensor, signature(tensor)))
        self.tape.outside.append(tensor)
        return tensor if self._outside is None else self._outside[len(self.tape.outside) - 1]

    def _know(self, tensor: Tensor, used: Tensor) -> tuple[int, Tensor, Tensor]:
        self._known[id(tensor)] = entry = len(self._known), tensor, used
        return entry


def _real(tensor: Tensor) -> Tensor:
    """If a tensor that was made within the trace is unknown, code that cannot be seen made it."""
    if isinstance(tensor, MADE_IN_A_TRACE):
        raise RuntimeError("a tensor was computed where it could not be recorded, as in TorchScript")
    return tensor


def _is_tensor_and_number(first: Any = None, second: Any = None, *_: Any) -> bool:
    return isinstance(first, Tensor) and first.is_floating_point() and isinstance(second, Real)


def _autocast() -> Hashable:
    if not is_any_autocast_enabled():
        return None
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda"))


class BackwardRecorder(OperatorMode):
    """Adds the operators of a backward pass to `tape`. Only at this level can those of a custom one be seen."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape, self._made = tape, dict[int, tuple[int, Tensor]]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        values = args[0].tolist() if func is torch.ops.aten.lift_fresh.default else None
        self._tape.backward.append((func, repr((map_tensors(self._number, (args, kwargs)), values))))
        map_tensors(self._number, result)
        return result

    def _number(self, tensor: Tensor) -> Any:
        return f"tensor {self._made.setdefault(id(tensor), (len(self._made), tensor))[0]}"
