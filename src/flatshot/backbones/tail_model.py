"""Models that begin with a backbone's last blocks."""

from typing import Any

from torch import nn

from flatshot.backbones import first_release
from flatshot.backbones.encoders import Kind
from flatshot.backbones.networks import with_adapter
from flatshot.backbones.pretrained import Backbone
from flatshot.backbones.recorded import reopen
from flatshot.core.errors import require_count
from flatshot.models.blueprints import Blueprint, built_in


def last_blocks(
    backbone: str, blocks: int, outputs: int, *, width: int = 32, kind: Kind | None = None
) -> nn.Sequential:
    """A backbone's last `blocks` and its pooling, with their pretrained weights, and an `adapter` after them."""
    require_count("blocks", blocks)
    return backbone_tail(Backbone(backbone, blocks, kind=kind).describe(), outputs, width=width)


def tail_blueprint(about: dict[str, Any], **options: Any) -> Blueprint:
    """Of the model that reads the tokens of the backbone that `about` describes."""
    return first_release.blueprint(about, options) or Blueprint("backbone_tail", {"backbone": about, **options})


@built_in()
def backbone_tail(backbone: dict[str, Any], outputs: int, *, width: int = 32) -> nn.Sequential:
    """`last_blocks`, from the description of the backbone that a run keeps."""
    whole = reopen(backbone)
    return with_adapter(whole.tail(), whole.width, outputs, width)
