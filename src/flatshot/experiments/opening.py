"""Opens a run or a predictor for a command, with the user's own model if the command names its module."""

from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from torch import nn

from flatshot.core.errors import FlatshotError
from flatshot.experiments.config import METHOD, MODEL, Config, Settings, without
from flatshot.experiments.own_code import OwnModel
from flatshot.experiments.settings import checked, modules_of
from flatshot.experiments.setup import choose_device, make_own_model
from flatshot.prediction import Predictor
from flatshot.storage import runs
from flatshot.training.learner import Learner
from flatshot.training.loading import load, load_predictor

_SIZES = TypeAdapter(dict[str, bool | int | list[int] | None])


def open_run(folder: Path, asked: Settings) -> Learner:
    model = own_model(runs.read_description(folder), asked)
    return load(folder, model=model, device=choose_device(asked.get("device")))


def open_predictor(folder: Path, asked: Settings) -> Predictor:
    model = own_model(runs.read_description(folder), asked)
    return load_predictor(folder, model=model, device=choose_device(asked.get("device")))


def own_model(description: dict[str, Any], asked: Settings) -> nn.Module | None:
    """The model as training began it, if `--model` names its function, or `--import` the module of the recorded one."""
    model, recorded = asked.get("model"), description.get("model") or {"options": {}}
    if model is None and set(modules_of({"model": recorded.get("name")})) & set(modules_of(asked)):
        model = OwnModel.of(recorded["name"])
    if isinstance(model, str):
        raise FlatshotError("a run knows its built-in model; --model is for MODULE:FUNCTION of your own")
    if model is None:
        return None
    try:
        sizes = _SIZES.validate_python(recorded["options"], strict=True)
    except ValidationError:
        raise FlatshotError(f"{model.name} is called with sizes alone, and the run records other arguments") from None
    return make_own_model(model, sizes, description["seed"])


def recorded_config(description: dict[str, Any], asked: Settings) -> Config:
    """How a run was trained and tested, under what is `asked` now. Its learner knows its method and its model."""
    return Config(checked(without(description.get("settings", {}), METHOD, MODEL)), asked)
