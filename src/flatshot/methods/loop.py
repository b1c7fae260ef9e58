"""What a solver and a rate rule see of the tasks that they adapt to."""

from collections.abc import Callable, Mapping
from typing import Protocol

from torch import Tensor

from flatshot.core.episodes import Examples


class InnerLoop(Protocol):
    """A batch of tasks. Weights are `[tasks, P]`, a row for each task, and autograd differentiates through it all.

    `step` counts inner steps from 0. Calls with the same `step` drop the same units.
    """

    start: Tensor
    """`[tasks, P]`: the weights that adaptation starts from."""
    steps: int
    """How many steps to take. At test time it may be more than were trained."""
    started_head: tuple[str, ...]
    """The names of the head's weight and bias if they come from the support set, and so have a row for each class."""

    @property
    def inner_lr(self) -> float | Tensor:
        """The method's inner learning rate. With `takes_rows` it may be `[tasks, 1]`."""

    @property
    def support(self) -> Examples:
        """The inputs `x`, the labels `y` and the `mask` (`None` without padding), each `[tasks, examples, ...]`."""

    def loss(self, weights: Tensor, step: int) -> Tensor:
        """`[tasks]`: the support loss S. For its gradient call `gradient`, which can be differentiated again."""

    def features(self, weights: Tensor, step: int) -> Tensor:
        """`[tasks, examples, D]`: the head's input for the support set. The part must set `reads_features`."""

    def gradient(self, weights: Tensor, step: int, minibatch: int | None = None) -> Tensor:
        """`[tasks, P]`: the gradient of S, on the whole support set or on a fresh `minibatch` of it."""

    def curvature(self, weights: Tensor, vector: Tensor) -> tuple[Tensor, Tensor]:
        """The derivatives of ⟨∇S, vector⟩ in the adapted and in the shared weights."""

    def direction(self, gradient_at: Callable[[Tensor], Tensor], weights: Tensor) -> Tensor:
        """`[tasks, P]`: the method's inner direction, clipped and, if it is first-order, a constant."""

    def descend(self, weights: Tensor, direction: Tensor, step: int) -> Tensor:
        """`[tasks, P]`: a step by the method's rates, which by default is w − β · direction."""

    def shared(self, step: int) -> Tensor:
        """The weights that do not adapt, as one vector."""

    def noise(self, step: int) -> Tensor:
        """`[tasks, P]`: standard normal values that follow from the seed, the outer step, the task and `step`."""

    def named(self, rows: Tensor) -> dict[str, Tensor]:
        """`[tasks, P]` as a `[tasks, ...]` view for each of the model's parameter names."""

    def flat(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The reverse of `named`."""

    def per_tensor(self, values: Tensor) -> Tensor:
        """`[..., tensors]` to `[..., P]`: each value repeated for all the weights of its tensor."""
