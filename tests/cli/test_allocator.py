import ctypes
import os
import platform
import sys
from unittest import mock

import pytest
from zoo import make

import flatshot as fs
from flatshot.cli import main


@pytest.fixture
def mallopt(monkeypatch):
    library = mock.Mock()
    monkeypatch.setattr(ctypes, "CDLL", lambda name, *rest, load=ctypes.CDLL: load(name, *rest) if name else library)
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr(sys, "argv", ["flatshot", "--version"])
    for name in [name for name in os.environ if name.startswith(("MALLOC_", "GLIBC_TUNABLES"))]:
        monkeypatch.delenv(name)
    return library.mallopt


def test_malloc_is_tuned_only_in_the_commands_own_process(mallopt):
    model, episodes = make("mlp")
    fs.Learner(model, "fomaml").backward(episodes)
    assert main(["--version"]) == 0 and not mallopt.called
    assert main() == 0 and mallopt.call_count == 3


def test_the_users_own_tuning_is_left_alone(mallopt, monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "1000")
    assert main() == 0 and not mallopt.called
