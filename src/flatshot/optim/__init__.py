"""SAM, ASAM, GSAM and SAGM as ordinary optimisers, for training that has nothing to do with meta-learning."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from flatshot.core.errors import FlatshotError
from flatshot.core.torch_internals import BatchOrInstanceNorm
from flatshot.methods import directions
from flatshot.methods.directions import Direction

__all__ = ["ASAM", "GSAM", "SAGM", "SAM", "DirectedOptimizer"]


class DirectedOptimizer(Optimizer):
    """Hands `base` a `direction` in place of the gradient. Its parameter groups and state are `base`'s own.

    Here g is the gradient at the weights w, and g_p the gradient at w + e.

    Args:
        base: The optimiser that takes the step. Any will do but LBFGS.
        direction: Gives the offset e, and combines g and g_p. It sees all parameters as one vector, `[P]`.

    Examples:
        The plain direction is g, which for w² is 2.

        >>> import torch
        >>> import flatshot as fs
        >>> w = torch.nn.Parameter(torch.tensor([1.0]))
        >>> optimizer = fs.optim.DirectedOptimizer(torch.optim.SGD([w], lr=0.1), fs.methods.Plain())
        >>> optimizer.step(lambda: w.square().sum().backward())
        >>> w.detach()
        tensor([0.8000])
    """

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
        """Take one step, from the gradients at w and at w + e.

        Args:
            closure: Computes the loss, calls `backward` and returns the loss. The gradients are cleared for it.

        Returns:
            What `closure` returned at the unperturbed weights.
        """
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
    """Sharpness-aware minimisation ([Foret et al., 2021](https://arxiv.org/abs/2010.01412)).

    It follows g_p, the gradient at w + α g/‖g‖.

    Args:
        base: The optimiser that takes the step, such as `torch.optim.SGD(parameters)`.
        alpha: The radius α, which the paper calls ρ.

    Examples:
        The slope of w² is taken at 1.5, where it is 3.

        >>> import torch
        >>> import flatshot as fs
        >>> w = torch.nn.Parameter(torch.tensor([1.0]))
        >>> optimizer = fs.optim.SAM(torch.optim.SGD([w], lr=0.1), alpha=0.5)
        >>> optimizer.step(lambda: w.square().sum().backward())
        >>> w.detach()
        tensor([0.7000])
    """

    def __init__(self, base: Optimizer, alpha: float = directions.SAM.alpha) -> None:
        super().__init__(base, directions.SAM(alpha))


class ASAM(DirectedOptimizer):
    """Adaptive SAM, whose radius is relative to each weight ([Kwon et al., 2021](https://arxiv.org/abs/2102.11600)).

    It follows g_p, the gradient at w + α T²g/‖Tg‖. T is |w| + 0.01 on matrices and kernels, and 1 on vectors.

    Args:
        base: The optimiser that takes the step, such as `torch.optim.SGD(parameters)`.
        alpha: The relative radius α, which the paper calls ρ.

    Examples:
        The slope of w² is taken at 2 + 0.5 × 2.01, where it is 6.01.

        >>> import torch
        >>> import flatshot as fs
        >>> w = torch.nn.Parameter(torch.tensor([[2.0]]))
        >>> optimizer = fs.optim.ASAM(torch.optim.SGD([w], lr=0.1), alpha=0.5)
        >>> optimizer.step(lambda: w.square().sum().backward())
        >>> w.detach()
        tensor([[1.3990]])
    """

    def __init__(self, base: Optimizer, alpha: float = directions.ASAM.alpha) -> None:
        super().__init__(base, directions.ASAM(alpha))


class GSAM(DirectedOptimizer):
    """Surrogate-gap SAM ([Zhuang et al., 2022](https://arxiv.org/abs/2203.08065)).

    It follows SAM's g_p, less κ times the part of g that is orthogonal to g_p.

    Args:
        base: The optimiser that takes the step, such as `torch.optim.SGD(parameters)`.
        alpha: The radius α, which the paper calls ρ.
        kappa: The weight κ of the ascent, which the paper calls α. At 0 this is SAM.

    Examples:
        For w₁w₂, g is (1, 0) and g_p is (1, 1), so the direction is (0.75, 1.25).

        >>> import torch
        >>> import flatshot as fs
        >>> w = torch.nn.Parameter(torch.tensor([0.0, 1.0]))
        >>> optimizer = fs.optim.GSAM(torch.optim.SGD([w], lr=0.1), alpha=1.0, kappa=0.5)
        >>> optimizer.step(lambda: w.prod().backward())
        >>> w.detach()
        tensor([-0.0750,  0.8750])
    """

    def __init__(
        self, base: Optimizer, alpha: float = directions.GSAM.alpha, kappa: float = directions.GSAM.kappa
    ) -> None:
        super().__init__(base, directions.GSAM(alpha, kappa))


class SAGM(DirectedOptimizer):
    """Sharpness-aware gradient matching ([Wang et al., 2023](https://arxiv.org/abs/2303.10353)).

    It follows (g + g_p)/2, where g_p is the gradient at w + (α/‖g‖ − δ) g.

    Args:
        base: The optimiser that takes the step, such as `torch.optim.SGD(parameters)`.
        alpha: The radius α, which its authors' code calls rho.
        delta: The step δ back along the gradient, which their code calls alpha.

    Examples:
        The slopes of w² at 1 and at 1.3 average 2.3.

        >>> import torch
        >>> import flatshot as fs
        >>> w = torch.nn.Parameter(torch.tensor([1.0]))
        >>> optimizer = fs.optim.SAGM(torch.optim.SGD([w], lr=0.1), alpha=0.5, delta=0.1)
        >>> optimizer.step(lambda: w.square().sum().backward())
        >>> w.detach()
        tensor([0.7700])
    """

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
        if isinstance(layer, BatchOrInstanceNorm):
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
