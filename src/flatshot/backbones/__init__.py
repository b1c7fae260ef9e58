"""Pretrained networks from Hugging Face, and the small ones that are meta-learned on top of them."""

from flatshot.backbones.networks import adapter, anchored_mlp
from flatshot.backbones.pretrained import Backbone
from flatshot.backbones.tail_model import last_blocks

__all__ = ["Backbone", "adapter", "anchored_mlp", "last_blocks"]
