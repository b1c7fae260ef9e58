"""Runs a job over a meta-batch: shared among ranks, in chunks, on threads, replayed, or as a CUDA graph."""

import functools
import traceback
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from flatshot.core import ranks
from flatshot.core.episodes import Episodes, Nested, tensors_in
from flatshot.engine.batch import Batch, Inputs
from flatshot.engine.keys import Key, signature
from flatshot.engine.network import Network
from flatshot.engine.replay import Replay
from flatshot.engine.runtime.cuda_graph import Graphs, give_back_memory, has_graphs
from flatshot.engine.runtime.precision import arithmetic, is_exact_on_cpu
from flatshot.engine.runtime.threads import share_of_cores, side_by_side
from flatshot.engine.survey import Request, Survey, Traced, Traces
from flatshot.engine.weights import Partition

Job = Callable[..., Sequence[Tensor]]
"""`(batch, *tensors)` to tensors. Equal jobs compute the same thing."""
Found = dict[Request, Traced | None]


class Routine(Hashable, Protocol):
    """Runs jobs on a workload, and goes on from their results. Equal routines compute the same thing."""

    @property
    def is_repeatable(self) -> bool:
        """Whether its calls follow from its own fields and its arguments' shapes. The user's Python may read more."""

    def __call__(self, workload: "Workload", /, *tensors: Any) -> Nested: ...


@dataclass
class Runner:
    """What outlives a step: the traced programs, if any, and how each job was found to run best."""

    traces: Traces | None
    requests: dict[Hashable, list[Request]] = field(default_factory=dict)
    """What each job asked for when it last ran."""
    is_pure: dict[Hashable, bool] = field(default_factory=dict)
    """Whether a job runs on traced programs alone, and so touches no module and waits for no value."""
    is_capturable: dict[Hashable, bool] = field(default_factory=dict)
    graphs: Graphs = field(default_factory=Graphs)
    replays: dict[Hashable, Replay] = field(default_factory=dict)
    largest_chunk: int | None = None
    """Set once the device has run out of memory."""


@dataclass
class Workload:
    partition: Partition
    inputs: Inputs
    chunk: int
    runner: Runner
    survey: Survey
    precision: str
    share: slice | None = None
    """This rank's tasks, if other ranks compute the rest."""
    is_small: bool = False
    """Whether it is one chunk on a CPU, and so small that Python takes much of its time."""
    task_bytes: float = 0
    """Of one task's activations and weights."""
    replay: Replay | None = field(default=None, init=False)
    """Set by `run`, if that did nothing but replay."""

    @property
    def network(self) -> Network:
        return self.survey.network

    def run(self, routine: Routine, *tensors: Tensor | None) -> Nested:
        """`routine(self, *tensors)`. A small one that recurs is replayed, without running its Python."""
        runner, is_stock, device = self.runner, self.network.is_stock, self.inputs.keys.device
        if not (self.is_small and routine.is_repeatable) or runner.traces is None:
            with arithmetic(self.precision, device):
                return routine(self, *tensors)
        needs_nothing = is_stock and is_exact_on_cpu()
        with nullcontext() if needs_nothing else arithmetic(self.precision, device):
            call = Key(routine, len(self.inputs.keys), signature(tensors), torch.get_num_threads())
            found = {request: self.survey.find(request) for request in runner.requests.get(call, ())}
            if (replay := runner.replays.get(_variant(call, found))) and replay.is_ready:
                self.replay = replay if needs_nothing else None
                return replay((self.inputs, tensors, [*found.values()]))

            def on(given: Nested) -> Nested:
                survey = self.survey.having(dict(zip(found, given[2], strict=True)))
                return routine(replace(self, inputs=given[0], survey=survey), *given[1])

            results = routine(self, *tensors)
            if not is_stock:  # A stock module's programs are the same at every call.
                found = dict(self.survey.found)
                runner.requests[call] = list(found)
            if not _is_pure(self.survey.found):
                return results
            replay = runner.replays.setdefault(_variant(call, found), Replay(compiles=runner.traces.compiled))
            replay.learn(on, arguments := (self.inputs, tensors, [*found.values()]), results)
            return replay(arguments) if replay.is_ready else results

    def run_again(self, episodes: Episodes, keys: Tensor, *tensors: Tensor) -> Nested:
        """The `replay` on others of the same shapes, for a caller who knows that nothing else has changed."""
        assert self.replay is not None
        *per_task, context = episodes.parts
        return self.replay((per_task, keys, self.inputs.constants, context, tensors))

    def sum(self, job: Job, *tensors: Tensor | None) -> list[Tensor]:
        """The sum over all tasks, for a job that returns sums over its own."""
        if self.share is None:
            return [functools.reduce(torch.add, column) for column in zip(*self._by_chunk(job, *tensors), strict=True)]
        sums = self._own_part(self.share).sum(job, *tensors)
        return ranks.total(sums if self.share.stop > self.share.start else list(map(torch.zeros_like, sums)))

    def rows(self, job: Job, *tensors: Tensor | None) -> list[Tensor]:
        """A row for each task, for a job that returns the rows of its own."""
        if self.share is None:
            return [torch.cat(column) for column in zip(*self._by_chunk(job, *tensors), strict=True)]
        own = self._own_part(self.share).rows(job, *tensors)
        everyones = [rows.new_zeros(len(self.inputs.keys), *rows.shape[1:]) for rows in own]
        for rows, whole in zip(own, everyones, strict=True):
            whole[self.share] = rows[: self.share.stop - self.share.start]
        return ranks.total(everyones)

    def _own_part(self, share: slice) -> "Workload":
        """A rank with no task computes one all the same, to learn the shapes of the results."""
        return replace(self, inputs=self.inputs.take(slice(share.start, max(share.stop, share.start + 1))), share=None)

    def _by_chunk(self, job: Job, *tensors: Tensor | None) -> list[Sequence[Tensor]]:
        """The results of `job` on each chunk of tasks, in order."""
        device = self.inputs.keys.device
        while True:
            chunk = min(self.chunk, self.runner.largest_chunk or self.chunk)
            try:
                with torch.autograd.set_multithreading_enabled(False), arithmetic(self.precision, device):
                    return (self if chunk == self.chunk else replace(self, chunk=chunk))._map(job, tensors)
            except torch.OutOfMemoryError as error:
                traceback.clear_frames(error.__traceback__)  # They hold the failed attempt's tensors.
                if not give_back_memory(device):
                    if chunk == 1:
                        raise
                    self.runner.largest_chunk = chunk // 2

    def _map(self, job: Job, tensors: Sequence[Tensor | None]) -> list[Sequence[Tensor]]:
        runner = self.runner
        if runner.traces is None:
            return self._in_turn(job, (self.inputs, tensors), self.survey.find)
        call = Key(job, len(self.inputs.keys), self.chunk, signature(tensors))
        found = {request: self.survey.find(request) for request in runner.requests.get(call, ())}
        variant = _variant(call, found)
        if (is_pure := None not in found.values() and runner.is_pure.get(variant)) is None:
            return self._first_time(call, job, tensors)
        if is_pure and self.inputs.keys.is_cpu:
            return side_by_side(lambda batch: job(batch, *tensors), self._batches(self.inputs, self.survey.find))
        arguments = self.inputs, tensors, [*found.values()]
        if is_pure and self._is_capturable(variant, arguments):

            def run(given: Nested) -> list[Sequence[Tensor]]:
                return self._in_turn(job, given, dict(zip(found, given[2], strict=True)).__getitem__)

            results: list[Sequence[Tensor]] = runner.graphs.run(variant, run, arguments)
            return results
        return self._in_turn(job, arguments, self.survey.find)

    def _first_time(self, call: Key, job: Job, tensors: Sequence[Tensor | None]) -> list[Sequence[Tensor]]:
        """Tracing is not safe beside other threads or inside a capture, so a chunk of each size first runs alone."""
        found: Found = {}
        batches = self._batches(self.inputs, lambda request: found.setdefault(request, self.survey.find(request)))
        side_by_side_later = len(batches) if self.inputs.keys.is_cpu else 1
        # Rounding depends on the number of threads, and a resumed run must repeat this call exactly.
        with share_of_cores(side_by_side_later) as is_share:
            done = {batch: job(batch, *tensors) for batch in {len(batch): batch for batch in batches}.values()}
        is_pure = _is_pure(found)
        self.runner.requests[call], self.runner.is_pure[_variant(call, found)] = list(found), is_pure
        if is_share and not is_pure:
            done.clear()

        def result(batch: Batch) -> Sequence[Tensor]:
            return done[batch] if batch in done else job(batch, *tensors)

        return side_by_side(result, batches) if is_share and is_pure else list(map(result, batches))

    def _is_capturable(self, variant: Hashable, arguments: Nested) -> bool:
        if (verdict := self.runner.is_capturable.get(variant)) is None:
            device = self.inputs.keys.device
            verdict = self.runner.is_capturable[variant] = (
                has_graphs(device)
                and all(traced.programs.is_capturable for traced in arguments[2])
                and all(each.device == device and each.layout == torch.strided for each in tensors_in(arguments))
            )
        return verdict

    def _in_turn(self, job: Job, arguments: Nested, find: Callable[[Request], Traced | None]) -> list[Sequence[Tensor]]:
        inputs, tensors, *_ = arguments
        return [job(batch, *tensors) for batch in self._batches(inputs, find)]

    def _batches(self, inputs: Inputs, find: Callable[[Request], Traced | None]) -> list[Batch]:
        starts = range(0, len(inputs.keys), self.chunk)
        chunks = [inputs.take(slice(start, start + self.chunk)) for start in starts] if len(starts) > 1 else [inputs]
        return [Batch(self.network, self.partition, find, chunk) for chunk in chunks]


def _is_pure(found: Found) -> bool:
    return all(traced and traced.programs.all_traced for traced in found.values())


def _variant(call: Key, found: Found) -> Key:
    """A call, on the programs that its module's Python calls for at present."""
    return Key(call, *(traced and traced.programs for traced in found.values()))
