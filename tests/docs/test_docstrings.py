"""The examples in the source's docstrings run, and print what they show."""

import pages
import pytest
import reader

SOURCE = pages.ROOT / "src"
MODULES = [
    ".".join(file.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")
    for file in sorted(SOURCE.rglob("*.py"))
    if ">>> " in file.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("module", MODULES)
def test_the_examples_of_a_module(module):
    with reader.new_process() as python:
        count, failures = python.submit(reader.run_doctests, module).result()
    assert count and not failures, failures
