"""The Triton kernels, on a GPU if there is one and otherwise under the interpreter."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")]
SHARED_MEMORY_OF_A_CONSUMER_GPU = 99 * 1024
BYTES_OF_A_FEW_REGISTERS = 128


def report(task, folder, *, interprets):
    environment = {"TRITON_INTERPRET": str(int(interprets)), "TRITON_CACHE_DIR": folder, "FLATSHOT_CACHE": folder}
    command = [sys.executable, Path(__file__).with_name("triton_cases.py"), task]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_every_kernel_gives_pytorchs_answer_alone_and_in_a_meta_gradient(tmp_path):
    found = report("check", str(tmp_path), interprets=not torch.cuda.is_available())
    assert found["dropped"] == {}
    assert len(found["alone"]) == 3 + 3 + 2 + 4 + 4  # A strided convolution's input gradient stays PyTorch's.
    operators = [form for question, form in found["in_a_model"].items() if "float32" in question]
    assert len(operators) == 7 and all(form.startswith("Triton") for form in [*found["alone"].values(), *operators])
    assert found["error"] < 1e-3


def test_every_kernel_compiles_for_ampere_and_hopper(tmp_path):
    compiled = report("compile", str(tmp_path), interprets=False)
    kernels = {"convolve", "correlate", "multiply_patches"}
    assert {(each["kernel"], each["target"]) for each in compiled} == {(k, t) for k in kernels for t in (80, 90)}
    assert all(each["bytes"] and each["uses_tensor_cores"] for each in compiled)
    assert max(each["spilled"] for each in compiled) <= BYTES_OF_A_FEW_REGISTERS
    assert max(each["shared"] for each in compiled if each["target"] == 80) <= SHARED_MEMORY_OF_A_CONSUMER_GPU
