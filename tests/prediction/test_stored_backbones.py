"""Runs and predictors on backbones, as flatshot 0.1.0 saved them."""

import json
from pathlib import Path

import numpy as np
import pytest
from tiny_backbones import WORDS, save

import flatshot as fs

STORED = Path(__file__).parents[1] / "stored_runs" / "backbones"
ANSWERS = json.loads((STORED / "answers.json").read_text())
IMAGES = np.random.default_rng(0).random((6, 1, 8, 16), np.float32)


@pytest.fixture
def stored(name, monkeypatch):
    monkeypatch.setenv("FLATSHOT_BACKBONE", str(STORED / name / "backbone"))
    return STORED / name


def data_of(learner, stored, **options):
    source = STORED / "texts.csv" if learner.origin.inputs["kind"] == "text" else "digits"
    return fs.datasets.load(source, **learner.origin.options | {"backbone": stored / "backbone"}, **options)


@pytest.mark.parametrize("name", ANSWERS)
def test_they_answer_as_they_did(name, stored):
    learner = fs.load(stored / "run")
    is_text = learner.origin.inputs["kind"] == "text"
    adapted = learner.adapt(STORED / "texts.csv") if is_text else learner.adapt(IMAGES, [0, 0, 0, 1, 1, 1])
    adapted.save("again")
    for predictor in (fs.load_predictor(stored / "predictor"), adapted, fs.load_predictor("again")):
        found = predictor.predict_proba(WORDS[:2] if is_text else IMAGES[::3])
        np.testing.assert_allclose(found, ANSWERS[name]["probabilities"], atol=1e-5)
    data = data_of(learner, stored, prepared_as=learner.origin.spec)
    assert learner.evaluate(data.test, 8).accuracy == pytest.approx(ANSWERS[name]["accuracy"])


@pytest.mark.parametrize("name", ["swin", "mae", "cls-sentences"])
def test_a_run_on_wrong_features_must_be_trained_again(stored):
    learner = fs.load(stored / "run")
    with pytest.raises(fs.FlatshotError, match=r"trained on wrong features of .*, so train again"):
        data_of(learner, stored, prepared_as=learner.origin.spec)
    with pytest.raises(fs.FlatshotError, match="so train again"):
        learner.adapt(*([WORDS[:2]] if learner.origin.inputs["kind"] == "text" else [IMAGES[:2]]), ["a", "b"])


@pytest.mark.parametrize("name", ["sentences"])
def test_data_loaded_afresh_is_taken_where_its_features_are_the_same(name, stored):
    learner = fs.load(stored / "run")
    assert learner.evaluate(data_of(learner, stored).test, 8).accuracy == pytest.approx(ANSWERS[name]["accuracy"])


@pytest.mark.parametrize("name", ["vit"])
def test_data_loaded_afresh_is_refused_where_it_is_now_pooled_otherwise(stored):
    learner = fs.load(stored / "run")
    with pytest.raises(fs.FlatshotError, match="pooling = 'class-token', not 'pooler'"):
        learner.evaluate(data_of(learner, stored).test, 8)


def test_other_weights_in_the_backbones_place_are_refused(monkeypatch):
    save("vit")
    monkeypatch.setenv("FLATSHOT_BACKBONE", "vit")
    with pytest.raises(fs.FlatshotError, match="have changed since the run was trained"):
        fs.load(STORED / "vit" / "run").adapt(IMAGES[:2], ["a", "b"])
