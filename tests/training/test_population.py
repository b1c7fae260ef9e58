"""Each member of a population is the same run made alone."""

import copy

import pytest
import torch
from zoo import MODULES, assert_close, episodes_of

import flatshot as fs
from flatshot.datasets import Tasks


class RandomTasks(Tasks):
    split, ways = "train", 3

    def __init__(self, module):
        self.inputs = MODULES[module][1]

    def draw(self, keys):
        def one(key):
            torch.manual_seed(key)
            episode = episodes_of(self.inputs, tasks=1)
            return episode.support_x, episode.support_y, episode.query_x, episode.query_y

        return fs.Episodes(*map(torch.cat, zip(*map(one, keys.tolist()), strict=True)))


def learner(module, name, seed, *, path="tuned", chunk=None, outer_lr=0.01, **settings):
    torch.manual_seed(seed)
    model, method = MODULES[module][0]().double(), fs.method(name, **{"inner_steps": 2} | settings)
    # Adam would blow up the rounding noise in gradients that are zero, such as a bias's before a norm.
    optimizer = lambda parameters: torch.optim.SGD(parameters, outer_lr, momentum=0.9)  # noqa: E731
    return fs.Learner(model, method, seed=seed, optimizer=optimizer, engine=fs.Engine(path, chunk=chunk))


VARIED = [
    {"inner_lr": 0.1, "alpha": 0.05, "delta": 0.01, "co_learner": 1.0},
    {"inner_lr": 0.2, "alpha": 0.2, "delta": 2.0, "co_learner": 0.0, "outer_lr": 0.03},
    {"inner_lr": 0.05, "inner_alpha": 0.0, "outer_delta": 0.3, "co_learner": 0.3},
]


@pytest.mark.parametrize(
    ("module", "name", "options"),
    [
        ("dropout", "dgs-maml", {}),
        ("batch-norm", "boil", {"chunk": 4}),
        ("mlp", "reptile", {"chunk": 4}),
        *(("batch-norm", name, {"path": "plain"}) for name in ("maml++", "meta-sgd", "cavia", "imaml", "proto-maml")),
    ],
)
def test_a_member_equals_the_same_run_alone(module, name, options):
    directions = {"inner": "sagm", "outer": "sagm"}
    varied = [own | {"co_learner": None} for own in VARIED] if name == "reptile" else VARIED
    members = [learner(module, name, seed, **options, **directions, **own) for seed, own in enumerate(varied)]
    alone, tasks = copy.deepcopy(members), RandomTasks(module)
    plan = {"steps": 3, "meta_batch": 2, "validate": tasks, "validation_episodes": 2, "validate_every": 3}
    fs.Population(members).fit(tasks, **plan)
    validated = copy.deepcopy([(member.state_dict(), member.history[0]) for member in members])
    fs.Population(members).fit(tasks, 3, meta_batch=2)  # Without validation, the start cannot win.
    for member, single, (weights, row) in zip(members, alone, validated, strict=True):
        first = copy.deepcopy(single.state_dict())
        single.engine = fs.Engine("plain")
        single.fit(tasks, **plan)
        assert_close(weights, single.state_dict())
        assert row["loss"] == pytest.approx(single.history[0]["loss"], abs=1e-8)
        assert_close(member.state_dict(), single.fit(tasks, 3, meta_batch=2).state_dict())
        assert not torch.equal(first["meta_model.model.body.0.weight"], single.model.body[0].weight)


def test_a_member_that_diverges_stops_and_the_others_go_on():
    waves = fs.datasets.load("sinusoid")

    def wave_learner(rate):
        torch.manual_seed(0)
        return fs.Learner(fs.models.mlp().double(), fs.method("maml", inner_lr=rate), engine=fs.Engine("plain"))

    members = [wave_learner(1e6), wave_learner(0.01)]
    fits = fs.Population(members).fit(waves.train, 3)
    assert [(fit.diverged, fit.step) for fit in fits] == [(True, 0), (False, 3)]
    assert_close(members[1].state_dict(), wave_learner(0.01).fit(waves.train, 3).state_dict())


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (lambda: [learner("mlp", "maml", 0), learner("mlp", "dgs-maml", 0)], "may differ only"),
        (lambda: [learner("mlp", "maml", 0), learner("mlp", "maml", 0, inner_steps=1)], "may differ only"),
        (lambda: [learner("mlp", "maml", 0), learner("tied", "maml", 0)], "same layers"),
        (lambda: [learner("frozen-and-unused", "maml", seed) for seed in (0, 1)], "same frozen parameters"),
        (lambda: [learner("mlp", "maml", 0)] * 2, "its own copy"),
    ],
)
def test_learners_that_cannot_share_a_computation_are_refused(members, message):
    with pytest.raises(fs.FlatshotError, match=message):
        fs.Population(members())
