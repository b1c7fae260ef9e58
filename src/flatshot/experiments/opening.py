"""Opens a run or a predictor for a command, with the user's own model if the command names its module."""

import copy
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn

from flatshot.core.errors import FlatshotError
from flatshot.experiments.config import CODE, METHOD, MODEL, Config, Settings, Trait, only, without
from flatshot.experiments.own_code import OwnModel
from flatshot.experiments.settings import checked, modules_of
from flatshot.experiments.setup import choose_device, make_method, make_own_model
from flatshot.methods import Method
from flatshot.prediction import Predictor, load_predictor
from flatshot.storage import runs
from flatshot.training.learner import Learner
from flatshot.training.loading import load

_SIZES = TypeAdapter(dict[str, bool | int | list[int] | None])


def open_run(folder: Path, asked: Settings, takes: Trait | str = "device") -> Learner:
    """With any numbers of its method that are `asked` for. The caller `takes` some other settings itself."""
    changes = only(asked, METHOD)
    for name, value in without(asked, CODE, "device", takes).items():
        if name not in changes or not isinstance(value, int | float):
            raise FlatshotError(f"only numbers of a run's method can be changed after training, and not {name}")
    model = own_model(runs.read_description(folder), asked)
    learner = load(folder, model=model, device=choose_device(asked.get("device")))
    if "inner_steps" in changes:  # What was learned for each step is laid out for the steps of training.
        changes["test_steps"] = changes.pop("inner_steps")
    if changes:
        learner.method = _changed(learner, changes)
    return learner


def _changed(learner: Learner, changes: Settings) -> Method:
    """A setting that training turned into tensors, such as where learned rates start, would be ignored now."""

    def first_tensors(method: Method) -> dict[str, Tensor]:
        head: str | Literal[False] = learner.describe()["head"] or False
        return Learner(copy.deepcopy(learner.model), method, head=head, seed=learner.seed).state_dict()

    method = make_method(changes | {"method": learner.method})
    before, after = first_tensors(learner.method), first_tensors(method)
    if before.keys() != after.keys() or not all(before[name].equal(after[name]) for name in before):
        raise FlatshotError(f"what {method.name} learned depends on {' or '.join(changes)}; train again to change that")
    return method


def open_predictor(folder: Path, asked: Settings) -> Predictor:
    if changes := without(asked, CODE, "device"):
        raise FlatshotError(f"{folder} is already adapted; to change {min(changes)}, give the run that it came from")
    model = own_model(runs.read_description(folder), asked)
    return load_predictor(folder, model=model, device=choose_device(asked.get("device")))


def own_model(description: dict[str, Any], asked: Settings) -> nn.Module | None:
    """The model as training began it, if `--model` names its function, or `--import` the module of the recorded one."""
    model, recorded = asked.get("model"), description.get("model") or {"options": {}}
    if model is None and set(modules_of({"model": recorded.get("name")})) & set(modules_of(asked)):
        model = OwnModel.recorded(recorded["name"])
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
