"""Models that begin with a backbone's last blocks."""

from typing import Any

from torch import nn

from flatshot.backbones.networks import with_adapter
from flatshot.backbones.pretrained import Backbone
from flatshot.backbones.recorded import reopen
from flatshot.core.errors import require_count
from flatshot.core.inputs import BackboneRecord, Json, Modality
from flatshot.models.blueprints import Blueprint, built_in


def last_blocks(
    backbone: str, blocks: int, outputs: int, *, width: int = 32, kind: Modality | None = None
) -> nn.Sequential:
    """A backbone's last `blocks` and its pooling, with their pretrained weights, and an `adapter` after them."""
    require_count("blocks", blocks)
    return backbone_tail(Backbone(backbone, blocks, kind=kind).record.to_json(), outputs, width=width)


def tail_blueprint(record: BackboneRecord | Json, **options: Any) -> Blueprint:  # bridge: Json
    """Of the model that reads this backbone's tokens. A run of format 1 keeps the model that it began with."""
    record = record if isinstance(record, BackboneRecord) else BackboneRecord.from_json(record)  # bridge
    if record.weights:
        return Blueprint("last_blocks", {"backbone": record.name, "blocks": record.blocks, **options})
    return Blueprint("backbone_tail", {"backbone": record.to_json(), **options})


@built_in()
def backbone_tail(backbone: Json, outputs: int, *, width: int = 32) -> nn.Sequential:
    """`last_blocks`, from the record of the backbone that a run keeps."""
    whole = reopen(BackboneRecord.from_json(backbone))
    return with_adapter(whole.tail(), whole.width, outputs, width)
