"""These tests run on a GPU if there is one. Otherwise test_simulated.py runs them in a process of their own."""

import warnings

import pytest
import simulated_device
import torch
from under_test import IS_SIMULATED, Device

from flatshot.core import devices
from flatshot.engine.runtime.cuda_graph import CudaGraph, give_back_memory

if IS_SIMULATED:
    simulated_device.install()
if IS_SIMULATED or torch.cuda.is_available():
    collect_ignore = ["test_simulated.py", *["test_cuda.py"] * IS_SIMULATED]
else:
    collect_ignore_glob = ["test_on_*.py", "test_cuda.py"]


@pytest.fixture
def device(request, monkeypatch, tmp_path):
    """With the parameter "float32" it is like Apple's, which has neither float64 nor graphs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLATSHOT_CACHE", str(tmp_path / "cache"))
    place = torch.device("sim" if IS_SIMULATED else "cuda", 0)
    dtype = getattr(torch, getattr(request, "param", "float64"))
    if dtype == torch.float32:
        monkeypatch.setattr(simulated_device.backend, "has_float64", False)
        monkeypatch.delattr(simulated_device.Backend, "CUDAGraph")
        monkeypatch.setattr(devices, "WITHOUT_FLOAT64", {"sim"})
    warnings.filterwarnings("error", "running without a CUDA graph")
    return Device(place, dtype)


@pytest.fixture
def no_graphs(device):
    """Of earlier tests."""
    give_back_memory(device.place)


@pytest.fixture
def replays(monkeypatch):
    """A list that grows with each replay of a graph."""
    replayed, replay = [], CudaGraph.__call__
    monkeypatch.setattr(CudaGraph, "__call__", lambda graph, inputs: replayed.append(1) or replay(graph, inputs))
    return replayed
