"""Whether the head and the co-learner pull the body the same way."""

from typing import NamedTuple

import torch

from flatshot.analysis.sharpness import cosine, true_outer_loss
from flatshot.core.episodes import Episodes
from flatshot.core.errors import FlatshotError
from flatshot.training.learner import Learner


class Agreement(NamedTuple):
    cosine: float
    """CML's theorem needs this to be positive."""
    head_norm: float
    co_learner_norm: float
    """With γ in it."""


def head_agreement(learner: Learner, episodes: Episodes) -> dict[str, Agreement]:
    """The meta-gradients of the outer loss's two terms, compared on each layer of the model.

    Args:
        learner: Of a method with a co-learner.
        episodes: A batch of tasks, such as `data.val.sample(4)`.
    """
    if not learner.method.co_learner:
        raise FlatshotError(f"this {learner.method.name} has no co-learner to compare its head with")
    outer, theta = true_outer_loss(learner, episodes)
    gradients = torch.stack([gradient for _, gradient in outer.by_head(theta)])
    layers: dict[str, list[torch.Tensor]] = {}
    for name, piece in outer.problem.theta.unflatten(gradients).items():
        if name.startswith("model."):
            layers.setdefault(name.rpartition(".")[0].removeprefix("model."), []).append(piece.reshape(2, -1))
    pairs = {layer: torch.cat(pieces, dim=1) for layer, pieces in layers.items()}
    return {
        layer: Agreement(cosine(own, co), float(own.norm()), float(co.norm())) for layer, (own, co) in pairs.items()
    }
