"""Picks, for each function of a task, the fastest way to run it that gives the plain loop's answer."""

import functools
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from flatshot.core.torch_internals import quiet_fake_tensors
from flatshot.engine.autotuning.chooser import Chooser, digest
from flatshot.engine.autotuning.substitution import with_fastest_forms
from flatshot.engine.kernels import first_block
from flatshot.engine.native import program as native
from flatshot.engine.native.compiled import Compiled
from flatshot.engine.runtime.memory import return_freed_memory
from flatshot.engine.tracing import checking, fx, inductor
from flatshot.engine.tracing.fx import Program, looped, select
from flatshot.engine.tracing.rewriting import lower

logger = logging.getLogger("flatshot")
_MachineCode = TypeVar("_MachineCode", Compiled, native.Stages)


class Call(NamedTuple):
    name: Hashable
    function: Program
    """Of one task."""
    arguments: Sequence[Tensor]
    per_task: int
    """So many of the arguments lead with a dimension of tasks. The tasks share the rest."""


class Programs:
    """The traced derivatives of one objective, on one shape of task."""

    def __init__(self, compiled: bool, is_stock: bool, chooser: Chooser | None) -> None:
        self._compiled, self._is_stock, self._chooser = compiled, is_stock, chooser and chooser.afresh()
        self._single: dict[Hashable, torch.fx.GraphModule | None] = {}
        self._built: dict[Hashable, Program | None] = {}
        self._machine_code: dict[Hashable, Any] = {}

    @property
    def choices(self) -> dict[str, str]:
        return self._chooser.made if self._chooser else {}

    @property
    def all_traced(self) -> bool:
        return None not in self._built.values()

    @property
    def is_capturable(self) -> bool:
        """Custom operators, such as the GCN's, may read values on the host, which a CUDA graph cannot replay."""
        nodes = (node for module in self._single.values() if module for node in module.graph.nodes)
        others = {node.target for node in nodes if getattr(node.target, "namespace", "aten") not in ("aten", "prims")}
        return others <= set(first_block.OPERATORS.values())

    def find(self, call: Call) -> Program | None:
        """The program for as many tasks as the call has, or `None` if its function cannot be traced."""
        key = call.name, len(call.arguments[0]), call.per_task
        if key not in self._built:
            self._built[key] = self._build(call)
        return self._built[key]

    def in_stages(self, call: Call, late: int) -> native.Stages | None:
        """For a first result that does not depend on argument number `late`. Only machine code is split in this way."""
        return self._in_machine_code(call, functools.partial(native.compile_in_stages, late=late))

    def _graph(self, call: Call) -> torch.fx.GraphModule | None:
        if call.name not in self._single:
            self._single[call.name], first_task = None, select(call.arguments, call.per_task, 0)
            with attempt("trace", call.name):
                traced = fx.trace(call.function, first_task)
                if not self._is_stock:
                    checking.require_same_trace(traced, call.function, first_task)
                self._single[call.name] = traced
        return self._single[call.name]

    def _in_machine_code(self, call: Call, compile: Callable[..., _MachineCode]) -> _MachineCode | None:
        if not (self._compiled and call.arguments[0].is_cpu):
            return None
        if (key := (call.name, call.per_task)) not in self._machine_code:
            self._machine_code[key] = None
            if graph := self._graph(call):
                with attempt("compile", call.name):
                    program = compile(graph, call.per_task)
                    checking.require_same_compiled(program, graph, call.arguments, call.per_task)
                    self._machine_code[key] = program
                return_freed_memory()  # The check has run the trace, which takes several times as much.
        found: _MachineCode | None = self._machine_code[key]
        return found if found and found.is_worth_it_for(len(call.arguments[0])) else None

    def _build(self, call: Call) -> Program | None:
        name, _, arguments, per_task = call
        if program := self._in_machine_code(call, native.compile):
            return program
        if (graph := self._graph(call)) is None:
            return None
        if len(arguments[0]) > 1:
            with attempt("batch", name):
                batched = fx.batch(graph, arguments, per_task)
                checking.require_same_batched(lower(batched), batched, graph, arguments, per_task)
                return self._finish(name, batched, arguments)
        return looped(self._finish(name, graph, select(arguments, per_task, 0)), per_task)

    def _finish(self, name: Hashable, graph: torch.fx.GraphModule, arguments: Sequence[Tensor]) -> Program:
        fastest = graph if self._chooser is None else with_fastest_forms(graph, self._chooser)
        compiled = functools.cache(lambda: inductor.compile(fastest, arguments))
        require_right = checking.check_up_to_rounding(graph, arguments)
        if self._compiled and not arguments[0].is_cpu:
            with attempt("compile", name):
                require_right(compiled()(*arguments))
                return compiled()
        elif self._chooser is not None:
            work = f"{getattr(name, '__name__', name)} {digest(graph.code)} of {list(arguments[0].shape)} weights"
            candidates = {"traced": lower(graph), "with chosen kernels": lower(fastest)}
            candidates["compiled"] = lambda *tensors: compiled()(*tensors)
            return self._chooser.choose(work, candidates, arguments, require_right)
        return lower(graph)


@contextmanager
def attempt(action: str, name: Hashable) -> Iterator[None]:
    """Any failure only means a slower path, which raises again if the fault is real."""
    try:
        with quiet_fake_tensors():
            yield
    except torch.OutOfMemoryError:
        raise
    except Exception:
        logger.debug("could not %s %s, so it takes a slower path", action, name, exc_info=True)
