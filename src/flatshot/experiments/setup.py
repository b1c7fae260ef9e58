"""Turns settings into data and a learner, refusing bad ones before any work starts."""

import csv
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from flatshot import datasets, methods, models
from flatshot.backbones.tail_model import tail_blueprint
from flatshot.core import ranks
from flatshot.core.errors import FlatshotError, NoImprovementWarning, require_count, require_known
from flatshot.datasets import Augmented, ClassTasks, Origin, Splits, Tasks
from flatshot.datasets.sources import kind_of
from flatshot.engine import Engine
from flatshot.experiments.recipes import recipe
from flatshot.experiments.settings import METHOD, TABLE, Settings
from flatshot.methods import SAGM, Method
from flatshot.models import Blueprint
from flatshot.training.fitting import Fit, Plan
from flatshot.training.learner import Learner
from flatshot.training.pretraining import pretrain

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
_DATA_OPTIONS = ("ways", "shots", "queries", "split_seed", "image_size", "channels")
_BACKBONE_OPTIONS = ("backbone", "backbone_blocks", "backbone_size")
_PLAN = ("steps", "meta_batch", "schedule", "validate_every", "validation_episodes", "average")
_COLUMN_LISTS = ("features", "drop", "categorical")


@dataclass(frozen=True)
class Experiment:
    settings: Settings
    """With the recipe's values filled in."""
    recipe: Settings
    data: Splits
    training: Tasks
    """`data.train`, with any augmentation."""
    learner: Learner

    @property
    def plan(self) -> dict[str, Any]:
        """The arguments for `fit`."""
        return self.settings.pick(*_PLAN)

    @property
    def data_identity(self) -> dict[str, str]:
        """As `runs.require_same` compares it."""
        origin = origin_of(self.data.test)
        return {"source": origin.source, "digest": origin.digest}

    @property
    def copies(self) -> int:
        return origin_of(self.data.test).copies

    @property
    def settings_identity(self) -> dict[str, Any]:
        """For `runs.require_same` too, in work whose every part loads the backbone afresh."""
        settings, backbone = self.settings.given(), origin_of(self.data.test).inputs.get("backbone")
        return settings | ({"backbone": {"name": settings["backbone"], "files": backbone["files"]}} if backbone else {})

    def fit(self, **options: Any) -> None:
        """Train by the plan. The commands say in their own words if training did not help."""
        with warnings.catch_warnings(action="ignore", category=NoImprovementWarning):
            self.learner.fit(self.training, validate=self.data.val, **self.plan | options)

    def pretrain(self, report: Callable[[Fit], None] | None = None, checkpoints: Path | None = None) -> None:
        if steps := self.settings.pretrain_steps:
            changes = _changes(self.settings)
            pretrain(self.learner, self.data.train, steps, augment=changes, checkpoints=checkpoints, report=report)

    def start_from(self, pretrained: "Experiment") -> "Experiment":
        """Pre-training depends on no setting of the method, so a search does it once."""
        self.learner.model.load_state_dict(pretrained.learner.model.state_dict())
        self.learner.seconds_trained = pretrained.learner.seconds_trained
        return self


def defaults_for(source: str, asked: Settings) -> Settings:
    return recipe(*_recipe_for(source, asked), asked)


def set_up(
    source: str, asked: Settings, earlier_recipe: Settings | None = None, prepared_as: dict[str, Any] | None = None
) -> Experiment:
    """A run that is resumed keeps its `earlier_recipe` and reads inputs as before, whichever release resumes it."""
    defaults = earlier_recipe or defaults_for(source, asked)
    settings = defaults | asked
    # Everything that can be checked without the data is, since loading may mean a download.
    if settings.group and (settings.head or methods.METHODS[str(settings.method)].method.head) != "linear":
        raise FlatshotError(f"{settings.method} needs every class in every support set, which groups do not give")
    method, device = make_method(settings), choose_device(settings.device)
    engine = Engine(**settings.pick("path", "precision", "chunk"), distributed=ranks.count() > 1)
    Plan(**settings.pick(*_PLAN))
    require_count("episodes", settings.episodes)
    require_count("seed", settings.seed, minimum=0)
    require_count("pretrain_steps", settings.pretrain_steps or 0, minimum=0)
    method.require_predictor(settings.predict_with or "head")

    options = settings.pick(*_DATA_OPTIONS, *_BACKBONE_OPTIONS) | settings.given(TABLE)
    options |= {
        key: next(csv.reader([names], skipinitialspace=True)) for key, names in settings.pick(*_COLUMN_LISTS).items()
    }
    data = datasets.load(source, device=device, prepared_as=prepared_as, **options)
    if data.train.ways is None and method.head != "linear":
        raise FlatshotError(f"{method.name} compares classes, and {source} has values to predict")
    if isinstance(data.train, ClassTasks):
        train = _sized_for_training(data.train, settings, asked, method)
        settings = replace(settings, train_shots=train.shots, train_queries=train.queries)
        settings = replace(settings, train_ways=settings.train_ways and train.ways)
        data = replace(data, train=train)
    elif asked.pick("train_ways", "train_shots", "train_queries") or asked.pretrain_steps:
        raise FlatshotError("train_ways, train_shots, train_queries and pretrain_steps are for tasks that are classes")
    training = Augmented(data.train, changes) if (changes := _changes(settings)) else data.train
    if data.train.unit is not None and asked.model is None:
        settings = replace(settings, model="anchored-mlp")
    if settings.model not in _CONV4S:
        settings = replace(settings, radius=asked.radius)
    model = models.build(_blueprint(settings, data.test), settings.seed or 0).to(device)
    learner = Learner(model, method, engine=engine, **settings.pick("norm", "seed", "outer_lr"))
    return Experiment(settings, defaults, data, training, learner)


def _changes(settings: Settings) -> list[str]:
    return [] if settings.augment in (None, "none") else [name.strip() for name in settings.augment.split(",")]


def _recipe_for(source: str, asked: Settings) -> tuple[str, str]:
    """The file of defaults, and the table in it."""
    kind = kind_of(source)
    if (asked.backbone or asked.text) and not asked.group:
        return "features", "last-blocks" if asked.backbone_blocks else "backbone" if asked.backbone else "text"
    if kind == "table":
        return "table", "groups" if asked.group else "classes"
    return (datasets.BENCHMARKS[source].kind, source) if kind == "benchmark" else ("image", "folder")


def seeded(source: str, settings: Settings, count: int) -> list[Settings]:
    """One for each seed. A graph has so few classes that their draw decides the score, so each seed draws its own."""
    benchmark, first = datasets.BENCHMARKS.get(source), settings.seed or 0
    redraw = benchmark is not None and benchmark.kind == "node" and settings.split_seed is None
    return [
        replace(settings, seed=seed, split_seed=seed if redraw else settings.split_seed)
        for seed in range(first, first + count)
    ]


def make_method(settings: Settings) -> Method:
    chosen = settings.given(METHOD)
    if settings.delta == "auto":
        chosen["delta"] = SAGM.delta  # Until a value has been chosen.
    return methods.method(chosen.pop("method"), **chosen)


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
    assert tasks.origin is not None, "whatever `datasets.load` returns has one"
    return tasks.origin


def _sized_for_training(train: ClassTasks, settings: Settings, asked: Settings, method: Method) -> ClassTasks:
    """A recipe may rearrange an episode's examples, but never needs more of them than the user asked for."""
    room = train.shots + train.queries
    shots = asked.train_shots
    if shots is None:
        shots = min(settings.train_shots or train.shots, room - 1)
    queries = asked.train_queries if asked.train_queries is not None else asked.queries
    if queries is None:
        queries = max(1, min(settings.train_queries or train.queries, room - shots))
    ways, takes_any = asked.train_ways, method.head != "linear" and method.co_learner is None
    if ways is None and takes_any:
        ways = max(train.ways, min(settings.train_ways or 0, len(train.classes)))
    if ways not in (None, train.ways) and not takes_any:
        raise FlatshotError(f"train_ways must be {train.ways} here: a linear head or a co-learner has fixed outputs")
    return train.resized(shots, queries, ways)


def _blueprint(settings: Settings, tasks: Tasks) -> Blueprint:
    inputs, name = origin_of(tasks).inputs, str(settings.model)
    backbone = inputs.get("backbone")
    kind = inputs["kind"] if backbone is None else "token" if backbone["blocks"] else "backbone"
    if tasks.unit is not None:
        kind = "anchored"
    require_known("model", name, sorted({name for names in _MODELS.values() for name in names}))
    if name not in _MODELS[kind]:
        raise FlatshotError(f"{name} cannot read {kind} inputs; use {' or '.join(_MODELS[kind])}")
    options: dict[str, Any] = settings.pick("width")
    if settings.radius:
        if name not in _CONV4S:
            raise FlatshotError(f"radius is a setting of conv4, and this is {name}")
        options["radius"] = settings.radius
    (first, *rest), outputs = (backbone or inputs)["shape"], tasks.ways or inputs.get("outputs", 1)
    if backbone and backbone["blocks"]:
        return tail_blueprint(backbone, outputs=outputs, **options)
    if kind != "image":
        return Blueprint(name.replace("-", "_"), {"inputs": first, "outputs": outputs, **options})
    if name == "more-maml":
        name, options["extra_blocks"] = "conv4", 3
    return Blueprint(name, {"channels": first, "size": rest, "ways": tasks.ways, **options})
