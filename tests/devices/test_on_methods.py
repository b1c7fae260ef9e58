"""Every method and every kind of layer gives the CPU's answers, from a graph that follows new weights and episodes."""

import dataclasses

import pytest
import torch
from under_test import IS_SIMULATED, also_without_float64, waits
from zoo import MODULES, Apply, Cube, Net, episodes_of, linear, make, vectors

import flatshot as fs
from flatshot.core.errors import UnsupportedModuleError
from flatshot.methods import METHODS

ON_GRAPHS = ("g-meta", "amm-gnn")
# Each of the others takes seconds to trace, and tells more of a GPU's kernels than of the library.
SIMULATED_MODULES = ("dropout", "custom-backward", "unbatchable")


def briefly(name, **settings):
    method = fs.method(name, **settings)
    return dataclasses.replace(method, inner_steps=min(method.inner_steps, 2), test_steps=None)


def assert_steps_agree(device, twins, inputs):
    """The first is computed plainly, the second is captured, and the others are replayed."""
    there, here = twins
    for _ in range(4):
        episodes = episodes_of(inputs, 2)
        device.assert_close(there.step(episodes), here.step(episodes))
    device.assert_close(there.state_dict(), here.state_dict())


@also_without_float64
@pytest.mark.parametrize("name", [name for name in METHODS if name not in ON_GRAPHS])
def test_a_method(device, name, replays):
    there, here = twins = device.twins(fs.models.mlp(4, 3, width=4, depth=1), briefly(name), path=device.path)
    assert_steps_agree(device, twins, vectors)
    assert len(replays) >= (2 if device.path == "tuned" else 0)
    there.engine, episodes = fs.Engine("plain") if IS_SIMULATED else there.engine, episodes_of(vectors, 2)
    device.assert_close(there(episodes), here(episodes))


@pytest.mark.parametrize("module", SIMULATED_MODULES if IS_SIMULATED else MODULES)
def test_a_module(device, module):
    method = briefly("dgs-maml", **{} if IS_SIMULATED else {"co_learner": 0.5})
    there, here = twins = device.twins(make(module)[0], method)
    assert_steps_agree(device, twins, MODULES[module][1])
    for _ in range(3):
        episodes = episodes_of(MODULES[module][1], 2)
        device.assert_close(there(episodes), here(episodes), tolerance=1e-6)


@also_without_float64
def test_the_audit_tells_a_right_second_derivative_from_a_wrong_one(device):
    class WrongCube(Cube):
        @staticmethod
        def backward(ctx, gradient):
            return 3 * ctx.saved_tensors[0].detach() ** 2 * gradient

    right, wrong = (device.twins(Net(linear(), Apply(each.apply)), path="plain") for each in (Cube, WrongCube))
    episodes = episodes_of(vectors, 2)
    device.assert_close(*(learner.outer_loss(episodes) for learner in right))
    with pytest.raises(UnsupportedModuleError, match="wrong second derivative"):
        wrong[0].step(episodes)


@also_without_float64
def test_a_batched_program_that_rounds_differently_is_judged_in_float64(device, monkeypatch, caplog):
    monkeypatch.setitem(fs.engine.tracing.checking._TOLERANCES, torch.float32, -1.0)
    # A size of its own for each run, which would otherwise find the other's programs.
    model, episodes = fs.models.mlp(4, 3, width=device.dtype.itemsize + 1, depth=1), episodes_of(vectors, 2)
    there, here = dataclasses.replace(device, dtype=torch.float32).twins(model, briefly("protonet"))
    with caplog.at_level("DEBUG", "flatshot"):
        device.assert_close(there(episodes), here(episodes), tolerance=1e-4)
    assert "could not batch" not in caplog.text


def test_a_value_that_the_user_changes_reaches_the_graph_and_a_step_waits_once(device, replays):
    model = Net(linear(), Apply(torch.tanh))
    model.body.register_forward_hook(lambda layer, x, y: y * heat)
    there, here = device.twins(model, briefly("maml"))
    for step in range(6):
        heat, episodes = 1 + step / 10, episodes_of(vectors, 2)
        moved = episodes.to(device.place)
        with waits() as places:
            loss = there.step(moved)
        device.assert_close(loss, here.step(episodes))
    assert replays and len(places) == 1
