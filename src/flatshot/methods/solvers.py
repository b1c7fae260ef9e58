"""How a task is adapted to, and how the meta-gradient gets back through that."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from flatshot.core.errors import FlatshotError
from flatshot.methods.loop import InnerLoop
from flatshot.methods.parts import Composition, Count, NonNegative, Part, Setup


@dataclass(frozen=True)
class Solver(Part):
    """The inner loop. Subclass it and write `adapt`."""

    unrolls: ClassVar[bool] = True
    """Whether the meta-gradient is the true one, through every step."""
    is_second_order: ClassVar[bool] = True
    """Whether the model must be twice differentiable."""
    outer_optimizer: ClassVar[Callable[..., torch.optim.Optimizer]] = torch.optim.Adam
    """With `outer_lr` and `schedule`, what a learner uses unless it is given its own."""
    outer_lr: ClassVar[float] = 0.001
    schedule: ClassVar[str] = "cosine"

    def adapt(self, loop: InnerLoop) -> Iterator[Tensor]:
        """The `[tasks, P]` weights after each step. The outer loss is taken at the last."""
        raise NotImplementedError

    def outer_loss(self, loop: InnerLoop, adapted: Tensor) -> Tensor | None:
        """`[tasks]`: what is meta-learned on, or `None` for the query loss."""
        return None


@dataclass(frozen=True)
class Unrolled(Solver):
    """w ← w − β · direction, differentiated step by step ([Finn et al., 2017](https://arxiv.org/abs/1703.03400))."""

    takes_rows: ClassVar[bool] = True

    def adapt(self, loop: InnerLoop) -> Iterator[Tensor]:
        weights = loop.start
        for step in range(loop.steps):
            direction = loop.direction(partial(loop.gradient, step=step), weights)
            weights = loop.descend(weights, direction, step)
            yield weights


@dataclass(frozen=True)
class Reptile(Solver):
    """Adam with β₁ = 0 on minibatches ([Nichol et al., 2018](https://arxiv.org/abs/1803.02999)).

    The outer direction is θ − A(θ), and reads no query. Adam's state lasts from one outer step to the next. A fresh one
    would step by the gradient's sign, whose mean over tasks is not the mean gradient, and training would drift.

    Args:
        minibatch: How many support examples each step draws.
    """

    minibatch: Count = 10
    unrolls: ClassVar[bool] = False
    is_second_order: ClassVar[bool] = False
    outer_optimizer: ClassVar[Callable[..., torch.optim.Optimizer]] = torch.optim.SGD
    outer_lr: ClassVar[float] = 1.0
    schedule: ClassVar[str] = "linear"

    def initial_state(self, setup: Setup) -> dict[str, Tensor]:
        """The moving averages of each squared gradient and, to correct their bias, of 1."""
        return {"moments": torch.zeros(setup.size + 1)}

    def adapt(self, loop: InnerLoop) -> Iterator[Tensor]:
        weights = loop.start.detach()
        for step in range(loop.steps):
            with torch.no_grad():
                direction = loop.direction(partial(loop.gradient, step=step, minibatch=self.minibatch), weights)
                moments = self.state["moments"].lerp_(F.pad(direction.square(), (0, 1), value=1), 0.001)
                spread = (moments[:, :-1] / moments[:, -1:]).sqrt() + 1e-8
                weights = loop.descend(weights, direction / spread, step)
            yield weights

    def outer_loss(self, loop: InnerLoop, adapted: Tensor) -> Tensor:
        return (loop.start - adapted).square().sum(1) / 2

    def objections(self, method: Composition) -> Iterator[str]:
        if method.co_learner is not None:
            yield "a co-learner adds to the query loss, and Reptile has none"
        if not method.adapts_everything:
            yield "Reptile learns only where the weights start, so all of them must adapt from there"


@dataclass(frozen=True)
class Implicit(Solver):
    """iMAML ([Rajeswaran et al., 2019](https://arxiv.org/abs/1909.04630)).

    w* minimises S + (λ/2)‖w − θ‖², and the meta-gradient is (I + ∇²S/λ)⁻¹∇Q.

    Args:
        proximal: λ.
        cg_steps: The steps of conjugate gradients that apply the inverse.
    """

    proximal: NonNegative = 2.0
    cg_steps: Count = 5
    unrolls: ClassVar[bool] = False
    not_tuned: ClassVar[tuple[str, ...]] = ("proximal",)
    takes_rows: ClassVar[bool] = True

    def objections(self, method: Composition) -> Iterator[str]:
        if method.first_order:
            yield "the implicit gradient is second-order by definition; try fomaml"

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
            return solution, loop.curvature(weights, -solution / self.proximal)[1]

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
