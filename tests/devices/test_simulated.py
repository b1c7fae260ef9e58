"""Without a GPU this folder's tests run on a simulated one, which would change every other test in its process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from under_test import SWITCH


@pytest.mark.slow
def test_the_suite_passes_on_the_simulated_device():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", Path(__file__).parent]
    environment = os.environ | {SWITCH: "1", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
