import json

import pytest
import torch

from flatshot.cli import main
from flatshot.engine.kernels import matrix_products
from flatshot.experiments import doctor

pytestmark = pytest.mark.slow


def test_a_sound_machine_passes(run, monkeypatch):
    monkeypatch.setattr(doctor, "_WIDTH", 16)
    report = run("doctor")
    assert [check["passed"] for check in report["checks"]] == [True, True, True]
    assert report["machine"]["torch"] == torch.__version__
    assert {"grouped", "matrix product"} <= {row["form"] for row in report["kernels"]}


def test_a_wrong_kernel_and_a_wrong_gradient_are_reported(monkeypatch, capsys):
    monkeypatch.setattr(matrix_products, "forward", lambda *given, right=matrix_products.forward: -right(*given))
    monkeypatch.setattr("flatshot.engine.kernels.fusion.rescale", lambda x, scale, shift: x * scale[:, None, None])
    monkeypatch.setattr(doctor, "_WAYS", 2)  # Traces of other shapes than any test's, since these are wrong.
    monkeypatch.setattr(doctor, "_speed", lambda *_: "not timed")
    assert main(["doctor", "--json"]) == 1
    gradients, kernels, _ = json.loads(capsys.readouterr().out)["checks"]
    assert not gradients["passed"] and "1e-08 is allowed" in gradients["finding"]
    assert not kernels["passed"] and "matrix product: it is off by 2" in kernels["finding"]
