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
    """A backbone's last `blocks` and its pooling, with their pretrained weights, and an `adapter` after them.

    It reads the `[examples, tokens, features]` of data that was loaded with the same `backbone_blocks`.

    Args:
        backbone: The model's name on the hub, or its folder.
        blocks: How many of its last transformer blocks adapt.
        outputs: The number of classes of an episode.
        width: The rank of the `adapter`.
        kind: `image` or `text`, for a model that reads both.

    Examples:
        A tiny untrained model stands in here for a name such as `facebook/dinov2-small`.

        >>> import tempfile, torch, transformers
        >>> import flatshot as fs
        >>> config = transformers.ViTConfig(hidden_size=12, num_hidden_layers=2, intermediate_size=8, image_size=32)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     transformers.ViTModel(config).save_pretrained(folder)
        ...     transformers.ViTImageProcessor(size=32).save_pretrained(folder)  # doctest: +ELLIPSIS
        ...     model = fs.backbones.last_blocks(folder, blocks=1, outputs=5)
        [...]
        >>> model(torch.rand(10, 5, 12)).shape
        torch.Size([10, 5])
    """
    require_count("blocks", blocks)
    return backbone_tail(Backbone(backbone, blocks, kind=kind).record.to_json(), outputs, width=width)


def tail_blueprint(record: BackboneRecord, **options: Any) -> Blueprint:
    """Of the model that reads this backbone's tokens. A run of format 1 keeps the model that it began with."""
    if record.weights:
        return Blueprint("last_blocks", {"backbone": record.name, "blocks": record.blocks, **options})
    return Blueprint("backbone_tail", {"backbone": record.to_json(), **options})


@built_in()
def backbone_tail(backbone: Json, outputs: int, *, width: int = 32) -> nn.Sequential:
    """`last_blocks`, from the record of the backbone that a run keeps."""
    whole = reopen(BackboneRecord.from_json(backbone))
    return with_adapter(whole.tail(), whole.width, outputs, width)
