"""Keeps the outer optimiser holding every parameter that is meant to train."""

from collections.abc import Callable, Iterable

from torch import nn
from torch.optim import Optimizer

from flatshot.core.errors import FlatshotError

MakesOptimizer = Callable[[Iterable[nn.Parameter]], Optimizer]


def adopt(optimizer: Optimizer | MakesOptimizer, learner: nn.Module, model: nn.Module) -> Optimizer:
    """The user's own, with whatever the learner has beside the model."""
    if not isinstance(optimizer, Optimizer):
        if not callable(optimizer):
            raise FlatshotError(f"optimizer must be one, or a function that makes one, not {optimizer!r}")
        return optimizer(learner.parameters())
    held = _held_by(optimizer)
    if held.isdisjoint(model.parameters()):
        raise FlatshotError("the optimiser holds none of this model's parameters")
    held.update(model.parameters())
    if added := [(name, parameter) for name, parameter in learner.named_parameters() if parameter not in held]:
        named = "param_names" in optimizer.param_groups[0]
        optimizer.add_param_group({"params": added if named else [parameter for _, parameter in added]})
    return optimizer


def follow(optimizer: Optimizer, parameters: list[nn.Parameter]) -> None:
    """Give an optimiser of one group these parameters. Those that it had keep their state."""
    (group,) = optimizer.param_groups
    for dropped in set(group["params"]) - set(parameters):
        optimizer.state.pop(dropped, None)
    group["params"] = parameters


def require_held(optimizer: Optimizer, added: dict[str, nn.Parameter]) -> None:
    held = _held_by(optimizer)
    for name, parameter in added.items():
        if parameter not in held:
            raise FlatshotError(
                f"{name!r} was added to the model, or unfrozen, after its optimiser was made, and would "
                "never train; give it to learner.optimizer.add_param_group, or make a new Learner"
            )


def _held_by(optimizer: Optimizer) -> set[nn.Parameter]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}
