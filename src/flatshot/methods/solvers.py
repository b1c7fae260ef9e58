"""How a task is adapted to, and how the meta-gradient gets back through that."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from flatshot.core.errors import FlatshotError
from flatshot.methods.parts import Part


class InnerLoop(Protocol):
    """A batch of tasks as a solver sees it. Weights are `[tasks, P]`, and autograd differentiates through it all."""

    start: Tensor
    steps: int
    moments: Tensor
    """Reptile's: the moving averages of each squared gradient, and of 1 to correct their bias. Otherwise empty."""

    def shared(self, step: int) -> Tensor:
        """The weights that do not adapt."""

    def gradient(self, weights: Tensor, step: int, minibatch: int | None = None) -> Tensor:
        """The gradient of the support loss S."""

    def curvature(self, weights: Tensor, vector: Tensor) -> tuple[Tensor, Tensor]:
        """The derivatives of ⟨∇S, vector⟩ in the adapted and in the shared weights."""

    def direction(self, gradient_at: Callable[[Tensor], Tensor], weights: Tensor) -> Tensor:
        """The method's inner direction."""

    def descend(self, weights: Tensor, direction: Tensor, step: int) -> Tensor:
        """w − β · direction."""


@dataclass(frozen=True)
class Solver(Part):
    outer_optimizer: ClassVar[type[torch.optim.Optimizer]] = torch.optim.Adam

    def adapt(self, loop: InnerLoop) -> Iterator[Tensor]:
        """The weights after each step. The outer loss is taken at the last."""
        raise NotImplementedError


@dataclass(frozen=True)
class Unrolled(Solver):
    """MAML's inner loop (Finn et al., 2017): w ← w − β · direction, differentiated step by step."""

    def adapt(self, loop: InnerLoop) -> Iterator[Tensor]:
        weights = loop.start
        for step in range(loop.steps):
            direction = loop.direction(partial(loop.gradient, step=step), weights)
            weights = loop.descend(weights, direction, step)
            yield weights


@dataclass(frozen=True)
class Reptile(Solver):
    """Adam with β₁ = 0 on minibatches (Nichol et al., 2018). The outer direction is θ − A(θ), and reads no query.

    Adam's state lasts from one outer step to the next. A fresh one would step by the gradient's sign, whose mean over
    tasks is not the mean gradient, and training would drift.
    """

    minibatch: int = 10
    outer_optimizer = torch.optim.SGD

    def adapt(self, loop: InnerLoop) -> Iterator[Tensor]:
        weights = loop.start.detach()
        for step in range(loop.steps):
            with torch.no_grad():
                direction = loop.direction(partial(loop.gradient, step=step, minibatch=self.minibatch), weights)
                loop.moments = loop.moments.lerp(F.pad(direction.square(), (0, 1), value=1), 0.001)
                spread = (loop.moments[:, :-1] / loop.moments[:, -1:]).sqrt() + 1e-8
                weights = loop.descend(weights, direction / spread, step)
            yield weights


@dataclass(frozen=True)
class Implicit(Solver):
    """iMAML (Rajeswaran et al., 2019): w* minimises S + (λ/2)‖w − θ‖², and the meta-gradient is (I + ∇²S/λ)⁻¹∇Q.

    `proximal` is λ. The inverse is applied by `cg_steps` steps of conjugate gradients.
    """

    proximal: float = 2.0
    cg_steps: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.proximal == 0:
            raise FlatshotError("proximal must be above 0, or the adapted weights would not depend on the start")

    def adapt(self, loop: InnerLoop) -> Iterator[Tensor]:
        def gradient(weights: Tensor, step: int) -> Tensor:
            return loop.gradient(weights, step) + self.proximal * (weights - loop.start)

        def pull_back(cotangent: Tensor) -> tuple[Tensor, Tensor]:
            solution = conjugate_gradients(
                lambda vector: vector + loop.curvature(weights, vector)[0] / self.proximal, cotangent, self.cg_steps
            )
            if shared.numel() == 0:
                return solution, torch.zeros_like(shared)
            return solution, -loop.curvature(weights, solution)[1] / self.proximal

        weights, shared = loop.start, loop.shared(0)
        with torch.no_grad():
            for step in range(loop.steps):
                weights = loop.descend(weights, loop.direction(partial(gradient, step=step), weights), step)
        if loop.steps:
            yield with_derivative(weights, pull_back, loop.start, shared)


def conjugate_gradients(apply: Callable[[Tensor], Tensor], target: Tensor, steps: int) -> Tensor:
    """Solve `apply(x) = target` for each row. A row stops once it is solved or its curvature is not positive."""

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(-1, keepdim=True)

    solution, residual, search = torch.zeros_like(target), target, target
    error = dot(residual, residual)
    active = error > 0
    for step in range(steps):
        image = apply(search)
        curvature = dot(search, image)
        active = active & (curvature > 0) & (error > 0)
        length = torch.where(active, error / curvature, 0)
        # A row that cannot take even one step keeps the first-order answer instead of none.
        solution = solution + length * search if step else torch.where(active, length, 1) * search
        residual = residual - length * image
        previous, error = error, dot(residual, residual)
        search = residual + torch.where(active, error / previous, 0) * search
    return solution


def with_derivative(value: Tensor, pull_back: Callable[[Tensor], tuple[Tensor, ...]], *inputs: Tensor) -> Tensor:
    """`value`, whose derivative in `inputs` is given by `pull_back`."""
    attached: Tensor = _WithDerivative.apply(value, pull_back, *inputs)  # type: ignore[no-untyped-call]
    return attached


class _WithDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, pull_back: Callable[[Tensor], tuple[Tensor, ...]], *inputs: Tensor) -> Tensor:
        ctx.pull_back = pull_back
        return value.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.pull_back(cotangent)
