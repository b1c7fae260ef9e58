import json
import os
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from flatshot.cli import main
from flatshot.methods import METHODS, Part

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the first test of each file that is not slow")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        first = {item.path: item for item in reversed(items) if not item.get_closest_marker("slow")}
        config.hook.pytest_deselected(items=[item for item in items if first.get(item.path) is not item])
        items[:] = [item for item in items if first.get(item.path) is item]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def forget_parts():
    """The test's own parts and methods end with it, or when this is called, as in a new process."""

    def forget():
        stack.close()
        for registry in (METHODS, *(family.kinds for family in Part.__subclasses__())):
            stack.enter_context(mock.patch.dict(registry))

    with ExitStack() as stack:
        forget()
        yield forget


@pytest.fixture
def run(capsys):
    def run(command):
        assert main([*command.split(), "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def refused(capsys):
    def refused(command):
        assert main(command.split()) == 2
        out, error = capsys.readouterr()
        assert not out and error.count("\n") == 1
        return error

    return refused


@pytest.fixture
def pictures(tmp_path, monkeypatch):
    monkeypatch.setenv("FLATSHOT_CACHE", str(tmp_path / "cache"))

    def write(*numbers, images=4):
        for number in numbers:
            (folder := Path("pictures", f"class{number:02}")).mkdir(parents=True, exist_ok=True)
            for image, pixels in enumerate(
                np.random.default_rng(number).integers(256, size=(images, 8, 8), dtype="u1")
            ):
                Image.fromarray(pixels).save(folder / f"{image}.png")

    write(*range(8))
    return write
