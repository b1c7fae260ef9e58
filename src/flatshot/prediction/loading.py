"""Makes a predictor again from its folder."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from flatshot.core.episodes import Nested
from flatshot.core.errors import FlatshotError
from flatshot.core.inputs import InputSpec
from flatshot.engine import Loss, Network
from flatshot.engine.copies import independent_copy
from flatshot.methods import Head
from flatshot.methods.meta_model import MetaModel
from flatshot.methods.objectives import Prediction
from flatshot.methods.restoring import require_given, saved_head, saved_method, saved_model
from flatshot.models import CoLearner, seeded
from flatshot.prediction.adapted import Adapted
from flatshot.prediction.predictor import SUPPORT, Predictor
from flatshot.prediction.readers import reader_for
from flatshot.prediction.targets import OutputSpec
from flatshot.storage import runs


def load_predictor(
    folder: str | PathLike[str],
    *,
    model: nn.Module | None = None,
    co_learner: CoLearner | None = None,
    device: torch.device | str | None = None,
) -> Predictor:
    """Open what `Predictor.save` wrote. Like a run it holds no code, so import any part of your own first.

    Args:
        folder: The predictor's.
        model: A fresh one, if it was your own. The predictor takes a copy.
        co_learner: A fresh one, if it was your own.
        device: By default the CPU, or that of `model`.
    """
    saved = runs.read_description(folder := Path(folder))
    if "predictor" not in saved:
        raise FlatshotError(f"{folder} is a run, not an adapted predictor; open it with flatshot.load and adapt it")
    with runs.blaming(folder):
        lacks_co_learner = co_learner is None and saved["own_co_learner"]
        require_given(folder, model=model is None and saved["model"] is None, co_learner=lacks_co_learner)
        model, co_learner = independent_copy((model, co_learner))
        with seeded(0):
            meta_model = MetaModel(
                saved_model(saved, model, device), saved_method(saved), saved_head(saved), co_learner
            )
        meta_model.restore_decisions(saved)
        about, inputs = saved["predictor"], InputSpec.from_json(saved["data"]["inputs"] if saved["data"] else {})
        return Predictor(
            _adapted(meta_model, about, runs.read_weights(folder, saved)),
            reader_for(inputs, meta_model.first_trainable().dtype),
            OutputSpec(**about["meaning"]),
            {key: value for key, value in saved.items() if key not in (*runs.HEADER, "predictor")},
            _blanks(about["blanks"]),
        )


def _adapted(meta_model: MetaModel, about: dict[str, Any], tensors: dict[str, torch.Tensor]) -> Adapted:
    tensors = {name: tensor.to(meta_model.first_trainable().device) for name, tensor in tensors.items()}
    support = {name.removeprefix(SUPPORT): tensors.pop(name) for name in list(tensors) if name.startswith(SUPPORT)}
    if tensors.keys() != Network(meta_model, Loss(), about["norm"], training=False).tensors.keys():
        raise FlatshotError("the predictor's weights do not fit the model")
    saved = about["prediction"]
    prediction = Prediction(Head.named(**saved["head"]), saved["ways"], saved["by_co_learner"])
    meta_model.uses_head |= prediction.part.is_metric
    return Adapted(meta_model, about["norm"], prediction, tensors, support)


def _blanks(saved: Any) -> Nested:
    if isinstance(saved, str):
        dtype, shape = saved.removeprefix("torch.").split(maxsplit=1)
        return torch.ones(json.loads(shape), dtype=getattr(torch, dtype))
    return {name: _blanks(each) for name, each in saved.items()} if isinstance(saved, dict) else (*map(_blanks, saved),)
