"""Makes a model and a method again from the description that a run or a predictor keeps."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import nn

from flatshot import models
from flatshot.core.errors import FlatshotError
from flatshot.methods.meta_model import check_model
from flatshot.methods.method import Method


def require_given(where: object, **lacking: bool) -> None:
    """A description holds no code, so what was the user's own must be passed again."""
    for name in filter(lacking.get, lacking):
        raise FlatshotError(f"{where} used your own {name}; open it in Python with flatshot.load(..., {name}=...)")


def saved_model(saved: Mapping[str, Any], model: nn.Module | None, device: torch.device | str | None) -> nn.Module:
    """The built-in model, or the user's fresh one, in the saved dtype and with the saved layers frozen."""
    model = models.build(models.Blueprint(**saved["model"])) if model is None else model
    check_model(model)
    dtype = getattr(torch, saved["dtype"])
    if next((parameter.dtype for parameter in model.parameters() if parameter.requires_grad), None) != dtype:
        model.to(dtype)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in saved["frozen"])
    return model.to(device)


def saved_method(saved: Mapping[str, Any]) -> Method:
    return Method.from_json(saved["method"], saved.get("imports"))


def saved_head(saved: Mapping[str, Any]) -> str | Literal[False]:
    head: str | None = saved["head"]
    return False if head is None else head
