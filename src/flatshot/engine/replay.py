"""Replays a small step on a CPU as a flat list of calls, without autograd or the Python that chose them.

It is to a CPU what a CUDA graph is to a GPU. A run does not depend on when a step was recorded: a replay either gives
the same bits as its function, or is compiled at the first call and answers that too.
"""

import logging
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from flatshot.core.episodes import Nested, map_tensors, tensors_in
from flatshot.core.torch_internals import OperatorMode, below_autograd, schema_of, unwatched
from flatshot.engine.native import program as native
from flatshot.engine.programs import attempt
from flatshot.engine.tracing.checking import check_up_to_rounding
from flatshot.engine.tracing.fx import Program
from flatshot.engine.tracing.rewriting import lower, simplify

logger = logging.getLogger("flatshot")

CALLS_BEFORE_RECORDING = 10
_UNREPEATABLE = frozenset(
    {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}
)
_RECORDER: ContextVar["_Recorder | None"] = ContextVar("recorder", default=None)
_CONSTANTS = WeakIdKeyDictionary()


def call_whole(program: Program, *arguments: Tensor) -> Sequence[Tensor]:
    """`program(*arguments)`, which a recording keeps as one call. It must read no other tensor, and write to none."""
    if (recorder := _RECORDER.get()) is None:
        return program(*arguments)
    with unwatched():
        results = program(*arguments)
        recorder.add(recorder.target_for(program), arguments, {}, results)
    return results


def constant(tensor: Tensor) -> Tensor:
    """Says that `tensor` never changes, so that a recording may keep it."""
    _CONSTANTS[tensor] = None
    return tensor


class Replay:
    """Of one function of nested tensors, at one shape."""

    def __init__(self, *, compiles: bool = False) -> None:
        self._compiles, self._calls, self._results = compiles, 0, None
        self._program: Program | None = None

    @property
    def is_ready(self) -> bool:
        return self._program is not None

    def __call__(self, arguments: Nested) -> Nested:
        assert self._program is not None
        with below_autograd():
            results = iter(self._program(*tensors_in(arguments)))
        return map_tensors(lambda _: next(results), self._results)

    def learn(self, function: Callable[[Nested], Nested], arguments: Nested, results: Nested) -> None:
        """Note that `function(arguments)` gave `results`, and record it once that has happened often enough."""
        self._calls += 1
        if self._calls != (1 if self._compiles else CALLS_BEFORE_RECORDING):
            return
        try:
            program = lower(graph := record(function, arguments))
            with below_autograd():
                _require_same_bits(program(*tensors_in(arguments)), tensors_in(results))
        except _Unrepeatable as reason:
            logger.debug("the step %s, so it is not replayed", reason)
            return
        self._results, self._program = map_tensors(_described, results), program
        if self._compiles:
            with attempt("compile", "the step"):
                self._program = _compiled(graph, tensors_in(arguments))


def _compiled(graph: fx.GraphModule, arguments: Sequence[Tensor]) -> Program:
    """The arithmetic between the programs joins them in one call."""
    program = native.compile(graph, per_task=0)
    if not program.is_worth_it_for(1):
        raise RuntimeError("too much of it is left to PyTorch")
    inexact = [number for number, each in enumerate(arguments) if each.is_floating_point()]
    with torch.no_grad():
        check_up_to_rounding(graph, arguments, inexact)(program(*arguments))
    return program


def record(function: Callable[[Nested], Nested], arguments: Nested) -> fx.GraphModule:
    """From the tensors in `arguments` to those of the result: PyTorch's operators, and each `call_whole`."""
    arguments = map_tensors(Tensor.detach, arguments)  # Keeps two apart that happen to be one tensor today.
    recorder = _Recorder(tensors_in(arguments))
    outer = _RECORDER.set(recorder)
    try:
        with recorder:
            results = function(arguments)
    finally:
        _RECORDER.reset(outer)
    return simplify(recorder.finish(tensors_in(results)))


class _Unrepeatable(Exception):
    pass


class _Recorder(OperatorMode):
    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self._graph, self._nodes = fx.Graph(), WeakIdKeyDictionary()
        self._constants: dict[str, Tensor] = {}
        self._targets: dict[Program, Program] = {}
        self._not_owned = set(map(_memory_of, arguments))
        for place, argument in enumerate(arguments):
            self._know(argument, self._graph.placeholder(f"argument_{place}"))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _UNREPEATABLE.isdisjoint(func.tags):
            raise _Unrepeatable(f"calls {func}")
        if schema_of(func).is_mutable:
            return self._write(func, args, kwargs)
        if func is torch.ops.aten.lift_fresh.default:
            constant(args[0])
        result = func(*args, **kwargs)
        self.add(func, args, kwargs, result)
        return result

    def _write(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        """Recorded as the operator that gives a new tensor. Other views of the old one can then no longer be read."""
        target, (name, overload) = args[0], func.__name__.split(".")
        pure = getattr(getattr(torch.ops.aten, name[:-1], None), overload, None) if name.endswith("_") else None
        if pure is None or not isinstance(target, Tensor) or _memory_of(target) in self._not_owned:
            raise _Unrepeatable(f"writes with {func}")
        func(*args, **kwargs)
        self.add(pure, args, kwargs, target)
        for view in [each for each in self._nodes if each is not target and _memory_of(each) == _memory_of(target)]:
            del self._nodes[view]
        return target

    def target_for(self, program: Program) -> Program:
        """A plain function, which a graph can name. `__wrapped__` is the program."""

        def run_program(*arguments: Tensor) -> Sequence[Tensor]:
            return program(*arguments)

        vars(run_program)["__wrapped__"] = program
        return self._targets.setdefault(program, run_program)

    def add(self, target: Any, args: Any, kwargs: Any, result: Any) -> None:
        args, kwargs = fx.node.map_aggregate((tuple(args), kwargs), self._node_of)
        self._know(result, self._graph.call_function(target, args, kwargs))

    def finish(self, results: Sequence[Tensor]) -> fx.GraphModule:
        self._graph.output(list(map(self._node_of, results)))
        return fx.GraphModule(self._constants, self._graph)

    def _know(self, value: Any, node: fx.Node) -> None:
        node.meta["val"] = map_tensors(_described, value)
        if isinstance(value, Tensor):
            self._nodes[value] = node
        elif isinstance(value, tuple | list):
            for place, item in enumerate(value):
                self._know(item, self._graph.call_function(operator.getitem, (node, place)))

    def _node_of(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value not in self._nodes:
            if value not in _CONSTANTS:
                raise _Unrepeatable("reads a tensor that is not among its arguments")
            self._constants[name := f"constant_{len(self._constants)}"] = value
            self._not_owned.add(_memory_of(value))
            self._know(value, self._graph.get_attr(name))
        return self._nodes[value]


def _described(tensor: Tensor) -> Tensor:
    """Its shape, strides and dtype, in no memory."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _memory_of(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())


def _require_same_bits(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
    if not all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(ours, theirs, strict=True)):
        raise _Unrepeatable("disagrees with its recording")
