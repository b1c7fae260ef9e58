"""Results go to stdout, and progress to stderr."""

import json
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from flatshot.core.errors import FlatshotWarning
from flatshot.experiments.observer import Observer

_SECONDS_BETWEEN_LINES = 15


def console(*, stderr: bool = False) -> Console:
    """Names from users' data must not be read as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """Control characters in users' text are shown as escapes, so that a terminal does not obey them."""
    return re.sub(
        r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text
    )


@contextmanager
def warnings_as_lines() -> Iterator[None]:
    """flatshot's own warnings are about the user's data, so a line of source code would only confuse."""
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if issubclass(category, FlatshotWarning):
            print("warning:", printable(str(message)), file=sys.stderr)
        else:
            show_others(message, category, *place, **more)

    with warnings.catch_warnings(action="always", category=FlatshotWarning):
        warnings.showwarning = show
        yield


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False))


def print_rows(rows: Sequence[Mapping[str, Any]], *, as_json: bool) -> None:
    if as_json:
        return print_json(rows)
    table = Table(*(Column(name, overflow="fold") for name in rows[0]), box=None, pad_edge=False)
    for row in rows:
        table.add_row(
            *(printable(f"{value:.6g}" if isinstance(value, float) else str(value)) for value in row.values())
        )
    return console().print(table)


class Terminal(Observer):
    """A bar with the time left in a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        self._console = console(stderr=True)

    def say(self, message: str) -> None:
        self._console.print(printable(message), soft_wrap=True)

    @contextmanager
    def stage(self, name: str, total: int) -> Iterator[Callable[[int], None]]:
        if not self._console.is_terminal:
            yield self._logger(name, total)
            return
        columns = TextColumn(name, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        with Progress(*columns, TextColumn("left"), console=self._console, transient=True) as progress:
            bar = progress.add_task(name, total=total)
            yield lambda done: progress.update(bar, completed=done)

    def _logger(self, name: str, total: int) -> Callable[[int], None]:
        first: tuple[float, int] | None = None
        last_line = time.monotonic()

        def log(done: int) -> None:
            nonlocal first, last_line
            now = time.monotonic()
            # The pace is taken from the first report on, since the first step includes tracing.
            began, done_then = first = first or (now, done)
            if now - last_line >= _SECONDS_BETWEEN_LINES and done > done_then:
                left = timedelta(seconds=round((total - done) * (now - began) / (done - done_then)))
                self.say(f"{name}: {done}/{total}, {left} left")
                last_line = now

        return log
