"""Times a function as training will run it."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flatshot.engine.runtime.cuda_graph import CudaGraph, has_graphs

_CALLS_IN_A_GRAPH = 4
_ROUNDS = 5


def name_of(device: torch.device) -> str:
    """What times depend on."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities().get("cpu_name", "CPU")) if device.type == "cpu" else device.type


def seconds_for(function: Callable[..., Any], arguments: Sequence[Tensor]) -> float:
    """The least of a few, for one call. On a GPU that is within a CUDA graph, where launching costs nothing."""
    device, run, calls = arguments[0].device, partial(function, *arguments), 1

    def repeat(_: object) -> None:
        for _ in range(_CALLS_IN_A_GRAPH):
            function(*arguments)

    if has_graphs(device):
        nothing = torch.zeros(1, device=device)
        run, calls = partial(CudaGraph(repeat, nothing), nothing), _CALLS_IN_A_GRAPH
    return min(times_of(run, device, rounds=_ROUNDS)) / calls


def times_of(run: Callable[[], object], device: torch.device, *, rounds: int = 1, seconds: float = 0.0) -> list[float]:
    """Of at least so many `rounds` and `seconds`, each until the device has finished.

    The call that traces is not timed, nor the one that captures a graph.
    """

    def timed() -> float:
        start = time.perf_counter()
        run()
        torch.zeros((), device=device).item()
        return time.perf_counter() - start

    for _ in range(1 + has_graphs(device)):
        timed()
    times: list[float] = []
    while len(times) < rounds or sum(times) < seconds:
        times.append(timed())
    return times
