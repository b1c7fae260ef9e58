"""The defaults that make naming a data set and a method enough.

There is a TOML file for each kind of input. Its table `[all]` serves every data set of that kind, a table with a data
set's name overrides it, and a method's name below either, as in `[all.boil]`, overrides both. In place of a method's
name, `record` is what serves when neither a method nor any setting of one is given. What a method was
registered with wins over all but a table of its own name.
"""

import tomllib
from importlib import resources
from typing import Any

from flatshot.core.errors import require_known
from flatshot.experiments.settings import METHOD, Settings
from flatshot.methods import METHODS, Reptile

_GENERAL = {"method": "dgs-maml", "norm": "support", "seed": 0, "episodes": 600, "validation_episodes": 200}


def recipe(kind: str, source: str, asked: Settings) -> Settings:
    book = tomllib.loads(resources.files(__name__).joinpath(f"{kind}.toml").read_text(encoding="utf-8"))
    tables: list[dict[str, Any]] = [_GENERAL, book["all"], book.get(source, {})]

    def under(name: str) -> dict[str, Any]:
        return {key: value for table in tables for key, value in table.get(name, {}).items()}

    general = {key: value for table in tables for key, value in table.items() if not isinstance(value, dict)}
    record = {} if asked.given(METHOD) else under("record")
    method = asked.method or (general | record)["method"]
    require_known("method", method, METHODS)
    preset = METHODS[method]
    general = {key: value for key, value in general.items() if key not in preset.own_settings}
    if preset.method.is_metric:
        general.pop("inner_lr", None)  # It has no inner loop.
    if isinstance(preset.method.solver, Reptile):
        general.pop("outer_lr", None)  # That is a rate for Adam.
    values: dict[str, Any] = general | under(method) | record | {"method": method}
    if "pretrain_steps" in values and asked.steps is not None:
        values["pretrain_steps"] = max(0, values["pretrain_steps"] * asked.steps // values["steps"])
    return Settings.of(values)
