"""Where each meta-learned tensor lies in θ."""

from collections.abc import Collection
from typing import NamedTuple

from flatshot.engine import Layout


class Sections(NamedTuple):
    """θ is one vector of the first four, in order."""

    start: Layout
    """Where adaptation starts."""
    shared: Layout
    """What is read within a task but does not adapt. The first step's norms lead it, if each step has its own."""
    step_norms: Layout
    in_loop: Layout
    """What the solver, the rates and the inner direction learn."""
    adapted: Layout
    """`start`, and what each task starts afresh. That comes last, unless the head keeps its trained place."""
    made: Layout
    """What each task starts afresh. The head's weight and bias come last."""

    @property
    def movable(self) -> Layout:
        """What an outer direction offsets."""
        return self.start + self.shared + self.step_norms

    @property
    def theta(self) -> Layout:
        return self.movable + self.in_loop

    def adapted_for(self, ways: int) -> Layout:
        """With the head resized to `ways`, unless that is 0."""
        return with_outputs(self.adapted, self.made.names[-2:], ways) if ways else self.adapted


def with_outputs(layout: Layout, head: Collection[str], outputs: int) -> Layout:
    """With another number of rows in the tensors that `head` names."""
    pieces = zip(layout.names, layout.shapes, strict=True)
    return Layout(layout.names, tuple((outputs, *shape[1:]) if name in head else shape for name, shape in pieces))


def in_models_names(layout: Layout) -> Layout:
    return Layout(tuple(name.removeprefix("model.") for name in layout.names), layout.shapes)
