"""The examples run, and learn."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")


@pytest.mark.parametrize("name", ["own_optimiser", "with_lightning"])
def test_an_example_beats_predicting_zero(name):
    assert runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["result"].mse < 2.5  # Zero scores 4.2.
