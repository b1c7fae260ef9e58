from dataclasses import dataclass

import torch
from torch import nn

import flatshot as fs


@dataclass(frozen=True)
class Fading(fs.methods.Rates):
    """A learned factor for each tensor, which fades as the support loss falls."""

    fade: float = 0.5

    def build(self, setup):
        return nn.Parameter(torch.ones(len(setup.shapes)))

    def descend(self, loop, weights, direction, step):
        loss = loop.loss(weights, step)[:, None]
        return weights - loop.inner_lr * loss / (loss + self.fade) * loop.per_tensor(self.learned) * direction


fs.methods.register("fading-method", "Rates that fade with the loss", rates=Fading())
