"""Advances what layers keep between steps: spectral norm's vectors, stored statistics, a codebook, a counter."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from flatshot.engine.network import Network, is_tracking_norm, take
from flatshot.engine.randomness import keyed_generator
from flatshot.episodes import Examples, Nested, map_tensors

# Stock layers keep nothing but stored statistics, which are a moving average over many steps.
_EXAMPLES_FOR_STATISTICS = 8


@torch.no_grad()
def advance(network: Network, forward: Callable[..., Any], support: Examples, context: Nested, key: Tensor) -> None:
    """One pass of `forward` over a support set, as in ordinary training: what the network's layers write is kept."""
    live = set(live_norms(network))
    if network.is_stock and not live:
        return
    if support.mask is not None and len((support := take(support, support.mask)).y) == 1:
        return  # Ordinary batch norm would refuse it.
    if network.is_stock:
        support = take(support, slice(None, None, -(-len(support.y) // _EXAMPLES_FOR_STATISTICS)))
    with ExitStack() as stack:
        for layer in filter(is_tracking_norm, network.layers):
            stack.callback(setattr, layer, "training", layer.training)
            layer.training = layer in live
        stack.enter_context(keyed_generator(key))
        forward(map_tensors(torch.clone, support.x), context)


def live_norms(network: Network) -> Sequence[nn.Module]:
    """The norms whose stored statistics follow training, and are not read by it."""
    frozen = {id(network.tensors[name]) for name in network.frozen_norms if name in network.tensors}
    norms = [layer for layer in network.layers if is_tracking_norm(layer) and id(layer.running_mean) not in frozen]
    return [] if network.norm == "running" else norms


class Snapshot:
    """A module's layers with their attributes as they are now. Parameters and buffers are not copied."""

    def __init__(self, module: nn.Module) -> None:
        self._states = [
            (layer, {name: _kept(value) for name, value in vars(layer).items()}) for layer in module.modules()
        ]

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer, state in self._states:
                stack.callback(object.__setattr__, layer, "__dict__", layer.__dict__)
                layer.__dict__ = state
            yield


def _kept(value: Any) -> Any:
    if type(value) is Tensor:
        return value.detach().clone()
    return copy.copy(value) if isinstance(value, dict | list) else value


@torch.no_grad()
def shorten_embeddings(layers: list[nn.Module]) -> None:
    """What `max_norm` does to a row before any use, done to them all, so that adaptation starts from such rows."""
    for layer in layers:
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            layer.weight.renorm_(layer.norm_type, 0, layer.max_norm)
