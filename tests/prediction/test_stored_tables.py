"""Runs and predictors of tables and text as commit dd70693 saved them, with the answers that it gave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import flatshot as fs
from flatshot.core.inputs import InputSpec
from flatshot.prediction.readers import reader_for

STORED = Path(__file__).parents[1] / "stored_runs/tables-format-1"
ANSWERS = json.loads((STORED / "answers.json").read_text())
EXAMPLES = {"visits": "ben.csv", "parts": "known-parts.csv", "messages": "known-messages.csv"}


@pytest.fixture(autouse=True)
def _stored(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.glob("*/run.json"):
        saved = json.loads(path.read_text())
        saved["data"]["source"] = str(tmp_path / saved["data"]["source"])
        path.write_text(json.dumps(saved))


def numbers(rows):
    return [row.get("probability", row["prediction"]) for row in rows]


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_run_predicts_as_it_did(command, name):
    rows = command("predict", f"{name}-run", "--support", EXAMPLES[name], EXAMPLES[name])
    assert numbers(rows) == pytest.approx(ANSWERS[name]["run"], abs=1e-5)


@pytest.mark.parametrize("name", ["visits", "messages"])
def test_a_predictor_answers_as_it_did(command, name):
    rows = command("predict", f"{name}-predictor", EXAMPLES[name])
    assert numbers(rows) == pytest.approx(ANSWERS[name]["run"], abs=1e-5)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_run_is_evaluated_on_the_rows_that_it_saw(command, name):
    """These tables have a row counter, copied texts, and groups and classes that differ only in case."""
    command("evaluate", f"{name}-run", "--list", "queries.csv")
    listed = pd.read_csv("queries.csv")
    assert listed.input.tolist() == ANSWERS[name]["queries"]
    assert numbers(listed.to_dict("records")) == pytest.approx(ANSWERS[name]["scores"], abs=1e-5)


@pytest.mark.filterwarnings("ignore:.*which pandas turns into an empty cell")
def test_a_predictor_reads_each_row_by_itself():
    predictor, expected = fs.load_predictor("visits-predictor"), ANSWERS["visits"]["run"]
    header, *lines = Path("ben.csv").read_text().splitlines()
    for line, answer in zip(lines, expected, strict=True):
        Path("one.csv").write_text(f"{header}\n{line}\n")
        assert predictor.predict("one.csv") == pytest.approx([answer], abs=1e-5)
    frame = pd.read_csv("ben.csv", sep=";", decimal=",", thousands=".", dtype={"day": str})
    assert frame.pain.isna().any()
    assert 1234 in frame.ward.tolist()
    np.testing.assert_allclose(predictor.predict(frame), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("cell", "message"), [({"dose": "4.500"}, "4500 or 4.5000"), ({"day": "01/02/2024"}, "2024-01-31")]
)
def test_a_predictor_refuses_what_its_run_did_not_record(cell, message):
    with pytest.raises(fs.FlatshotError, match=f"row 1.*{message}"):
        fs.load_predictor("visits-predictor").predict(
            {"day": "2024-02-01", "dose": 1, "pain": "Mild", "ward": 77} | cell
        )


def test_a_file_with_commas_is_not_taken_to_have_decimal_points():
    reader = fs.load_predictor("visits-predictor").reader

    def doses(*cells):
        rows = [{"day": "2024-02-01", "dose": cell, "pain": "Mild", "ward": 77} for cell in cells]
        pd.DataFrame(rows).to_csv("new.csv", index=False)
        return reader.gather("new.csv").values[:, 1].tolist()

    assert doses("4.500", "12,5") == [4500, 12.5]
    assert doses("4.500", "12.5") == [4.5, 12.5]
    with pytest.raises(fs.FlatshotError, match=r"4500 or 4\.5000"):
        doses("4.500")


def test_percent_signs_are_refused_where_a_run_had_fractions():
    share = {"name": "share", "mean": 0.4, "scale": 0.2, "gaps": False}
    inputs = {"kind": "table", "shape": [1], "target": {"name": "kind"}, "columns": [share]}
    rows = pd.DataFrame({"kind": np.arange(60) // 10, "share": ["20%", "60%"] * 30})
    with pytest.raises(fs.FlatshotError, match=r"write it as 20 or 0\.2"):
        reader_for(InputSpec.from_json(inputs), torch.float32).gather(rows)
    with pytest.raises(fs.FlatshotError, match=r"write 12% as 0\.12"):
        fs.datasets.load(rows, target="kind", ways=2, prepared_as=InputSpec.from_json(inputs))
    share |= {"mean": 40, "scale": 20}
    data = fs.datasets.load(rows, target="kind", ways=2, prepared_as=InputSpec.from_json(inputs))
    assert data.train.store[:2, 0].tolist() == [-1, 1]
