"""Input specifications, and the JSON in which runs keep them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import flatshot as fs
from flatshot.core.inputs import InputSpec
from flatshot.datasets import Origin

STORED = Path(__file__).parents[1] / "stored_runs"
RUNS = {str(path.parent.relative_to(STORED)): json.loads(path.read_text()) for path in STORED.rglob("run.json")}
ROWS = pd.DataFrame(
    {
        "who": np.arange(24) // 4,
        "day": [f"2024-01-{day:02}" for day in range(1, 25)],
        "ward": ["a", "b"] * 12,
        "score": [1.0, 3.0, 2.0, 6.0] * 6,
    }
)


@pytest.mark.parametrize("name", sorted(name for name, run in RUNS.items() if run["data"]))
def test_what_a_stored_run_recorded_is_written_back_unchanged(name):
    saved = RUNS[name]["data"]
    assert InputSpec.from_json(saved["inputs"]).to_json() == saved["inputs"]
    assert Origin.from_json(saved).to_json().items() >= saved.items()


def test_a_table_is_recorded_with_its_readings():
    origin = fs.datasets.load(ROWS, target="ward", group="who", time="day", features=["score"]).train.origin
    saved = json.loads(json.dumps(origin.to_json()))
    assert Origin.from_json(saved) == origin
    numbers = {"mark": None, "delimiter": None, "largest": 6.0, "smallest": 1.0, "has_percent_signs": False}
    score = {"name": "score", "mean": 3.0, "scale": pytest.approx((56 / 15) ** 0.5), "gaps": False}
    assert saved["inputs"] == {
        "kind": "table",
        "shape": [1],
        "target": {"name": "ward", "classes": ["a", "b"], "reading": {"kind": "names", "are_numbers": False}},
        "columns": [score | {"reading": {"kind": "numbers", **numbers}}],
        "group": "who",
        "group_reading": {"kind": "names", "are_numbers": True},
        "time": "day",
        "time_reading": {"kind": "dates", "order": None, "first_year": 2024, "last_year": 2024},
    }


def test_a_spec_says_what_the_targets_are():
    values = fs.datasets.load(ROWS, target="score", group="who", time="day").train.origin.spec
    assert (values.is_anchored, values.is_regression, values.is_timed, values.group_column) == (True, True, True, "who")
    x, groups = np.random.default_rng(0).random((24, 3)), ROWS.who
    unscaled = fs.datasets.from_arrays(x, ROWS.score, groups=groups).train.origin.spec
    assert (unscaled.is_anchored, unscaled.is_regression, unscaled.outputs) == (False, True, 1)
    classes = fs.datasets.from_arrays(x, ROWS.ward, groups=groups).train.origin.spec
    assert (classes.is_regression, classes.shared_classes, classes.group_column) == (False, ("a", "b"), None)
    assert classes.to_json() == {"kind": "vector", "shape": [3], "target": {"classes": ["a", "b"]}}
    assert classes.is_known
    assert not Origin("").spec.is_known


def test_a_spec_of_another_kind_is_refused_by_name():
    waves = fs.datasets.load("sinusoid").train.origin.spec
    with pytest.raises(fs.FlatshotError, match="reads vector inputs, and this is a table"):
        fs.datasets.load(ROWS, target="score", group="who", prepared_as=waves)
    with pytest.raises(fs.FlatshotError, match=r"must be a run's origin\.spec, not a dict"):
        fs.datasets.load("sinusoid", prepared_as=waves.to_json())
    with pytest.raises(fs.FlatshotError, match="has vector inputs"):
        fs.datasets.read_images([], waves)
    with pytest.raises(fs.FlatshotError, match="unknown kind of input 'sound'"):
        InputSpec.from_json({"kind": "sound", "shape": [1]})
