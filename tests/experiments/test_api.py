"""`configure`, `compare` and `tune` from Python."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import flatshot as fs

QUICK = {"steps": 2, "episodes": 4, "validation_episodes": 2, "meta_batch": 2, "path": "plain"}
pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")


@pytest.fixture(autouse=True)
def _brief_timing(monkeypatch):
    monkeypatch.setattr("flatshot.experiments.costs._SECONDS_OF_TIMING", 0)


def as_options(settings):
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in settings.items())


def net(inputs, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, outputs))


def arrays(shape=(3,), **options):
    x = torch.rand(160, *shape, generator=torch.Generator().manual_seed(0))
    return fs.datasets.from_arrays(x, torch.arange(160) // 8, **{"ways": 2, "queries": 2} | options)


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        ("digits", {"method": "maml", "shots": 5, "width": 4}),
        ("digits", {"width": 4, "seed": 3}),
        ("sinusoid", {"delta": "auto"}),
        ("sinusoid", {"method": "cml", "predict_with": "co-learner"}),
    ],
)
def test_configure_gives_the_same_numbers_as_train(data, settings, run):
    trained = run(f"train {data} {as_options(settings | QUICK)} --out run")
    experiment = fs.configure(data, **settings, **QUICK)
    weights = experiment.fit().state_dict()
    assert all(torch.equal(weights[name], tensor) for name, tensor in fs.load("run").state_dict().items())
    assert experiment.test().to_json().items() <= trained.items()
    assert experiment.config.to_json() == json.loads(Path("run/run.json").read_text())["settings"]


def test_settings_win_in_order_and_are_typed():
    Path("config.toml").write_text("inner-lr = 0.2\ninner-steps = 4")
    config = fs.configure("digits", "fomaml", config="config.toml", inner_steps=np.int64(7), augment=["shift"]).config
    assert (config.steps, config.inner_lr, config.inner_steps, config.augment) == (300, 0.2, 7, ["shift"])
    assert (config.defaults["inner_lr"], config.predict_with, config.pretrain_steps) == (0.1, "head", 0)
    with pytest.raises(AttributeError, match="cannot be changed"):
        config.steps = 3


def test_a_recipes_outer_learning_rate_goes_only_to_the_optimiser_it_is_for():
    def rate(*arguments, **settings):
        return fs.configure(*arguments, **settings).learner.optimizer.defaults["lr"]

    assert (rate("sinusoid", "maml"), rate("sinusoid", "maml", solver="reptile")) == (0.01, 1.0)
    assert (rate("digits", "reptile"), rate("digits", "reptile", solver="unrolled")) == (1.0, 0.01)


@pytest.mark.parametrize(
    ("data", "model"),
    [
        (arrays, "mlp"),
        (lambda: arrays((1, 8, 8)), "conv4"),
        (lambda: fs.datasets.from_arrays(torch.rand(400, 2), torch.rand(400), groups=torch.arange(400) // 20), "mlp"),
    ],
)
def test_data_in_memory_gets_the_defaults_of_its_kind(data, model):
    experiment = fs.configure(data(), **QUICK)
    assert experiment.config.model == model and experiment.fit().steps_taken == 2


def test_compare_is_the_command(run):
    command = run(f"compare sinusoid --methods maml,dgs-maml --delta 0.3 --seeds 2 --out a {as_options(QUICK)}")
    for data, out in [("sinusoid", "b"), (fs.datasets.load("sinusoid"), "c")]:
        result = fs.compare(data, ["maml", "dgs-maml"], delta=0.3, seeds=2, out=out, **QUICK)
        assert result["differences"] == command["differences"]
        assert Path(out, "differences.csv").read_bytes() == Path("a/differences.csv").read_bytes()


def test_compare_takes_a_function_method_objects_and_arrays_and_resumes():
    methods = {"slow": fs.method("maml", inner_lr=0.001), "sharp": fs.method("maml", outer="sam"), "named": "protonet"}
    options = {"model": net, "seeds": 2, "out": "out", **QUICK}
    result = fs.compare(arrays((2, 2)), methods, **options)
    for row in result["methods"][:2]:
        assert fs.load(Path("out", row["runs"][0]), model=net(4, 2)).method == methods[row["name"]]
    kept = Path("out/slow/seed-0/run.json").stat().st_mtime_ns
    shutil.rmtree("out/sharp/seed-1")
    assert fs.compare(arrays((2, 2)), methods, **options) == result
    assert Path("out/slow/seed-0/run.json").stat().st_mtime_ns == kept
    with pytest.raises(fs.FlatshotError, match=r"inner_lr = 0\.001, not 0\.1"):
        fs.compare(arrays((2, 2)), methods | {"slow": fs.method("maml")}, **options)
    with pytest.raises(fs.FlatshotError, match="split_seed = 0, not 1"):
        fs.compare(arrays((2, 2), split_seed=1), methods, **options)


def test_tune_begins_at_a_method_object_resumes_and_writes_a_config_that_repeats_its_best():
    method, data = fs.method("maml", inner_lr=0.03, inner_steps=2, outer="sam"), fs.datasets.load("sinusoid")
    options = {"model": net, "validate_every": 1, **QUICK}
    first = fs.tune(data, method, trials=1, **options)
    assert first["best"] == {"inner_lr": 0.03, "outer_lr": 0.01, "alpha": 0.05}
    result = fs.tune(data, method, trials=3, **options)
    assert result["best"] == fs.tune(data, method, trials=3, out="whole", **options)["best"]
    learner = fs.configure(data, config=result["config"], model=net).fit()
    assert (learner.method.inner_steps, learner.method.outer.alpha) == (2, result["best"]["alpha"])
    assert learner.evaluate(data.val, 2).to_json() == result["validation"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fs.configure("sinusoid", model=net(1, 1)), "a function that makes the model"),
        (lambda: fs.configure("sinusoid", stesp=3), "did you mean 'steps'"),
        (lambda: fs.configure("sinusoid", steps="3"), "steps must be a whole number"),
        (lambda: fs.configure("sinusoid", steps=True), "steps must be a whole number"),
        (lambda: fs.configure("sinusoid", outer=fs.methods.SAM()), "give the part to flatshot.method"),
        (lambda: fs.configure(arrays(), shots=2), "shots is for loading data"),
        (lambda: fs.configure(arrays((2, 2))), "use your own"),
        (lambda: fs.compare("sinusoid", ["maml", fs.method("maml", clip=1)], out="out"), "give a dict"),
        (lambda: fs.compare("sinusoid", {"a b": "maml", "a/b": "cml"}, out="out"), "share a folder"),
        (lambda: fs.compare("sinusoid", "maml", sweep={"clip": 1}, out="out"), "a list of values"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(call, message):
    with pytest.raises(fs.FlatshotError, match=message):
        call()
    assert not Path("out").exists()
