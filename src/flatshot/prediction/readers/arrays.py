"""The reader of arrays, on which the readers of other inputs build."""

import functools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from flatshot.backbones import Backbone
from flatshot.backbones.recorded import reopen
from flatshot.core.devices import float64_device
from flatshot.core.episodes import Nested, map_tensors, tensors_in
from flatshot.core.errors import FlatshotError
from flatshot.core.inputs import BackboneRecord, InputSpec
from flatshot.datasets.arrays import as_inputs, as_tensor
from flatshot.prediction.readers.items import Items


class Reader:
    """Reads arrays, or tuples and dicts of them."""

    input_names: Sequence[str] = ("input",)

    def __init__(self, spec: InputSpec, floats: torch.dtype) -> None:
        self.spec, self._floats = spec, floats

    def gather(self, raw: Any) -> Items:
        """Inputs to predict."""
        if isinstance(raw, str | os.PathLike) or is_list_of(raw, str | os.PathLike | Image.Image):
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
        arguments = self.read(items)
        has_float64 = any(tensor.dtype == torch.float64 for tensor in tensors_in(arguments))
        self.encoder.to(place := float64_device(device) if has_float64 else device)
        encoded = self.encode(map_tensors(lambda tensor: tensor.to(place), arguments))
        return map_tensors(lambda tensor: tensor.to(device), encoded)

    def encode(self, arguments: tuple[Nested, ...]) -> Nested:
        return map_tensors(lambda x: x.to(self._floats) if x.is_floating_point() else x, self.encoder(*arguments))


@functools.lru_cache(maxsize=1)
def _backbone(record: BackboneRecord) -> Backbone:
    return reopen(record)


def is_flat(raw: Any) -> bool:
    is_list = isinstance(raw, list | tuple) or (getattr(raw, "ndim", None) == 1 and not isinstance(raw, Tensor))
    return is_list and len(raw) > 0


def is_list_of(raw: Any, kind: Any) -> bool:
    return is_flat(raw) and all(isinstance(each, kind) for each in raw)


def _numbered(count: int) -> list[str]:
    return [f"example {number}" for number in range(count)]
