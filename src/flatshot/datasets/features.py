"""A pretrained backbone's frozen features of images or texts, computed once and memory-mapped from then on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from flatshot.backbones import Backbone
from flatshot.backbones.recorded import identity, reopen
from flatshot.core.errors import FlatshotError
from flatshot.core.inputs import BackboneRecord, Modality
from flatshot.datasets.feature_store import FeatureStore
from flatshot.datasets.identity import digest_of
from flatshot.datasets.splitting import Labelled

_BATCH = 32
_FORMAT = 2
"""Raise this when the same backbone and inputs give other features, so that older caches are never read."""


@dataclass(frozen=True)
class Pretrained:
    """A backbone, with where its features are computed."""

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

    def of_texts(self, texts: Sequence[str]) -> tuple[FeatureStore, BackboneRecord]:
        # Texts of like length need the least padding. The longest come first, and set the width of stored tokens.
        batches = self.backbone.count_tokens(texts).argsort(descending=True, stable=True).split(_BATCH)
        content = digest_of(list(texts))
        return self._cached(content, batches, lambda rows: self.backbone.tokenize([texts[row] for row in rows]))

    def _cached(
        self, content: str, batches: Sequence[Tensor], read: Callable[[Tensor], tuple[Tensor, ...]]
    ) -> tuple[FeatureStore, BackboneRecord]:
        @torch.no_grad()
        def features_of(numbers: Tensor) -> Tensor:
            features: Tensor = self.backbone(*(tensor.to(self.device) for tensor in read(numbers)))
            return features.cpu()

        def compute() -> Iterator[Tensor]:
            for numbers in batches:
                for each in features_of(numbers):
                    yield torch.cat([each, each.new_zeros(shape[0] - len(each), *shape[1:])])

        self.backbone.to(self.device)
        try:
            shape, order = tuple(features_of(batches[0][:1]).shape[1:]), torch.cat(list(batches))
            record = replace(self.recorded or self.backbone.record, shape=shape)
            computed_by = [_FORMAT, torch.device(self.device).type, *map(version, self.backbone.encoder.libraries)]
            key = digest_of(content, order, identity(self.backbone.record), computed_by)
            return FeatureStore(key, order, shape, compute()), record
        finally:
            self.backbone.cpu()
