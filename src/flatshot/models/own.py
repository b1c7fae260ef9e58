"""Makes a model with a function of the user's."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from flatshot.core.errors import FlatshotError
from flatshot.models.blueprints import Blueprint, labelled, seeded


class Difference(nn.Module):
    """Lets an ordinary model predict a table's values, which episodes give as changes from an anchor row.

    Args:
        model: From `[examples, features]` to `[examples, 1]`.

    Examples:
        >>> import torch
        >>> Difference(nn.Linear(3, 1))(torch.ones(4, 2, 3)).flatten().tolist()
        [0.0, 0.0, 0.0, 0.0]
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pairs: Tensor) -> Tensor:
        """From `[examples, 2, features]`, an input beside its anchor, to the difference of the model's outputs."""
        here, there = self.model(pairs.flatten(0, 1)).unflatten(0, (-1, 2)).unbind(1)
        change: Tensor = here - there
        return change


def build_own(function: Callable[..., Any], blueprint: Blueprint, seed: int = 0) -> nn.Module:
    """Call `function` with those of the blueprint's sizes that it accepts. `anchored` among them is for flatshot."""
    sizes = {name: size for name, size in blueprint.options.items() if name != "anchored"}
    signature = inspect.signature(function)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    accepted = {name: size for name, size in sizes.items() if takes_any or name in signature.parameters}
    try:
        signature.bind(**accepted)
    except TypeError as error:
        offer = ", ".join(f"{name}={size}" for name, size in sizes.items())
        raise FlatshotError(f"cannot call {blueprint.name} ({error}); it may take any of {offer}") from None
    if "width" in sizes.keys() - accepted.keys():
        raise FlatshotError(f"{blueprint.name} has no argument width; add one, or leave out --width")
    with seeded(seed):
        model: object = function(**accepted)
    if not isinstance(model, nn.Module):
        raise FlatshotError(f"{blueprint.name} must return an nn.Module, not {model!r:.80}")
    if blueprint.options.get("anchored"):
        model, accepted = Difference(model), accepted | {"anchored": True}
    return labelled(model, Blueprint(blueprint.name, accepted))
