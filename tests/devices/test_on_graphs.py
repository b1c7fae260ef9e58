"""CUDA graphs: when they are captured, what they share, when they go, and what a capture refuses."""

import gc
import weakref
from collections import Counter

import pytest
import simulated_device
import torch
from under_test import IS_SIMULATED
from zoo import episodes_of, vectors

import flatshot as fs
from flatshot.engine import Batch
from flatshot.engine.runtime import cuda_graph
from flatshot.engine.runtime.cuda_graph import CudaGraph, Graphs
from flatshot.methods.adaptation import AfterAdapting

pytestmark = pytest.mark.usefixtures("no_graphs")


@pytest.fixture
def ones(device):
    return torch.ones(3, device=device.place)


@pytest.fixture
def captured(monkeypatch):
    """The graphs that are still alive."""
    alive, capture = weakref.WeakSet(), CudaGraph.__init__
    monkeypatch.setattr(CudaGraph, "__init__", lambda graph, *given: capture(graph, *given) or alive.add(graph))
    return alive


def twins(device, method="maml", **options):
    method = fs.method(method, inner_steps=2) if isinstance(method, str) else method
    return device.twins(fs.models.mlp(4, 3, width=4, depth=1), method, **options)


def assert_steps_agree(device, there, here, steps=3):
    for _ in range(steps):
        episodes = episodes_of(vectors, 2)
        device.assert_close(there.step(episodes), here.step(episodes))


def test_graphs_share_their_memory_and_replay_in_any_order(ones):
    twice, thrice = (CudaGraph(lambda x, factor=factor: {"y": (x + 1) * factor}, ones) for factor in (2, 3))
    results = [graph(ones * number)["y"] for number, graph in enumerate((thrice, twice, thrice, twice))]
    assert [result.tolist() for result in results] == [[3] * 3, [4] * 3, [9] * 3, [8] * 3]
    assert twice._pool is thrice._pool


def test_a_graph_replays_on_another_stream_and_after_its_neighbour_has_gone(device, ones):
    cuda, square = torch.get_device_module(device.place.type), ones[:, None] * ones
    neighbour, graph = (CudaGraph(lambda x: x @ x, square) for _ in range(2))
    del neighbour
    cuda.empty_cache()
    with cuda.stream(cuda.Stream()):
        assert graph(square).sum() == 27


@pytest.mark.parametrize("chunk", [None, 1])
def test_each_call_computes_a_job_once_and_only_one_that_recurs_is_captured(device, monkeypatch, captured, chunk):
    there, here = twins(device, chunk=chunk)
    here.engine, tasks, job = fs.Engine(chunk=chunk), Counter(), AfterAdapting.__call__

    def counted(own, batch, theta):
        tasks[theta.is_cpu] += len(batch)
        return job(own, batch, theta)

    monkeypatch.setattr(AfterAdapting, "__call__", counted)
    # The capture runs the job's Python, but none of its kernels.
    for on_cpu, on_device, graphs in ((2, 2, 0), (4, 6, 1), (6, 6, 1)):
        episodes = episodes_of(vectors, 2)
        device.assert_close(there(episodes), here(episodes))
        assert (tasks[True], tasks[False], len(captured)) == (on_cpu, on_device, graphs)


def test_graphs_go_with_their_engine(device, captured):
    there, here = twins(device)
    assert_steps_agree(device, there, here)
    assert len(captured) == 1
    there.engine = fs.Engine()
    gc.collect()
    assert not captured
    assert_steps_agree(device, there, here)


def test_the_least_recently_used_graph_goes_and_is_slower_to_come_back(ones, monkeypatch, captured):
    monkeypatch.setattr(cuda_graph, "MOST_GRAPHS", 2)
    graphs, ran = Graphs(), []
    for key in "abacabbbb":
        ran.append("")
        assert graphs.run(key, lambda x, key=key: ran.append(ran.pop() + key) or x + 1, ones).sum() == 6
    assert ran == ["aa", "bb", "", "cc", "", "b", "b", "bb", ""] and len(captured) == 2


def test_evaluation_takes_the_memory_of_trainings_graph(device, monkeypatch, captured):
    there, here = twins(device)
    assert_steps_agree(device, there, here)
    value, sizes = Batch.value, []

    def needing_all_memory(batch, *arguments):
        if captured and not batch.keys.is_cpu:
            raise torch.OutOfMemoryError
        sizes.append(len(batch))
        return value(batch, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Batch, "value", needing_all_memory)
        episodes = episodes_of(vectors, 2)
        device.assert_close(there(episodes), here(episodes))
    assert sizes == [2, 2]
    assert_steps_agree(device, there, here)
    assert len(captured) == 1


def planted(fault):
    """MAML, with `fault` done to each inner gradient."""

    class Faulty(fs.methods.Direction):
        def follow(self, gradient_at, weights, is_bias):
            return fault(gradient_at(weights))

    return fs.method("maml", inner_steps=2, inner=Faulty())


@pytest.fixture
def plant(monkeypatch):
    monkeypatch.setattr(fs.methods.Direction, "kinds", dict(fs.methods.Direction.kinds))
    return planted


WAITS = {
    "a value": lambda gradient: gradient / (1 + float(gradient.detach().norm())),
    "a copy to the host": lambda gradient: gradient.cpu().to(gradient.device),
    "a copy from the host": lambda gradient: gradient * torch.ones(1).to(gradient),
    "a mask": lambda gradient: gradient + gradient[gradient > 0].mean(),
}


@pytest.mark.parametrize("fault", WAITS)
def test_a_planted_wait_fails_the_suite(device, plant, fault):
    with pytest.raises(UserWarning, match="running without a CUDA graph"):
        assert_steps_agree(device, *twins(device, plant(WAITS[fault])))


def test_a_planted_mix_of_devices_fails_the_suite(device, plant):
    with pytest.raises(RuntimeError, match="same device"):
        assert_steps_agree(device, *twins(device, plant(lambda gradient: gradient * torch.ones(gradient.shape[1]))))


def test_a_planted_stale_value_fails_the_suite(device, plant):
    scales = [1.0]
    learners = twins(device, plant(lambda gradient: gradient * scales[0]))
    assert_steps_agree(device, *learners)
    scales[0] = 2.0
    with pytest.raises(AssertionError, match="not close"):
        assert_steps_agree(device, *learners)


def test_a_failed_capture_warns_once_and_harms_nothing(device, plant, ones, replays):
    cuda = torch.get_device_module(device.place.type)
    stream, earlier = cuda.current_stream(), CudaGraph(lambda x: x + 1, ones)
    with pytest.warns(UserWarning, match="running without a CUDA graph") as warned:
        assert_steps_agree(device, *twins(device, plant(WAITS["a value"])), steps=4)
    assert sum("CUDA graph" in str(each.message) for each in warned) == 1 and not replays
    assert cuda.current_stream() == stream and gc.isenabled()
    assert 0 <= torch.rand(1, device=device.place) < 1
    cuda.empty_cache()
    assert earlier(ones).sum() == 6 and CudaGraph(lambda x: x + 2, ones)(ones).sum() == 9
    if IS_SIMULATED:
        del earlier
        gc.collect()
        assert not any(simulated_device.backend.pool_users.values())
