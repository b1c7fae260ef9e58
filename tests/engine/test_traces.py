"""The tuned path equals the plain one, whatever a model or a loss reads and however that changes."""

import collections
import contextlib
import copy
import dataclasses
import functools
import logging
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from zoo import WAYS, WIDTH, Apply, Net, assert_close, episodes_of, gradient_of, linear, make, vectors

import flatshot as fs
from flatshot.engine.kernels import batching
from flatshot.engine.tracing import fx
from flatshot.methods.adaptable import Adaptable

ONE_STEP = fs.method("maml", inner_steps=1, inner_lr=0.3)
GLOBAL = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0

    @property
    def from_afar(self):
        return GLOBAL


def held_in(holder, read, write):
    return lambda: (functools.partial(read, held := holder()), functools.partial(write, held))


def in_a_tensor(read, write):
    return held_in(lambda: torch.ones((), dtype=torch.float64), read, write)


def _array_and_view():
    return (array := np.ones(1)), torch.from_numpy(array)


# Each makes a function that reads a value, and one that changes it.
SOURCES = {
    "slots": held_in(Slotted, lambda held: held.value, lambda held, value: setattr(held, "value", value)),
    "global": held_in(Slotted, lambda held: held.from_afar, lambda _, value: globals().update(GLOBAL=value)),
    "deque": held_in(lambda: collections.deque([1.0], 2), lambda held: held[-1], collections.deque.append),
    "long list": held_in(lambda: [1.0] * 5000, lambda held: held[-1], lambda held, value: held.__setitem__(-1, value)),
    "numpy": held_in(lambda: np.ones(1), lambda held: held[0], np.ndarray.fill),
    "shared memory": held_in(_array_and_view, lambda held: held[1][0], lambda held, value: held[0].fill(value)),
    "made afresh": held_in(lambda: [1.0], lambda held: torch.tensor(held[-1]), list.append),
    "tensor": in_a_tensor(lambda held: held, lambda held, value: held.data.fill_(value)),
    "tensor's data": in_a_tensor(torch.exp, lambda held, value: setattr(held, "data", held.new_tensor(value))),
    "tensor's item": in_a_tensor(float, lambda held, value: held.data.fill_(value)),
}


class Scale(torch.autograd.Function):
    """Reads its factor only in the backward pass, as a gradient reversal does."""

    @staticmethod
    def forward(ctx, x, read):
        ctx.read = read
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.read(), None


def hooked(x, read):
    if (x := x.clone()).requires_grad:
        x.register_hook(lambda gradient: gradient * read())
    return x


def partly_constant(x, read):
    with torch.no_grad() if read() > 1.5 else contextlib.nullcontext():
        gate = x.sigmoid()
    return x * gate


USES = {
    "arithmetic": lambda x, read: x / read(),
    "an option": lambda x, read: x.clamp(max=read() / 4),
    "a branch": lambda x, read: x.sin() if read() > 1.5 else x.cos(),
    "an index": lambda x, read: x[range(len(x))][:, np.roll(np.arange(WIDTH), int(read()))],
    "the wiring": lambda x, read: torch.sub(*[x.sin(), x.cos()][:: -1 if read() > 1.5 else 1]),
    "the queries alone": lambda x, read: x * read() if len(x) == 5 else x,
    "no_grad": partly_constant,
    "a backward pass": Scale.apply,
    "a tensor's hook": hooked,
}


def twins(model, method=ONE_STEP, **options):
    """On one model, so that both read whatever it reads."""
    return [fs.Learner(model, method, engine=fs.Engine(path), **options) for path in ("tuned", "plain")]


def assert_paths_agree(learners, episodes):
    tuned, plain = (gradient_of(learner, episodes) for learner in learners)
    assert_close(tuned, plain)
    return plain


@pytest.fixture
def traces(monkeypatch):
    made, trace = [], fx.trace
    monkeypatch.setattr(fx, "trace", lambda *arguments: made.append(None) or trace(*arguments))
    return made


@pytest.mark.parametrize(
    ("source", "use"), [*((source, "arithmetic") for source in SOURCES), *(("slots", use) for use in list(USES)[1:])]
)
def test_a_change_is_followed(source, use):
    read, write = SOURCES[source]()
    write(1.0)
    model = Net(linear(), Apply(lambda x: USES[use](x, read)), nn.Tanh()).double()
    learners, episodes = twins(model, norm="transductive"), episodes_of(vectors, 2)
    before = assert_paths_agree(learners, episodes)
    write(2.0)
    assert (assert_paths_agree(learners, episodes) - before).norm() > 1e-3


LAYERS = [linear, nn.Tanh, nn.Dropout, lambda: nn.BatchNorm1d(WIDTH), lambda: nn.LayerNorm(WIDTH), nn.Hardsigmoid]
LOSSES = [
    lambda read: None,
    lambda read: lambda outputs, y: read() * F.cross_entropy(outputs, y),
    lambda read: lambda outputs, y: F.cross_entropy(outputs, y, label_smoothing=float(read()) / 20),
    lambda read: lambda outputs, y: F.cross_entropy(outputs, y, torch.arange(1.0, WAYS + 1).double() ** read()),
]
EDITS = [
    lambda model: None,
    lambda model: model.body[0].requires_grad_(False),
    lambda model: model.body.append(nn.GELU()),
    lambda model: setattr(model, "head", nn.Linear(WIDTH, WAYS).double()),
    lambda model: model.body[0].register_forward_hook(lambda *call: 2 * call[2]),
    lambda model: model.eval(),
]


@settings(derandomize=True, database=None, deadline=None, max_examples=12)
@given(
    st.lists(st.sampled_from(LAYERS), max_size=2),
    st.sampled_from(list(SOURCES)),
    st.sampled_from(list(USES)),
    st.sampled_from(LOSSES),
    st.sampled_from(["maml", "fomaml", "dgs-maml", "cml"]),
    st.lists(st.tuples(st.sampled_from([0.5, 1.0, 2.0, 3.0]), st.sampled_from(EDITS)), min_size=2, max_size=3),
)
def test_tuned_equals_plain_through_any_changes(layers, source, use, loss, name, changes):
    torch.manual_seed(0)
    read, write = SOURCES[source]()
    model = Net(linear(), *(layer() for layer in layers), Apply(lambda x: USES[use](x, read))).double()
    learners = twins(model, fs.method(name, inner_steps=1), loss=loss(read), norm="transductive")
    for value, edit in changes:
        write(value), edit(model)
        assert_paths_agree(learners, episodes_of(vectors, 2))


def test_fresh_learners_each_train_with_their_own_class_weights_and_teacher():
    model, episodes = nn.Sequential(linear(), nn.Tanh(), nn.Linear(WIDTH, WAYS)).double(), episodes_of(vectors, 2)
    for _ in range(3):
        teacher = nn.Linear(WAYS, WAYS).double().requires_grad_(False)
        for loss in (nn.CrossEntropyLoss(torch.rand(WAYS).double()), lambda o, y, t=teacher: F.cross_entropy(t(o), y)):
            assert_paths_agree(twins(model, loss=loss), episodes)


CHANGES_TO_STOCK_LAYERS = {
    "attribute": lambda model, patch: patch.setattr(model[1], "negative_slope", 0.5),
    "tie": lambda model, patch: patch.setattr(model[2], "bias", model[0].bias),
    "own forward": lambda model, patch: patch.setattr(model[1], "forward", torch.sin, raising=False),
    "class's forward": lambda model, patch: patch.setattr(nn.LeakyReLU, "forward", lambda _, x: x.sin()),
    "hook": lambda model, patch: model[1].register_forward_hook(lambda *call: 2 * call[2]),
}


@pytest.mark.parametrize("change", CHANGES_TO_STOCK_LAYERS)
def test_a_change_to_a_stock_layer_is_followed(change, monkeypatch):
    model = nn.Sequential(linear(), nn.LeakyReLU(), linear()).double()
    (tuned, plain), episodes = twins(model), episodes_of(vectors, 1)
    before = tuned(episodes)
    CHANGES_TO_STOCK_LAYERS[change](model, monkeypatch)
    assert (tuned(episodes) - before).norm() > 1e-3
    assert_close(tuned(episodes), plain(episodes))


@pytest.mark.parametrize("source", ["slots", "tensor", "made afresh"])
def test_an_annealed_value_becomes_an_input_of_the_trace(source, traces, caplog):
    read, write = SOURCES[source]()
    model = Net(linear(), Apply(lambda x: (1 - x / read()).tanh())).double()
    learners, episodes = twins(model), episodes_of(vectors, 2)
    with caplog.at_level(logging.DEBUG, "flatshot"):
        for step in range(12):
            write(2 - step / 10)
            assert_paths_agree(learners, episodes)
    assert len(traces) <= 2 * 3 and not [record for record in caplog.records if record.name == "flatshot"]
    workload = Adaptable.of(learners[0]).prepare(episodes, training=True)[1]
    assert all(workload.survey.find(request) for asked in workload.runner.requests.values() for request in asked)


def test_an_annealed_option_stops_being_traced(traces):
    model, episodes = Net(linear(), nn.Dropout(), linear()).double(), episodes_of(vectors, 1)
    learners = twins(model)
    for step in range(12):
        model.body[1].p = 0.1 + step / 20
        assert_paths_agree(learners, episodes)
    assert len(traces) <= 2 * 3


def test_weights_that_a_layer_constrains_in_its_forward_pass_are_constrained_on_both_paths():
    class Constrained(nn.Linear):
        def forward(self, x):
            self.weight.data = self.weight.data.renorm(2, 0, 0.25)
            return super().forward(x)

    model, episodes = Net(Constrained(WIDTH, WIDTH), nn.Tanh()).double(), episodes_of(vectors, 2)
    tuned, plain = (fs.Learner(copy.deepcopy(model), ONE_STEP, engine=fs.Engine(path)) for path in ("tuned", "plain"))
    assert_paths_agree([tuned, plain], episodes)
    assert tuned.model.body[0].weight.norm(dim=1).max() <= 0.25


FAULTS = {
    "slightly off": lambda result: result * 1.002,
    "the last task gets the first's": lambda result: torch.cat([result[:-1], result[:1]]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_batching_rule_is_caught_in_float32(fault, monkeypatch, caplog):
    convolution = torch.ops.aten.convolution.default
    rule = batching._RULES[convolution]
    monkeypatch.setitem(batching._RULES, convolution, lambda *arguments: FAULTS[fault](rule(*arguments)))
    model, episodes = make("residual", tasks=2)
    model.body.append(Apply(lambda x: x * (2 + list(FAULTS).index(fault))))  # So that no earlier trace serves.
    with caplog.at_level(logging.DEBUG, "flatshot"):
        tuned, plain = (gradient_of(learner, episodes) for learner in twins(model.float()))
    assert "disagrees with the single one" in caplog.text
    assert_close(tuned, plain, tolerance=1e-4)


def test_members_of_a_population_that_read_different_values_each_get_their_own():
    def member(config):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(1, 4), Apply(lambda x: (x * config.scale).tanh()), nn.Linear(4, 1))
        return fs.Learner(model.double(), ONE_STEP, engine=fs.Engine("plain"))

    waves, configs = fs.datasets.load("sinusoid"), [types.SimpleNamespace(scale=scale) for scale in (1.0, 3.0)]
    together = list(map(member, configs))
    fs.Population(together).fit(waves.train, 2)
    for config, trained in zip(configs, together, strict=True):
        assert_close(trained.state_dict(), member(config).fit(waves.train, 2).state_dict())
