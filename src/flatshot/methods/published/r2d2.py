"""R2D2: a ridge regression as the head."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flatshot.methods.heads import Head, Support
from flatshot.methods.parts import Composition, Setup
from flatshot.methods.registry import register


@dataclass(frozen=True)
class Ridge(Head):
    """Scores are a · X′Xᵀ(XXᵀ + λI)⁻¹Y, with λ and a meta-learned.

    From [Bertinetto et al., 2019](https://arxiv.org/abs/1805.08136). X is the support set's features with a column of
    ones, X′ the queries', and Y the one-hot labels. The paper also adds a learned number to all scores, which a softmax
    does not see.

    Args:
        penalty: Where λ starts.
        scale: Where a starts.
    """

    penalty: float = 1.0
    scale: float = 10.0
    takes_padding: ClassVar[bool] = True

    def objections(self, method: Composition) -> Iterator[str]:
        for name, value in (("penalty", self.penalty), ("scale", self.scale)):
            if not 0 < value < math.inf:
                yield f"{name} must be above 0 and finite, not {value}"

    def build(self, setup: Setup) -> nn.Parameter:
        """Their logarithms, which keeps them positive."""
        return nn.Parameter(torch.tensor([math.log(self.penalty), math.log(self.scale)], dtype=torch.float64))

    def start(self, support: Support) -> tuple[Tensor, Tensor]:
        penalty, scale = torch.exp(self.learned).unbind()
        known = F.pad(support.features, (0, 1), value=1) * support.one_hot.sum(1, keepdim=True)
        gram = known @ known.T + penalty * torch.eye(len(known), dtype=known.dtype, device=known.device)
        # Unlike `solve` this does not wait for a GPU to say whether it succeeded.
        coefficients: Tensor = torch.linalg.solve_ex(gram, support.one_hot).result
        layer = scale * coefficients.T @ known
        return layer[:, :-1], layer[:, -1]


register("r2d2", "A ridge regression on the features", "Bertinetto et al., 2019", head=Ridge())
