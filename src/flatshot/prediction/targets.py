"""What a user's targets mean to a run, and so what its outputs will stand for."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from flatshot.core.episodes import Nested
from flatshot.core.errors import FlatshotError
from flatshot.core.inputs import InputSpec, UnknownInputs
from flatshot.core.targets import TargetSpec
from flatshot.datasets.arrays import as_values, number_classes
from flatshot.datasets.groups import anchor, beside
from flatshot.datasets.tables.cells import as_name
from flatshot.datasets.tables.readings import Names
from flatshot.engine import Loss


@dataclass(frozen=True)
class OutputSpec:
    """What a predictor's outputs stand for, in JSON values."""

    classes: list[Any] | None
    """`None` for values, which are `level + unit × output`, each of `shape`."""
    level: float = 0.0
    unit: float = 1.0
    shape: list[int] = field(default_factory=list)
    place: list[float] | None = None
    """The input at which a table's value was `level`, which the model is given beside each other one."""
    group: str | None = None
    """The group of a table that the examples came from."""
    link: Literal["sigmoid", "identity"] | None = None
    """Set if each output gives the probability of a 1: of the second of two classes, or else of each value."""
    is_normalised: bool = False
    """Whether the classes' outputs are probabilities already."""
    outputs: list[int] | None = None
    """Which output stands for each class, if they are not the first ones."""

    def answers(self, outputs: Tensor) -> Tensor:
        """Probabilities or values."""
        outputs = outputs.sigmoid() if self.link == "sigmoid" else outputs
        if self.classes is None:
            unit, level = outputs.new_tensor([self.unit, self.level]).unbind()
            return (level + unit * outputs).reshape(-1, *self.shape)
        if self.link is not None:
            return torch.stack([1 - outputs.flatten(), outputs.flatten()], dim=1)
        outputs = outputs[:, self.outputs or slice(len(self.classes))]
        return (outputs.clamp(min=1e-30).log() if self.is_normalised else outputs).softmax(1)

    def model_inputs(self, x: Nested) -> Nested:
        return x if self.place is None else beside(x, x.new_tensor(self.place))


def example_targets(inputs: InputSpec, loss: Loss, y: Any, outputs: int) -> Tensor:
    """Zeros of the type and shape that episodes would have, for a learner that has not yet seen any."""
    is_number = not isinstance(y[0], str | tuple)
    if inputs.is_known:
        are_floats = inputs.is_regression
    elif loss.function is None:  # Only values can be as many as the outputs, and only a class can be one for several.
        are_floats = outputs == 1 or (is_number and np.size(y[0]) == outputs)
    else:
        are_floats = is_number and np.asarray(y).dtype.kind == "f"
    if loss.known is not None and loss.function is not None:
        are_floats = loss.known.kind != "classes" or (is_number and np.size(y[0]) == outputs)
    return torch.zeros(
        len(y), *(np.shape(y[0]) if is_number else ()), dtype=torch.float32 if are_floats else torch.int64
    )


def read_outputs(spec: TargetSpec, y: Any, shape: list[int]) -> tuple[OutputSpec, Tensor]:
    """Under a loss that flatshot does not know, the answer is the model's own outputs, of this `shape`."""
    values = as_values(y)
    shape = list(values.shape[1:]) if values[0].numel() == math.prod(shape) else shape
    return OutputSpec(None, shape=shape), values if spec.is_floating else values.long()


def read_binary(inputs: InputSpec, spec: TargetSpec, y: Any, outputs: int) -> tuple[OutputSpec, Tensor]:
    """Two classes for one output. Several targets, or ones between 0 and 1, are values, and so are their answers."""
    link: Literal["sigmoid", "identity"] = "sigmoid" if spec.are_logits else "identity"
    if outputs > 1 or (not isinstance(y[0], str) and ((as_values(y) > 0) & (as_values(y) < 1)).any()):
        output_spec, targets = read_values(UnknownInputs(), None, y, outputs)
        return replace(output_spec, link=link), targets
    y = [label[0] if isinstance(label, list) else label for label in y]
    output_spec, targets = read_shared_classes(inputs, y) or read_numbered_classes(y, 2) or read_new_classes(y)
    if len(output_spec.classes or ()) != 2:
        raise FlatshotError(
            f"the model has one output, which tells two classes apart and not {len(output_spec.classes or ())}"
        )
    return replace(output_spec, link=link), targets


def read_numbered_classes(y: Any, outputs: int) -> tuple[OutputSpec, Tensor] | None:
    """If each label is the number of an output, that output keeps its trained meaning."""
    classes, places = number_classes(y)
    if not all(isinstance(label, int | float) and label in range(outputs) for label in classes):
        return None
    return OutputSpec([type(classes[0])(number) for number in range(outputs)]), torch.tensor(classes).long()[places]


def read_values(inputs: InputSpec, x: Nested, y: Any, outputs: int) -> tuple[OutputSpec, Tensor]:
    """With the targets in the form that the run's episodes gave them."""
    values = as_values(y)
    if math.prod(shape := list(values.shape[1:])) != outputs:
        raise FlatshotError(f"the model predicts {outputs} values, and each target has {math.prod(shape)}")
    if inputs.unit is None:
        return OutputSpec(None, shape=shape), values
    real = torch.ones(1, len(values), dtype=torch.bool)
    place, level = (anchor(each[None].cpu(), real, inputs.is_timed)[0, 0] for each in (x, values))
    output_spec = OutputSpec(None, float(level), inputs.unit, shape, place.tolist())
    return output_spec, (values - level) / output_spec.unit


def read_shared_classes(inputs: InputSpec, y: Any) -> tuple[OutputSpec, Tensor] | None:
    """If the targets are among the classes that a run's groups share, each output keeps its trained meaning."""
    classes, places = number_classes(y)
    trained = list(map(as_name, inputs.shared_classes))
    matches = Names().match(spelt := list(map(as_name, classes)), trained)
    if not set(spelt) <= matches.keys():
        return None
    named = [_like(classes[0], name) for name in trained]
    return OutputSpec(named), torch.tensor([trained.index(matches[name]) for name in spelt])[places]


def read_new_classes(y: Any) -> tuple[OutputSpec, Tensor]:
    classes, places = number_classes(y)
    if len(classes) < 2:
        raise FlatshotError(f"the examples are all of one class, {classes[0]!r}; give at least two classes")
    return OutputSpec(classes), places


def _like(label: Any, name: str) -> Any:
    """A class's name, in the type that the user's own labels have."""
    if isinstance(label, bool):
        return name == "true"
    return type(label)(name) if isinstance(label, int | float) and name.lstrip("-").isdigit() else name
