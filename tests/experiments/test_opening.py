"""A finished run, opened with other settings or for other data."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import flatshot as fs

QUICK = "--steps 2 --episodes 4 --validation-episodes 2 --meta-batch 2 --width 3 --path plain"
pytestmark = pytest.mark.usefixtures("in_a_scratch_folder", "pictures", "visits")


@pytest.fixture
def visits(in_a_scratch_folder):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["a", "b"])
    rows.assign(kind=[f"k{n % 10}" for n in range(200)], words=[f"word {n}" for n in range(200)]).to_csv("visits.csv")


@pytest.mark.parametrize(
    ("data", "trained_on", "others"),
    [
        ("pictures --ways 2", "images", ["visits.csv", "pictures/class00/0.png", "sinusoid", "cora"]),
        ("digits", "images", ["visits.csv", "sinusoid"]),
        ("visits.csv --target kind --features a,b --ways 2", "a table's rows", ["pictures", "digits", "sinusoid"]),
        ("visits.csv --target kind --text words --ways 2", "a table's texts", ["pictures", "digits"]),
        ("sinusoid", "vectors", ["pictures", "visits.csv", "digits"]),
    ],
)
def test_data_of_another_kind_is_refused_as_such(data, trained_on, others, run, refused):
    run(f"train {data} --method maml --out run {QUICK}")
    found = {"pictures": "is a folder", "sinusoid": "has vectors", "digits": "has images", "cora": "has a graph's"}
    for other in others:
        cause = f"the run was trained on {trained_on}, and {other} {found.get(other, 'is a file')}"
        assert cause in refused(f"evaluate run --data {other}")


def test_classes_are_refused_for_a_run_that_predicts_values(refused):
    data = fs.datasets.from_arrays(torch.rand(200, 1, 8, 16), torch.rand(200), groups=torch.arange(200) // 20)
    learner = fs.Learner(fs.models.conv4(1, (8, 16), 1, width=2), "maml", engine=fs.Engine("plain"))
    learner.fit(data.train, 1).save("run")
    assert "the run predicts values, and digits has classes" in refused("evaluate run --data digits")


def test_set_changes_how_a_run_adapts_in_every_command(run, refused):
    run(f"train pictures --ways 2 --method maml --out run {QUICK}")
    predict = "predict run pictures --support pictures"
    changed = run(f"{predict} --set inner_lr=0.01 --set inner_steps=3 --save predictor")
    learner = fs.load("run")
    learner.method = fs.method("maml", inner_lr=0.01, inner_steps=3)
    expected = learner.adapt(Path("pictures")).predict_proba(Path("pictures")).max(1)
    assert [row["probability"] for row in changed] == pytest.approx(expected)
    assert run("predict predictor pictures") == changed != run(predict)
    assert "already adapted" in refused("predict predictor pictures --set inner_lr=0.1")
    assert "not shots" in refused(f"{predict} --set shots=2")


@pytest.mark.parametrize(
    ("method", "change", "message"),
    [
        ("maml", "width=2", "not width"),
        ("maml", "adapts=head", "not adapts"),
        ("maml", "alpha=0.1", "no use for alpha"),
        ("maml", "co_learner=1", "depends on co_learner"),
        ("meta-sgd", "inner_lr=0.5", "depends on inner_lr"),
        ("cavia", "context_size=2", "depends on context_size"),
    ],
)
def test_what_training_decided_cannot_be_set_afterwards(method, change, message, run, refused):
    run(f"train sinusoid --method {method} --out run {QUICK}")
    assert message in refused(f"evaluate run --set {change}")


def test_running_statistics_need_a_training_that_stored_them(run, refused):
    run(f"train digits --method maml --out untrained {QUICK} --steps 0")
    assert "stored no statistics" in refused("evaluate untrained --norm running")
    data = fs.datasets.load("digits")
    fs.Learner(fs.models.conv4(1, (8, 16), 5, width=2), "maml").fit(data.train, 1).save("trained")
    assert run("evaluate trained --norm running --episodes 2")["norm"] == "running"
