"""A predictor as one ONNX file, with its scaling, its backbone and its softmax inside."""

import json
import logging
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from flatshot.core.episodes import Nested, map_tensors, tensors_in
from flatshot.core.errors import FlatshotError
from flatshot.core.extras import need
from flatshot.prediction.readers import Reader
from flatshot.storage import runs


class _Whole(nn.Module):
    def __init__(self, reader: Reader, answer: Callable[[Nested], Tensor], structure: Nested) -> None:
        super().__init__()
        self.encoder, self._reader, self._answer, self._structure = reader.encoder, reader, answer, structure

    def forward(self, tensors: list[Tensor]) -> Tensor:
        remaining = iter(tensors)
        arguments = map_tensors(lambda _: next(remaining), self._structure)
        return self._answer(self._reader.encode(arguments))


def export(
    path: Path, reader: Reader, answer: Callable[[Nested], Tensor], structure: Nested, classes: list[Any] | None
) -> dict[str, Any]:
    """`structure` is two inputs for the reader's encoder, whose outputs `answer` takes."""
    need("onnx"), need("onnxscript")
    runs.require_new(path)
    tensors, output = tensors_in(structure), "values" if classes is None else "probabilities"
    names = list(reader.input_names) if len(reader.input_names) == len(tensors) else None
    free = dict.fromkeys((0, 1) if "input_ids" in reader.input_names else (0,), torch.export.Dim.DYNAMIC)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists the operators of absent libraries.
    try:
        # A failed trace prints its whole graph.
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            whole = _Whole(reader, answer, structure).eval()
            program = torch.export.export(whole, (tensors,), dynamic_shapes=([free] * len(tensors),))
            exported = torch.onnx.export(program, input_names=names, output_names=[output], verbose=False)
    except Exception as error:  # Tracing fails in many ways on a model that branches on its data.
        what = f"this model on {reader.spec.backbone.name}" if reader.spec.backbone else "this model"
        raise FlatshotError(f"{what} cannot be written as ONNX: {_first_cause(error)}") from error
    assert exported is not None
    about = {
        "inputs": [each.name for each in exported.model.graph.inputs],
        "output": output,
        "classes": classes,
        "preparation": reader.spec.to_json(),
    }
    exported.model.metadata_props["flatshot"] = json.dumps(about, default=str)
    runs.replace_file(path, exported.model_proto.SerializeToString())
    return about


def _first_cause(error: BaseException) -> str:
    """The exporter's own error says only which of its steps failed."""
    return _first_cause(error.__cause__) if error.__cause__ else str(error).strip().partition("\n")[0]
