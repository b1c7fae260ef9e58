"""Which of the model's weights the inner loop changes. The others are meta-learned all the same."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, Protocol

from torch import nn

from flatshot.core.errors import require_count
from flatshot.methods.context import ContextVector
from flatshot.methods.parts import Part


class Parameters(Protocol):
    """The names of the model's trainable parameters, as its own `named_parameters` gives them."""

    @property
    def all(self) -> list[str]: ...

    @property
    def head(self) -> list[str]:
        """Those of the layer that gives the model's outputs."""

    @property
    def norms(self) -> list[str]:
        """Those of its batch, instance, layer, group and RMS norms."""


@dataclass(frozen=True)
class Adapts(Part):
    """Chooses the weights that adapt. Subclass it and write `select`."""

    def select(self, parameters: Parameters) -> Collection[str]:
        """The names of those that adapt, in any order."""
        raise NotImplementedError

    def context_for(self, model: nn.Module) -> ContextVector | None:
        """A vector that is added to the model and adapts too."""
        return None


@dataclass(frozen=True)
class All(Adapts):
    """Every trainable parameter."""

    def select(self, parameters: Parameters) -> Collection[str]:
        return parameters.all


@dataclass(frozen=True)
class HeadOnly(Adapts, name="head"):
    """ANIL ([Raghu et al., 2020](https://arxiv.org/abs/1909.09157))."""

    reads_features: ClassVar[bool] = True

    def select(self, parameters: Parameters) -> Collection[str]:
        return parameters.head


@dataclass(frozen=True)
class BodyOnly(Adapts, name="body"):
    """BOIL ([Oh et al., 2021](https://arxiv.org/abs/2008.08882))."""

    reads_features: ClassVar[bool] = True

    def select(self, parameters: Parameters) -> Collection[str]:
        return {*parameters.all} - {*parameters.head}


@dataclass(frozen=True)
class NoNorm(Adapts, name="no-norm"):
    """All but the norm layers, as in Sharp-MAML's code."""

    def select(self, parameters: Parameters) -> Collection[str]:
        return {*parameters.all} - {*parameters.norms}


@dataclass(frozen=True)
class Context(Adapts):
    """Only a context vector, from zero: CAVIA ([Zintgraf et al., 2019](https://arxiv.org/abs/1810.03642)).

    Args:
        context_size: Its entries: by default 100 in a convolutional network and 5 in any other.
    """

    context_size: int | None = None

    def __post_init__(self) -> None:
        if self.context_size is not None:
            require_count("context_size", self.context_size)

    def select(self, parameters: Parameters) -> Collection[str]:
        return ()

    def context_for(self, model: nn.Module) -> ContextVector:
        return ContextVector(model, self.context_size)
