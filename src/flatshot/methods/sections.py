"""Where each meta-learned tensor lies in θ."""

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
    """`start`, and then what each task starts afresh."""

    @property
    def movable(self) -> Layout:
        """What an outer direction offsets."""
        return self.start + self.shared + self.step_norms

    @property
    def theta(self) -> Layout:
        return self.movable + self.in_loop

    def adapted_for(self, ways: int) -> Layout:
        """With the head, whose weight and bias come last, resized to `ways` unless that is 0."""
        if not ways:
            return self.adapted
        *body, (_, features), _ = self.adapted.shapes
        return Layout(self.adapted.names, (*body, (ways, features), (ways,)))


def in_models_names(layout: Layout) -> Layout:
    return Layout(tuple(name.removeprefix("model.") for name in layout.names), layout.shapes)
