"""The base of a method's exchangeable parts."""

import dataclasses
from typing import Any, ClassVar

from flatshot.core.errors import require_count, require_rate


@dataclasses.dataclass(frozen=True)
class Part:
    """A frozen dataclass of settings. Subclasses go by their lower-case name, in options and in saved runs."""

    kinds: ClassVar[dict[str, type["Part"]]] = {}

    def __init_subclass__(cls) -> None:
        if cls.__base__ is Part:
            cls.kinds = {}
        else:
            cls.kinds[cls.__name__.lower()] = cls

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is int:
                require_count(field.name, getattr(self, field.name))
            elif field.type is float:
                require_rate(field.name, getattr(self, field.name))

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    def settings(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
