import graphlib
import re
import tomllib
from pathlib import Path

import grimp
import pages
import reader

import flatshot


def test_no_module_imports_itself_through_others():
    """import-linter compares siblings, and so misses a cycle through a package's own `__init__`."""
    graph = grimp.build_graph("flatshot", cache_dir=None)
    settings = tomllib.loads((pages.ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    for known in settings["tool"]["importlinter"]["contracts"][-1].get("ignored_imports", []):
        for found in graph.find_matching_direct_imports(known):
            graph.remove_import(**found)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 1


def test_each_public_name_can_be_the_first_that_is_imported(subtests):
    for name in flatshot.__all__:
        with subtests.test(name), reader.new_process() as python:
            assert python.submit(eval, f"bool(__import__('flatshot').{name})").result()


def test_private_names_of_pytorch_are_used_in_one_file():
    private = re.compile(r"torch[\w.]*\.(_[a-zA-Z]|experimental)|from torch.* import .*\b_[A-Za-z]")
    source = Path(__file__).parents[1] / "src" / "flatshot"
    users = {path.name for path in source.rglob("*.py") if private.search(re.sub("#.*", "", path.read_text("utf-8")))}
    assert users == {"torch_internals.py"}
