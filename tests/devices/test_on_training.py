"""Training runs ahead of the device, and still keeps no step that is not finite."""

import copy
import dataclasses
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from under_test import IS_SIMULATED, also_without_float64, waits, waits_by_step

import flatshot as fs
from flatshot import analysis
from flatshot.core.errors import DivergedError
from flatshot.storage import checkpoints
from flatshot.training import drawing, loop

METHOD = fs.method("maml", inner_steps=1, inner_lr=0.05)
DATA = fs.datasets.from_arrays(
    torch.randn(60, 3, generator=torch.Generator().manual_seed(0)), torch.arange(60) % 6, ways=2, shots=5, queries=2
)
PLAN = {"meta_batch": 2, "validation_episodes": 2, "schedule": "constant"}


def model():
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 4, bias=False), torch.nn.BatchNorm1d(4), torch.nn.Tanh(), torch.nn.Linear(4, 2)
    return torch.nn.Sequential(*layers)


class Spoilt(fs.datasets.Tasks):
    """The training tasks, with NaN in the episode of this number."""

    split = "train"

    def __init__(self, number, tasks=DATA.train):
        self.number, self.tasks, self.device = number, tasks, tasks.device

    def draw(self, keys):
        episodes, is_spoilt = self.tasks.draw(keys), keys == self.keys(1, first=self.number)
        return dataclasses.replace(
            episodes, support_x=episodes.support_x.masked_fill(is_spoilt[:, None, None], torch.nan)
        )

    def to(self, device):
        return Spoilt(self.number, self.tasks.to(device))


def everything_of(learner):
    optimizer = learner.optimizer.state_dict()
    counts = learner.steps_taken, learner.episodes_seen, optimizer["param_groups"][0]["lr"]
    return counts, learner.state_dict(), optimizer["state"]


def test_a_warm_step_of_fit_never_waits(device, monkeypatch, replays):
    monkeypatch.setattr(loop, "STEPS_BETWEEN_CHECKS", 4)
    there, here = device.twins(model(), METHOD, optimizer=None)
    waited = waits_by_step(there, DATA.train, 10, average=2, **PLAN)
    assert [len(places) for places in waited[2:9]] == [0, 0, 1, 0, 0, 0, 1], waited[2:9]
    assert len(replays) == 8
    device.assert_close(everything_of(there), everything_of(here.fit(DATA.train, 10, average=2, **PLAN)), 1e-6)


def test_episodes_that_are_drawn_ahead_are_the_same_even_after_going_back(device, monkeypatch):
    monkeypatch.setattr(drawing, "_MOST_EPISODES", 7)
    tasks, draws = DATA.train.to(device.place), []
    draw, batches = tasks.draw, drawing.MetaBatches(tasks, 2)
    monkeypatch.setattr(tasks, "draw", lambda keys: draws.append(len(keys)) or draw(keys))
    for step in (0, 1, 2, 3, 4, 3, 4, 5, 6):
        expected = DATA.train.sample(2, seed=1, first=2 * step)
        device.assert_close(batches.at(1, 2 * step, still_wanted=7 - step).query, expected.query)
    assert draws == [2, 6, 6, 6, 2]


def test_a_step_of_your_own_waits_once_and_raises_at_once(device):
    there, _ = device.twins(model(), METHOD)
    for episodes in (DATA.train.to(device.place).sample(2, first=first) for first in (0, 2, 4)):
        with waits() as places:
            there.step(episodes)
    assert len(places) == 1, places
    before = copy.deepcopy(everything_of(there))
    with pytest.raises(DivergedError, match="at step 4,"):
        there.step(Spoilt(0).sample(2))
    torch.testing.assert_close(everything_of(there), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("bad_step", "found_by"),
    [(2, "a check"), (5, "a check"), (6, "a check"), (7, "the end"), (3, "an exception")],
)
def test_a_diverged_step_is_named_and_undone(device, monkeypatch, bad_step, found_by):
    monkeypatch.setattr(loop, "STEPS_BETWEEN_CHECKS", 4)
    learners, reported = device.twins(model(), METHOD, optimizer=partial(torch.optim.Adam, lr=0.01)), []

    def report(fit):
        reported.append(fit.step)
        if found_by == "an exception" and fit.step == bad_step + 1:
            raise KeyboardInterrupt

    for learner in reversed(learners):
        plan = PLAN | {"schedule": torch.optim.lr_scheduler.ExponentialLR(learner.optimizer, 0.9), "report": report}
        with pytest.raises(DivergedError, match=f"at step {bad_step},"):
            learner.fit(Spoilt(2 * bad_step - 1), 8 if found_by == "the end" else 20, **plan)
        assert plan["schedule"].last_epoch == learner.steps_taken == bad_step - 1
    device.assert_close(*map(everything_of, learners), 1e-6)
    assert max(reported) < bad_step + 4


@pytest.mark.parametrize("reader", ["checkpoint", "validation"])
def test_nothing_reads_the_weights_of_a_diverged_step(device, monkeypatch, reader):
    learner, _ = device.twins(model(), METHOD, path="plain")
    evaluate, read_at = learner.evaluate, []
    monkeypatch.setattr(learner, "evaluate", lambda *given: read_at.append(learner.steps_taken) or evaluate(*given))
    monkeypatch.setattr(checkpoints, "_MOST_SECONDS", 0)
    plan = {"checkpoints": "kept"} if reader == "checkpoint" else {"validate": DATA.val, "validate_every": 2}
    with pytest.raises(DivergedError, match="at step 4,"):
        learner.fit(Spoilt(7), 9, **PLAN, **plan)
    if reader == "checkpoint":
        assert checkpoints.read_latest(Path("kept"))["state"][0]["counts"] == (3, 6)
    else:
        assert read_at == [0, 2]


def test_going_back_undoes_what_report_unfroze(device):
    learners = [unfreezing_at_step_3(learner.model) for learner in device.twins(model(), METHOD)]
    device.assert_close(*(learner.state_dict() for learner in learners))


def unfreezing_at_step_3(model):
    late, *others = model.parameters()
    late.requires_grad_(False)
    learner = fs.Learner(model, METHOD, optimizer=torch.optim.SGD(others, lr=0.05), engine=fs.Engine("plain"))

    def report(fit):
        if fit.step == 3:
            learner.optimizer.add_param_group({"params": [late.requires_grad_()]})

    with pytest.raises(DivergedError, match="at step 5,"):
        learner.fit(Spoilt(9), 7, report=report, **PLAN)
    return learner


def test_a_model_that_may_keep_anything_is_checked_at_every_step(device):
    own, passes = model(), []
    own.register_forward_hook(lambda *_: passes.append(1))
    learner, reported = device.twins(own, METHOD, path="plain")[0], []
    with pytest.raises(DivergedError, match="at step 3,"):
        learner.fit(Spoilt(5), 9, report=lambda fit: reported.append(fit.step), **PLAN)
    assert reported == [1, 2]


@also_without_float64
@pytest.mark.parametrize("route", ["device device", "device cpu", "cpu device"])
@pytest.mark.filterwarnings("ignore::flatshot.core.errors.NoImprovementWarning")
def test_resuming(device, route):
    plan = PLAN | {"validate": DATA.val, "validate_every": 3, "average": 2}
    for place, steps in zip(route.split(), (3, 6), strict=True):
        learner = device.twins(model(), METHOD, path="plain", optimizer=None)[place == "cpu"]
        learner.fit(DATA.train, steps, checkpoints="kept", **plan)
    whole = device.twins(model(), METHOD, path="plain", optimizer=None)[1].fit(DATA.train, 6, **plan)
    device.assert_close(everything_of(learner), everything_of(whole), 1e-6)
    assert [row["loss"] for row in learner.history] == pytest.approx([row["loss"] for row in whole.history], rel=1e-4)


@also_without_float64
def test_autotuning(device, monkeypatch):
    if IS_SIMULATED:  # Inductor does not know this device.
        monkeypatch.setattr("flatshot.engine.tracing.inductor.compile", lambda graph, _: graph)
    first = torch.nn.Conv2d(1, 4, 2), torch.nn.BatchNorm2d(4), torch.nn.ReLU(), torch.nn.MaxPool2d(2)
    body = torch.nn.Sequential(*first, torch.nn.Conv2d(4, 2, 2), torch.nn.Flatten())
    there, here = device.twins(body, "fomaml", head=False)
    there.engine, labels = fs.Engine(autotune=True), torch.arange(2).repeat(2, 1)
    with warnings.catch_warnings(action="error", category=fs.FlatshotWarning):
        for x, query_x in torch.rand(3, 2, 2, 2, 1, 5, 5):
            device.assert_close(*(learner.step(fs.Episodes(x, labels, query_x, labels)) for learner in (there, here)))
    assert there.engine.choices


def test_a_population(device):
    methods = [dataclasses.replace(METHOD, inner_lr=rate) for rate in (0.05, 0.2)]
    pairs = [device.twins(model(), method, path=device.path, seed=seed) for seed, method in enumerate(methods)]
    fs.Population([there for there, _ in pairs]).fit(DATA.train, 4, **PLAN)
    for there, here in pairs:
        device.assert_close(there.state_dict(), here.fit(DATA.train, 4, **PLAN).state_dict())


@also_without_float64
def test_the_analyses(device):
    there, here = device.twins(model(), dataclasses.replace(METHOD, co_learner=1.0), path="plain")
    episodes = DATA.test.sample(1)
    for measure in (
        analysis.sharpness,
        analysis.cka,
        partial(analysis.curvature, iterations=2, probes=2),
        lambda *given: analysis.landscape(*given, distances=[0.1]).after,
    ):
        assert measure(there, episodes) == pytest.approx(measure(here, episodes), rel=1e-3, abs=1e-5)
