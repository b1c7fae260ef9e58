"""Methods by name, and the settings that change them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from flatshot.core.errors import FlatshotError, require_known
from flatshot.methods.method import ROLES, Method, part_for
from flatshot.methods.parts import types_of

_FIELDS = {field.name: field.type for field in dataclasses.fields(Method) if field.name not in ("name", *ROLES)}


class Preset(NamedTuple):
    """A named method, as `flatshot methods` lists it."""

    method: Method
    summary: str
    paper: str
    own_settings: frozenset[str]
    """The settings that it was registered with, which a data set's general defaults leave alone."""


METHODS: dict[str, Preset] = {}
"""Every named method."""


def register(name: str, summary: str, paper: str = "", *, replace: bool = False, **settings: Any) -> None:
    """Name a composition, for `flatshot.method` and the command line.

    Args:
        name: It must be new, unless `replace` is set or the method is the same as before.
        summary: One line for `flatshot methods`.
        paper: Where it was published.
        replace: Allow it to take the place of another method.
        **settings: As for `flatshot.method`, starting from MAML. A data set's defaults fill in only the others.

    Examples:
        >>> import flatshot as fs
        >>> fs.methods.register("sharp-anil", "ANIL with SAM outside", adapts="head", outer="sam")
        >>> fs.method("sharp-anil", alpha=0.1).outer
        SAM(alpha=0.1)
        >>> del fs.methods.METHODS["sharp-anil"]
    """
    composed = _changed(Method(name), settings)
    if not replace and name in METHODS and METHODS[name].method.to_json() != composed.to_json():
        raise FlatshotError(f"there is already a method {name!r}; choose another name, or pass replace=True")
    METHODS[name] = Preset(composed, summary, paper, frozenset([*settings, *["inner_steps"] * composed.is_metric]))


def method(name: str, **settings: Any) -> Method:
    """The named method, with some of its settings changed.

    Args:
        name: One of `flatshot.methods.METHODS`.
        **settings: Any field of `Method` or of its parts. A part is given as itself or by its name, such as
            `inner="sagm"`. A part's setting goes to every part that has it, so `alpha` sets both levels; with the role
            before it, as in `inner_alpha`, it goes to one. `co_learner=γ` adds CML.

    Examples:
        >>> import flatshot as fs
        >>> fs.method("boil", inner="sagm", delta=0.02, co_learner=1.0).inner
        SAGM(alpha=0.05, delta=0.02, clean=0.5)
    """
    require_known("method", name, METHODS)
    return _changed(METHODS[name].method, settings)


def setting_types() -> dict[str, Any]:
    """Every setting that `method` takes, with those of the parts imported so far, and its type."""
    of_parts = {
        prefix + name: hint
        for role, family in ROLES.items()
        for kind in family.kinds.values()
        for name, hint in types_of(kind).items()
        for prefix in ("", f"{role}_")
    }
    return of_parts | _FIELDS | dict.fromkeys(ROLES, str)


def _changed(base: Method, settings: Mapping[str, Any]) -> Method:
    parts = {role: part_for(role, settings.get(role, part)) for role, part in base.parts.items()}
    unused = settings.keys() - _FIELDS.keys() - ROLES.keys()
    for role, part in parts.items():
        if settings.get(role) == base.parts[role].kind:  # Naming the part that it has keeps that one's settings.
            part = base.parts[role]
        # A setting for one role comes second, and so wins over one for all.
        for prefix in ("", f"{role}_"):
            given = settings.keys() - (_FIELDS.keys() | ROLES.keys() if prefix else set())  # inner_lr is no part's lr.
            own = {key: settings[prefix + key] for key in part.settings() if prefix + key in given}
            parts[role] = part = dataclasses.replace(part, **own)
            unused -= {prefix + key for key in own}
    for key in sorted(unused):
        require_known("setting", key, sorted(setting_types()))
        in_use = ", ".join(f"{role} is {part.kind}" for role, part in parts.items() if _could_take(role, key))
        raise FlatshotError(f"{base.name} has no use for {key} ({in_use})")
    changes: dict[str, Any] = parts | {key: settings[key] for key in settings.keys() & _FIELDS.keys()}
    if changes["head"].is_metric:
        changes.setdefault("inner_steps", 0)
    return dataclasses.replace(base, **changes)


def _could_take(role: str, key: str) -> bool:
    return any(key in (name, f"{role}_{name}") for kind in ROLES[role].kinds.values() for name in types_of(kind))
