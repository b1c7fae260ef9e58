"""Runs a job over a meta-batch: shared among ranks, in chunks, on threads, or as a CUDA graph."""

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from flatshot.core import ranks
from flatshot.core.episodes import Nested, tensors_in
from flatshot.engine.batch import Batch, Inputs
from flatshot.engine.keys import signature
from flatshot.engine.network import Network
from flatshot.engine.runtime.cuda_graph import CudaGraph
from flatshot.engine.runtime.precision import arithmetic
from flatshot.engine.runtime.threads import side_by_side
from flatshot.engine.tracing.programs import Programs
from flatshot.engine.tracing.survey import Request, Survey, Traced, Traces
from flatshot.engine.weights import Partition

Job = Callable[..., Sequence[Tensor]]
"""`(batch, *tensors)` to tensors. Equal jobs compute the same thing."""


@dataclass
class Runner:
    """What outlives a step: the traced programs, if any, and how each job was found to run best."""

    traces: Traces | None
    requests: dict[Hashable, list[Request]] = field(default_factory=dict)
    """What each job asked for when it last ran."""
    is_pure: dict[Hashable, bool] = field(default_factory=dict)
    """Whether a job runs on traced programs alone, and so touches no module and waits for no value."""
    graphs: dict[Hashable, CudaGraph | None] = field(default_factory=dict)
    largest_chunk: int | None = None
    """Set once the device has run out of memory."""


@dataclass(frozen=True)
class Workload:
    network: Network
    partition: Partition
    inputs: Inputs
    chunk: int
    runner: Runner
    survey: Survey
    precision: str
    share: slice | None = None
    """This rank's tasks, if other ranks compute the rest."""

    def sum(self, job: Job, *tensors: Tensor) -> list[Tensor]:
        """The sum over all tasks, for a job that returns sums over its own."""
        if self.share is None:
            return [functools.reduce(torch.add, column) for column in zip(*self._by_chunk(job, *tensors), strict=True)]
        sums = self._own_part(self.share).sum(job, *tensors)
        return ranks.total(sums if self.share.stop > self.share.start else list(map(torch.zeros_like, sums)))

    def rows(self, job: Job, *tensors: Tensor) -> list[Tensor]:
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

    def _by_chunk(self, job: Job, *tensors: Tensor) -> list[Sequence[Tensor]]:
        """The results of `job` on each chunk of tasks, in order."""
        while True:
            chunk = min(self.chunk, self.runner.largest_chunk or self.chunk)
            try:
                with (
                    torch.autograd.set_multithreading_enabled(False),
                    arithmetic(self.precision, self.inputs.keys.device),
                ):
                    return replace(self, chunk=chunk)._map(job, tensors)
            except torch.OutOfMemoryError:
                if chunk == 1:
                    raise
                self.runner.largest_chunk = chunk // 2
                self.runner.graphs.clear()

    def _map(self, job: Job, tensors: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        runner, batches = self.runner, self._batches(self.inputs, self.survey.find)
        call = job, len(self.inputs.keys), self.chunk, signature(tensors)
        if runner.traces is not None and self._is_pure(call, job, tensors):
            if self.inputs.keys.is_cpu:
                return side_by_side(lambda batch: job(batch, *tensors), batches)
            arguments = self.inputs, tensors, {request: self.survey.find(request) for request in runner.requests[call]}
            if self.inputs.keys.is_cuda and (graph := self._graph((call, *self._programs(call)), job, arguments)):
                results: list[Sequence[Tensor]] = graph(arguments)
                return results
        return [job(batch, *tensors) for batch in batches]

    def _programs(self, call: Hashable) -> list[Programs | None]:
        return [traced and traced.programs for traced in map(self.survey.find, self.runner.requests.get(call, ()))]

    def _is_pure(self, call: Hashable, job: Job, tensors: Sequence[Tensor]) -> bool:
        """Tracing is not safe beside other threads or inside a capture, so a rehearsal gets it done."""
        if None in (programs := self._programs(call)):
            return False
        if (call, *programs) not in self.runner.is_pure:
            asked: dict[Request, Traced | None] = {}
            batches = self._batches(self.inputs, lambda request: asked.setdefault(request, self.survey.find(request)))
            for batch in {len(batch): batch for batch in batches}.values():
                job(batch, *tensors)
            self.runner.requests[call] = list(asked)
            programs = self._programs(call)
            self.runner.is_pure[call, *programs] = all(each and each.all_traced for each in programs)
        return self.runner.is_pure[call, *programs]

    def _batches(self, inputs: Inputs, find: Callable[[Request], Traced | None]) -> list[Batch]:
        starts = range(0, len(inputs.keys), self.chunk)
        chunks = [inputs.take(slice(start, start + self.chunk)) for start in starts] if len(starts) > 1 else [inputs]
        return [Batch(self.network, self.partition, find, chunk) for chunk in chunks]

    def _graph(self, key: Hashable, job: Job, arguments: Nested) -> CudaGraph | None:
        def run(copies: Nested) -> list[Sequence[Tensor]]:
            inputs, tensors, found = copies
            return [job(batch, *tensors) for batch in self._batches(inputs, found.__getitem__)]

        if key not in self.runner.graphs:
            is_capturable = all(traced.programs.is_capturable for traced in arguments[2].values())
            is_capturable &= all(tensor.is_cuda for tensor in tensors_in(arguments))
            try:
                self.runner.graphs[key] = CudaGraph(run, arguments) if is_capturable else None
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                warnings.warn(f"running without a CUDA graph, which is slower: {error}", stacklevel=2)
                self.runner.graphs[key] = None
        return self.runner.graphs[key]
