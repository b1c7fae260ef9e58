"""Every setting, declared once. Options, the keys of config files and Python's keywords all come from here.

Nothing here imports PyTorch, so that `--help` answers at once.
"""

import csv
import json
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import TYPE_CHECKING, Any, Literal

from flatshot.experiments.own_code import OwnModel

if TYPE_CHECKING:
    from flatshot.methods import Method

Settings = dict[str, Any]
"""Some settings by name, as a user, a file or a recipe gives them."""


class Section(StrEnum):
    """A setting's heading in `--help`."""

    METHOD = "Method"
    DATA = "Data"
    TABLE = "Tables and text"
    BACKBONE = "Backbone"
    MODEL = "Model"
    TRAINING = "Training"
    TESTING = "Testing"
    ENGINE = "Engine"


class Trait(Enum):
    """How a setting is treated."""

    FIT = auto()
    """It is the argument of `Learner.fit` that has its name."""
    NAMES = auto()
    """It is written with commas between its entries, and read as a list."""
    CODE = auto()
    """It may name the user's code, so every command that opens a run takes it."""
    MAY_CHANGE = auto()
    """It says how a run is computed or watched, not what it is, so it may differ when the run resumes."""
    SHARED = auto()
    """A recipe may give each method its own value. In a comparison all get the first method's."""
    EVALUATE = auto()
    """`evaluate` takes it."""
    CARRIED_OVER = auto()
    """It keeps the run's value when the run is evaluated on other data."""
    REPRODUCE = auto()
    """`reproduce` takes it."""
    SAME_CELL = auto()
    """It leaves a table's cell as it is defined, or says only how surely that is measured."""
    SAME_PACE = auto()
    """It changes how much work is done, or its answer, but not the time of a step."""


METHOD, DATA, TABLE, BACKBONE, MODEL, TRAINING, TESTING, ENGINE = Section
FIT, NAMES, CODE, MAY_CHANGE, SHARED, EVALUATE, CARRIED_OVER, REPRODUCE, SAME_CELL, SAME_PACE = Trait


@dataclass
class Setting:
    """An attribute of `Config`."""

    section: Section
    help: str
    traits: tuple[Trait, ...]
    default: Any
    """Where neither the user nor a recipe gives a value. A run does not store it."""
    search: tuple[float, float] | None
    """The range that `tune` searches, if not one around the default."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.annotation = name, owner.__annotations__[name]
        SETTINGS[name] = self

    def __get__(self, config: "Config | None", owner: type) -> Any:
        if config is None:
            return self
        value = config.settings.get(self.name, self.default)
        return next(csv.reader([value], skipinitialspace=True)) if NAMES in self.traits and value is not None else value

    def __set__(self, config: "Config", value: Any) -> None:
        raise AttributeError(f"a Config cannot be changed; give {self.name} to flatshot.configure")


SETTINGS: dict[str, Setting] = {}


def _setting(
    section: Section, help: str, *traits: Trait, default: Any = None, search: tuple[float, float] | None = None
) -> Any:
    return Setting(section, help, traits, default, search)


class Config:
    """The resolved settings of one training: what was asked for, over the defaults for the data and the method.

    Each setting is an attribute. One that is `None` is left to the method, the data set or the model.

    Args:
        defaults: The recipe for the data and the method.
        asked: What the user gave. It may have the settings of the user's own parts too.

    Examples:
        >>> import flatshot as fs
        >>> config = fs.Config({"steps": 300, "seed": 0}, {"steps": 50})
        >>> config.steps, config.path, config.to_json()
        (50, 'tuned', {'steps': 50, 'seed': 0})
    """

    method: "str | Method" = _setting(METHOD, "See `flatshot methods`. Default: the best recipe for the data.")
    alpha: float | None = _setting(
        METHOD, "α, the radius of the offset, at both levels.", SAME_PACE, search=(0.001, 0.5)
    )
    delta: float | Literal["auto"] | None = _setting(
        METHOD, "δ, gradient matching's step, at both levels, or auto.", SAME_PACE, search=(0.0005, 2.0)
    )
    co_learner: float | None = _setting(METHOD, "Add CML's co-learner, with this weight γ.", search=(0.05, 2.0))
    inner_steps: int | None = _setting(METHOD, "Steps of adaptation.", EVALUATE)
    test_steps: int | None = _setting(METHOD, "Steps of adaptation when predicting, if different.")
    inner_lr: float | None = _setting(METHOD, "β, the inner learning rate.", SAME_PACE)
    inner: str | None = _setting(METHOD, "The inner direction: plain, sam, asam, gsam, sagm or your own.")
    outer: str | None = _setting(METHOD, "The outer direction, likewise.")
    solver: str | None = _setting(METHOD, "How the meta-gradient is found: unrolled, implicit, reptile or your own.")
    inner_alpha: float | None = _setting(METHOD, "α of the inner level alone.")
    outer_alpha: float | None = _setting(METHOD, "α of the outer level alone.")
    inner_delta: float | None = _setting(METHOD, "δ of the inner level alone.")
    outer_delta: float | None = _setting(METHOD, "δ of the outer level alone.")
    kappa: float | None = _setting(METHOD, "GSAM's κ.")
    clean: float | None = _setting(METHOD, "The clean gradient's share in gradient matching.")
    clip: float | None = _setting(METHOD, "The largest norm of an inner direction.")
    first_order: bool | None = _setting(METHOD, "Treat inner directions as constants.")
    adapts: str | None = _setting(METHOD, "What adapts: all, head, body, no-norm, context or your own.")
    rates: str | None = _setting(METHOD, "Inner learning rates: fixed, per-weight, per-step, or another part's name.")
    head: str | None = _setting(METHOD, "linear, class-means, prototypes, matching, or another part's name.")
    inner_loss: str | None = _setting(METHOD, "What the inner loop descends, if not the task's loss: a part's name.")
    temperature: float | None = _setting(METHOD, "Divides the cosines of a matching head.")
    context_size: int | None = _setting(METHOD, "Entries in CAVIA's context vector.")
    multi_step: int | None = _setting(METHOD, "Outer steps over which MAML++'s loss moves to the last inner step.")
    minibatch: int | None = _setting(METHOD, "Examples in each of Reptile's inner steps.")
    proximal: float | None = _setting(METHOD, "iMAML's λ.")
    cg_steps: int | None = _setting(METHOD, "iMAML's steps of conjugate gradients.")

    ways: int | None = _setting(DATA, "Classes in an episode.", EVALUATE, CARRIED_OVER)
    shots: int | None = _setting(DATA, "Support examples of each class, or of a group.", EVALUATE, CARRIED_OVER)
    queries: int | None = _setting(DATA, "Queries of each class, or of a group.", EVALUATE, REPRODUCE)
    split_seed: int = _setting(DATA, "Draws the class splits, where none is published.", default=0)
    image_size: int | None = _setting(DATA, "The side that a folder's images are resized to.")
    channels: int | None = _setting(DATA, "1 reads a folder's images as grey, and 3 as colour.")

    target: str | None = _setting(TABLE, "The column to predict. Its classes are the tasks, unless --group is given.")
    group: str | None = _setting(TABLE, "The column whose values are the tasks, such as a patient's number.")
    time: str | None = _setting(TABLE, "The column by which a group's support set precedes its queries.")
    text: str | None = _setting(TABLE, "The column of text to read as the input.")
    features: list[str] | None = _setting(
        TABLE, "The input columns, with commas between them. Default: all the others.", NAMES
    )
    drop: list[str] | None = _setting(TABLE, "Columns that are not inputs, likewise.", NAMES)
    categorical: list[str] | None = _setting(TABLE, "Columns whose numbers are only codes, likewise.", NAMES)
    target_type: str | None = _setting(TABLE, "classes or values. Default: values, if it has three numbers or more.")

    backbone: str | None = _setting(BACKBONE, "A pretrained Hugging Face model, or its folder, for images or text.")
    backbone_blocks: int = _setting(BACKBONE, "How many of its last blocks adapt. Default: none.", default=0)
    backbone_size: int | None = _setting(BACKBONE, "The side of the images that it sees, if not its own.")

    imports: list[str] | None = _setting(
        MODEL, "A module of yours, installed or in this folder. It may be repeated.", NAMES, CODE, MAY_CHANGE, SAME_CELL
    )
    model: str | OwnModel = _setting(
        MODEL, "MODULE:FUNCTION for your own, or conv4, more-maml, resnet12, mlp, gcn or adapter.", CODE, SHARED
    )
    head_layer: str | None = _setting(MODEL, "The last layer of your own model, or none if it gives features.")
    width: int | None = _setting(MODEL, "Filters or hidden units in each layer.", SHARED, REPRODUCE)
    radius: float | None = _setting(MODEL, "The length that Conv-4's features are scaled to. 0 leaves them alone.")
    norm: str = _setting(
        MODEL, "Batch norm's statistics: support (default), transductive or running.", EVALUATE, REPRODUCE
    )

    steps: int = _setting(TRAINING, "Outer steps.", FIT, SHARED, REPRODUCE, SAME_CELL, SAME_PACE)
    meta_batch: int = _setting(TRAINING, "Tasks in each outer step.", FIT, SHARED, REPRODUCE)
    outer_lr: float | None = _setting(TRAINING, "The outer learning rate, at its peak.", SAME_PACE)
    schedule: str | None = _setting(TRAINING, "Of the outer learning rate: cosine, linear or constant.", FIT, SAME_PACE)
    train_ways: int | None = _setting(
        TRAINING, "Ways in training episodes, for a head that is made from the support set.", SHARED
    )
    train_shots: int | None = _setting(TRAINING, "Shots in training episodes, if different.", SHARED)
    train_queries: int | None = _setting(TRAINING, "Queries in training episodes, if different.", SHARED)
    pretrain_steps: int = _setting(
        TRAINING, "Steps of ordinary training on all training classes, first.", SAME_PACE, default=0
    )
    augment: list[str] = _setting(
        TRAINING, "Changes to training images: none, or of shift,warp,mirror,colour.", NAMES, default="none"
    )
    average: int | None = _setting(TRAINING, "Keep a moving average of the weights over about this many steps.", FIT)
    validate_every: int | None = _setting(TRAINING, "Steps between validations.", FIT, SHARED, SAME_PACE)
    validation_episodes: int = _setting(TRAINING, "Episodes in each validation.", FIT, REPRODUCE, SAME_CELL, SAME_PACE)
    seed: int = _setting(
        TRAINING, "Decides first weights, episodes and dropout.", SHARED, EVALUATE, REPRODUCE, SAME_CELL, SAME_PACE
    )
    tensorboard: bool = _setting(TRAINING, "Also log to RUN/tensorboard.", MAY_CHANGE, default=False)

    episodes: int = _setting(TESTING, "Test episodes.", SHARED, EVALUATE, REPRODUCE, SAME_CELL, SAME_PACE, default=600)
    predict_with: str = _setting(TESTING, "head, or co-learner for CML†.", EVALUATE, SAME_PACE, default="head")

    device: str | None = _setting(
        ENGINE, "cpu, cuda, cuda:1, ... Default: a GPU if there is one.", MAY_CHANGE, EVALUATE, REPRODUCE, SAME_CELL
    )
    precision: str = _setting(ENGINE, "full, tf32 or bf16.", REPRODUCE, default="full")
    path: str = _setting(
        ENGINE, "tuned, compiled, or plain to run the model's own Python.", REPRODUCE, SAME_CELL, default="tuned"
    )
    autotune: bool | None = _setting(
        ENGINE,
        "Compile on a CPU, or time a GPU's kernels and take the fastest. Default: if it pays.",
        MAY_CHANGE,
        REPRODUCE,
        SAME_CELL,
    )
    chunk: int | None = _setting(
        ENGINE, "Tasks computed at once. Default: as many as pays.", MAY_CHANGE, REPRODUCE, SAME_CELL
    )

    def __init__(self, defaults: Settings, asked: Settings) -> None:
        self.defaults, self.asked, self.settings = defaults, asked, defaults | asked

    @property
    def method_name(self) -> str:
        return self.method if isinstance(self.method, str) else self.method.name

    def arguments(self, *kinds: Section | Trait) -> Settings:
        """Those of these sections or traits that have a value, as keywords for the function that they are meant for."""
        return {name: getattr(self, name, value) for name, value in only(self.settings, *kinds).items()}

    def to_json(self) -> Settings:
        """The flat keys that a run stores and a config file takes."""
        return to_json(self.settings)

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in self.to_json().items())})"


def only(settings: Mapping[str, Any], *kinds: Section | Trait | str) -> Settings:
    """Those of these sections, traits or names. A setting that `Config` does not declare is one of the method's."""

    def kinds_of(name: str) -> set[Section | Trait | str]:
        return {name, SETTINGS[name].section, *SETTINGS[name].traits} if name in SETTINGS else {name, METHOD}

    return {name: value for name, value in settings.items() if kinds_of(name).intersection(kinds)}


def without(settings: Mapping[str, Any], *kinds: Section | Trait | str) -> Settings:
    unwanted = only(settings, *kinds)
    return {name: value for name, value in settings.items() if name not in unwanted}


def to_json(settings: Mapping[str, Any]) -> Settings:
    """In the order of their declaration. A model of the user's goes by its name, and a `Method` is written out."""
    ordered = {name: settings[name] for name in SETTINGS if name in settings} | dict(settings)
    values: Settings = json.loads(json.dumps(ordered, default=lambda value: value.to_json()))
    return values
