"""ALFA: a network gives each inner step its learning rates and weight decays."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from flatshot.methods.loop import InnerLoop
from flatshot.methods.parts import Setup
from flatshot.methods.rates import Rates
from flatshot.methods.registry import register


@dataclass(frozen=True)
class ALFA(Rates):
    """b · w − a · direction, with an a and a b for each tensor, task and step.

    From [Baik et al., 2020](https://arxiv.org/abs/2011.00209). A three-layer network reads the mean of each tensor's
    direction and weights. One plus its outputs, times a learned factor for each tensor and step, gives a/β and b. Its
    last layer starts at zero and the factors at one, so training starts from MAML.
    """

    def build(self, setup: Setup) -> nn.Module:
        size = 2 * len(setup.shapes)
        last = nn.Linear(size, size)
        for tensor in last.parameters():
            nn.init.zeros_(tensor)
        generator = nn.Sequential(nn.Linear(size, size), nn.ReLU(), nn.Linear(size, size), nn.ReLU(), last)
        factors = nn.ParameterList([torch.ones(size) for _ in range(setup.inner_steps)])
        return nn.ModuleDict({"generator": generator, "factors": factors})

    def descend(self, loop: InnerLoop, weights: Tensor, direction: Tensor, step: int) -> Tensor:
        tensors = *loop.named(direction).values(), *loop.named(weights).values()
        means = torch.stack([tensor.reshape(len(tensor), -1).mean(1) for tensor in tensors], dim=1)
        factors = self.learned.factors[min(step, len(self.learned.factors) - 1)]
        rate, kept = map(loop.per_tensor, (factors * (1 + self.learned.generator(means))).chunk(2, dim=1))
        return kept * weights - loop.inner_lr * rate * direction


register("alfa", "Generates each step's rates and weight decays", "Baik et al., 2020", rates=ALFA())
