"""Turns what a user has (files, texts, rows or arrays) into a model's inputs, exactly as the run's training did."""

import functools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from flatshot.backbones import Backbone
from flatshot.backbones.recorded import reopen
from flatshot.core.episodes import Nested, map_tensors, tensors_in
from flatshot.core.errors import FlatshotError
from flatshot.core.inputs import BackboneRecord, InputSpec, Json, as_spec
from flatshot.datasets.arrays import as_inputs, as_tensor
from flatshot.datasets.images.folders import list_classes, list_images
from flatshot.datasets.images.reading import read_images
from flatshot.datasets.tables.columns import CategoryFeature, RowEncoder, read_features
from flatshot.datasets.tables.files import TABLE_SUFFIXES, Table, match_column, names_all, read_table
from flatshot.datasets.tables.loading import read_groups, read_times
from flatshot.datasets.tables.readings import in_one_case
from flatshot.datasets.tables.schema import Schema, ValueLabels
from flatshot.datasets.tables.texts import Ngrams, as_texts, read_texts

_BATCH = 64


@dataclass(frozen=True)
class Items:
    """Inputs that have been found and checked. Images are not yet decoded."""

    values: Any
    """A list of images or texts, or nested tensors."""
    names: Sequence[str]
    targets: Sequence[Any] | None = None
    groups: Sequence[str] | None = None

    def __len__(self) -> int:
        return len(self.names)

    def labelled(self, y: Iterable[Any]) -> "Items":
        targets = y.tolist() if hasattr(y, "tolist") else list(y)
        if len(targets) != len(self):
            raise FlatshotError(f"there are {len(self)} examples and {len(targets)} targets; each needs one")
        return replace(self, targets=targets)

    def take(self, places: Sequence[int]) -> "Items":
        def some(values: Sequence[Any] | None) -> Any:
            return None if values is None else [values[place] for place in places]

        values = some(self.values) if isinstance(self.values, list) else map_tensors(lambda x: x[places], self.values)
        return Items(values, some(self.names), some(self.targets), some(self.groups))

    def batches(self) -> Iterator["Items"]:
        return (self.take(list(range(first, min(first + _BATCH, len(self))))) for first in range(0, len(self), _BATCH))


class Reader:
    """Reads arrays, or tuples and dicts of them."""

    input_names: Sequence[str] = ("input",)

    def __init__(self, spec: InputSpec, floats: torch.dtype) -> None:
        self.spec, self._floats = spec, floats

    @property
    def inputs(self) -> dict[str, Any]:  # bridge
        return self.spec.to_json()

    def gather(self, raw: Any) -> Items:
        """Inputs to predict."""
        if isinstance(raw, str | os.PathLike) or _is_list_of(raw, str | os.PathLike | Image.Image):
            raise FlatshotError("this run was trained on arrays, so give it arrays, from Python")
        values = self._tensors(raw)
        counts = {len(tensor) if tensor.ndim else 0 for tensor in tensors_in(values)}
        if len(counts) != 1 or 0 in counts:
            raise FlatshotError(
                "inputs must be [examples, ...], with the same number of examples in each, and not none"
            )
        return Items(values, _numbered(counts.pop()))

    def _tensors(self, raw: Any) -> Nested:
        kind, shape = self.spec.kind, list(self.spec.shape)
        if kind == "unknown" and isinstance(raw, Mapping):
            return {name: self._tensors(value) for name, value in raw.items()}
        if kind == "unknown" and isinstance(raw, tuple):
            return tuple(map(self._tensors, raw))
        values = as_inputs(as_tensor(raw), self._floats)
        if kind in ("unknown", "array"):
            return values
        if list(values.shape[1:]) not in (shape, [math.prod(shape)], shape[1:] if shape[0] == 1 else shape):
            raise FlatshotError(f"the run reads inputs of [examples, *{shape}], and these are {list(values.shape)}")
        if kind == "image" and not ((values >= 0) & (values <= 1)).all():
            raise FlatshotError("images must be files, PIL images, uint8 arrays, or floats between 0 and 1")
        return values.reshape(-1, *shape).to(self._floats)

    def pair(self, raw: Any, y: Iterable[Any]) -> Items:
        return self.gather(raw).labelled(y)

    def examples(self, source: Any) -> Items:
        """Inputs with their targets: here a dict from each class to its inputs."""
        if not isinstance(source, Mapping) or not source:
            raise FlatshotError("give the examples as adapt(x, y), or as a dict from each class to its examples")
        parts = {label: self.gather(raw) for label, raw in source.items()}
        values = [part.values for part in parts.values()]
        return Items(
            torch.cat(values) if isinstance(values[0], Tensor) else [value for each in values for value in each],
            [name for part in parts.values() for name in part.names],
            [label for label, part in parts.items() for _ in part.names],
        )

    def unanswerable(self, items: Items) -> list[int]:
        """The places of those with nothing in them to read."""
        return []

    def match_groups(self, groups: Iterable[str], known: Iterable[str]) -> dict[str, str]:
        """The `known` group that each of `groups` means, if any."""
        return {}

    def read(self, items: Items) -> tuple[Nested, ...]:
        """The arguments of `encoder`."""
        return (items.values,)

    @functools.cached_property
    def encoder(self) -> nn.Module:
        """The rest of the preparation, which an export includes."""
        return _backbone(self.spec.backbone) if self.spec.backbone else nn.Identity()

    @torch.no_grad()
    def prepare(self, items: Items, device: torch.device) -> Nested:
        """The model's inputs."""
        self.encoder.to(device)
        return self.encode(map_tensors(lambda tensor: tensor.to(device), self.read(items)))

    def encode(self, arguments: tuple[Nested, ...]) -> Nested:
        return map_tensors(lambda x: x.to(self._floats) if x.is_floating_point() else x, self.encoder(*arguments))


class ImageReader(Reader):
    input_names = ("images",)

    def gather(self, raw: Any) -> Items:
        raw = [raw] if isinstance(raw, str | os.PathLike | Image.Image) else raw
        if not _is_list_of(raw, str | os.PathLike | Image.Image):
            return super().gather(raw)
        found = [[each] if isinstance(each, Image.Image) else list_images(Path(each).expanduser()) for each in raw]
        images = [image for each in found for image in each]
        return Items(images, [str(image) if isinstance(image, Path) else "image" for image in images])

    def examples(self, source: Any) -> Items:
        return super().examples(list_classes(Path(source).expanduser()) if _is_path(source) else source)

    def read(self, items: Items) -> tuple[Nested, ...]:
        if isinstance(items.values, list):
            return (read_images(items.values, self.spec),)
        return (items.values.float(),)


class RowReader(Reader):
    input_names: Sequence[str] = ("rows",)

    def __init__(self, spec: InputSpec, floats: torch.dtype) -> None:
        super().__init__(spec, floats)
        self.schema = Schema.from_spec(spec)

    def gather(self, raw: Any) -> Items:
        return self._items(read_table(raw, self._needed))

    def pair(self, raw: Any, y: Iterable[Any]) -> Items:
        if self.schema.time is None:
            return self._as_examples(super().pair(raw, y))
        table = read_table(raw, self._needed)
        return self._in_order(table, self._items(table).labelled(y), range(len(table.rows)))

    def examples(self, source: Any) -> Items:
        """Rows with no target are left out, as in training."""
        target = self.schema.target
        table = read_table(source, [*self._needed, target.name])
        targets: Sequence[Any]
        if isinstance(target, ValueLabels):
            targets = target.values(table).tolist()
            labelled = [place for place, value in enumerate(targets) if not math.isnan(value)]
        else:
            targets = target.names(table) if target.classes else in_one_case(target.names(table))
            labelled = [place for place, label in enumerate(targets) if label]
        if not labelled:
            raise FlatshotError(f"{table.source} has no row with a {table.find(target.name)!r}")
        return self._in_order(table, replace(self._items(table), targets=targets), labelled)

    def match_groups(self, groups: Iterable[str], known: Iterable[str]) -> dict[str, str]:
        return self.schema.group.reading.match(groups, known) if self.schema.group else {}

    def _in_order(self, table: Table, items: Items, places: Sequence[int]) -> Items:
        """Oldest first, if the run was trained so."""
        if self.schema.time:
            places = sorted(places, key=read_times(table, self.schema.time, places).tolist().__getitem__)
        return self._as_examples(items.take(places))

    def _as_examples(self, items: Items) -> Items:
        if blank := set(self.unanswerable(items)):
            items = items.take([place for place in range(len(items)) if place not in blank])
        return replace(items, groups=in_one_case(list(items.groups))) if items.groups else items

    @property
    def _needed(self) -> list[str]:
        return [self.schema.text] if self.schema.text else [feature.name for feature in self.schema.features]

    def _values(self, table: Table) -> Items:
        values = read_features(table, self.schema.features)
        for feature in self.schema.features:
            if isinstance(feature, CategoryFeature):
                feature.warn_of_unseen(table)
        return Items(values, [f"row {row}" for row in table.rows])

    def _items(self, table: Table) -> Items:
        items, group = self._values(table), self.schema.group
        if group is None or match_column(group.name, table.columns) is None:
            return items
        return replace(items, groups=read_groups(table, group, range(len(table.rows))))

    @functools.cached_property
    def encoder(self) -> nn.Module:
        return super().encoder if self.schema.text else RowEncoder(self.schema.features)


class TextReader(RowReader):
    def __init__(self, spec: InputSpec, floats: torch.dtype) -> None:
        super().__init__(spec, floats)
        self.input_names = ("input_ids", "attention_mask") if spec.backbone else ("ngrams",)

    def gather(self, raw: Any) -> Items:
        """A string is the text itself, unless it names a table."""
        if isinstance(raw, str) and not _names_a_table(raw):
            raw = [raw]
        is_a_row = hasattr(raw, "keys") and self.schema.text in raw
        if is_a_row or not _is_flat(raw) or any(isinstance(each, Mapping) for each in raw):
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


def reader_for(spec: InputSpec | Json, floats: torch.dtype) -> Reader:  # bridge: Json
    spec = as_spec(spec)  # bridge
    if spec.kind == "node":
        raise FlatshotError("a run on a graph has no predictor; call the learner on Episodes that hold the graph")
    readers = {"image": ImageReader, "table": RowReader, "text": TextReader}
    return readers.get(spec.kind, Reader)(spec, floats)


@functools.lru_cache(maxsize=1)
def _backbone(record: BackboneRecord) -> Backbone:
    return reopen(record)


def _names_a_table(text: str) -> bool:
    is_file = os.path.isfile(text)  # noqa: PTH113 (`Path.is_file` raises on a long text.)
    return (is_file and bool(Path(text).suffix)) or (text.lower().endswith(TABLE_SUFFIXES) and " " not in text)


def _is_path(raw: Any) -> bool:
    return isinstance(raw, str | os.PathLike)


def _is_flat(raw: Any) -> bool:
    is_list = isinstance(raw, list | tuple) or (getattr(raw, "ndim", None) == 1 and not isinstance(raw, Tensor))
    return is_list and len(raw) > 0


def _is_list_of(raw: Any, kind: Any) -> bool:
    return _is_flat(raw) and all(isinstance(each, kind) for each in raw)


def _numbered(count: int) -> list[str]:
    return [f"example {number}" for number in range(count)]
