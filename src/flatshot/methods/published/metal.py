"""MeTAL: a learned inner loss that is itself adapted to each task."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from flatshot.methods.inner_losses import InnerLoss, SupportPass
from flatshot.methods.parts import Setup
from flatshot.methods.registry import register


@dataclass(frozen=True)
class MeTAL(InnerLoss):
    """S plus the mean, over the examples, of a two-layer network of the task's state, their outputs and their targets.

    From [Baik et al., 2021](https://arxiv.org/abs/2110.03909), without the paper's term on unlabelled queries, so that
    a prediction never depends on the other queries. The task's state is S and the mean of each tensor's weights. From
    that a second network scales and shifts each tensor of the first. Both read standardised inputs, and each step has
    its own pair.
    """

    reads_step: ClassVar[bool] = True

    def build(self, setup: Setup) -> nn.Module:
        return nn.ModuleList(_AdaptiveLoss(1 + len(setup.shapes), setup.outputs) for _ in range(setup.inner_steps))

    def value(self, support: SupportPass) -> Tensor:
        state = torch.stack([support.loss, *(tensor.mean() for tensor in support.weights.values())])
        learned: Tensor = self.learned[support.step](state, support.outputs, support.targets)
        return support.loss + learned


class _AdaptiveLoss(nn.Module):
    def __init__(self, state: int, outputs: int) -> None:
        super().__init__()
        self.outputs, size = outputs, state + 2 * outputs
        self.hidden, self.last = nn.Linear(size, size), nn.Linear(size, 1, bias=False)
        self.adapter = nn.Sequential(nn.Linear(state, state), nn.ReLU(), nn.Linear(state, 6))
        self.gains = nn.Parameter(torch.zeros(6))

    def forward(self, state: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        scales, shifts = (self.gains * self.adapter(_standardised(state))).chunk(2)
        tensors = self.hidden.weight, self.hidden.bias, self.last.weight
        weight, bias, last = ((1 + scales[place]) * tensor + shifts[place] for place, tensor in enumerate(tensors))
        outputs, targets = outputs.reshape(-1, self.outputs), targets.reshape(-1, self.outputs)
        rows = _standardised(torch.cat([state.expand(len(outputs), -1), outputs, targets], dim=1))
        return torch.mean((rows @ weight.T + bias).relu() @ last.T)


def _standardised(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.var() + 1e-8).sqrt()


register("metal", "Learns a task-adaptive inner loss", "Baik et al., 2021", inner_loss=MeTAL())
