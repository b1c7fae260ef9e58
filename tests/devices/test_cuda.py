"""What only a real GPU can show: that memory comes back, and that other threads do not spoil a capture."""

import gc
import threading

import pytest
import torch

from flatshot.engine.runtime.cuda_graph import CaptureError, CudaGraph, Graphs, give_back_memory

pytestmark = pytest.mark.usefixtures("no_graphs")
LARGE = 2**28
"""Bytes."""


def through_large(x):
    return x + torch.ones(LARGE // 4, device=x.device)[:1]


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@pytest.fixture
def one():
    return torch.ones(1, device="cuda")


def test_many_graphs_take_the_memory_of_one_and_give_it_back(one):
    before, graphs = reserved(), Graphs()
    assert [float(graphs.run(key % 4, through_large, one)) for key in range(8)] == [2] * 8
    assert LARGE <= reserved() - before < 1.5 * LARGE
    del graphs
    assert reserved() - before < LARGE / 2


def test_running_out_of_memory_frees_the_graphs_of_an_owner_that_lives(device, one):
    before, graphs = reserved(), Graphs()
    graphs.run("large", through_large, one)
    assert give_back_memory(device.place) and torch.cuda.memory_reserved() - before < LARGE / 2
    assert [float(graphs.run("large", through_large, one)) for _ in range(2)] == [2, 2]


@pytest.mark.parametrize("fault", ["a wait", "no memory"])
def test_a_failed_capture_gives_back_its_memory_and_its_stream(one, fault):
    def failing(x):
        y = through_large(x)
        if torch.cuda.is_current_stream_capturing():
            return y * float(y) if fault == "a wait" else x.new_empty(2**42)
        return y

    before, stream = reserved(), torch.cuda.current_stream()
    with pytest.raises(CaptureError if fault == "a wait" else torch.OutOfMemoryError):
        CudaGraph(failing, one)
    assert torch.cuda.current_stream() == stream and not torch.cuda.is_current_stream_capturing()
    assert reserved() - before < LARGE / 2
    assert 0 <= torch.rand(1, device="cuda") < 1 and CudaGraph(through_large, one)(one) == 2


def test_a_thread_may_pin_memory_during_a_capture(one):
    pinned = []

    def beside_a_loader(x):
        loader = threading.Thread(target=lambda: pinned.append(torch.ones(2**20 << len(pinned)).pin_memory()))
        loader.start()
        loader.join()
        return x + 1

    assert CudaGraph(beside_a_loader, one)(one) == 2 and len(pinned) == 2
