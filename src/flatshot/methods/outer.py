"""The outer direction, which always comes from the whole meta-batch however that is split."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flatshot.core import prng
from flatshot.core.errors import FlatshotError
from flatshot.engine import Workload
from flatshot.methods.bilevel import STRAY_PARAMETER, Bilevel, OuterLoss, biases
from flatshot.methods.method import Method
from flatshot.methods.objectives import QueryLoss
from flatshot.methods.rows import differences, spread, value_of


class OuterStep(NamedTuple):
    loss: Tensor
    gradient: Tensor
    direction: Tensor
    """What the optimiser gets in place of the gradient."""
    moments_change: Tensor
    """Empty but for Reptile."""

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss + self.direction.sum())


class MetaBatch:
    """F, the mean outer loss of some episodes, as a function of θ. `step` counts the outer steps so far.

    With `members`, the methods of a population, θ and every result have a row for each.
    """

    def __init__(self, problem: Bilevel, workload: Workload, step: int, members: Sequence[Method] = ()) -> None:
        self.problem, self._workload, self._step, self._members = problem, workload, step, members
        self._varied = differences(members) if members else ()

    def loss(self, theta: Tensor) -> Tensor:
        return self._mean(theta, self.problem.query_loss, differentiate=False)[0]

    def loss_and_gradient(self, theta: Tensor, query_loss: QueryLoss | None = None) -> tuple[Tensor, Tensor]:
        loss, gradient = self._mean(theta, query_loss or self.problem.query_loss, differentiate=True)
        return loss, gradient

    def outer_step(self, theta: Tensor) -> OuterStep:
        """A perturbed θ reruns the whole inner loop."""
        method, passes = self.problem.method, []
        if self._varied:
            method = spread(method, self._varied, self._table(theta))

        size = self.problem.theta.size
        learned, moments = theta[..., :size], theta[..., size:]

        def gradient_at(point: Tensor) -> Tensor:
            point = torch.cat([point, moments], -1) if moments.numel() else point
            passes.append(self._with_noise(point) if method.co_mode == "noise" else self.loss_and_gradient(point))
            return passes[-1][1][..., :size]

        direction = method.outer.follow(gradient_at, learned, biases(self.problem.theta, theta.device))
        if direction.requires_grad:
            raise FlatshotError(STRAY_PARAMETER)
        loss, gradient = passes[0]
        return OuterStep(loss, gradient[..., :size], direction, gradient[..., size:])

    def by_head(self, theta: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The loss and gradient of the head's term of F, and of the co-learner's."""
        whole = self.problem.query_loss
        return [self.loss_and_gradient(theta, term) for term in whole.terms(whole.co_weight)]

    def _with_noise(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """The co-learner still trains, but the model gets Gaussian noise of the same norm in place of its gradient."""
        (loss, gradient), (co_loss, co_gradient) = self.by_head(theta)
        layout = self.problem.theta
        pieces = zip(layout.names, layout.sizes, strict=True)
        in_model = torch.cat([theta.new_full((size,), not name.startswith("co_learner.")) for name, size in pieces])
        noise = prng.normal(prng.derive(self._workload.inputs.keys[0], 3), layout.size).to(theta) * in_model
        noise *= (co_gradient * in_model).norm() / noise.norm()
        return loss + co_loss, gradient + noise + co_gradient * (1 - in_model)

    def _table(self, like: Tensor) -> Tensor:
        return like.new_tensor([[value_of(method, setting) for setting in self._varied] for method in self._members])

    def _mean(self, theta: Tensor, query_loss: QueryLoss, *, differentiate: bool) -> list[Tensor]:
        method, arguments = self.problem.method, [theta, self._table(theta)]
        if self._step < method.multi_step:
            arguments.append(theta.new_tensor((1 - self._step / method.multi_step) / method.inner_steps))
        sums = self._workload.sum(OuterLoss(self.problem, query_loss, differentiate, self._varied), *arguments)
        tasks_each = len(self._workload.inputs.keys) // max(1, len(self._members))
        return [total / tasks_each for total in sums]
