"""Which way to step. One definition serves the inner loop, the outer loop and the plain optimisers.

With g the gradient at the weights w, a direction probes the gradient g_p at w + e and combines the two. The step always
starts from w. Tensors are `[..., P]`, and each row has its own norm.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from flatshot.methods.parts import NonNegative, Part, require_shape


@dataclass(frozen=True)
class Direction(Part):
    """Which way a step goes, at either level. Subclass it and write `offset`, and `combine` unless that gives g_p."""

    def offset(self, gradient: Tensor, weights: Tensor, is_bias: Tensor) -> Tensor | None:
        """e, or `None` to follow the gradient as it is.

        Args:
            gradient: `[..., P]`: g.
            weights: `[..., P]`: w.
            is_bias: `[P]`, true for the parameters with `bias` in their own name.
        """
        raise NotImplementedError

    def combine(self, gradient: Tensor, perturbed: Tensor) -> Tensor:
        """The direction, from g and g_p."""
        return perturbed

    def follow(self, gradient_at: Callable[[Tensor], Tensor], weights: Tensor, is_bias: Tensor) -> Tensor:
        """The direction at `weights`. Entries past the end of `is_bias` get a direction but are never offset."""
        gradient, movable = gradient_at(weights), len(is_bias)
        fixed = weights.shape[-1] - movable
        seen = (gradient[..., :movable], weights[..., :movable]) if fixed else (gradient, weights)
        if (offset := self.offset(*seen, is_bias)) is None:
            return gradient
        if getattr(offset, "shape", None) != is_bias.shape:  # One offset may serve every row.
            require_shape(offset, seen[0].shape, f"{self.kind}.offset")
        offset = torch.nn.functional.pad(offset, (0, fixed)) if fixed else offset
        direction = self.combine(gradient, gradient_at(weights + offset))
        require_shape(direction, gradient.shape, f"{self.kind}.combine")
        return direction


@dataclass(frozen=True)
class Plain(Direction):
    """The gradient g."""

    takes_rows: ClassVar[bool] = True

    def offset(self, gradient: Tensor, weights: Tensor, is_bias: Tensor) -> None:
        return None


@dataclass(frozen=True)
class SAM(Direction):
    """Sharpness-aware minimisation: g_p, with e = α g/‖g‖ ([Foret et al., 2021](https://arxiv.org/abs/2010.01412)).

    Args:
        alpha: α, the length of the offset.
    """

    alpha: NonNegative = 0.05
    takes_rows: ClassVar[bool] = True

    def offset(self, gradient: Tensor, weights: Tensor, is_bias: Tensor) -> Tensor:
        return self.alpha * inverse_norm(gradient) * gradient


@dataclass(frozen=True)
class ASAM(Direction):
    """Adaptive SAM: g_p, with e = α T²g/‖Tg‖ ([Kwon et al., 2021](https://arxiv.org/abs/2102.11600)).

    T is |w| + 0.01 on weights and 1 on biases.

    Args:
        alpha: α, the length of e/T.
    """

    alpha: NonNegative = 0.05
    takes_rows: ClassVar[bool] = True

    def offset(self, gradient: Tensor, weights: Tensor, is_bias: Tensor) -> Tensor:
        scale = torch.where(is_bias, 1, weights.abs() + 0.01)
        scaled = scale * gradient
        return self.alpha * inverse_norm(scaled) * scale * scaled


@dataclass(frozen=True)
class GSAM(Direction):
    """Surrogate-gap SAM: g_p − κ (g − ⟨g, g_p⟩ g_p/‖g_p‖²) ([Zhuang et al., 2022](https://arxiv.org/abs/2203.08065)).

    Args:
        alpha: α, the length of the offset e = α g/‖g‖.
        kappa: κ, how far the direction climbs the part of g that is orthogonal to g_p.
    """

    alpha: NonNegative = 0.05
    kappa: NonNegative = 0.2
    not_tuned: ClassVar[tuple[str, ...]] = ("kappa",)
    takes_rows: ClassVar[bool] = True

    def offset(self, gradient: Tensor, weights: Tensor, is_bias: Tensor) -> Tensor:
        return self.alpha * inverse_norm(gradient) * gradient

    def combine(self, gradient: Tensor, perturbed: Tensor) -> Tensor:
        along = inverse_norm(perturbed) * perturbed
        return perturbed - self.kappa * (gradient - (gradient * along).sum(-1, keepdim=True) * along)


@dataclass(frozen=True)
class SAGM(Direction):
    """Sharpness-aware gradient matching: (g + g_p)/2 ([Wang et al., 2023](https://arxiv.org/abs/2303.10353)).

    Args:
        alpha: α in the offset e = (α/‖g‖ − δ) g.
        delta: δ, the learning rate of the look ahead that matches the two gradients.
        clean: g's share of the mean, so 0 gives g_p alone.
    """

    alpha: NonNegative = 0.05
    delta: NonNegative = 0.01
    clean: NonNegative = 0.5
    not_tuned: ClassVar[tuple[str, ...]] = ("clean",)
    takes_rows: ClassVar[bool] = True

    def offset(self, gradient: Tensor, weights: Tensor, is_bias: Tensor) -> Tensor:
        return (self.alpha * inverse_norm(gradient) - self.delta) * gradient

    def combine(self, gradient: Tensor, perturbed: Tensor) -> Tensor:
        return torch.lerp(perturbed, gradient, self.clean)


def inverse_norm(rows: Tensor) -> Tensor:
    """1/‖row‖, but 0 with a derivative of 0 where the row vanishes."""
    norm = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    # The derivative squares this, and must not overflow.
    smallest = torch.finfo(rows.dtype).tiny ** 0.4
    return torch.where(norm > smallest, norm, torch.inf).reciprocal()


def names_a_bias(name: str) -> bool:
    return "bias" in name.rpartition(".")[2]
