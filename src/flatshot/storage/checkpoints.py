"""Checkpoints of a training in progress: atomic, checked when read, and written by one process at a time."""

import hashlib
import io
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from flatshot.core import ranks
from flatshot.core.errors import FlatshotError
from flatshot.storage import migrations, runs

# A kill loses a fiftieth of the time so far, within these limits.
_LEAST_SECONDS, _MOST_SECONDS, _SHARE_LOST = 2.0, 45.0, 0.02
_DIGEST_BYTES = 32


class Checkpoints:
    """The two latest states of the training that `identity` describes. A file is a SHA-256, then what it sums."""

    def __init__(self, folder: Path, identity: Mapping[str, Any], *, distributed: bool) -> None:
        self._folder, self._identity, self._distributed = folder, dict(identity), distributed
        self._began = self._saved = time.monotonic()
        self._signal: int | None = None

    @contextmanager
    def held(self) -> Iterator[None]:
        """Locks the folder, and puts off Ctrl-C and SIGTERM until `keep` has saved."""
        with ExitStack() as stack:
            ranks.from_first(lambda: stack.enter_context(runs.locked(self._folder)), distributed=self._distributed)
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, self._put_off))
            yield
        self._obey_signal()

    def _put_off(self, number: int, frame: object) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number

    def _obey_signal(self) -> None:
        if self._signal is not None:
            raise KeyboardInterrupt if self._signal == signal.SIGINT else SystemExit(128 + self._signal)

    def latest(self) -> Any:
        """`None` if there is none."""
        return ranks.from_first(self._read, distributed=self._distributed)

    def _read(self) -> Any:
        if (saved := read_latest(self._folder)) is None:
            return None
        runs.require_same(self._folder, migrations.upgraded_identity(saved, self._identity), self._identity)
        if saved["format"] < runs.FORMAT:  # It gains the data's digest even if no step is left to take.
            self._write(int(files_in(self._folder)[-1].stem.removeprefix("step-")), saved["state"])
        return saved["state"]

    def keep(self, step: int, state: Callable[[], Any], *, now: bool = False) -> None:
        """Call between steps. Saves if it is time to, and then obeys a signal that came meanwhile."""
        elapsed, since_saved = time.monotonic() - self._began, time.monotonic() - self._saved
        is_time = since_saved >= min(max(_LEAST_SECONDS, _SHARE_LOST * elapsed), _MOST_SECONDS)
        # A signal that comes during this call waits for the next, which is sure to save.
        is_stopping = self._signal is not None
        if (now or is_time or is_stopping) and not (self._distributed and ranks.own()):
            self._write(step, state())
        if is_stopping:
            self._obey_signal()

    def _write(self, step: int, state: Any) -> None:
        torch.save({"format": runs.FORMAT, "identity": self._identity, "state": state}, payload := io.BytesIO())
        contents = payload.getvalue()
        runs.replace_file(self._folder / f"step-{step:010}.checkpoint", hashlib.sha256(contents).digest() + contents)
        for old in (*files_in(self._folder)[:-2], *self._folder.glob(".step-*.partial")):
            old.unlink()
        self._saved = time.monotonic()


def read_latest(folder: Path) -> dict[str, Any] | None:
    """The `format`, `identity` and `state` of the last checkpoint, if there is one."""
    if not (files := files_in(folder)):
        return None
    contents = files[-1].read_bytes()
    if hashlib.sha256(contents[_DIGEST_BYTES:]).digest() != contents[:_DIGEST_BYTES]:
        fallback = f"go on from {files[-2].name}" if files[:-1] else "start again"
        raise FlatshotError(f"{files[-1]} is cut short or altered; delete it to {fallback}")
    saved: dict[str, Any] = torch.load(io.BytesIO(contents[_DIGEST_BYTES:]), map_location="cpu", weights_only=True)
    runs.require_readable(files[-1], saved["format"])
    return saved


def files_in(folder: Path) -> list[Path]:
    """The checkpoints, from the oldest to the latest."""
    return sorted(folder.glob("step-*.checkpoint"))
