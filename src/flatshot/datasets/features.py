"""A pretrained backbone's frozen features of images or texts, computed once and memory-mapped from then on."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flatshot.backbones import Backbone
from flatshot.backbones.recorded import identity, reopen
from flatshot.core.errors import FlatshotError
from flatshot.core.inputs import BackboneRecord, Modality
from flatshot.datasets.cache import decode_once
from flatshot.datasets.identity import digest_of
from flatshot.datasets.splitting import Labelled
from flatshot.datasets.stores import Stored

_BATCH = 32
_FORMAT = 2
"""Raise this when the same backbone and inputs give other features, so that older caches are never read."""


@dataclass(frozen=True)
class Pretrained:
    backbone: Backbone
    device: torch.device | str = "cpu"
    recorded: BackboneRecord | None = None
    """How a run describes this backbone, which inputs that are prepared for the run repeat."""

    @classmethod
    def named(
        cls,
        name: str,
        blocks: int,
        side: int | None,
        kind: Modality,
        device: torch.device | str,
        trained: BackboneRecord | None,
    ) -> "Pretrained":
        """If a run was `trained` on it, it must have the run's files, and it pools as in the run."""
        if trained is None:
            return cls(Backbone(name, blocks, side, kind=kind), device)
        if trained.kind != kind:
            raise FlatshotError(f"the run's backbone did not read {kind} inputs, which these are")
        recorded = replace(trained.named(name), blocks=blocks, side=trained.side and (side or trained.side))
        backbone = reopen(recorded)
        return cls(backbone, device, replace(recorded, name=backbone.name))

    def options(self) -> dict[str, Any]:
        """As `load` takes them."""
        backbone = self.backbone
        return {"backbone": backbone.name, "backbone_blocks": backbone.blocks, "backbone_size": backbone.side}

    def of_images(self, images: Labelled) -> Labelled:
        batches = torch.arange(max(int(numbers.max()) for numbers in images.members.values()) + 1).split(_BATCH)
        content = digest_of([digest_of(images.store[numbers]) for numbers in batches])
        store, record = self._cached(content, batches, lambda numbers: (images.store[numbers],))
        return replace(images, store=store, spec=replace(images.spec, backbone=record))

    def of_texts(self, texts: Sequence[str]) -> tuple[Stored, BackboneRecord]:
        # Texts of like length need the least padding. The longest come first, and set the width of stored tokens.
        batches = self.backbone.count_tokens(texts).argsort(descending=True, stable=True).split(_BATCH)
        content = digest_of(list(texts))
        return self._cached(content, batches, lambda rows: self.backbone.tokenize([texts[row] for row in rows]))

    def _cached(
        self, content: str, batches: Sequence[Tensor], read: Callable[[Tensor], tuple[Tensor, ...]]
    ) -> tuple[Stored, BackboneRecord]:
        @torch.no_grad()
        def features_of(numbers: Tensor) -> Tensor:
            features: Tensor = self.backbone(*(tensor.to(self.device) for tensor in read(numbers)))
            return features.cpu()

        def compute() -> Iterator[tuple[str, NDArray[np.uint8]]]:
            for numbers in batches:
                for each in features_of(numbers):
                    padded = torch.cat([each, each.new_zeros(shape[0] - len(each), *shape[1:])])
                    yield "", padded.numpy().view(np.uint8)

        self.backbone.to(self.device)
        try:
            shape, order = features_of(batches[0][:1]).shape[1:], torch.cat(list(batches))
            record = replace(self.recorded or self.backbone.record, shape=tuple(shape))
            computed_by = [_FORMAT, torch.device(self.device).type, *map(version, self.backbone.encoder.libraries)]
            key = Path(digest_of(content, order, identity(self.backbone.record), computed_by))
            stored = decode_once(key, [], [4 * math.prod(shape)], len(order), compute, "Computing features").pixels
        finally:
            self.backbone.cpu()
        return Stored(stored.view(torch.float32).view(-1, *shape), order.argsort()), record
