"""The examples run, and learn. So do the released ones."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = [ROOT / "tests/stored_runs/manual-0.1.0/examples", ROOT / "examples"]
DISTINCT = {file.read_bytes(): file for folder in FOLDERS for file in sorted(folder.glob("*.py"))}.values()
pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")


@pytest.mark.parametrize("file", DISTINCT, ids=lambda file: file.relative_to(ROOT).as_posix())
def test_an_example_beats_predicting_zero(file):
    assert runpy.run_path(str(file))["result"].mse < 2.5  # Zero scores 4.2.
