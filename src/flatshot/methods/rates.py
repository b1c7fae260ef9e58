"""How far an inner step goes along its direction."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from flatshot.engine import Layout
from flatshot.methods.loop import InnerLoop
from flatshot.methods.parts import Part, Setup
from flatshot.methods.sections import with_outputs


@dataclass(frozen=True)
class Rates(Part):
    """A rule for the inner learning rates. Subclass it and write `descend`."""

    def descend(self, loop: InnerLoop, weights: Tensor, direction: Tensor, step: int) -> Tensor:
        """The weights after one step.

        Args:
            loop: The tasks, with their support loss and their weights by name.
            weights: `[tasks, P]`, before the step.
            direction: `[tasks, P]`, such as the gradient.
            step: From 0. At test time it may pass the steps that were trained.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Fixed(Rates):
    """w − β · direction, where β is `inner_lr`."""

    takes_rows: ClassVar[bool] = True

    def descend(self, loop: InnerLoop, weights: Tensor, direction: Tensor, step: int) -> Tensor:
        if isinstance(rate := loop.inner_lr, Tensor):
            return weights.addcmul(rate, direction, value=-1)
        return weights.sub(direction, alpha=rate)


@dataclass(frozen=True)
class PerWeight(Rates, name="per-weight"):
    """A learned β for each weight: Meta-SGD ([Li et al., 2017](https://arxiv.org/abs/1707.09835)).

    A head with another number of classes gets the mean rate of the trained ones.
    """

    resizes: ClassVar[bool] = True
    takes_rows: ClassVar[bool] = True

    def build(self, setup: Setup) -> nn.Parameter:
        return nn.Parameter(torch.full((setup.size,), setup.inner_lr, dtype=torch.float64))

    def descend(self, loop: InnerLoop, weights: Tensor, direction: Tensor, step: int) -> Tensor:
        rates = self.learned
        if rates.shape[-1] != weights.shape[1]:
            rates = _for_ways(rates, Layout.of(one := loop.named(weights[0]), one), loop.started_head)
        return weights.addcmul(rates, direction, value=-1)


def _for_ways(rates: Tensor, layout: Layout, head: tuple[str, ...]) -> Tensor:
    """In `layout`, whose `head` has another number of outputs."""
    ways, features = layout.shapes[layout.names.index(head[0])]
    trained, leading = ways + (rates.shape[-1] - layout.size) // (features + 1), rates.shape[:-1]
    tensors = with_outputs(layout, head, trained).unflatten(rates)
    means = {
        name: tensors[name].mean(len(leading), keepdim=True).repeat_interleave(ways, len(leading)) for name in head
    }
    return layout.flatten(tensors | means, *leading)


@dataclass(frozen=True)
class PerStep(Rates, name="per-step"):
    """A learned β for each tensor and step: MAML++ ([Antoniou et al., 2019](https://arxiv.org/abs/1810.09502)).

    Steps past the trained ones repeat the last.
    """

    takes_rows: ClassVar[bool] = True

    def build(self, setup: Setup) -> nn.Parameter:
        return nn.Parameter(torch.full((setup.inner_steps, len(setup.shapes)), setup.inner_lr, dtype=torch.float64))

    def descend(self, loop: InnerLoop, weights: Tensor, direction: Tensor, step: int) -> Tensor:
        rates = self.learned[..., min(step, self.learned.shape[-2] - 1), :]
        return weights.addcmul(loop.per_tensor(rates), direction, value=-1)
