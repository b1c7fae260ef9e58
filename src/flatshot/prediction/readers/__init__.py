"""Turns what a user has (files, texts, rows or arrays) into a model's inputs, exactly as the run's training did."""

import torch

from flatshot.core.errors import FlatshotError
from flatshot.core.inputs import InputSpec
from flatshot.prediction.readers.arrays import Reader
from flatshot.prediction.readers.images import ImageReader
from flatshot.prediction.readers.items import Items
from flatshot.prediction.readers.rows import RowReader
from flatshot.prediction.readers.texts import TextReader

__all__ = ["Items", "Reader", "reader_for"]


def reader_for(spec: InputSpec, floats: torch.dtype) -> Reader:
    if spec.kind == "node":
        raise FlatshotError("a run on a graph has no predictor; call the learner on Episodes that hold the graph")
    readers = {"image": ImageReader, "table": RowReader, "text": TextReader}
    return readers.get(spec.kind, Reader)(spec, floats)
