"""Times a function as training will run it."""

import itertools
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
    return f"{torch.backends.cpu.get_cpu_capability()} CPU" if device.type == "cpu" else device.type


def seconds_for(function: Callable[..., Any], arguments: Sequence[Tensor]) -> float:
    """The least of a few, for one call. On a GPU that is within a CUDA graph, where launching costs nothing."""
    device, run, calls = arguments[0].device, partial(function, *arguments), 1

    def repeat(_: object) -> None:
        for _ in range(_CALLS_IN_A_GRAPH):
            function(*arguments)

    if has_graphs(device):
        nothing = torch.zeros(1, device=device)
        run, calls = partial(CudaGraph(repeat, nothing), nothing), _CALLS_IN_A_GRAPH
    return min(times_of(run, device, _ROUNDS)) / calls


def times_of(run: Callable[[], object], device: torch.device, rounds: int) -> list[float]:
    """Until the device has finished, after one call that is not timed."""
    ends = []
    for _ in range(rounds + 1):
        run()
        torch.zeros((), device=device).item()
        ends.append(time.perf_counter())
    return [later - earlier for earlier, later in itertools.pairwise(ends)]
