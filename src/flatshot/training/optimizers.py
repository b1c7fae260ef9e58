"""Keeps the outer optimiser holding every parameter that is meant to train."""

import inspect
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from flatshot.core.errors import FlatshotError, require_rate
from flatshot.core.torch_internals import adams_kernel
from flatshot.methods import Solver

MakesOptimizer = Callable[[Iterable[nn.Parameter]], Optimizer]


class OuterOptimizer:
    """The user's own optimiser, or the solver's default one, which is made on first use and so after any `.to()`."""

    def __init__(
        self, own: Optimizer | MakesOptimizer | None, outer_lr: float | None, learner: nn.Module, model: nn.Module
    ) -> None:
        if outer_lr is not None:
            require_rate("outer_lr", outer_lr)
            if own is not None:
                raise FlatshotError("outer_lr is for the default optimiser; set the rate on your own instead")
        self.is_users_own, self._outer_lr = own is not None, outer_lr
        self._optimizer = None if own is None else _adopt(own, learner, model)
        self._trainable_so_far = [parameter for parameter in learner.parameters() if parameter.requires_grad]

    def made_for(self, learner: nn.Module, solver: Solver) -> Optimizer:
        if self._optimizer is None:
            kind, parameters = type(solver).outer_optimizer, list(learner.parameters())
            can_fuse = "fused" in inspect.signature(kind).parameters and parameters[0].device.type in ("cpu", "cuda")
            rate = solver.outer_lr if self._outer_lr is None else self._outer_lr
            self._optimizer = kind(parameters, rate, **{"fused": True} if can_fuse else {})
        return self._optimizer

    def keep_whole(self, tensors: Mapping[str, Tensor]) -> None:
        """Follow any parameter among these that is new or unfrozen, or refuse it if the user's optimiser lacks it."""
        self._hold_new_parameters(tensors)
        if self._optimizer is not None and not self.is_users_own:
            _follow_layouts(self._optimizer)

    def _hold_new_parameters(self, tensors: Mapping[str, Tensor]) -> None:
        known = set(map(id, self._trainable_so_far))
        if known.issuperset([id(tensor) for tensor in tensors.values() if tensor.requires_grad]):
            return
        parameters = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
        trainable = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        added = {name: parameter for name, parameter in trainable.items() if id(parameter) not in known}
        if self._optimizer is not None and self.is_users_own:
            _require_held(self._optimizer, added)
        elif self._optimizer is not None:
            _follow(self._optimizer, list(parameters.values()))
        self._trainable_so_far = list(trainable.values())


def take_step(optimizer: Optimizer, factor: float = 1.0) -> None:
    """`optimizer.step()`, with each learning rate times `factor` for this once."""
    if (kernel := adams_kernel(optimizer)) is not None:
        kernel(factor)
        return
    groups = [] if factor == 1 else optimizer.param_groups
    rates = [group["lr"] for group in groups]
    try:
        for group in groups:
            group["lr"] = group["lr"] * factor
        optimizer.step()
    finally:
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate


def _adopt(optimizer: Optimizer | MakesOptimizer, learner: nn.Module, model: nn.Module) -> Optimizer:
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


def _follow(optimizer: Optimizer, parameters: list[nn.Parameter]) -> None:
    """Give an optimiser of one group these parameters. Those that it had keep their state."""
    (group,) = optimizer.param_groups
    for dropped in set(group["params"]) - set(parameters):
        optimizer.state.pop(dropped, None)
    group["params"] = parameters


def _follow_layouts(optimizer: Optimizer) -> None:
    """A fused step walks the memory of a parameter and of its moments unchecked, and `.to()` or `.data` changes it."""
    if not optimizer.defaults.get("fused"):
        return
    states = {id(parameter): state for parameter, state in optimizer.state.items()}  # A tensor's hash is slow.
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if not parameter.is_contiguous() and torch.empty_like(parameter).stride() != parameter.stride():
                group["fused"] = False  # Its memory has gaps.
            state = states.get(id(parameter), {})
            moment = next((value for name, value in state.items() if name != "step"), None)
            if moment is None or _layout(moment) == _layout(parameter):
                continue
            if moment.shape != parameter.shape:
                state.clear()
            for name, value in state.items():
                state[name] = value.to(parameter.device) if name == "step" else torch.empty_like(parameter).copy_(value)


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _require_held(optimizer: Optimizer, added: dict[str, nn.Parameter]) -> None:
    held = _held_by(optimizer)
    for name, parameter in added.items():
        if parameter not in held:
            raise FlatshotError(
                f"{name!r} was added to the model, or unfrozen, after its optimiser was made, and would "
                "never train; give it to learner.optimizer.add_param_group, or make a new Learner"
            )


def _held_by(optimizer: Optimizer) -> set[nn.Parameter]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}
