"""Follows a page as its reader would: Python in one interpreter, and each command in a process of its own.

None of it runs in pytest's process, where a method that a page registers would outlive the page.
"""

import ast
import contextlib
import doctest
import importlib
import io
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import belongings
import pages
import pytest
import shortening
import torch
import typer

_variables = {"__name__": "__main__"}


def new_process():
    """It is forked from one that has the slow libraries and none of flatshot."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "scipy.sparse", "sklearn.base", "pooch", "pandas"])
    return ProcessPoolExecutor(1, context, initializer=_begin, initargs=[dict(os.environ)])


def parse(arguments):
    """Raises as the command line would, and runs nothing."""
    command, context = _subcommand(arguments)
    if command and "--help" not in arguments:
        command.make_context(arguments[0], arguments[1:], parent=context)


def follow(page, *expressions):
    """Returns all that the page printed, and then the value of each expression among its variables."""
    printed = ""
    with new_process() as python:
        for block in pages.blocks(page):
            if block.file:
                Path(block.file).parent.mkdir(parents=True, exist_ok=True)
                Path(block.file).write_text(block.text, encoding="utf-8")
            elif block.is_program:
                printed += _result(python.submit(_printed_by, _execute, block, str(page)))
            else:
                printed += "".join(map(run_command, block.runnable_commands))
        return printed, *(python.submit(_evaluate, expression).result() for expression in expressions)


def run_command(arguments):
    with new_process() as shell:
        return _result(shell.submit(_printed_by, _command, arguments))


def run_doctests(module):
    """Returns how many examples ran, and the report of those that failed."""
    report = io.StringIO()
    with contextlib.redirect_stdout(report):
        results = doctest.testmod(importlib.import_module(module), verbose=False, optionflags=doctest.ELLIPSIS)
    return results.attempted, report.getvalue() if results.failed else ""


def _result(future):
    try:
        return future.result()
    except belongings.Unavailable as error:
        if "CI" in os.environ and "FLATSHOT_DATA" in os.environ:
            raise  # CI lays out its data, and must not pass over a page in silence.
        pytest.skip(str(error))


def _begin(environment):
    import pooch

    def refuse(self, url, *_, **__):
        raise belongings.Unavailable(f"FLATSHOT_DATA lacks the data at {url}")

    os.environ.clear()
    os.environ.update(environment, HF_HUB_OFFLINE="1")
    pooch.HTTPDownloader.__call__ = refuse
    torch.set_num_threads(1)
    torch.manual_seed(0)


def _printed_by(function, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        function(*arguments)
    return printed.getvalue()


def _subcommand(arguments):
    from flatshot.cli import app

    group = typer.main.get_command(app)
    context = group.make_context("flatshot", [], resilient_parsing=True)
    if arguments[0] in ("--help", "--version"):
        return None, context
    assert arguments[0] in group.commands, f"there is no command {arguments[0]}"
    return group.commands[arguments[0]], context


def _command(arguments):
    from flatshot.cli import main

    command, _ = _subcommand(arguments)
    options = [option for parameter in command.params for option in parameter.opts] if command else []
    written = arguments[arguments.index("--out") + 1] if "--out" in arguments else None
    belongings.provide({word.rstrip("/") for word in arguments if word != written}, _command)
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        status = main(shortening.shorten_command(arguments, options))
    assert status == 0, f"flatshot {' '.join(arguments)}\n{errors.getvalue()}"


def _execute(block, page):
    if len(_variables) == 1:
        sys.path.insert(0, str(Path.cwd()))
        shortening.shorten_library()
    importlib.invalidate_caches()
    if "mkdir(" not in block.text:  # Otherwise the block makes its own files.
        belongings.provide(belongings.words_of(block.text), _command)
    _variables.update(belongings.variables(block.text) | _variables)
    tree = ast.parse("\n" * block.line + block.text)  # So that a traceback shows the page's own lines.
    exec(compile(shortening.shorten_loops(tree), page, "exec"), _variables)


def _evaluate(expression):
    return eval(expression, _variables)
