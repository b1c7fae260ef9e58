"""Makes the method, the data and the model that a configuration describes."""

import dataclasses
import math
import os
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from flatshot import datasets, methods, models
from flatshot.backbones.tail_model import tail_blueprint
from flatshot.core.errors import FlatshotError, require_known
from flatshot.core.inputs import InputSpec
from flatshot.datasets import ClassTasks, GroupTasks, Origin, Splits, Tasks
from flatshot.experiments.config import BACKBONE, DATA, METHOD, TABLE, Config, Settings, only, without
from flatshot.experiments.own_code import OwnModel, showing_where
from flatshot.methods import SAGM, Method
from flatshot.models import Blueprint
from flatshot.models.own import build_own

Source = str | os.PathLike[str] | Splits
"""A benchmark's name, a folder or a file, or data that is already loaded."""

_CONV4S = ("conv4", "more-maml")
_MODELS = {
    "image": (*_CONV4S, "resnet12"),
    "vector": ("mlp",),
    "node": ("gcn",),
    "table": ("mlp",),
    "anchored": ("anchored-mlp",),
    "text": ("adapter", "mlp"),
    "backbone": ("adapter", "mlp"),
    "token": ("last-blocks",),
}


def make_method(settings: Settings) -> Method:
    """From the `method`, which is a name or a `Method`, and any settings of a method's."""
    changes = only(settings, METHOD)
    if changes.get("delta") == "auto":
        changes["delta"] = SAGM.delta  # Until a value has been chosen.
    if isinstance(chosen := changes.pop("method"), str):
        return methods.method(chosen, **changes)
    fields = {field.name: getattr(chosen, field.name) for field in dataclasses.fields(chosen)}
    name = fields.pop("name")
    made = methods.method(name if name in methods.METHODS else "maml", **fields | changes)
    return dataclasses.replace(made, name=name)


def taken_by(base: Settings, offered: Settings) -> Settings:
    """Those of the `offered` settings of a method's that the method which `base` describes has a use for."""
    taken: Settings = {}
    # Names of parts are tried first, since they decide which numbers have a use.
    waiting = sorted(only(offered, METHOD).items(), key=lambda item: not isinstance(item[1], str) or item[1] == "auto")
    with suppress(FlatshotError):  # Some are valid only together, as a metric head and no inner steps.
        make_method(dict(waiting) | base)
        return dict(waiting)
    for name, value in waiting:
        with suppress(FlatshotError):
            make_method(taken | {name: value} | base)
            taken[name] = value
    return taken


def choose_device(name: str | None) -> torch.device:
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise FlatshotError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from None


def origin_of(tasks: Tasks) -> Origin:
    if tasks.origin is None:
        raise FlatshotError("the data must come from flatshot.datasets, as from `load` or `from_arrays`")
    return tasks.origin


def load_data(source: Source, config: Config, prepared_as: InputSpec | None) -> Splits:
    options = config.arguments(DATA, TABLE, BACKBONE)
    if not isinstance(source, Splits):
        return datasets.load(source, device=choose_device(config.device), prepared_as=prepared_as, **options)
    if options:
        raise FlatshotError(f"{min(options)} is for loading data, and this is loaded; give it to what made the data")
    return source


def suited_to(data: Splits, config: Config, method: Method) -> tuple[Splits, Config]:
    """The data with its training episodes at their size, and the defaults that only the data can settle."""
    defaults, asked = config.defaults, config.asked
    if method.needs_classes and isinstance(data.train, GroupTasks):
        raise FlatshotError(f"{method.name} needs every class in every support set, which groups do not give")
    if method.needs_classes and data.train.ways is None:
        raise FlatshotError(f"{method.name} compares classes, and {origin_of(data.train).source} has values to predict")
    if isinstance(data.train, ClassTasks):
        train = _sized_for_training(data.train, config, method)
        data = dataclasses.replace(data, train=train)
        defaults = defaults | {"train_shots": train.shots, "train_queries": train.queries}
        defaults |= {"train_ways": train.ways} if config.train_ways else {}
    elif only(asked, "train_ways", "train_shots", "train_queries") or asked.get("pretrain_steps"):
        raise FlatshotError("train_ways, train_shots, train_queries and pretrain_steps are for tasks that are classes")
    if data.train.unit is not None:
        defaults = defaults | {"model": "anchored-mlp"}
    if (model := (defaults | asked)["model"]) not in _CONV4S:
        defaults = without(defaults, "radius")
    if isinstance(model, OwnModel):
        defaults = without(defaults, "width")
    return data, Config(defaults, asked)


def _sized_for_training(train: ClassTasks, config: Config, method: Method) -> ClassTasks:
    """A recipe may rearrange an episode's examples, but never needs more of them than the user asked for."""
    asked, room = config.asked, train.shots + train.queries
    shots = asked.get("train_shots", min(config.train_shots or train.shots, room - 1))
    fitting = max(1, min(config.train_queries or train.queries, room - shots))
    queries = asked["train_queries"] if "train_queries" in asked else asked.get("queries", fitting)
    takes_any = method.needs_classes and method.co_learner is None
    most = max(train.ways, min(config.train_ways or 0, len(train.classes)))
    ways = asked.get("train_ways", most if takes_any else train.ways)
    if ways != train.ways and not takes_any:
        raise FlatshotError(f"train_ways must be {train.ways} here: a linear head or a co-learner has fixed outputs")
    return train.resized(shots, queries, ways)


def make_model(config: Config, tasks: Tasks) -> nn.Module:
    """A fresh one for these tasks, whose weights depend only on the seed."""
    spec, model = origin_of(tasks).spec, config.model
    kind, shape, outputs = _what_a_model_reads(spec), list(spec.model_shape), tasks.ways or spec.outputs or 1
    name = model.name if isinstance(model, OwnModel) else model
    if config.radius and name not in _CONV4S:
        raise FlatshotError(f"radius is a setting of conv4, and this is {name}")
    options: dict[str, Any] = {} if config.width is None else {"width": config.width}
    options |= {"radius": config.radius} if config.radius else {}
    image = {"channels": shape[0], "size": shape[1:]} if kind == "image" else {}

    if isinstance(model, OwnModel):
        if kind == "token":
            raise FlatshotError(f"{name} can read a backbone's features but not hold its blocks; leave those out")
        sizes = {"inputs": math.prod(shape), "outputs": outputs, "shape": shape, **image, "ways": tasks.ways}
        return make_own_model(model, sizes | options | {"anchored": kind == "anchored"}, config.seed)
    require_known("model", name, sorted({name for names in _MODELS.values() for name in names}))
    if name not in _MODELS.get(kind, ()):
        raise FlatshotError(f"{name} cannot read {kind} inputs; use {' or '.join(_MODELS.get(kind, ['your own']))}")
    if spec.backbone and spec.are_tokens:
        blueprint = tail_blueprint(spec.backbone, outputs=outputs, **options)
    elif name == "more-maml":
        blueprint = Blueprint("conv4", {**image, "ways": tasks.ways, **options, "extra_blocks": 3})
    elif image:
        blueprint = Blueprint(name, {**image, "ways": tasks.ways, **options})
    else:
        blueprint = Blueprint(name.replace("-", "_"), {"inputs": shape[0], "outputs": outputs, **options})
    return models.build(blueprint, config.seed)


def _what_a_model_reads(spec: InputSpec) -> str:
    if spec.is_anchored:
        return "anchored"
    return "token" if spec.are_tokens else "backbone" if spec.backbone else spec.kind


def make_own_model(model: OwnModel, sizes: dict[str, Any], seed: int) -> nn.Module:
    with showing_where(f"{model.name} failed"):
        return build_own(model.function, Blueprint(model.name, sizes), seed)
