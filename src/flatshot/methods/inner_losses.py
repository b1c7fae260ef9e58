"""What the inner loop descends. An inner loss is written for one task."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Protocol

from torch import Tensor

from flatshot.methods.parts import Composition, Part


class SupportPass(Protocol):
    """One task's support set after a forward pass, without any padding."""

    @property
    def loss(self) -> Tensor:
        """The learner's own loss on it, a scalar."""

    @property
    def outputs(self) -> Tensor:
        """`[examples, ...]`."""

    @property
    def labels(self) -> Tensor:
        """`[examples, ...]`: the targets, as the episodes have them."""

    @property
    def targets(self) -> Tensor:
        """The same in the shape and dtype of `outputs`, so one-hot for classes."""

    @property
    def features(self) -> Tensor:
        """`[examples, D]`: the head's input. The part must set `reads_features`."""

    @property
    def weights(self) -> dict[str, Tensor]:
        """Those that adapt, by name, as they are in this step."""

    @property
    def step(self) -> int:
        """From 0. Steps past the trained ones count as the last. The part must set `reads_step`."""


@dataclass(frozen=True)
class InnerLoss(Part):
    """The support loss S. Subclass it and write `value`. The query loss and the score stay the learner's own."""

    reads_step: ClassVar[bool] = False
    """Set it to read `support.step`. Each step is then traced for itself."""

    def value(self, support: SupportPass) -> Tensor:
        """A scalar."""
        raise NotImplementedError

    def objections(self, method: Composition) -> Iterator[str]:
        if self.learns and method.first_order:
            yield "a learned inner loss is trained through the inner directions, which first_order holds constant"


@dataclass(frozen=True)
class TaskLoss(InnerLoss, name="task"):
    """The learner's own loss."""

    takes_padding: ClassVar[bool] = True

    def value(self, support: SupportPass) -> Tensor:
        return support.loss
