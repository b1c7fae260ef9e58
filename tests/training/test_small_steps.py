"""What a learner keeps from one step to the next never changes a result."""

import copy
import dataclasses
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from zoo import assert_close, gradient_of

import flatshot as fs
from flatshot.engine import replay
from flatshot.training import cruising, drawing
from flatshot.training.optimizers import take_step

_X, _NUMBERS = torch.randn(240, 3, generator=torch.Generator().manual_seed(0)), torch.arange(240)
CLASSES = fs.datasets.from_arrays(_X, _NUMBERS % 12, ways=2, shots=2, queries=2).train
SOURCES = {
    "classes": CLASSES,
    "waves": fs.datasets.load("sinusoid", shots=7).train,
    "groups": fs.datasets.from_arrays(_X, _X[:, 0], groups=_NUMBERS**2 % 23).train,
}


def learner_for(method="maml", path="tuned", dtype=torch.float32, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.LeakyReLU(), nn.Dropout(0.2), nn.Linear(4, 2)).to(dtype)
    return fs.Learner(model, fs.method(method, inner_steps=1, **settings), engine=fs.Engine(path))


def everything_of(learner):
    gradients = [parameter.grad for parameter in learner.parameters()]
    return learner.state_dict(), learner.optimizer.state_dict()["state"], gradients, learner.history


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.fixture
def calls(monkeypatch):
    """Steps are recorded at once, and this lists each that is replayed or taken by a cruise."""
    monkeypatch.setattr(replay, "CALLS_BEFORE_RECORDING", 2)
    seen = []
    for owner, name in (replay.Replay, "__call__"), (cruising.Cruise, "take"):
        real = getattr(owner, name)

        def counted(*args, real=real, kind=owner.__name__, **kwargs):
            seen.append(kind)
            return real(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)
    return seen


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("dgs-maml", {}),
        ("maml", {"outer": "asam", "clip": 0.5}),
        ("maml++", {"multi_step": 5}),
        ("cml-noise", {}),
        ("proto-maml", {}),
        ("reptile", {}),
    ],
)
def test_replayed_steps_give_the_bits_of_ordinary_ones(method, settings, calls, monkeypatch):
    def trained():
        return everything_of(learner_for(method, **settings).fit(CLASSES, 12, validate_every=6, average=3))

    quick = trained()
    assert {*calls} == {"Replay", "Cruise"}
    monkeypatch.setattr(replay, "CALLS_BEFORE_RECORDING", 100)
    assert_same_bits(quick, trained())


@pytest.mark.parametrize("when", ["report", "optimiser's hook"])
def test_what_the_users_python_changes_during_fit_is_followed(when, calls, monkeypatch):
    def trained():
        def change(*_):
            if learner.steps_taken == 6:
                learner.model[1].negative_slope, learner.optimizer.param_groups[0]["eps"] = 0.5, 0.1

        learner = learner_for()
        if when != "report":
            learner.optimizer.register_step_post_hook(change)
        return everything_of(learner.fit(CLASSES, 8, report=change if when == "report" else None))

    quick = trained()
    assert "Replay" in calls
    monkeypatch.setattr(replay, "CALLS_BEFORE_RECORDING", 100)
    assert_same_bits(quick, trained())


def test_a_replay_is_exact_under_the_users_autocast(calls):
    with torch.autocast("cpu"):
        within = learner_for("meta-curvature").fit(CLASSES, 6)
    assert "Replay" in calls
    assert_same_bits(everything_of(within), everything_of(learner_for("meta-curvature").fit(CLASSES, 6)))


@pytest.mark.parametrize("path", ["tuned", "compiled"])
def test_a_cruise_resumes_to_the_same_bits(path, calls, tmp_path):
    def trained(steps, **plan):
        learner = fs.Learner(fs.models.build(waves, 0), fs.method("maml", inner_steps=1), engine=fs.Engine(path))
        return learner.fit(SOURCES["waves"], steps, meta_batch=3, schedule="constant", validate_every=7, **plan)

    waves = fs.models.Blueprint("mlp", {"width": 5, "depth": 1})
    trained(7, checkpoints=tmp_path)
    assert_same_bits(everything_of(trained(14, checkpoints=tmp_path)), everything_of(trained(14)))
    assert "Cruise" in calls


def test_a_cruise_stops_at_a_step_that_is_not_finite(calls):
    tasks, learner = copy.copy(CLASSES), learner_for()
    used = [set(tasks.choose(tasks.keys(1, first=step))[1].flatten().tolist()) for step in range(8)]
    tasks.store = tasks.store.index_fill(0, torch.tensor(min(used[7].difference(*used[:7]))), torch.nan)
    with pytest.raises(fs.DivergedError, match="step 8"):
        learner.fit(tasks, 12, meta_batch=1, schedule="constant")
    assert "Cruise" in calls
    assert_same_bits(
        learner.state_dict(), learner_for().fit(CLASSES, 7, meta_batch=1, schedule="constant").state_dict()
    )


CHANGES = {
    "values": lambda learner: learner.model[0].weight.data.mul_(2),
    "memory": lambda learner: setattr(learner.model[0].weight, "data", learner.model[0].weight.data * 2),
    "parameter": lambda learner: setattr(learner.model[0], "bias", nn.Parameter(learner.model[0].bias * 2)),
    "frozen": lambda learner: learner.model[3].weight.requires_grad_(False),
    "setting": lambda learner: setattr(learner.model[1], "negative_slope", 0.5),
    "class": lambda learner: setattr(learner.model[1], "__class__", nn.Tanh),
    "layer": lambda learner: learner.model.append(nn.Tanh()),
    "hook": lambda learner: learner.model[1].register_forward_hook(lambda *call: 2 * call[2]),
    "mode": lambda learner: learner.eval(),
    "loss": lambda learner: setattr(learner.loss, "function", F.nll_loss),
    "method": lambda learner: setattr(learner, "method", dataclasses.replace(learner.method, inner_lr=0.3)),
    "seed": lambda learner: setattr(learner, "seed", 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_is_followed(change, calls):
    learner, episodes = learner_for(dtype=torch.float64, first_order=True), CLASSES.sample(2)
    for _ in range(3):
        learner.step(episodes)
    unchanged = copy.deepcopy(learner)
    CHANGES[change](learner)
    fresh = copy.deepcopy(learner)
    fresh.engine = fs.Engine("plain")
    for each in (learner, fresh, unchanged):
        each.step(episodes)
    assert calls and (learner.model[3].weight - unchanged.model[3].weight).norm() > 1e-7
    assert_close(learner.state_dict(), fresh.state_dict())


def test_the_users_own_part_is_run_at_every_step(calls, forget_parts):
    rate = [0.1]

    class Annealed(fs.methods.Rates):
        def descend(self, loop, weights, direction, step):
            return weights - rate[0] * direction

    learners = [learner_for(path=path, dtype=torch.float64, rates=Annealed()) for path in ("tuned", "plain")]
    for rate[0] in (0.1, 0.1, 0.1, 0.5):
        assert_close(*(gradient_of(learner, CLASSES.sample(2)) for learner in learners))
    assert not calls


def test_a_learner_that_has_taken_steps_is_freed_without_the_collector(calls):
    learner = learner_for().fit(CLASSES, 5)
    gc.collect()
    reference = weakref.ref(learner.model[0].weight)
    del learner
    assert reference() is None


@pytest.mark.parametrize("source", SOURCES)
def test_episodes_that_are_drawn_ahead_have_the_same_bits_and_follow_a_change(source):
    tasks = copy.copy(SOURCES[source])
    batches = drawing.MetaBatches(tasks, 3)
    for step in range(40):
        tasks.queries += step == 30
        assert_same_bits(batches.at(1, 3 * step, 40 - step).parts, tasks.sample(3, seed=1, first=3 * step).parts)
    assert batches.is_steady


@pytest.mark.parametrize(
    "options", [{}, {"weight_decay": 0.1, "maximize": True, "betas": (0.5, 0.6)}, {"amsgrad": True}]
)
def test_adams_step_is_pytorchs_and_runs_the_users_hooks(options):
    ours, theirs = ([nn.Parameter(torch.ones(size)) for size in (3, 40)] for _ in range(2))
    optimizers, hooked = [torch.optim.Adam(each, fused=True, **options) for each in (ours, theirs)], []
    for step in range(5):
        for first, second in zip(ours, theirs, strict=True):
            first.grad = second.grad = None if (step, len(first)) == (2, 3) else torch.randn(len(first))
        if step == 4:
            optimizers[0].register_step_post_hook(lambda *_: hooked.append(True))
        take_step(optimizers[0], 0.5)
        optimizers[1].param_groups[0]["lr"] = 0.0005
        optimizers[1].step()
    assert hooked and optimizers[0].param_groups[0]["lr"] == 0.001
    assert_same_bits(*((each.param_groups[0]["params"], each.state_dict()["state"]) for each in optimizers))


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.t().contiguous().t(),
        lambda weight: weight.repeat(1, 2)[:, :4],
        lambda weight: weight.repeat(3, 1),
        torch.Tensor.double,
    ],
    ids=["transposed", "with gaps", "larger", "float64"],
)
def test_the_default_optimiser_follows_a_weight_whose_memory_changes(change):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2, bias=False))
    learner, weight = fs.Learner(model, fs.method("maml", inner_steps=1), engine=fs.Engine("plain")), model[1].weight
    x, y = torch.randn(2, 1, 2, 4), torch.tensor([[0, 1]])
    learner.step(episodes := fs.Episodes(x[0], y, x[1], y))
    earlier = copy.deepcopy(learner.optimizer.state_dict())
    weight.data = change(weight.data)
    unfused = torch.optim.Adam([expected := nn.Parameter(weight.detach().contiguous().clone())])
    if weight.shape == (2, 4):
        unfused.load_state_dict(unfused.state_dict() | {"state": earlier["state"]})
    for _ in range(2):
        learner.step(episodes)
        expected.grad = weight.grad.contiguous()
        unfused.step()
    torch.testing.assert_close(weight, expected)
