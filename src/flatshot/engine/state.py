"""Advances what layers keep between steps: spectral norm's vectors, stored statistics, a codebook, a counter."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from flatshot import keyed
from flatshot.engine.network import Network, is_tracking_norm, take
from flatshot.engine.randomness import keyed_generator
from flatshot.engine.snapshot import Snapshot
from flatshot.episodes import Examples, map_tensors

# Stock layers keep nothing but stored statistics, which are a moving average over many steps.
_EXAMPLES_FOR_STATISTICS = 8


def advance(network: Network, forward: Callable[[Examples], object], support: Examples, key: Tensor) -> None:
    """One pass of `forward` over a support set, as in ordinary training: what the network's layers write is kept."""
    live = set(live_norms(network))
    if network.is_stock and not live:
        return
    if support.mask is not None and len((support := take(support, support.mask)).y) == 1:
        return  # Ordinary batch norm would refuse it.
    if network.is_stock and len(support.y) > _EXAMPLES_FOR_STATISTICS:
        support = take(support, keyed.choose(key, _EXAMPLES_FOR_STATISTICS, len(support.y)))
    with ExitStack() as stack:
        for layer in filter(is_tracking_norm, network.layers):
            stack.callback(setattr, layer, "training", layer.training)
            layer.training = layer in live
        stack.enter_context(torch.set_grad_enabled(not network.is_stock))
        if not network.is_stock:
            # So that no graph is kept, though a model may still differentiate its input.
            for weight in (each for each in network.tensors.values() if each.requires_grad):
                stack.callback(weight.requires_grad_)
                weight.requires_grad_(False)
            # What a layer in `eval()` mode sets is a cache, which the next step would find stale.
            resting = [layer for layer in network.layers if not layer.training]
            stack.enter_context(Snapshot({layer: vars(layer) for layer in resting}).restored())
        stack.enter_context(keyed_generator(key))
        forward(Examples(map_tensors(torch.clone, support.x), support.y))


def live_norms(network: Network) -> Sequence[nn.Module]:
    """The norms whose stored statistics follow training, and are not read by it."""
    norms = [layer for layer in network.layers if is_tracking_norm(layer) and not network.is_frozen(layer)]
    return [] if network.norm == "running" else norms


@torch.no_grad()
def shorten_embeddings(layers: list[nn.Module]) -> None:
    """What `max_norm` does to a row before any use, done to them all, so that adaptation starts from such rows."""
    for layer in layers:
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            layer.weight.renorm_(layer.norm_type, 0, layer.max_norm)
