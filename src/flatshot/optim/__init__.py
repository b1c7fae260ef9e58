"""SAM, ASAM, GSAM and SAGM as ordinary optimisers, for training that has nothing to do with meta-learning."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer

from flatshot.core.errors import FlatshotError
from flatshot.methods import directions
from flatshot.methods.directions import Direction

__all__ = ["ASAM", "GSAM", "SAGM", "SAM", "DirectedOptimizer"]


class DirectedOptimizer(Optimizer):
    """Hands `base` a `direction` in place of the gradient. Its parameter groups and state are `base`'s own."""

    base: Optimizer
    direction: Direction

    def __init__(self, base: Optimizer, direction: Direction) -> None:
        if not isinstance(base, Optimizer):
            raise FlatshotError(f"expected an optimiser to wrap, such as torch.optim.SGD(parameters), not {base!r:.60}")
        if isinstance(base, torch.optim.LBFGS):
            raise FlatshotError("LBFGS searches along the true gradient of the loss, so it cannot follow a direction")
        # As when unpickling, this sets up the hooks and leaves the groups and the state to `base`.
        self.__setstate__({"base": base, "direction": direction})

    def __getstate__(self) -> dict[str, Any]:
        return {"base": self.base, "direction": self.direction}

    def __getattr__(self, name: str) -> Any:
        # Looked up each time, since loading a state dict replaces them.
        if name in ("param_groups", "state", "defaults"):
            return getattr(self.base, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.base.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self.base.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.base.load_state_dict(state_dict)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """`closure` computes the loss, calls `backward` and returns the loss. Returns it at the unperturbed weights."""
        if closure is None:
            raise FlatshotError(f"{type(self).__name__} takes two gradients a step, so it needs step(closure)")
        parameters: list[Tensor] = [each for group in self.param_groups for each in group["params"]]
        rewind = _bookmark_randomness({each.device for each in parameters})
        loss = self._backward(closure)
        if moving := [each for each in parameters if each.grad is not None]:
            gradient, weights = _flat_gradient(moving), _flatten(moving)
            # Optimisers seldom know names, and a bias or a norm's scale is a vector.
            is_bias = _flatten([torch.full_like(each, each.ndim < 2, dtype=torch.bool) for each in moving])
            if (offset := self.direction.offset(gradient, weights, is_bias)) is not None:
                rewind()
                with _moved(moving, weights, offset), _frozen_statistics():
                    self._backward(closure)
                direction = self.direction.combine(gradient, _flat_gradient(moving))
                self.zero_grad()
                for parameter, piece in _pieces(moving, direction):
                    parameter.grad = torch.empty_like(parameter).copy_(piece)
        self.base.step()
        return loss

    def _backward(self, closure: Callable[[], Any]) -> Any:
        self.zero_grad()
        with torch.enable_grad():
            return closure()


class SAM(DirectedOptimizer):
    """Sharpness-aware minimisation. `alpha` is the radius that its paper calls ρ."""

    def __init__(self, base: Optimizer, alpha: float = directions.SAM.alpha) -> None:
        super().__init__(base, directions.SAM(alpha))


class ASAM(DirectedOptimizer):
    """Adaptive SAM, whose radius is relative to each weight's size."""

    def __init__(self, base: Optimizer, alpha: float = directions.ASAM.alpha) -> None:
        super().__init__(base, directions.ASAM(alpha))


class GSAM(DirectedOptimizer):
    """Surrogate-gap SAM."""

    def __init__(
        self, base: Optimizer, alpha: float = directions.GSAM.alpha, kappa: float = directions.GSAM.kappa
    ) -> None:
        super().__init__(base, directions.GSAM(alpha, kappa))


class SAGM(DirectedOptimizer):
    """Sharpness-aware gradient matching. Its authors' code calls `alpha` rho and `delta` alpha."""

    def __init__(
        self, base: Optimizer, alpha: float = directions.SAGM.alpha, delta: float = directions.SAGM.delta
    ) -> None:
        super().__init__(base, directions.SAGM(alpha, delta))


def _flatten(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1).to(tensors[0].device) for tensor in tensors])


def _flat_gradient(parameters: list[Tensor]) -> Tensor:
    if any(each.grad is not None and each.grad.is_sparse for each in parameters):
        raise FlatshotError("sparse gradients are not supported; make the embedding with sparse=False")
    flat = _flatten([torch.zeros_like(each) if each.grad is None else each.grad for each in parameters])
    # In half precision, an ordinary norm is too small to invert safely.
    return flat.to(torch.promote_types(flat.dtype, torch.float32))


def _pieces(parameters: list[Tensor], flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for parameter, piece in zip(parameters, flat.split([each.numel() for each in parameters]), strict=True):
        yield parameter, piece.view(parameter.shape)


@contextmanager
def _moved(parameters: list[Tensor], weights: Tensor, offset: Tensor) -> Iterator[None]:
    """Copying the weights back is exact, and subtracting the offset would not be."""

    def assign(flat: Tensor) -> None:
        for parameter, piece in _pieces(parameters, flat):
            parameter.copy_(piece)

    assign(weights + offset)
    try:
        yield
    finally:
        assign(weights)


@contextmanager
def _frozen_statistics() -> Iterator[None]:
    """Whichever norm layers run within this get their running statistics back afterwards."""
    saved: dict[Tensor, Tensor] = {}

    def save(layer: nn.Module, inputs: object) -> None:
        if isinstance(layer, _NormBase):
            saved.update({buffer: buffer.clone() for buffer in layer.buffers() if buffer not in saved})

    try:
        with nn.modules.module.register_module_forward_pre_hook(save):
            yield
    finally:
        for buffer, value in saved.items():
            buffer.copy_(value)


def _bookmark_randomness(devices: set[torch.device]) -> Callable[[], None]:
    """Returns a function after which PyTorch draws again what it is about to draw now."""
    accelerators = {device: torch.get_device_module(device) for device in devices if device.type != "cpu"}
    host, states = torch.get_rng_state(), {device: kind.get_rng_state(device) for device, kind in accelerators.items()}

    def rewind() -> None:
        torch.set_rng_state(host)
        for device, state in states.items():
            accelerators[device].set_rng_state(state, device)

    return rewind
