"""A copy of a model computes what the model did, whatever happens to the model afterwards."""

import copy
import functools
import threading
import types
import warnings

import pytest
import torch
from torch import nn
from zoo import Apply, Net, assert_close, episodes_of, linear, tied, vectors, weight_norm

import flatshot as fs
from flatshot.engine.copies import independent_copy


def with_gate(function_of):
    """A model with a function that reads one of its layers."""
    model = Net(linear(), Apply(None))
    model.gate = linear()
    model.body[1].function = function_of(model)
    return model


def with_hook(function_of):
    model = Net(linear(), nn.Tanh())
    model.gate = linear()
    gated = function_of(model)
    model.body.register_forward_hook(lambda layer, inputs, output: gated(output))
    return model


def closure(model):
    return lambda x: x * model.gate(x)


def of_a_script(model):
    return eval("lambda x: x * model.gate(x)", {"model": model, "__name__": "__main__"})


def through_a_scripts_helper(model):
    exec("def helper(x):\n    return model.gate(x)\ndef gated(x):\n    return x * helper(x)", names := {"model": model})
    return names["gated"]


def in_a_scripts_comprehension(model):
    return eval("lambda x: sum([model.gate(x) for _ in range(2)])", {"model": model})


def through_a_list(model):
    layers = [model.gate]
    return lambda x: x * layers[0](x)


def through_an_object(model):
    holder = types.SimpleNamespace(gate=model.gate)
    return lambda x: x * holder.gate(x)


def through_a_partial(model):
    gated = functools.partial(lambda layer, x: x * layer(x), model.gate)
    return lambda x: gated(x)


def old_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return Net(nn.utils.weight_norm(linear()), nn.Tanh())


class Locked(Net):
    def __init__(self):
        super().__init__(linear(), nn.Tanh())
        self.lock, self.held = threading.Lock(), {"locks": [threading.RLock()], "event": threading.Event()}

    def forward(self, x):
        with self.lock:
            self.last_features = self.body(x)
            return self.head(self.last_features)


MODELS = {
    "closure": lambda: with_gate(closure),
    "default-argument": lambda: with_gate(lambda model: lambda x, gate=model.gate: x * gate(x)),
    "bound-method": lambda: with_gate(lambda model: model.gate.forward),
    "partial": lambda: with_gate(lambda model: functools.partial(lambda layer, x: x * layer(x), model.gate)),
    "global": lambda: with_gate(of_a_script),
    "global-helper": lambda: with_gate(through_a_scripts_helper),
    "global-comprehension": lambda: with_gate(in_a_scripts_comprehension),
    "closed-list": lambda: with_gate(through_a_list),
    "closed-object": lambda: with_gate(through_an_object),
    "closed-partial": lambda: with_gate(through_a_partial),
    "hook": lambda: with_hook(closure),
    "weight-norm": weight_norm,
    "old-weight-norm": old_weight_norm,
    "tied": tied,
    "locks": Locked,
}


@pytest.mark.parametrize("name", MODELS)
def test_a_copy_reads_its_own_weights_and_only_those(name):
    model, x = MODELS[name]().double(), vectors(5)
    expected, twin = model(x).detach(), independent_copy(model)
    for parameter in model.parameters():
        parameter.data.normal_()
    assert_close(twin(x), expected, tolerance=0)
    twin.load_state_dict(copy.deepcopy(model.state_dict()))
    assert_close(twin(x), model(x), tolerance=0)
    assert len(list(twin.parameters())) == len(list(model.parameters()))


@pytest.mark.parametrize("name", MODELS)
def test_a_predictor_answers_as_its_learner_did_before_more_training(name):
    learner = fs.Learner(MODELS[name]().double(), "fomaml", outer_lr=0.1, engine=fs.Engine("plain"))
    episodes = episodes_of(vectors)
    learner.step(episodes)
    expected = learner(episodes)[0].softmax(1)
    predictor = learner.adapt(episodes.support_x[0], episodes.support_y[0])
    learner.step(episodes)
    assert_close(torch.tensor(predictor.predict_proba(episodes.query_x[0])), expected)


def test_a_hook_still_reports_to_its_owner():
    model, seen = Net(linear()), []
    model.head.register_forward_hook(lambda layer, *_: seen.append(layer))
    twin = independent_copy(model)
    twin(torch.ones(1, 4))
    assert seen == [twin.head]
