"""A backbone's last blocks and its pooling, as a model that can adapt."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from flatshot.backbones.encoders import Encoder
from flatshot.core.extras import need

_FINAL_NORMS = ("layernorm", "post_layernorm", "final_layer_norm")


class Blocks(nn.Module):
    """Runs `blocks` in turn. Its children are `layers`, which hold all their weights, under names of our choosing."""

    def __init__(self, blocks: Sequence[nn.Module], layers: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.in_turn = tuple(blocks)
        self._takes_mask = "attention_mask" in inspect.signature(blocks[0].forward).parameters
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        attention = None if mask is None else torch.where(mask, 0, -1e9).to(tokens.dtype)[:, None, None]
        for block in self.in_turn:
            output = block(tokens, attention_mask=attention) if self._takes_mask else block(tokens)
            tokens = output[0] if isinstance(output, tuple) else output
        return tokens


class Tail(nn.Module):
    """From the tokens that enter the last `blocks` to one vector. In text, tokens that are all zero are padding."""

    def __init__(self, encoder: Encoder, blocks: Sequence[nn.Module]) -> None:
        super().__init__()
        tower = encoder.tower
        self.blocks = Blocks(blocks, _by_checkpoint_name(encoder.network, blocks))
        self.norm = next((getattr(tower, name) for name in _FINAL_NORMS if hasattr(tower, name)), nn.Identity())
        self.pooling, self.is_padded = encoder.pooling_layers(), encoder.kind == "text"

    def forward(self, tokens: Tensor) -> Tensor:
        mask = (tokens != 0).any(-1) if self.is_padded else None
        vectors: Tensor = self.pooling(self.norm(self.blocks(tokens, mask)), mask)
        return vectors


def blocks_of(encoder: Encoder) -> list[nn.Module]:
    """All its transformer blocks, or none if they are not one stack."""
    depth = getattr(encoder.tower.config, "num_hidden_layers", 0)
    stacks = (each for each in encoder.tower.modules() if isinstance(each, nn.ModuleList) and len(each) == depth)
    return list(next(stacks, []))


def _by_checkpoint_name(network: nn.Module, blocks: Sequence[nn.Module]) -> dict[str, nn.Module]:
    """The blocks' layers, named and ordered as in the backbone's files.

    A run stores its weights by name, and its learned rates in their order. transformers changes both between releases.
    """
    as_saved = need("transformers.core_model_loading").revert_weight_conversion(network, network.state_dict())
    saved_names = {tensor.data_ptr(): name for name, tensor in as_saved.items()}
    layers = {}
    for number, block in enumerate(blocks):
        for path, layer, weight in _layers_with_weights(block, ""):
            in_block = re.search(r"\.\d+\.(.*)\.", saved_names.get(weight.data_ptr(), ""))
            layers[f"{number}_{in_block[1] if in_block else path}".replace(".", "_")] = layer
    return dict(sorted(layers.items()))


def _layers_with_weights(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module, Tensor]]:
    """The outermost layers that have a tensor of their own, with their paths and the first such tensor."""
    if own := [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
        yield path, module, own[0]
        return
    for name, child in module.named_children():
        yield from _layers_with_weights(child, f"{path}.{name}".lstrip("."))
