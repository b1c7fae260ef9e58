"""The plain loops that `benchmarks/methods.py` times the methods against."""

import dataclasses
import importlib
from pathlib import Path

import pytest
import torch
from zoo import assert_close

import flatshot as fs


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("methods")


def test_only_the_graph_methods_have_no_loop(benchmark):
    skipped = [name for name, preset in fs.methods.METHODS.items() if benchmark.reason_to_skip(preset.method)]
    assert skipped == importlib.import_module("graphs").METHODS == ["g-meta", "amm-gnn"]
    assert "asam" in benchmark.reason_to_skip(fs.method("maml", inner="asam"))


@pytest.mark.parametrize("name", ["r2d2", "meta-curvature", "alfa", "metal"])
def test_a_loop_gives_flatshots_gradient(name, benchmark):
    method = fs.method(name, inner_steps=0 if name == "r2d2" else 2)
    model = fs.models.conv4(1, 28, 5, width=4).double()
    learner = fs.Learner(model, method, norm="transductive", engine=fs.Engine("plain"))
    for tensor in learner.meta_model.parts.parameters():
        tensor.data += 0.1 * torch.randn_like(tensor)
    episodes = dataclasses.replace(benchmark.WORK, tasks=1, queries=5).episodes().to("cpu", torch.float64)
    expected = benchmark.plain_step(learner, episodes)
    learner.backward(episodes)
    tensors = *model.parameters(), *learner.meta_model.parts.parameters()
    assert_close([torch.zeros_like(each) if each.grad is None else each.grad for each in tensors], expected)
