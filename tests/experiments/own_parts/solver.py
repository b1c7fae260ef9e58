from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

import flatshot as fs


@dataclass(frozen=True)
class HeavyBall(fs.methods.Solver, name="heavy-ball"):
    """Momentum, from a learned first velocity."""

    momentum: float = 0.5

    def build(self, setup):
        return nn.Parameter(torch.zeros(setup.size))

    def adapt(self, loop):
        weights, velocity = loop.start, self.learned
        for step in range(loop.steps):
            velocity = self.momentum * velocity + loop.direction(partial(loop.gradient, step=step), weights)
            weights = loop.descend(weights, velocity, step)
            yield weights


fs.methods.register("heavy-ball-method", "Momentum from a learned velocity", solver=HeavyBall())
