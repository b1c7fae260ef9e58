"""What a co-learner does, from "Cooperative Meta-Learning with Gradient Augmentation" (UAI 2024)."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from flatshot.core import prng
from flatshot.methods.parts import Part


@dataclass(frozen=True)
class Cooperation(Part):
    """How the co-learner's term joins the meta-gradient. Subclass it and write `combine`, or set `adapts`."""

    adapts: ClassVar[bool] = False
    """Whether the co-learner is in the inner loop too, with γ times its support loss."""

    def combine(self, own: Tensor, co: Tensor, in_model: Tensor, key: Tensor) -> Tensor:
        """`[P]`: the meta-gradient, from those of the outer loss's two terms.

        Args:
            own: `[P]`, of the head's query loss.
            co: `[P]`, of γ times the co-learner's.
            in_model: `[P]`, 0 on the co-learner's own parameters and 1 on the rest.
            key: An int64 scalar that follows from the seed and the outer step, for random draws.
        """
        return own + co

    @property
    def needs_both_terms(self) -> bool:
        """Otherwise their sum is differentiated once."""
        return type(self).combine is not Cooperation.combine


@dataclass(frozen=True)
class FixedCoLearner(Cooperation, name="fixed"):
    """CML ([Shin et al., 2024](https://arxiv.org/abs/2406.04639)): the inner loop never touches the co-learner."""


@dataclass(frozen=True)
class AdaptingCoLearner(Cooperation, name="adapts"):
    """CL, the paper's ablation."""

    adapts: ClassVar[bool] = True


@dataclass(frozen=True)
class NoiseCoLearner(Cooperation, name="noise"):
    """The paper's control. The co-learner trains, but the model gets Gaussian noise of the norm of its gradient."""

    def combine(self, own: Tensor, co: Tensor, in_model: Tensor, key: Tensor) -> Tensor:
        noise = prng.normal(key, len(co)).to(co) * in_model
        noise *= (co * in_model).norm() / noise.norm()
        return own + noise + co * (1 - in_model)
