"""Imports the code that a user names. Nothing that a run records is ever given to `import_module`."""

import importlib
import sys
import sysconfig
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from flatshot.core.errors import FlatshotError

_LIBRARIES = (str(Path(__file__).parents[1]), *(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")))


@dataclass(frozen=True)
class OwnModel:
    """A function that makes a model, and its `module:function`. Only what the user passed becomes one."""

    name: str
    function: Callable[..., Any]

    @classmethod
    def of(cls, given: str | Callable[..., Any]) -> "OwnModel":
        """From the function, or from its name, whose module is then imported."""
        if not isinstance(given, str):
            inner = given.func if isinstance(given, partial) else given
            return cls(f"{inner.__module__}:{getattr(inner, '__qualname__', type(inner).__qualname__)}", given)
        module, _, function = given.partition(":")
        try:
            found = attrgetter(function)(import_module(module))
        except AttributeError:
            found = None
        if not callable(found):
            raise FlatshotError(f"{module} has no function {function!r}; a model of your own is MODULE:FUNCTION")
        return cls(given, found)

    @classmethod
    def recorded(cls, name: str) -> "OwnModel":
        """From a run's word, once the user has named the module. What that module only imports is not trusted."""
        model, module = cls.of(name), name.partition(":")[0]
        inner = model.function.func if isinstance(model.function, partial) else model.function
        if not f"{getattr(inner, '__module__', '')}.".startswith(f"{module}."):
            raise FlatshotError(f"the run names {name}, which {module} does not define; to call it, add --model {name}")
        return model

    def to_json(self) -> str:
        return self.name


def import_module(name: str) -> object:
    """As `python -m` would find it: in the current folder, or installed."""
    if not all(map(str.isidentifier, name.split("."))) or name.endswith(".py"):
        raise FlatshotError(f"{name!r} is not a module's name; give it as `import` takes it, such as mine for mine.py")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
    with showing_where(f"cannot import {name}"):
        return importlib.import_module(name)


def require_passed(record: Path, needed: Collection[str], passed: Collection[str]) -> None:
    """Refuse to go on with what `record` describes unless the user has named every module that it needs."""
    if missing := [f"--import {module}" for module in dict.fromkeys(needed) if module not in passed]:
        raise FlatshotError(f"{record} needs your own code, which a run never imports; add {' '.join(missing)}")


@contextmanager
def showing_where(what: str) -> Iterator[None]:
    """Turns an error in the user's code into one line, with the last place in that code that it passed through."""
    try:
        yield
    except Exception as error:
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
        if isinstance(error, FlatshotError) and not own:
            raise
        place = f" ({own[-1].filename}, line {own[-1].lineno})" if own and not isinstance(error, SyntaxError) else ""
        raise FlatshotError(f"{what}: {type(error).__name__}: {error}{place}") from error


def _is_users(file: str) -> bool:
    return not file.startswith("<") and not any(map(Path(file).is_relative_to, _LIBRARIES))
