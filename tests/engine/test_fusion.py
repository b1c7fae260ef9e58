"""Fused blocks equal the plain ones, however the model calls their functions and whatever else it reads."""

import copy
import logging
import pickle
from collections import Counter
from dataclasses import replace
from functools import reduce

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from zoo import WAYS, Cube, assert_close, episodes_of, gradient_of

import flatshot as fs
from flatshot.engine.kernels import first_block, fusion
from flatshot.engine.kernels.deferring import Deferred
from flatshot.engine.kernels.norms import NORMS, Statistics
from flatshot.engine.kernels.stand_ins import StandIns
from flatshot.engine.tracing import fx

aten = torch.ops.aten
ONE_STEP = fs.method("maml", inner_steps=1, inner_lr=0.1)


def images(*leading):
    return torch.randn(*leading, 1, 9, 8, dtype=torch.float64)


def with_unusual_norms(model):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.running_mean.normal_(std=0.2), norm.running_var.uniform_(0.5, 1.5)
            if norm.affine:
                norm.weight.data[::2], norm.bias.data[:] = -0.7, 0.3
    return model.double()


class Handwritten(nn.Module):
    """Its blocks have small patches, few weights and many weights, which are each fused in their own way."""

    def __init__(self, block):
        super().__init__()
        shapes = (1, 5, 2, 1), (5, 4, 3, "same"), (4, 4, 3, 1)
        self.convs = nn.ModuleList(nn.Conv2d(*shape[:3], padding=shape[3], bias=shape[0] != 4) for shape in shapes)
        self.norms = nn.ModuleList(nn.BatchNorm2d(shape[1]) for shape in shapes)
        self.block, self.head = block, nn.Linear(4, WAYS)

    def forward(self, x):
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = self.block(conv, norm, x)
        return self.head(x.mean((2, 3)))


def usual(conv, norm, x):
    return F.max_pool2d(F.relu(norm(conv(x))), 2)


def reads_every_map(conv, norm, x):
    activated = torch.relu(normed := norm(convolved := conv(x)))
    return F.max_pool2d(activated, 2) + F.avg_pool2d(convolved.sin() + normed * activated, 2)


def functions_alone(conv, norm, x):
    x = F.conv2d(x, conv.weight, conv.bias, padding=conv.padding)
    x = torch.batch_norm(x, None, None, norm.running_mean, norm.running_var, True, 0.1, 1e-3, False)
    return torch.max_pool2d(x.relu_(), [3], [2], [1], [1], True)


def residual(conv, norm, x):
    out = norm(conv(x))
    out += out.mean(1, keepdim=True).tanh()
    return F.max_pool2d(F.leaky_relu(out, 0.1, inplace=True), 2)


def with_a_function_of_its_own(conv, norm, x):
    activated = F.leaky_relu_(norm(convolved := conv(x)), 0.2)
    return F.max_pool2d(activated, 2) + F.avg_pool2d(Cube.apply(convolved) + activated.detach(), 2)


def changed(change):
    """The model does this to each of its maps in turn."""

    def block(conv, norm, x):
        steps = conv, norm, F.leaky_relu, nn.MaxPool2d(2)
        chains = ([*steps[:place], change, *steps[place:]] for place in (1, 2, 3))
        return sum(reduce(lambda x, step: step(x), chain, x) for chain in chains)

    return block


def partly_without_gradients(conv, norm, x):
    with torch.no_grad():
        convolved = conv(x)
    normed = norm(conv(x))
    with torch.no_grad():
        fixed = F.max_pool2d(normed, 2)
    return F.max_pool2d(norm(convolved) + normed, 2) * fixed


BLOCKS = {
    "usual": usual,
    "reads every map": reads_every_map,
    "pool first": lambda conv, norm, x: F.max_pool2d(norm(conv(x)), kernel_size=(2, 2)).relu(),
    "in place": lambda conv, norm, x: F.max_pool2d(F.relu(norm(conv(x)), inplace=True), 2),
    "leaky": lambda conv, norm, x: F.max_pool2d(F.leaky_relu(norm(conv(x)), 0.1), 2),
    "not increasing": lambda conv, norm, x: F.max_pool2d(F.leaky_relu(norm(conv(x)), -0.5), 2),
    "norm last": lambda conv, norm, x: norm(F.max_pool2d(conv(x).relu_(), 2)),
    "with indices": lambda conv, norm, x: F.max_pool2d(norm(conv(x)).relu(), 2, return_indices=True)[0],
    "functions alone": functions_alone,
    "residual": residual,
    "a function of its own": with_a_function_of_its_own,
    "partly without gradients": partly_without_gradients,
}


def twins(model, norm="support", method=ONE_STEP, **options):
    return [fs.Learner(model, method, norm=norm, engine=fs.Engine(path), **options) for path in ("tuned", "plain")]


def assert_paths_agree(learners, episodes):
    assert_close(*(gradient_of(learner, episodes) for learner in learners))


@pytest.fixture
def traced_throughout(caplog):
    with caplog.at_level(logging.DEBUG, "flatshot"):
        yield
    assert not [record.getMessage() for record in caplog.get_records("call") if record.name == "flatshot"]


@pytest.fixture
def every_map_deferred(monkeypatch):
    monkeypatch.setattr(fusion, "_LEAST_VALUES_DEFERRED", 0)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("block", [usual, reads_every_map])
def test_the_meta_gradient_is_the_plain_one_with_padding(block, norm, traced_throughout, every_map_deferred):
    episodes = episodes_of(images, tasks=2)
    masks = torch.arange(6) < torch.tensor([[6], [4]]), torch.arange(5) < torch.tensor([[3], [5]])
    episodes = replace(episodes, support_mask=masks[0], query_mask=masks[1])
    assert_paths_agree(twins(with_unusual_norms(Handwritten(block)), norm), episodes)


def passes(model, x, norm, **fused):
    """The outputs of two passes, as for a support set and its queries, and their first and second derivatives."""
    weights, first = list(model.parameters()), Statistics(norm, None)
    outputs = []
    for part, statistics in zip(x.clone(), (first, Statistics(norm, None, first.measured)), strict=True):
        with StandIns(statistics, **fused):
            outputs.append(model(part))
    gradients = torch.autograd.grad(sum(outputs).sin().sum(), weights, create_graph=True, materialize_grads=True)
    total = sum(each.sin().sum() for each in gradients)
    return outputs, gradients, torch.autograd.grad(total, weights, materialize_grads=True)


CHANGES = {
    "a write": lambda x: x.mul_(-2),
    "a write to a view": lambda x: (x[:, 0].neg_(), x)[1],
    "a write to the data": lambda x: (x.data.neg_(), x)[1],
    "detaching": lambda x: x.detach_() if x.shape[1] == 5 else x,
}


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("name", [*BLOCKS, *CHANGES])
def test_every_way_of_writing_a_block_gives_the_unfused_derivatives(name, deferred, monkeypatch):
    monkeypatch.setattr(fusion, "_LEAST_VALUES_DEFERRED", 0 if deferred else 2**62)
    model, x = with_unusual_norms(Handwritten(BLOCKS.get(name) or changed(CHANGES[name]))), images(2, 6)
    for norm in ("support", "running"):
        expected = passes(model, x, norm, fused=False, folded=False)
        for folded in (False, True):
            assert_close(passes(model, x, norm, fused=True, folded=folded), expected)


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("change", list(CHANGES)[:3])
@torch.no_grad()
def test_what_a_map_came_from_may_be_overwritten(change, deferred, monkeypatch):
    def block(conv, norm, x):
        made = [conv(x := x * 1)]
        CHANGES[change](x)
        made += [convolved := conv(x), norm(convolved), norm(made[0])]
        CHANGES[change](x), CHANGES[change](convolved)
        return sum(F.max_pool2d(each, 2) for each in made)

    def outputs(fused):
        with StandIns(Statistics("running", None), fused, folded=fused):
            return model(x)

    monkeypatch.setattr(fusion, "_LEAST_VALUES_DEFERRED", 0 if deferred else 2**62)
    model, x = with_unusual_norms(Handwritten(block)), images(6)
    assert_close(outputs(fused=True), outputs(fused=False))


@pytest.mark.parametrize("norm", ["support", "running"])
def test_deferring_changes_nothing_in_bf16(norm, monkeypatch):
    def results(least):
        monkeypatch.setattr(fusion, "_LEAST_VALUES_DEFERRED", least)
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            return passes(model, x, norm, fused=True, folded=False)

    model, x = with_unusual_norms(Handwritten(reads_every_map)).float(), images(2, 6).float()
    assert_close(results(0), results(2**62))


def test_resnet12_is_the_same_on_both_paths(traced_throughout):
    model = with_unusual_norms(fs.models.resnet12(1, (9, 8), WAYS, width=2))
    assert_paths_agree(twins(model, method=fs.method("fomaml", inner_steps=1)), episodes_of(images, tasks=1))


def test_a_loss_may_take_a_gradient_in_a_map_between_the_calls():
    def block(conv, norm, x):
        model.kept = F.relu(norm(conv(x)))
        return F.max_pool2d(model.kept, 2) + F.avg_pool2d(model.kept, 2)

    def loss(outputs, y):
        (slope,) = torch.autograd.grad(outputs.square().sum(), model.kept, create_graph=True)
        return F.cross_entropy(outputs, y) + slope.square().sum()

    model = with_unusual_norms(Handwritten(block))
    assert_paths_agree(twins(model, loss=loss), episodes_of(images, tasks=2))


def test_a_size_that_depends_on_values_may_follow_a_deferred_map(traced_throughout, every_map_deferred):
    def loss(outputs, y):
        return F.cross_entropy(outputs, y) + outputs[outputs > 0].sum()

    method = fs.method("fomaml", inner_steps=1)
    assert_paths_agree(twins(with_unusual_norms(Handwritten(usual)), method=method, loss=loss), episodes_of(images, 1))


def test_maps_that_nothing_reads_are_not_computed_until_something_does(every_map_deferred):
    def block(conv, norm, x):
        kept.append(convolved := conv(x)), kept.append(activated := norm(convolved).relu_())
        return F.max_pool2d(activated, 2)

    model, x, kept = with_unusual_norms(Handwritten(block)), images(6), []
    for fused in (True, False):
        with StandIns(Statistics("support", None), fused, folded=False):
            model(x)
    for ours, plain in zip(kept[:2], kept[6:8], strict=True):
        assert isinstance(ours, Deferred) and ours.contents.value is None
        ours = ours.detach()
        for read in (ours.numpy(), ours.tolist(), copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), ours + 0):
            assert_close(torch.as_tensor(read, dtype=plain.dtype), plain)


class Conv4(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(channels, width, 3, padding=1) for channels in (1, width, width, width))
        self.norms, self.head = nn.ModuleList(nn.BatchNorm2d(width) for _ in range(4)), nn.Linear(width, WAYS)

    def forward(self, x):
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = F.max_pool2d(F.relu(norm(conv(x)), inplace=True), 2)
        return self.head(x.view(len(x), -1))


@pytest.mark.parametrize("folded", [False, True])
def test_a_handwritten_conv4_does_the_work_of_the_stock_one(folded, monkeypatch):
    def work_of(model):
        graphs, trace = [], fx.trace
        with monkeypatch.context() as patch:
            patch.setattr(fx, "trace", lambda *given: graphs.append(trace(*given)) or graphs[-1])
            patch.setattr(fusion, "normalise", lambda *given, own=fusion.normalise: own(*given[:-1], folded))
            fs.Learner(model, ONE_STEP, norm="transductive").backward(episodes)
        nodes = [node for graph in graphs for node in graph.graph.nodes if node.target in heavy]
        return Counter((node.target, node.args[0].meta["val"].shape) for node in nodes)

    heavy = {aten.convolution.default, aten.convolution_backward.default, aten.relu.default}
    heavy |= {aten.max_pool2d_with_indices.default, *first_block.OPERATORS.values()}
    side = 17 + folded  # So that no earlier trace serves.
    episodes = episodes_of(lambda *leading: torch.rand(*leading, 1, side, side), tasks=1)
    stock = work_of(fs.models.conv4(1, side, WAYS, width=11))
    assert work_of(Conv4(11)) == stock
    assert {shape[2] for target, shape in stock if target is aten.relu.default} == {side >> n for n in (1, 2, 3, 4)}
    assert (first_block.OPERATORS[first_block.convolve_and_pool] in {target for target, _ in stock}) == folded
    pools = sum(count for (target, _), count in stock.items() if target is aten.max_pool2d_with_indices.default)
    assert pools == 3 * (4 - folded)  # For the gradient, its derivative and the queries.


class Signals(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv1d(2, 6, 5, stride=2, padding=3), nn.BatchNorm1d(6)
        self.second, self.head = nn.Conv1d(6, 4, 3, padding="same", dilation=2, groups=2), nn.Linear(4 + 24, WAYS)

    def forward(self, x):
        x = self.second(F.max_pool1d(self.norm(self.first(x)).relu(), 2))
        return self.head(torch.cat([F.adaptive_avg_pool1d(x, 1)[..., 0], x.view(len(x), -1)], 1))


@pytest.mark.parametrize("path", ["tuned", "compiled"])
def test_a_one_dimensional_convolution_takes_the_fast_kernels(path, caplog):
    model = Signals().double()
    episodes = episodes_of(lambda *leading: torch.randn(*leading, 2, 23, dtype=torch.float64))
    with caplog.at_level(logging.DEBUG, "flatshot"):
        ours = gradient_of(fs.Learner(model, ONE_STEP, engine=fs.Engine(path)), episodes)
    assert_close(ours, gradient_of(fs.Learner(model, ONE_STEP, engine=fs.Engine("plain")), episodes))
    assert "could not batch" not in caplog.text and "could not compile <" not in caplog.text
