"""The manual's runner notices what is wrong with a page."""

from pathlib import Path

import pages
import pytest
import reader
import typer


def page_of(*blocks):
    Path("page.md").write_text("".join(f"Text.\n\n```{block}\n```\n\n" for block in blocks))
    return Path("page.md").resolve()


def test_commands_are_found_however_they_are_written():
    shell = """sh
A=1 flatshot train "a#b" \\
    --out run  # flatshot's own
flatshot methods && .venv/bin/flatshot datasets [--json] | head
torchrun --nproc-per-node 2 -m flatshot report run
pip install flatshot extra"""
    (block,) = pages.blocks(page_of(shell))
    assert block.commands == [["train", "a#b", "--out", "run"], ["methods"], ["datasets", "--json"], ["report", "run"]]


@pytest.mark.parametrize("command", ["train digits --out run --stepz 3", "train digits", "methods extra", "trian"])
def test_a_wrong_command_does_not_parse(command):
    with pytest.raises((typer.TyperException, AssertionError)):
        reader.parse(command.split())


def test_blocks_share_their_variables_and_only_a_marked_one_may_fail():
    assert reader.follow(page_of("python\na = 2", "python\n# Not run: wrong.\n1 / 0", "python\nprint(a)")) == ("2\n",)
    with pytest.raises(ZeroDivisionError):
        reader.follow(page_of("python\n1 / 0"))


def test_a_pages_files_are_written_and_its_commands_run_briefly():
    page = page_of(
        'toml title="long.toml"\nmethod = "anil"',
        'python title="mine.py"\nassert __name__ == "mine"',
        "sh\nflatshot train sinusoid --config long.toml --steps 1000000 --out out",
        "python\nimport mine\nlearner = fs.Learner(fs.models.mlp(), 'fomaml')",
        "python\nlearner.fit(fs.datasets.load('sinusoid').train, 1000000)",
    )
    printed, steps = reader.follow(page, "learner.steps_taken")
    assert "anil on sinusoid" in printed and steps == 3
    with pytest.raises(AssertionError, match="nowhere"):
        reader.follow(page_of("sh\nflatshot evaluate nowhere"))
