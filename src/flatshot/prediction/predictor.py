"""The predictor: raw inputs in, class names or values out."""

import dataclasses
import json
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flatshot.core.episodes import Nested, map_tensors
from flatshot.core.errors import FlatshotError
from flatshot.engine.snapshot import Snapshot
from flatshot.methods.objectives import Prediction
from flatshot.prediction.adapted import Adapted, tensors_of, with_features
from flatshot.prediction.readers import Items, Reader, reader_for
from flatshot.prediction.targets import OutputSpec
from flatshot.storage import runs

if TYPE_CHECKING:
    from flatshot.training.learner import Learner

_SUPPORT = "support/"


@dataclass(frozen=True, repr=False)
class Predictor:
    """What `Learner.adapt` and `load_predictor` return. It stays as it is if the learner trains on."""

    adapted: Adapted
    reader: Reader
    meaning: OutputSpec
    run: dict[str, Any]
    """The learner's description."""
    blanks: tuple[Nested, ...]
    """Two inputs of the right shapes and types for the reader's encoder, which an export traces."""

    @property
    def classes(self) -> list[Any] | None:
        """In the order of `predict_proba`'s columns; `None` if it predicts values."""
        return self.meaning.classes

    def predict(self, inputs: Any) -> NDArray[Any]:
        """Each input's class, or its value in the target's own units. A blank text gets None, or NaN."""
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
        group, groups = self.meaning.group, set(items.groups or ())
        if group is not None and (others := groups - self.reader.match_groups(groups, [group]).keys()):
            raise FlatshotError(
                f"this predictor is adapted to {self.reader.inputs['group']} {self.meaning.group!r}, "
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
        return self.meaning.answers(self.adapted(self.meaning.model_inputs(x)).double())

    def save(self, folder: str | PathLike[str]) -> None:
        """Write it for `flatshot.load_predictor` and the command line. The folder must be new or empty."""
        runs.require_unused(Path(folder))
        if not all(isinstance(label, str | int | float) for label in self.classes or ()):
            raise FlatshotError("only classes that are names or numbers can be saved")
        adapted = self.adapted
        about = {
            "meaning": dataclasses.asdict(self.meaning),
            "prediction": dataclasses.asdict(adapted.prediction),
            "norm": adapted.norm,
            "blanks": map_tensors(_outline, self.blanks),
        }
        tensors = adapted.weights | {_SUPPORT + name: tensor for name, tensor in adapted.support.items()}
        runs.write(Path(folder), self.run | {"predictor": about}, tensors, [])

    def export(self, path: str | PathLike[str]) -> dict[str, Any]:
        """Write ONNX to a new file, and return what its inputs and output are."""
        from flatshot.prediction.export import export

        return export(self, Path(path))

    def __repr__(self) -> str:
        return "Predictor(values)" if self.classes is None else f"Predictor(classes={self.classes})"


def restore(learner: "Learner", about: dict[str, Any], tensors: dict[str, Tensor]) -> Predictor:
    """From what `save` wrote, on the layers of a fresh `learner`."""
    tensors = map_tensors(lambda tensor: tensor.to(learner.device), tensors)
    support = {name.removeprefix(_SUPPORT): tensors.pop(name) for name in list(tensors) if name.startswith(_SUPPORT)}
    if tensors.keys() != tensors_of(learner).keys():
        raise FlatshotError("the predictor's weights do not fit the model")
    assembly = with_features(learner.assembly) if "features" in support else learner.assembly
    adapted = Adapted(
        assembly, about["norm"], Prediction(**about["prediction"]), tensors, support, Snapshot.of(assembly.modules())
    )
    return Predictor(
        adapted, reader_of(learner), OutputSpec(**about["meaning"]), learner.describe(), _blanks(about["blanks"])
    )


def _outline(tensor: Tensor) -> Any:
    return f"{tensor.dtype} {list(tensor.shape)}"


def _blanks(saved: Any) -> Nested:
    if isinstance(saved, str):
        dtype, shape = saved.removeprefix("torch.").split(maxsplit=1)
        return torch.ones(json.loads(shape), dtype=getattr(torch, dtype))
    return {name: _blanks(each) for name, each in saved.items()} if isinstance(saved, dict) else (*map(_blanks, saved),)


def reader_of(learner: "Learner") -> Reader:
    return reader_for(learner.origin.inputs if learner.origin else {}, learner.assembly.first_trainable().dtype)


def _as_array(classes: list[Any]) -> NDArray[Any]:
    """Names stay Python strings, and a tuple stays one label."""
    if len({type(label) for label in classes}) == 1 and isinstance(classes[0], int | float):
        return np.array(classes)
    return np.fromiter(classes, object)
