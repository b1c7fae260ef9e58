"""Makes a learner or a predictor again from its folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from flatshot import models
from flatshot.core.errors import FlatshotError
from flatshot.core.targets import TargetSpec
from flatshot.datasets.tasks import Origin
from flatshot.engine import Engine, LossFunction
from flatshot.engine.losses import NAMED_LOSSES
from flatshot.methods import Method
from flatshot.methods.meta_model import check_model
from flatshot.models import Blueprint, CoLearner
from flatshot.prediction.predictor import Predictor, restore
from flatshot.storage import runs
from flatshot.training.learner import Learner


def load(
    folder: str | PathLike[str],
    *,
    model: nn.Module | None = None,
    loss: LossFunction | None = None,
    co_learner: CoLearner | None = None,
    device: torch.device | str | None = None,
) -> Learner:
    """Open a run, on the CPU unless `device` or `model` says otherwise.

    A run holds no code. If it was trained with your own `model`, `loss` or `co_learner`, pass a fresh one.
    """
    saved = runs.read_description(folder := Path(folder))
    if "predictor" in saved:
        raise FlatshotError(f"{folder} is an adapted predictor, not a run; open it with flatshot.load_predictor")
    with _blaming(folder):
        learner, weights = _rebuild(folder, saved, model, loss, co_learner, device), runs.read_weights(folder, saved)
    try:
        learner.assembly.load_state_dict(weights)
    except RuntimeError as error:
        raise FlatshotError(f"the weights in {folder} do not fit the model: {' '.join(str(error).split())}") from None
    return learner


def load_predictor(
    folder: str | PathLike[str],
    *,
    model: nn.Module | None = None,
    co_learner: CoLearner | None = None,
    device: torch.device | str | None = None,
) -> Predictor:
    """Open what `Predictor.save` wrote. Like a run it holds no code, so pass a fresh `model` if it was your own."""
    saved = runs.read_description(folder := Path(folder))
    if "predictor" not in saved:
        raise FlatshotError(f"{folder} is a run, not an adapted predictor; open it with flatshot.load and adapt it")
    with _blaming(folder):
        learner = _rebuild(folder, saved | {"loss": None, "targets": None}, model, None, co_learner, device)
        return restore(learner, saved["predictor"], runs.read_weights(folder, saved))


def _rebuild(
    folder: Path,
    saved: dict[str, Any],
    model: nn.Module | None,
    loss: LossFunction | None,
    co_learner: CoLearner | None,
    device: torch.device | str | None,
) -> Learner:
    """All but the weights."""
    lacking = {
        "model": model is None and saved["model"] is None,
        "loss": loss is None and saved["loss"] not in (None, *NAMED_LOSSES),
        "co_learner": co_learner is None and saved["own_co_learner"],
    }
    for name in filter(lacking.get, lacking):
        raise FlatshotError(f"{folder} used your own {name}; open it in Python with flatshot.load(..., {name}=...)")
    model = models.build(Blueprint(**saved["model"])) if model is None else model
    check_model(model)
    if model_dtype(model) != (dtype := getattr(torch, saved["dtype"])):
        model.to(dtype)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in saved["frozen"])
    learner = Learner(
        model.to(device),
        Method.from_json(saved["method"]),
        loss=NAMED_LOSSES.get(saved["loss"]) if loss is None else loss,
        norm=saved["norm"],
        metric=saved["metric"],
        head=saved["head"] if saved["head"] is not None else False,
        co_learner=co_learner,
        seed=saved["seed"],
        engine=Engine(**saved["engine"]),
    )
    learner.assembly.head_is_confirmed = saved["head_is_confirmed"]
    learner.assembly.frozen_norms = tuple(saved["frozen_norms"])
    if saved["targets"] is not None and learner.loss.name == saved["loss"]:
        spec, known = TargetSpec.from_json(saved["targets"]), learner.loss.known
        learner.loss.spec = spec if known is None or known.kind == spec.kind else None
    learner.steps_taken, learner.episodes_seen = saved["steps_taken"], saved["episodes_seen"]
    learner.origin, learner.trained_classes = saved["data"] and Origin(**saved["data"]), saved["trained_classes"]
    return learner


@contextmanager
def _blaming(folder: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError) as error:
        raise FlatshotError(f"{folder / runs.DESCRIPTION} is damaged: {error!r}") from None


def model_dtype(model: nn.Module) -> torch.dtype | None:
    return next((parameter.dtype for parameter in model.parameters() if parameter.requires_grad), None)
