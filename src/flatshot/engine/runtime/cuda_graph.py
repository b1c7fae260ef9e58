"""Replays a fixed sequence of GPU kernels with one launch.

CUDA is reached only through `torch.get_device_module`, so the tests' simulated device runs this code too.
"""

import gc
import threading
import warnings
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from flatshot.core.episodes import Nested, map_tensors, tensors_in
from flatshot.core.torch_internals import copy_all, release_pool_of_rejected_capture

Function = Callable[[Nested], Nested]
MOST_GRAPHS = 64
"""In a process. Each holds a copy of its inputs."""

# Graphs overwrite each other's memory, and a process can make only one capture at a time.
_ONE_AT_A_TIME = threading.RLock()


class CaptureError(RuntimeError):
    """The function ran, but CUDA could not record it."""


def has_graphs(device: torch.device) -> bool:
    return hasattr(torch.get_device_module(device.type), "CUDAGraph")


class CudaGraph:
    """`function` of nested tensors, captured at the shapes of `inputs`. It must not read any other changing tensor.

    The function first runs once in the ordinary way, since libraries set themselves up on first use and a capture does
    not allow that. What it gave then is `first_outputs`.
    """

    def __init__(self, function: Function, inputs: Nested) -> None:
        given = tensors_in(inputs)
        with torch.inference_mode(False):
            inputs = map_tensors(lambda tensor: tensor.detach().clone(), inputs)
        own = tensors_in(inputs)
        # One kernel copies a whole list, but only of one dtype and between equal strides.
        places = defaultdict(list)
        for place, (source, copy) in enumerate(zip(given, own, strict=True)):
            places[source.dtype, source.stride() == copy.stride()].append(place)
        self._inputs = [([own[place] for place in group], group) for group in places.values()]
        self.first_outputs = _copied(function(inputs))
        with _ONE_AT_A_TIME:
            self._pool = _Pool.of(own[0].device)
            self._graph, self._outputs = self._pool.capture(lambda: function(inputs))

    @torch.no_grad()
    def __call__(self, inputs: Nested) -> Nested:
        given = tensors_in(inputs)
        with _ONE_AT_A_TIME:
            self._pool.follow_last_replay()
            for copies, places in self._inputs:
                copy_all(copies, [given[place] for place in places])
            self._graph.replay()
            return _copied(self._outputs)


def _copied(outputs: Nested) -> Nested:
    return map_tensors(lambda tensor: tensor.detach().clone(), outputs)


class _Pool:
    """The memory that a device's graphs share. It lasts as long as they do: PyTorch cannot reopen a released pool."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._cuda = device, torch.get_device_module(device.type)
        self._handle, self._last_stream = self._cuda.graph_pool_handle(), self._cuda.current_stream(device)
        # Only captures run here, so cuBLAS's workspace for this stream is in the pool, and outlives every graph.
        self._stream = self._cuda.Stream(device)

    @classmethod
    def of(cls, device: torch.device) -> "_Pool":
        return _POOLS.get(device) or _POOLS.setdefault(device, cls(device))

    def follow_last_replay(self) -> None:
        if (stream := self._cuda.current_stream(self._device)) != self._last_stream:
            stream.wait_stream(self._last_stream)
            self._last_stream = stream

    def capture(self, compute: Callable[[], Nested]) -> tuple[Any, Nested]:
        self._cuda.synchronize(self._device)
        self._cuda.empty_cache()  # A capture cannot take cached memory back.
        graph = self._cuda.CUDAGraph()
        try:
            with _without_collection(), self._cuda.device(self._device), self._cuda.stream(self._stream):
                return graph, self._record(graph, compute)
        except BaseException as error:
            del _POOLS[self._device]  # PyTorch may refuse this pool from now on. Its graphs still replay.
            if isinstance(error, RuntimeError) and not isinstance(error, torch.OutOfMemoryError):
                raise CaptureError(str(error).partition("\n")[0]) from error
            raise

    def _record(self, graph: Any, compute: Callable[[], Nested]) -> Nested:
        graph.capture_begin(pool=self._handle, capture_error_mode="thread_local")
        try:
            outputs = compute()
        except BaseException:
            with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):  # The first error is the cause.
                self._end(graph)
            raise
        self._end(graph)
        return outputs

    def _end(self, graph: Any) -> None:
        """If CUDA has rejected the capture, PyTorch raises with its own bookkeeping half done. This finishes it."""
        try:
            graph.capture_end()
        except RuntimeError:
            _REJECTED.append(graph)
            release_pool_of_rejected_capture(self._cuda, self._device, self._handle)
            # The random generator refuses to draw until some capture has ended well.
            trivial = self._cuda.CUDAGraph()
            trivial.capture_begin(capture_error_mode="thread_local")
            torch.ones(1, device=self._device)
            trivial.capture_end()
            raise


_POOLS = weakref.WeakValueDictionary[torch.device, _Pool]()
_REJECTED: list[Any] = []
"""The allocator of pinned memory still points to these."""


@contextmanager
def _without_collection() -> Iterator[None]:
    """Destroying an unreachable graph would spoil the capture."""
    with ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


@dataclass(eq=False)
class _Slot:
    graph: CudaGraph | None = None
    calls_before_capture: int = 0
    evictions: int = 0
    has_failed: bool = False


class Graphs:
    """The graphs of one owner, which go when it does."""

    def __init__(self) -> None:
        self._slots: dict[Hashable, _Slot] = defaultdict(_Slot)

    def run(self, key: Hashable, function: Function, inputs: Nested) -> Nested:
        """`function(inputs)`, computed once. The first call for a `key` also captures it, and later ones replay."""
        slot = self._slots[key]
        if (graph := slot.graph) is not None:
            _note_use(slot)
            return graph(inputs)
        if slot.has_failed or slot.calls_before_capture:
            slot.calls_before_capture = max(0, slot.calls_before_capture - 1)
            return function(inputs)
        try:
            slot.graph = graph = CudaGraph(function, inputs)
        except CaptureError as error:
            slot.has_failed = True
            warnings.warn(f"running without a CUDA graph, which is slower: {error}", stacklevel=1)
            return function(inputs)
        _note_use(slot)
        outputs, graph.first_outputs = graph.first_outputs, None
        return outputs


_BY_LAST_USE = OrderedDict[weakref.ref[_Slot], None]()


def _note_use(slot: _Slot) -> None:
    with _ONE_AT_A_TIME:
        if (reference := weakref.ref(slot)) in _BY_LAST_USE:
            _BY_LAST_USE.move_to_end(reference)
            return
        _BY_LAST_USE[reference] = None
        for oldest in _slots_with_graphs()[:-MOST_GRAPHS]:
            # Or more jobs than there is room for, taking turns, would each be captured at every call.
            oldest.evictions += 1
            oldest.graph, oldest.calls_before_capture = None, 2**oldest.evictions
            del _BY_LAST_USE[weakref.ref(oldest)]


def _slots_with_graphs() -> list[_Slot]:
    """From the least recently used."""
    slots = {reference: reference() for reference in _BY_LAST_USE}
    for gone in [reference for reference, slot in slots.items() if slot is None]:
        del _BY_LAST_USE[gone]
    return [slot for slot in slots.values() if slot is not None]


def give_back_memory(device: torch.device) -> bool:
    """Drop every owner's graphs, and return the cached memory to the device. Says whether there was any graph."""
    if not has_graphs(device):
        return False
    with _ONE_AT_A_TIME:
        slots = _slots_with_graphs()
        for slot in slots:
            slot.graph = None
        _BY_LAST_USE.clear()
        gc.collect()
        torch.get_device_module(device.type).empty_cache()
    return bool(slots)
