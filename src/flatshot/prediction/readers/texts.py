"""The reader of texts, given as they are or as a table's column."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from flatshot.backbones import Backbone
from flatshot.core.episodes import Nested
from flatshot.core.inputs import InputSpec
from flatshot.datasets.tables.files import TABLE_SUFFIXES, Table, names_all
from flatshot.datasets.tables.ngrams import Ngrams
from flatshot.datasets.tables.texts import as_texts, read_texts
from flatshot.prediction.readers.arrays import Reader, is_flat
from flatshot.prediction.readers.items import Items
from flatshot.prediction.readers.rows import RowReader


class TextReader(RowReader):
    def __init__(self, spec: InputSpec, floats: torch.dtype) -> None:
        super().__init__(spec, floats)
        self.input_names = ("input_ids", "attention_mask") if spec.backbone else ("ngrams",)

    def gather(self, raw: Any) -> Items:
        """A string is the text itself, unless it names a table."""
        if isinstance(raw, str) and not _names_a_table(raw):
            raw = [raw]
        is_a_row = hasattr(raw, "keys") and self.schema.text in raw
        if is_a_row or not is_flat(raw) or any(isinstance(each, Mapping) for each in raw):
            return super().gather(raw)
        texts = as_texts(raw)
        return Items(texts, texts)

    def examples(self, source: Any) -> Items:
        if isinstance(source, Mapping) and not names_all([*self._needed, self.schema.target.name], source):
            return self._as_examples(Reader.examples(self, source))
        return super().examples(source)

    def unanswerable(self, items: Items) -> list[int]:
        return [place for place, text in enumerate(items.values) if not text]

    def _values(self, table: Table) -> Items:
        texts = read_texts(table, *self._needed)
        return Items(texts, texts)

    def read(self, items: Items) -> tuple[Nested, ...]:
        if isinstance(self.encoder, Backbone):
            return self.encoder.tokenize(items.values)
        return (Ngrams(items.values)[torch.arange(len(items))],)


def _names_a_table(text: str) -> bool:
    is_file = os.path.isfile(text)  # noqa: PTH113 (`Path.is_file` raises on a long text.)
    return (is_file and bool(Path(text).suffix)) or (text.lower().endswith(TABLE_SUFFIXES) and " " not in text)
