"""Takes the fastest of several candidates, among those that give the plain one's answer."""

import hashlib
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flatshot.core.errors import FlatshotWarning
from flatshot.datasets.cache import cache_folder
from flatshot.engine.runtime.timing import name_of, seconds_for

logger = logging.getLogger("flatshot")

Candidates = Mapping[str, Callable[..., Any]]
"""By name. The first is the plain one, which is always trusted."""


@dataclass(eq=False)
class Chooser:
    """A choice is `kept` by a run, or found in the cache, or else timed. It is checked in each of those cases."""

    precision: str
    kept: Mapping[str, str] = field(default_factory=dict)
    uses_cache: bool = True
    made: dict[str, str] = field(default_factory=dict)
    """The name of the candidate that was taken, by question."""
    seconds: dict[str, dict[str, float]] = field(default_factory=dict)
    """Of each candidate that was timed, by question."""
    dropped: dict[str, str] = field(default_factory=dict)
    """The faults that were reported, by candidate: at most one for each, and each reason once."""
    settled: dict[str, str] = field(default_factory=dict)
    """As `made`, but shared with the choosers that `afresh` gives."""

    def afresh(self) -> "Chooser":
        """One that has `made` nothing yet, and knows all that this one does."""
        return replace(self, made={})

    def choose(
        self, work: str, candidates: Candidates, arguments: Sequence[Tensor], require_right: Callable[[Any], None]
    ) -> Callable[..., Any]:
        """`work` says what the candidates compute. `require_right` raises if given wrong results for `arguments`."""
        device = arguments[0].device
        if (known := self.recall(work, candidates, device)) is not None:
            return known
        question = self._question(work, device)
        name = self._settle(question, work, candidates, arguments, require_right)
        self.made[question] = self.settled[question] = name
        return candidates[name]

    def recall(self, work: str, candidates: Candidates, device: torch.device) -> Callable[..., Any] | None:
        """What `choose` would give, if that needs no trial."""
        plain, *others = candidates.values()
        if not others:
            return plain
        if (question := self._question(work, device)) not in self.settled:
            return None
        self.made[question] = name = self.settled[question]
        return candidates[name]

    def _question(self, work: str, device: torch.device) -> str:
        return f"{name_of(device)}, {self.precision}: {work}"

    def _settle(
        self,
        question: str,
        work: str,
        candidates: Candidates,
        arguments: Sequence[Tensor],
        require_right: Callable[[Any], None],
    ) -> str:
        plain, *_ = candidates

        def is_sound(name: str) -> bool:
            with self._dropping(name, work):
                if name != plain:
                    require_right(candidates[name](*arguments))
                return True
            return False

        known = self.kept.get(question) or (_cached(question) if self.uses_cache else "")
        if known not in candidates or not is_sound(known):
            self.seconds[question] = times = {}
            for name in [name for name in candidates if name != known and is_sound(name)]:
                with self._dropping(name, work):
                    times[name] = seconds_for(candidates[name], arguments)
            known = min(times, key=times.__getitem__, default=plain)
            if self.uses_cache and len(times) == len(candidates):  # What failed may work with a compiler or memory.
                _cache(question, known)
        return known

    @contextmanager
    def _dropping(self, name: str, work: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logger.debug("dropped %s for %s", name, work, exc_info=True)
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            is_news = name not in self.dropped and reason not in self.dropped.values()
            if is_news and not isinstance(error, torch.OutOfMemoryError):
                self.dropped[name] = reason
                warnings.warn(f"going on without the {name} form of {work}: {reason}", FlatshotWarning, stacklevel=1)


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _file_for(question: str) -> Path:
    return cache_folder() / "choices" / digest(f"{torch.__version__} {question}")


def _cached(question: str) -> str:
    """Empty if there is none. A damaged file names no candidate, and so counts as none."""
    with suppress(OSError):
        return _file_for(question).read_text(errors="replace")
    return ""


def _cache(question: str, name: str) -> None:
    with suppress(OSError):  # It is only timed again.
        (file := _file_for(question)).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name)
