"""Finds the code in a page of the manual."""

import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
NOT_RUN = "# Not run:"
"""A block whose first line begins so, and goes on to say why, is left alone."""

_FENCE = re.compile(r"^( *)```(\w*)([^\n]*)\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
_SHELLS = ("", "sh", "bash", "shell", "console")
_COMMAND = re.compile(r"(?:^|&&|;|\$ | -m )\s*(?:\w+=\S+ +)*(?:\S*/)?flatshot +([^\n]*?)(?=&&|\s[|;>]|\s+#|$)", re.M)


class Block(NamedTuple):
    language: str
    text: str
    line: int
    file: str | None
    """The name in `title="..."`, which the reader saves the block under."""

    @property
    def commands(self):
        """The arguments of each `flatshot` command, with a synopsis's optional parts put in."""
        if self.language not in _SHELLS or self.file:
            return []
        lines = _COMMAND.findall(self.text.replace("\\\n", ""))
        return [shlex.split(re.sub(r"(?<!\S)\[(-[^]]*)\]", r"\1", line)) for line in lines]

    @property
    def runnable_commands(self):
        """The rest are slow, and have tests of their own or need mini-ImageNet."""
        return [each for each in self.commands if not {"mini-imagenet", "doctor", "--budget", "all"} & set(each)]

    @property
    def is_program(self):
        return self.language == "python" and not self.file


def manual():
    return [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def all_blocks(page):
    text = page.read_text(encoding="utf-8")
    return [
        Block(
            fence[2],
            textwrap.dedent(fence[4]),
            text.count("\n", 0, fence.start(4)),
            next(iter(re.findall(r'title="(.+?)"', fence[3])), None),
        )
        for fence in _FENCE.finditer(text)
    ]


def blocks(page):
    return [block for block in all_blocks(page) if not block.text.startswith(NOT_RUN)]


def has_steps(page):
    return any(block.is_program or block.runnable_commands for block in blocks(page))
