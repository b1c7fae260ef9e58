"""The errors that flatshot raises on purpose, and the checks that every layer shares."""

import difflib
import math
from collections.abc import Collection


class FlatshotError(ValueError):
    """Something the user can put right. The message is one line that names the cause."""


class UnsupportedModuleError(FlatshotError):
    """A module that flatshot cannot meta-train exactly."""


class DivergedError(FlatshotError):
    """A loss or a gradient was not finite. The weights were left as they were."""


class FlatshotWarning(UserWarning):
    """Something about an answer that the user should know. The command line prints it as one line."""


class NoImprovementWarning(FlatshotWarning):
    """No step of a training validated as well as the weights that it began with, so it ended on those."""


def require_known(kind: str, name: str, known: Collection[str]) -> None:
    """Refuse a name that is not among `known`, suggesting the nearest."""
    if name in known:
        return
    typed = str(name).lower()
    nearest = difflib.get_close_matches(typed, known, n=1) or [each for each in known if typed and typed in each]
    advice = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(filter(None, known))}"
    raise FlatshotError(f"unknown {kind} {name!r}; {advice}")


def require_count(name: str, value: object, minimum: int = 1) -> None:
    """Refuse anything but a whole number of at least `minimum`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < minimum:
        raise FlatshotError(f"{name} must be a whole number of at least {minimum}, not {value!r}")


def require_rate(name: str, value: object) -> None:
    """Refuse anything but a finite number that is not negative."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise FlatshotError(f"{name} must be a finite number that is not negative, not {value!r}")
