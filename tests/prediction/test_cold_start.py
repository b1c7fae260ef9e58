"""A saved predictor answers without the modules that take long to import."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flatshot as fs

STORED = Path(__file__).parents[1] / "stored_runs"
SLOW = {"torch._dynamo", "torch._inductor", "sympy", "sklearn", "scipy", "pooch", "requests", "transformers"}
PROGRAM = """
import sys
import flatshot as fs
from PIL import Image
arrays, images, tables = sys.argv[1:]

def show():
    print(*sys.modules)

fs.load_predictor(arrays).predict([[0.0]])
Image.new("RGB", (8, 8)).save("image.png")
fs.load_predictor(images).predict("image.png")
fs.load_predictor(f"{tables}/messages-predictor").predict("my card")
show()

from flatshot.cli import main
assert main(["predict", f"{tables}/visits-predictor", f"{tables}/ben.csv", "--out", "rows.csv"]) == 0
assert main(["predict", images, "image.png", "--out", "images.csv"]) == 0
show()
"""


@pytest.mark.slow
def test_slow_modules_are_not_imported():
    fs.Learner(fs.models.mlp(), "maml").adapt(torch.rand(4, 1), torch.rand(4, 1)).save("arrays")
    folders = "arrays", STORED / "release-0.1.0" / "images-predictor", STORED / "tables-format-1"
    command = [sys.executable, "-c", PROGRAM, *folders]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    in_python, by_command = (set(line.split()) for line in printed.splitlines())
    assert not in_python & (SLOW | {"pandas", "pydantic", "flatshot.training"})
    assert not by_command & SLOW
