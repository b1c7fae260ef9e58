"""Every setting of a training, once: the command line's options and a config file's keys both come from here."""

import dataclasses
import json
import tomllib
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from flatshot.core.errors import FlatshotError, require_known

DATA, MODEL, METHOD, TRAINING, TESTING, ENGINE = "Data", "Model", "Method", "Training", "Testing", "Engine"
TABLE = "Tables and text"


def _setting(group: str, help: str) -> Any:
    return dataclasses.field(default=None, metadata={"group": group, "help": help})


@dataclass(frozen=True)
class Settings:
    """What is `None` takes the default for the data set and the method."""

    method: str | None = _setting(METHOD, "See `flatshot methods`. Default: the best recipe for the data.")
    alpha: float | None = _setting(METHOD, "α, the radius of the offset, at both levels.")
    delta: float | Literal["auto"] | None = _setting(METHOD, "δ, gradient matching's step, at both levels, or auto.")
    co_learner: float | None = _setting(METHOD, "Add CML's co-learner, with this weight γ.")
    inner_steps: int | None = _setting(METHOD, "Steps of adaptation.")
    test_steps: int | None = _setting(METHOD, "Steps of adaptation when predicting, if different.")
    inner_lr: float | None = _setting(METHOD, "β, the rate of adaptation.")
    inner: str | None = _setting(METHOD, "The inner direction: plain, sam, asam, gsam or sagm.")
    outer: str | None = _setting(METHOD, "The outer direction, likewise.")
    inner_alpha: float | None = _setting(METHOD, "α of the inner level alone.")
    outer_alpha: float | None = _setting(METHOD, "α of the outer level alone.")
    inner_delta: float | None = _setting(METHOD, "δ of the inner level alone.")
    outer_delta: float | None = _setting(METHOD, "δ of the outer level alone.")
    kappa: float | None = _setting(METHOD, "GSAM's κ.")
    clean: float | None = _setting(METHOD, "The clean gradient's share in gradient matching.")
    clip: float | None = _setting(METHOD, "The largest norm of an inner direction.")
    first_order: bool | None = _setting(METHOD, "Treat inner directions as constants.")
    adapts: str | None = _setting(METHOD, "What adapts: all, head, body, no-norm or context.")
    rates: str | None = _setting(METHOD, "Inner rates: fixed, or learned per-weight or per-step.")
    head: str | None = _setting(METHOD, "linear, class-means, prototypes or matching.")
    temperature: float | None = _setting(METHOD, "Divides the cosines of a matching head.")
    context_size: int | None = _setting(METHOD, "Entries in CAVIA's context vector.")
    multi_step: int | None = _setting(METHOD, "Outer steps over which MAML++'s loss moves to the last inner step.")
    minibatch: int | None = _setting(METHOD, "Examples in each of Reptile's inner steps.")
    proximal: float | None = _setting(METHOD, "iMAML's λ.")
    cg_steps: int | None = _setting(METHOD, "iMAML's steps of conjugate gradients.")

    ways: int | None = _setting(DATA, "Classes in an episode.")
    shots: int | None = _setting(DATA, "Support examples of each class, or of a group.")
    queries: int | None = _setting(DATA, "Queries of each class, or of a group.")
    train_ways: int | None = _setting(DATA, "Ways in training episodes, for a head that is made from the support set.")
    train_shots: int | None = _setting(DATA, "Shots in training episodes, if different.")
    train_queries: int | None = _setting(DATA, "Queries in training episodes, if different.")
    split_seed: int | None = _setting(DATA, "Draws the class splits, where none is published.")
    image_size: int | None = _setting(DATA, "The side that a folder's images are resized to.")
    channels: int | None = _setting(DATA, "1 reads a folder's images as grey, and 3 as colour.")

    target: str | None = _setting(TABLE, "The column to predict. Its classes are the tasks, unless --group is given.")
    group: str | None = _setting(TABLE, "The column whose values are the tasks, such as a patient's number.")
    time: str | None = _setting(TABLE, "The column by which a group's support set precedes its queries.")
    text: str | None = _setting(TABLE, "The column of text to read as the input.")
    features: str | None = _setting(TABLE, "The input columns, with commas between them. Default: all the others.")
    drop: str | None = _setting(TABLE, "Columns that are not inputs, likewise.")
    categorical: str | None = _setting(TABLE, "Columns whose numbers are only codes, likewise.")
    target_type: str | None = _setting(TABLE, "classes or values. Default: values, if it has three numbers or more.")

    backbone: str | None = _setting(MODEL, "A pretrained Hugging Face model, or its folder, for images or text.")
    backbone_blocks: int | None = _setting(MODEL, "How many of its last blocks adapt. Default: none.")
    backbone_size: int | None = _setting(MODEL, "The side of the images that it sees, if not its own.")
    model: str | None = _setting(
        MODEL, "conv4, more-maml, resnet12, mlp, gcn or adapter. Default: what suits the data."
    )
    width: int | None = _setting(MODEL, "Filters or hidden units in each layer.")
    radius: float | None = _setting(MODEL, "The length that Conv-4's features are scaled to. 0 leaves them alone.")
    norm: str | None = _setting(MODEL, "Batch norm's statistics: support (default), transductive or running.")

    steps: int | None = _setting(TRAINING, "Outer steps.")
    meta_batch: int | None = _setting(TRAINING, "Tasks in each outer step.")
    outer_lr: float | None = _setting(TRAINING, "The outer rate, at its peak.")
    schedule: str | None = _setting(TRAINING, "Of the outer rate: cosine, linear or constant.")
    pretrain_steps: int | None = _setting(TRAINING, "Steps of ordinary training on all training classes, first.")
    augment: str | None = _setting(TRAINING, "Changes to training images: none, or of shift,warp,mirror,colour.")
    average: int | None = _setting(TRAINING, "Keep a moving average of the weights over about this many steps.")
    validate_every: int | None = _setting(TRAINING, "Steps between validations.")
    validation_episodes: int | None = _setting(TRAINING, "Episodes in each validation.")
    seed: int | None = _setting(TRAINING, "Decides the first weights, the episodes and dropout.")
    tensorboard: bool | None = _setting(TRAINING, "Also log to RUN/tensorboard.")

    episodes: int | None = _setting(TESTING, "Test episodes.")
    predict_with: str | None = _setting(TESTING, "head, or co-learner for CML†.")

    device: str | None = _setting(ENGINE, "cpu, cuda, cuda:1, ... Default: a GPU if there is one.")
    precision: str | None = _setting(ENGINE, "full, tf32 or bf16.")
    path: str | None = _setting(ENGINE, "tuned, compiled, or plain to run the model's own Python task by task.")
    chunk: int | None = _setting(ENGINE, "Tasks computed at once. Default: as many as pays.")

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Settings":
        """From keys written with hyphens or underscores, checking their names and types."""
        checked = {}
        for key, value in values.items():
            require_known("setting", name := key.replace("-", "_"), TYPES)
            fits = type(value) is TYPES[name] or (type(value), TYPES[name]) == (int, float)
            if not (fits or value is None or (name, value) == ("delta", "auto")):
                raise FlatshotError(f"{key} must be {_TYPE_NAMES[TYPES[name]]}, not {value!r}")
            checked[name] = value
        return cls(**checked)

    @classmethod
    def parse(cls, name: str, text: str) -> "Settings":
        """One setting, as it is typed on a command line."""
        kind = TYPES.get(name.replace("-", "_"), str)
        try:
            value = {"true": True, "false": False}.get(text, text) if kind is bool else kind(text)
        except ValueError:
            value = text
        return cls.of({name: value})

    @classmethod
    def read(cls, path: Path) -> "Settings":
        """From a TOML file, or from a JSON one such as a run's own `run.json`."""
        try:
            text = path.read_text(encoding="utf-8-sig")
            values = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
            if not isinstance(values, dict):
                raise FlatshotError("it must map settings to values")
            return cls.of(values.get("settings", values))
        except (OSError, ValueError) as error:
            raise FlatshotError(f"cannot use the config {path}: {getattr(error, 'strerror', error)}") from None

    @classmethod
    def names(cls, *groups: str) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if not groups or field.metadata["group"] in groups]

    def given(self, *groups: str) -> dict[str, Any]:
        """The settings that have a value, from `groups` or from all."""
        return {name: value for name in self.names(*groups) if (value := getattr(self, name)) is not None}

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: value for name, value in self.given().items() if name in names}

    def to_toml(self) -> str:
        import tomli_w

        return tomli_w.dumps(self.given())

    def __or__(self, other: "Settings") -> "Settings":
        """`other` wins where it has a value."""
        return dataclasses.replace(self, **other.given())


TYPES: dict[str, type] = {field.name: typing.get_args(field.type)[0] for field in dataclasses.fields(Settings)}
_TYPE_NAMES = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}
