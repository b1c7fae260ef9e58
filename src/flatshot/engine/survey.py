"""Runs the user's Python once a call, on one task, and finds the traces that still compute what it does."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks

from flatshot.core.episodes import tensors_in
from flatshot.core.errors import FlatshotError
from flatshot.engine.audit import CHECKPOINTING
from flatshot.engine.autotuning.chooser import Chooser
from flatshot.engine.derivatives import differentiate
from flatshot.engine.graph_nodes import nodes_behind, stray_leaf, users_function
from flatshot.engine.keys import Key
from flatshot.engine.network import Network, Probe, TaskFunction
from flatshot.engine.programs import Programs, logger
from flatshot.engine.randomness import keyed_generator
from flatshot.engine.runtime.switches import unfused_attention
from flatshot.engine.tracing.tape import BackwardRecorder, Recorder, Tape


class Request(NamedTuple):
    objective: TaskFunction
    differentiated: bool


class Traced(NamedTuple):
    programs: Programs
    tape: Tape | None = None
    """`None` for a stock module, which needs none."""
    varying: tuple[int, ...] = ()
    """The places of the tape's numbers that are inputs of the programs."""
    tensors: Sequence[Tensor] = ()
    """The programs' last arguments: the tape's outside tensors, and then those numbers."""

    def replay(self, objective: TaskFunction, probe: Probe, tensors: Sequence[Tensor]) -> Tensor:
        """Run the Python again, with other `tensors` in place of these, so that it can be traced."""
        if self.tape is None:
            return objective(probe.task())
        outside = len(self.tape.outside)
        numbers = dict(zip(self.varying, tensors[outside:], strict=True))
        with Recorder(tensors_in(probe.inputs), tensors[:outside], numbers) as recorder:
            measured = objective(probe.task())
        self.tape.require_repeated(recorder.tape)
        return measured


@dataclass
class Backoff:
    """Tracing takes seconds, so the more has been traced, the more often something new must recur to earn it."""

    at_first_sight: int
    _earned: set[int] = field(default_factory=set)
    _sightings: Counter[int] = field(default_factory=Counter)

    def allows(self, key: Hashable) -> bool:
        if (number := hash(key)) not in self._earned:
            self._sightings[number] += 1
            if self._sightings[number] >= 2 ** (len(self._earned) + 1 - self.at_first_sight):
                self._earned.add(number)
        return number in self._earned


@dataclass
class Variants:
    """What one request has been traced as. A number that is seen to change becomes an input."""

    backoff: Backoff = field(default_factory=lambda: Backoff(at_first_sight=2))
    fixed: dict[Key, list[float | None]] = field(default_factory=dict)
    """For the calls of each tape that was traced, its numbers, with `None` for those that have changed."""


@dataclass
class Traces:
    """The programs of one module on one shape of task. Learners whose keys are equal share them."""

    key: Key
    compiled: bool
    chooser: Chooser | None = None
    _variants: dict[Request, Variants] = field(default_factory=dict)
    _programs: dict[Hashable, Programs] = field(default_factory=dict)

    @property
    def choices(self) -> dict[str, str]:
        return {question: name for each in self._programs.values() for question, name in each.choices.items()}

    def find(self, request: Request, tape: Tape | None, like: Tensor) -> Traced | None:
        """`None` if it is not to be traced, or not yet. A stock module has no `tape`."""
        if tape is None:
            return Traced(self._programs_for(request, None))
        if tape.is_opaque:
            logger.debug("%s reads values in Python, so it runs task by task", request.objective)
            return None
        variants, calls = self._variants.setdefault(request, Variants()), tape.key()
        earlier = variants.fixed.get(calls, tape.numbers)
        fixed = [now if now == before else None for now, before in zip(tape.numbers, earlier, strict=True)]
        if not variants.backoff.allows(key := Key(calls, *fixed)):
            return None
        variants.fixed[calls] = fixed
        varying = tuple(place for place, number in enumerate(fixed) if number is None)
        tensors = [*tape.outside, *(like.new_full((), tape.numbers[place]) for place in varying)]
        return Traced(self._programs_for(request, key), tape, varying, tensors)

    def _programs_for(self, request: Request, variant: Key | None) -> Programs:
        if (request, variant) not in self._programs:
            self._programs[request, variant] = _shared_programs(self.key, request, variant, self.compiled, self.chooser)
        return self._programs[request, variant]


@functools.lru_cache(maxsize=256)
def _shared_programs(
    key: Key, request: Request, variant: Key | None, compiled: bool, chooser: Chooser | None
) -> Programs:
    return Programs(compiled, variant is None, chooser)


class Survey:
    """What the module and its loss do in this call. With no `traces` they run as Python, task by task."""

    def __init__(
        self, network: Network, probe_of: Callable[[Network], Probe], traces: Traces | None, *, trains: bool
    ) -> None:
        self.network, self.traces, self._probe_of, self._trains = network, traces, probe_of, trains
        self.found: dict[Request, Traced | None] = {}
        self._tapes: dict[Request, Tape] = {}

    @functools.cached_property
    def probe(self) -> Probe:
        return self._probe_of(self.network)

    @property
    def _like(self) -> Tensor:
        """Has the weights' device and dtype."""
        return next(tensor for tensor in self.network.tensors.values() if tensor.requires_grad)

    def find(self, request: Request) -> Traced | None:
        if request not in self.found:
            tape = None if self.network.is_stock else self.tape(request)
            self.found[request] = None if self.traces is None else self.traces.find(request, tape, self._like)
        return self.found[request]

    def having(self, found: Mapping[Request, Traced | None]) -> "Survey":
        twin = copy.copy(self)
        twin.found = dict(found)
        return twin

    def tape(self, request: Request) -> Tape:
        if request not in self._tapes:
            self._tapes[request] = self._record(request)
        return self._tapes[request]

    def _record(self, request: Request) -> Tape:
        probe = replace(self.probe, network=self.network.but(keys_each_draw=False))
        recorder = Recorder(tensors_in(probe.inputs))
        with torch.set_grad_enabled(request.differentiated), keyed_generator(0, probe.key.device):
            with disable_saved_tensors_hooks(CHECKPOINTING), unfused_attention, recorder:
                measured = request.objective(probe.task())
            nodes = list(nodes_behind([measured]))
            if self._trains and (stray := stray_leaf(nodes, recorder.given_or_made())) is not None:
                raise FlatshotError(
                    f"the model or the loss reads a trainable tensor of shape {list(stray.shape)} that would get no "
                    "gradient; make it a parameter of the model and read it from there, or freeze it with "
                    "requires_grad_(False)"
                )
            if functions := [function for node in nodes if (function := users_function(node))]:
                recorder.tape.backward += functions
                _record_backward(recorder.tape, measured, probe.weights)
        return recorder.tape


def _record_backward(tape: Tape, measured: Tensor, weights: Sequence[Tensor]) -> None:
    with BackwardRecorder(tape):
        gradients = differentiate(measured.sum(), weights, create_graph=True)
        with suppress(RuntimeError):  # A first-order method needs no second derivative, and the audit tells the others.
            differentiate(torch.stack([gradient.sum() for gradient in gradients]).sum(), weights)
