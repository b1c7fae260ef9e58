"""What release 0.1.0 stored opens, answers as it did, resumes and extends."""

import hashlib
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from release_runs import COMMANDS, QUICK, array_model, arrays, fit_arrays, write_scans

import flatshot as fs
from flatshot.experiments import tables
from flatshot.storage import migrations, runs

STORED = Path(__file__).parents[1] / "stored_runs" / "release-0.1.0"
ANSWERS = json.loads((STORED / "answers.json").read_text())


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    monkeypatch.setenv("FLATSHOT_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    write_scans()


@pytest.fixture
def scans_in_place():
    """As if the image run had been trained in this folder."""
    before, here = ANSWERS["images"]["data"], str(Path("scans").resolve())
    for path in Path("images").glob("*.json"):
        path.write_text(path.read_text().replace(json.dumps(before), json.dumps(here)))
    for path in Path("images").rglob("*.checkpoint"):
        saved = torch.load(io.BytesIO(path.read_bytes()[32:]))
        saved["identity"]["data"]["source"] = here
        torch.save(saved, payload := io.BytesIO())
        path.write_bytes(hashlib.sha256(payload.getvalue()).digest() + payload.getvalue())


def test_an_image_run_keeps_its_split_and_its_score_when_its_data_has_moved(run):
    listed = run("evaluate images --data scans --list queries.csv")
    assert listed["accuracy"] == pytest.approx(ANSWERS["images"]["accuracy"])
    assert not any(name in Path("queries.csv").read_text() for name in fs.load("images").trained_classes)


def test_predictors_and_the_runs_that_they_came_from_answer_as_they_did():
    examples, (x, y) = {name: f"scans/{name}" for name in ("tissue0", "tissue5")}, arrays()
    for predictor in (fs.load_predictor("images-predictor"), fs.load("images").adapt(examples)):
        np.testing.assert_allclose(predictor.predict_proba("scans/tissue2"), ANSWERS["images-predictor"], atol=1e-5)
    adapted = fs.load("arrays", model=array_model()).adapt(x[y < 2], y[y < 2])
    for predictor in (fs.load_predictor("arrays-predictor", model=array_model()), adapted):
        np.testing.assert_allclose(predictor.predict_proba(x[:6]), ANSWERS["arrays-predictor"], atol=1e-5)


@pytest.mark.usefixtures("scans_in_place")
def test_an_image_run_extends_reading_its_scans_as_it_began_to_and_then_knows_them_by_content(run, refused):
    command = f"{COMMANDS['images']} --out images"
    assert run(command)["accuracy"] == ANSWERS["images"]["accuracy"]
    assert run(f"{command} --steps 6")["resumed_from"] == 4
    assert fs.load("images").origin.inputs["white"] == 2**16 - 1
    assert {runs.read_json(path)["format"] for path in Path("images").glob("*.json")} == {runs.FORMAT}

    Path("scans").rename("moved")
    assert run(f"{command} --steps 8".replace("scans", "moved"))["resumed_from"] == 6
    shutil.copy("moved/tissue0/0.png", "moved/tissue0/3.png")
    assert "other data" in refused(f"{command} --steps 8".replace("scans", "moved"))


@pytest.mark.usefixtures("scans_in_place")
@pytest.mark.parametrize("steps", [4, 6])
def test_other_classes_in_its_place_are_refused_and_leave_the_run_as_it_was(steps, run, refused):
    command, trained = f"{COMMANDS['images']} --out images --steps {steps}", fs.load("images").trained_classes[0]
    Path("scans", trained).rename("scans/other")
    assert "trained_classes" in refused(command)
    Path("scans/other").rename(Path("scans", trained))
    assert run(command)["resumed_from"] == 4


def test_an_unfinished_run_ends_as_it_would_have(run):
    result = run(f"{COMMANDS['unfinished']} --out unfinished")
    assert result["resumed_from"] == 2
    assert result["mse"] == pytest.approx(ANSWERS["unfinished"]["mse"], rel=1e-4)


def test_fit_goes_on_from_checkpoints_and_what_they_recorded_still_counts():
    with pytest.raises(fs.FlatshotError, match="split_seed = 0, not 1"):
        fit_arrays(6, "arrays-checkpoints", split_seed=1)
    history = fit_arrays(6, "arrays-checkpoints").history
    assert [row["loss"] for row in history] == pytest.approx(ANSWERS["arrays-extended"], rel=1e-4)
    assert ["best_step" in row for row in history] == [False, False, True]
    with pytest.raises(fs.FlatshotError, match="other data"):
        fit_arrays(6, "arrays-checkpoints", arrays()[0] + 1)


def test_a_comparison_renders_and_takes_more_seeds(run):
    rows, _ = tables.tables(runs.read_json(Path("comparison/comparison.json")))
    assert [(row["Method"], row["Inner LR"]) for row in rows] == [("maml", "-"), ("fomaml", "-")]
    result = run(f"{COMMANDS['comparison']} --seeds 2 --out comparison")
    assert [row["scores"][:1] for row in result["methods"]] == [
        row["scores"] for row in ANSWERS["comparison"]["methods"]
    ]
    assert [len(row["scores"]) for row in result["methods"]] == [2, 2]


def test_a_study_repeats_its_best_and_takes_more_trials(run, refused):
    command = f"{COMMANDS['study']} --out study"
    assert "seed = 0, not 1" in refused(f"{command} --seed 1")
    assert run(command)["best"] == ANSWERS["study"]["best"]
    assert run(f"{command} --trials 3")["trials"] == 3


def test_fit_does_not_go_on_with_scans_that_are_now_read_in_another_range():
    scans = {"source": "", "options": {}, "inputs": {"kind": "image"}}
    now = {"data": scans | {"inputs": {"kind": "image", "white": 4095}}}
    earlier = migrations.upgraded_identity({"format": 1, "identity": {"data": scans}}, now)
    with pytest.raises(fs.FlatshotError, match="white = 65535, not 4095"):
        runs.require_same(Path("checkpoints"), earlier, now)


def as_format_1(folder, edit):
    """The records in `folder` as format 1 has them, with `edit` applied to every mapping in them."""

    def earlier(record):
        if not isinstance(record, dict):
            return record
        if "inner_loss" in record:  # A method, whose parts were names.
            names = {role: record[role]["kind"] for role in ("rates", "adapts", "head", "co_mode")}
            record = record | names | {"temperature": 1.0, "context_size": 1}
        return edit({key: earlier(value) for key, value in record.items()})

    for path in Path(folder).rglob("*.json"):
        contents = earlier(json.loads(path.read_text())) | {"format": 1}
        for record in (contents, contents.get("plan", {})):
            if path.name in ("begun.json", "plan.json") and "data" in record:
                record["data"] = record["data"]["source"]
        path.write_text(json.dumps(contents))
    for path in Path(folder).rglob("*.checkpoint"):
        saved = torch.load(io.BytesIO(path.read_bytes()[32:]))
        torch.save(saved | {"format": 1, "identity": earlier(saved["identity"])}, payload := io.BytesIO())
        path.write_bytes(hashlib.sha256(payload.getvalue()).digest() + payload.getvalue())


@pytest.mark.parametrize("has_copies", [True, False])
@pytest.mark.parametrize(
    ("command", "more", "key"),
    [
        ("train --method maml", "--steps 2", "steps"),
        ("compare --methods maml --sweep inner-lr=0.1,0.2 --seeds 1", "--seeds 2", "seeds"),
    ],
)
def test_work_whose_queries_counted_copies_goes_on_with_fewer(command, more, key, has_copies, run, refused):
    if has_copies:
        shutil.copy("scans/tissue0/0.png", "scans/tissue0/1.png")
    command += f" scans --ways 2 --steps 1 --pretrain-steps 1 --out out {QUICK}"
    run(command)
    as_format_1(
        "out", lambda each: each | {name: each[name] + 1 for name in each.keys() & {"queries", "train_queries"}}
    )
    command = f"{command} {more}"
    if has_copies:
        assert run(command)[key] == run(command)[key] == 2
    else:
        assert "train_queries = 3, not 2" in refused(command)
