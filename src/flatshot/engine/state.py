"""Advances what layers keep between steps: spectral norm's vectors, stored statistics, a codebook, a counter."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from flatshot.core import prng
from flatshot.core.devices import send
from flatshot.core.episodes import Examples, map_tensors
from flatshot.engine.network import Network, take
from flatshot.engine.randomness import keyed_generator
from flatshot.engine.snapshot import Snapshot

# Stock layers keep nothing but stored statistics, which are a moving average over many steps.
_EXAMPLES_FOR_STATISTICS = 8


def advance(network: Network, forward: Callable[[Examples], object], support: Examples, key: Tensor) -> None:
    """One pass of `forward` over a support set, as in ordinary training: what the network's layers write is kept.

    `key` is on the host.
    """
    live, device = set(live_norms(network)), support.y.device
    if support.mask is not None and len((support := take(support, support.mask)).y) == 1:
        return  # Ordinary batch norm would refuse it.
    if network.is_stock and len(support.y) > _EXAMPLES_FOR_STATISTICS:
        support = take(support, send(prng.choose(key, _EXAMPLES_FOR_STATISTICS, len(support.y)), device))
    with ExitStack() as stack:
        for layer in network.tracking_norms:
            stack.callback(setattr, layer, "training", layer.training)
            layer.training = layer in live
        stack.enter_context(torch.set_grad_enabled(not network.is_stock))
        if not network.is_stock:
            stack.callback(_drop_graphs, [*network.layers, *network.loss.modules()])
            # What a layer in `eval()` mode sets is a cache, which the next step would find stale.
            resting = [layer for layer in network.layers if not layer.training]
            stack.enter_context(Snapshot({layer: vars(layer) for layer in resting}).restored())
        stack.enter_context(keyed_generator(int(key), device))
        forward(Examples(map_tensors(torch.clone, support.x), support.y))


def _drop_graphs(layers: list[nn.Module]) -> None:
    """The pass has gradients on, since a model may take some itself. What it leaves must not keep their graph."""
    holders: list[Any] = [holder for layer in layers for holder in (vars(layer), *vars(layer).values())]
    for holder in (each for each in holders if type(each) in (dict, list) and each):
        for place, value in list(holder.items() if type(holder) is dict else enumerate(holder)):
            if isinstance(value, Tensor) and value.grad_fn is not None:
                holder[place] = value.detach()


def live_norms(network: Network) -> Sequence[nn.Module]:
    """The norms whose stored statistics follow training, and are not read by it."""
    return [] if network.norm == "running" else [each for each in network.tracking_norms if not network.is_frozen(each)]


def bounded_embeddings(network: Network) -> list[Any]:
    return [layer for layer in network.embeddings if layer.max_norm is not None]


def shorten_embeddings(network: Network) -> None:
    """What `max_norm` does to a row before any use, done to them all, so that adaptation starts from such rows."""
    for layer in bounded_embeddings(network):
        layer.weight.detach().renorm_(layer.norm_type, 0, layer.max_norm)
