"""The predictor: raw inputs in, class names or values out."""

import dataclasses
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flatshot.core.devices import as_float64, float64_device
from flatshot.core.episodes import Nested, map_tensors
from flatshot.core.errors import FlatshotError
from flatshot.prediction.adapted import Adapted
from flatshot.prediction.export import export
from flatshot.prediction.readers import Items, Reader
from flatshot.prediction.targets import OutputSpec
from flatshot.storage import runs

SUPPORT = "support/"


@dataclass(frozen=True, repr=False)
class Predictor:
    """What `Learner.adapt` and `load_predictor` return. It has its own copy of the model."""

    adapted: Adapted
    reader: Reader
    output_spec: OutputSpec
    run: dict[str, Any]
    """The learner's description."""
    blanks: tuple[Nested, ...]
    """Two inputs of the right shapes and types for the reader's encoder, which an export traces."""

    @property
    def classes(self) -> list[Any] | None:
        """In the order of `predict_proba`'s columns; `None` if it predicts values."""
        return self.output_spec.classes

    def predict(self, inputs: Any) -> NDArray[Any]:
        """Each input's class, or its value in the target's own units. A blank text gets None, or NaN.

        Args:
            inputs: As suits the run: a folder, files, images, texts, a table, or an `[inputs, ...]` array.
        """
        answers = self._answers(inputs)
        if self.classes is None:
            return answers
        labels, blank = _as_array(self.classes)[answers.argmax(1)], np.isnan(answers[:, 0])
        return np.where(blank, np.array(None), labels) if blank.any() else labels

    def predict_proba(self, inputs: Any) -> NDArray[Any]:
        """`[inputs, classes]`: the softmax of the model's outputs, which is not calibrated."""
        if self.classes is None:
            raise FlatshotError("this predictor gives values, which have no probabilities; use predict")
        return self._answers(inputs)

    def _answers(self, inputs: Any) -> NDArray[Any]:
        items = inputs if isinstance(inputs, Items) else self.reader.gather(inputs)
        group, groups = self.output_spec.group, set(items.groups or ())
        if group is not None and (others := groups - self.reader.match_groups(groups, [group]).keys()):
            raise FlatshotError(
                f"this predictor is adapted to {self.reader.spec.group_column} {self.output_spec.group!r}, "
                f"and the inputs include {min(others)!r}; adapt to that group's own examples"
            )
        answers = torch.cat([self.answer(self.reader.prepare(each, self.adapted.device)) for each in items.batches()])
        blank, finite = self.reader.unanswerable(items), answers.isfinite()
        answers[blank], finite[blank] = torch.nan, True
        if not finite.all():
            name = items.names[int(torch.where(~finite)[0][0])]
            raise FlatshotError(f"the model's output for {name} is not finite; adaptation may have diverged")
        return answers.cpu().numpy()

    def answer(self, x: Nested) -> Tensor:
        """Probabilities or values, as float64, for inputs that are already prepared."""
        return self.output_spec.answers(as_float64(self.adapted(self.output_spec.model_inputs(x))))

    def save(self, folder: str | PathLike[str]) -> None:
        """Write it for `flatshot.load_predictor` and the command line. The folder must be new or empty."""
        runs.require_unused(Path(folder))
        if not all(isinstance(label, str | int | float) for label in self.classes or ()):
            raise FlatshotError("only classes that are names or numbers can be saved")
        adapted, head, ways = self.adapted, self.adapted.prediction.part, self.adapted.prediction.ways
        about = {
            "meaning": dataclasses.asdict(self.output_spec),
            "prediction": {"head": head.to_json(), "ways": ways, "by_co_learner": adapted.prediction.by_co_learner},
            "norm": adapted.norm,
            "blanks": map_tensors(_outline, self.blanks),
        }
        tensors = adapted.weights | {SUPPORT + name: tensor for name, tensor in adapted.support.items()}
        runs.write(Path(folder), self.run | {"predictor": about}, tensors, [])

    def export(self, path: str | PathLike[str]) -> dict[str, Any]:
        """Write ONNX to a new file, and return what its inputs and output are."""
        adapted, device = self.adapted, float64_device(self.adapted.device)
        blanks, weights, support = map_tensors(
            lambda each: each.to(device), (self.blanks, adapted.weights, adapted.support)
        )
        self.reader.encoder.to(device)
        moved = dataclasses.replace(self, adapted=dataclasses.replace(adapted, weights=weights, support=support))
        return export(Path(path), self.reader, moved.answer, blanks, self.classes)

    def __repr__(self) -> str:
        return "Predictor(values)" if self.classes is None else f"Predictor(classes={self.classes})"


def _outline(tensor: Tensor) -> Any:
    return f"{tensor.dtype} {list(tensor.shape)}"


def _as_array(classes: list[Any]) -> NDArray[Any]:
    """Names stay Python strings, and a tuple stays one label."""
    if len({type(label) for label in classes}) == 1 and isinstance(classes[0], int | float):
        return np.array(classes)
    return np.fromiter(classes, object)
