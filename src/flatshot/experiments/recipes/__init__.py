"""The defaults that make naming a data set and a method enough.

There is a TOML file for each kind of input. Its table `[all]` serves every data set of that kind, a table with a data
set's name overrides it, and a method's name below either, as in `[all.boil]`, overrides both. In place of a method's
name, `record` is what serves when neither a method nor any setting of one is given. What a method was
registered with wins over all but a table of its own name.
"""

import tomllib
from importlib import resources
from typing import Any

import torch

from flatshot.core.errors import require_known
from flatshot.datasets import BENCHMARKS, ClassTasks, Splits
from flatshot.datasets.sources import kind_of
from flatshot.experiments.config import METHOD, Config, Settings, only, without
from flatshot.experiments.settings import checked
from flatshot.experiments.setup import Source, make_method, origin_of, taken_by
from flatshot.methods import METHODS, Fixed, Head, Method, Plain

_GENERAL = {"method": "dgs-maml", "norm": "support", "seed": 0, "episodes": 600, "validation_episodes": 200}


def resolve(source: Source, asked: Settings) -> Config:
    """What was `asked` for, over the method's own defaults, over the data set's. No data is read."""
    return Config(recipe(*_recipe_for(source, asked), asked), asked)


def recipe(file: str, data_set: str, asked: Settings) -> Settings:
    book = tomllib.loads(resources.files(__name__).joinpath(f"{file}.toml").read_text(encoding="utf-8"))
    tables: list[dict[str, Any]] = [_GENERAL, book["all"], book.get(data_set, {})]

    def under(name: str) -> Settings:
        return {key: value for table in tables for key, value in table.get(name, {}).items()}

    general = {key: value for table in tables for key, value in table.items() if not isinstance(value, dict)}
    record = {} if only(asked, METHOD) else under("record")
    chosen = asked.get("method") or _default_method((general | record)["method"], asked.get("head"))
    if isinstance(chosen, Method):  # It is whole already, so it takes no default of a method's.
        general, own, preset = without(general, METHOD), without(under(chosen.name), METHOD), METHODS.get(chosen.name)
        name = chosen.name
    else:
        require_known("method", name := chosen, METHODS)
        preset = METHODS[name]
        general, own = without(general, *preset.own_settings), under(name)
        if preset.method.is_metric:
            general = without(general, "inner_lr", "clip")

    # An outer learning rate suits one optimiser: the general one Adam, and a method's own that of its usual solver.
    optimizer = make_method(wanted := only(asked, METHOD) | {"method": chosen}).solver.outer_optimizer
    if optimizer is not torch.optim.Adam:
        general = without(general, "outer_lr")
    if preset and optimizer is not preset.method.solver.outer_optimizer:
        own = without(own, "outer_lr")
    defaults: Settings = general | own | record | {"method": name}
    if len(wanted) > 1:  # A part that was replaced takes its defaults with it.
        defaults = without(defaults, METHOD) | taken_by(wanted, defaults)
    if "steps" in asked:
        defaults |= pretraining_for(asked["steps"], defaults, defaults["steps"])
    return checked(defaults)


def _default_method(usual: str, head: str | None) -> str:
    """An inner loop's parts mean nothing under a head that has none. That head's own method serves, or ProtoNet."""
    is_bare = (METHODS[usual].method.inner, METHODS[usual].method.rates) == (Plain(), Fixed())
    if head not in Head.kinds or not Head.kinds[head].is_metric or is_bare:
        return usual
    bare = {name: each.method for name, each in METHODS.items() if each.own_settings == {"head", "inner_steps"}}
    return next((name for name, method in bare.items() if method.head.kind == head), "protonet")


def pretraining_for(steps: int, settings: Settings, out_of: int) -> Settings:
    """Any pre-training in `settings` keeps its share when a training of `out_of` steps takes `steps` instead."""
    return {name: max(0, count * steps // out_of) for name, count in only(settings, "pretrain_steps").items()}


def _recipe_for(source: Source, asked: Settings) -> tuple[str, str]:
    """The file of defaults, and the table in it."""
    if isinstance(source, Splits):
        origin = origin_of(source.test)
        options, name, kind = origin.options, origin.source, origin.spec.kind
        has_groups = not isinstance(source.test, ClassTasks)
    else:
        options, name, has_groups = asked, str(source), "group" in asked
        kind = "image" if kind_of(source) == "folder" else "table"
    if (options.get("backbone") or options.get("text")) and not has_groups:
        is_frozen = not options.get("backbone_blocks")
        return "features", "last-blocks" if not is_frozen else "backbone" if options.get("backbone") else "text"
    if name in BENCHMARKS and (isinstance(source, Splits) or kind_of(source) == "benchmark"):
        return BENCHMARKS[name].kind, name
    return (kind, "folder") if kind in ("image", "node") else ("table", "groups" if has_groups else "classes")
