"""The contenders of the speed benchmark all compute the same thing."""

import dataclasses
import importlib
from pathlib import Path

import numpy as np
import pytest
import torch

from flatshot.engine.keys import signature


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.setenv("JAX_ENABLE_X64", "1")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("contenders"), importlib.import_module("workloads")


@pytest.mark.parametrize(("name", "matching"), [("conv", False), ("conv", True), ("table", True), ("features", False)])
@pytest.mark.parametrize(
    ("peer", "package"), [("higher", "higher"), ("torchopt", "torchopt"), ("torch.func", "torch"), ("jax", "jax")]
)
def test_a_peer_gets_flatshots_outer_direction(peer, package, name, matching, benchmarks):
    pytest.importorskip(package)
    contenders, workloads = benchmarks
    tiny = workloads.conv4_workload("tiny", 2, 16, ways=3, shots=1, queries=2, tasks=2, width=3)
    work = dataclasses.replace(workloads.WORKLOADS.get(name, tiny), tasks=2, inner_steps=1)
    model, episodes = work.model().double(), work.episodes().to(dtype=torch.float64)
    ours = contenders.flatshot(model, episodes, work, matching, engine=contenders.fs.Engine("plain"))()
    for expected, actual in zip(ours, contenders.PEERS[peer](model, episodes, work, matching)(), strict=True):
        np.testing.assert_allclose(np.asarray(actual), expected, atol=1e-8)


@pytest.mark.parametrize("name", ["sinusoid", "table", "features"])
def test_fit_is_timed_on_episodes_of_the_peers_shapes(name, benchmarks):
    work = benchmarks[1].WORKLOADS[name]
    assert signature(work.source().sample(work.tasks).parts) == signature(work.episodes().parts)
