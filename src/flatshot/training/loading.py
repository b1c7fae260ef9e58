"""Makes a learner again from its folder."""

from os import PathLike
from pathlib import Path

import torch
from torch import nn

from flatshot.core.errors import FlatshotError
from flatshot.core.targets import TargetSpec
from flatshot.datasets.tasks import Origin
from flatshot.engine import Engine, LossFunction
from flatshot.engine.losses import NAMED_LOSSES
from flatshot.methods.restoring import require_given, saved_head, saved_method, saved_model
from flatshot.models import CoLearner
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
    """Open a run. It holds no code, so import any part of your own first.

    Args:
        folder: What `Learner.save` or `flatshot train` wrote.
        model: A fresh one, if it was your own. The weights are loaded into it.
        loss: The same function, if it was your own.
        co_learner: A fresh one, if it was your own.
        device: By default the CPU, or that of `model`.
    """
    saved = runs.read_description(folder := Path(folder))
    if "predictor" in saved:
        raise FlatshotError(f"{folder} is an adapted predictor, not a run; open it with flatshot.load_predictor")
    with runs.blaming(folder):
        require_given(
            folder,
            model=model is None and saved["model"] is None,
            loss=loss is None and saved["loss"] not in (None, *NAMED_LOSSES),
            co_learner=co_learner is None and saved["own_co_learner"],
        )
        learner = Learner(
            saved_model(saved, model, device),
            saved_method(saved),
            loss=NAMED_LOSSES.get(saved["loss"]) if loss is None else loss,
            norm=saved["norm"],
            metric=saved["metric"],
            head=saved_head(saved),
            co_learner=co_learner,
            seed=saved["seed"],
            engine=Engine(**saved["engine"]),
        )
        learner.meta_model.restore_decisions(saved)
        if saved["targets"] is not None and learner.loss.name == saved["loss"]:
            spec, known = TargetSpec.from_json(saved["targets"]), learner.loss.known
            learner.loss.spec = spec if known is None or known.kind == spec.kind else None
        learner.steps_taken, learner.episodes_seen = saved["steps_taken"], saved["episodes_seen"]
        learner.origin = saved["data"] and Origin.from_json(saved["data"])
        learner.trained_classes, weights = saved["trained_classes"], runs.read_weights(folder, saved)
    try:
        learner.meta_model.load_state_dict(weights)
    except RuntimeError as error:
        raise FlatshotError(f"the weights in {folder} do not fit the model: {' '.join(str(error).split())}") from None
    return learner
