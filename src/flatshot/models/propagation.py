"""A GCN from its first weights to its pooled hidden units, as one PyTorch operator and its transpose.

A neighbourhood's size depends on its nodes. To a trace these operators are opaque and that size is a symbol, so one
traced program serves every episode with no padding. They are few because most neighbourhoods are so small that a
call costs more than its arithmetic.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from flatshot.core.graph import Graph
from flatshot.core.operators import define
from flatshot.core.seeds import draw_seed

if TYPE_CHECKING:
    from flatshot.models.neighbourhoods import Neighbourhood

_PLACE = "Tensor nodes, Tensor features, Tensor edges, bool subgraphs"


def propagate(weight: Tensor, bias: Tensor, nodes: Tensor, graph: Graph, subgraphs: bool, rate: float) -> Tensor:
    """`[nodes, width]`: Â · dropout(relu(ÂXW + b)), in the whole graph or as the mean over each node's subgraph."""
    place = *(tensor.to(weight.device) for tensor in (nodes, *graph)), subgraphs  # An audit may move the weights.
    seed = draw_seed(weight.detach()) if rate else None
    pooled: Tensor = _Propagate.apply(weight, bias, None, seed, rate, place)  # type: ignore[no-untyped-call]
    return pooled


class _Propagate(torch.autograd.Function):
    """Given its gates, which are ReLU's slopes times dropout's mask, it is linear. So is each of its derivatives."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, bias: Tensor, gates: Tensor | None, seed: Tensor | None, rate: float, place: Any
    ) -> Any:
        if gates is None:
            pooled, gates = torch.ops.flatshot.propagate.default(weight, bias, seed, rate, *place)
        else:
            pooled = torch.ops.flatshot.propagate_gated.default(weight, bias, gates, *place)
        ctx.gates, ctx.place = gates, place
        return pooled

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return *_Transposed.apply(cotangent, ctx.gates, ctx.place), *[None] * 4  # type: ignore[no-untyped-call]


class _Transposed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pooled: Tensor, gates: Tensor, place: Any) -> Any:
        ctx.gates, ctx.place = gates, place
        return torch.ops.flatshot.propagate_back.default(pooled, gates, *place)

    @staticmethod
    def backward(ctx: Any, weight: Tensor, bias: Tensor) -> tuple[Tensor | None, ...]:
        pooled = _Propagate.apply(weight, bias, ctx.gates, None, 0.0, ctx.place)  # type: ignore[no-untyped-call]
        return pooled, None, None


def _propagate(weight: Tensor, bias: Tensor, seed: Tensor | None, rate: float, *place: Any) -> tuple[Tensor, Tensor]:
    near = _neighbourhood(*place, weight.dtype)
    hidden = near.of_features(weight).add_(bias)
    gates = hidden.sign().relu_()
    if seed is not None:
        kept = np.random.Generator(np.random.PCG64(int(seed) % 2**64)).random(gates.shape, np.float32) >= rate
        # In NumPy, since PyTorch is several times slower to take a number or a mix of types.
        scale = (np.float64 if gates.dtype is torch.float64 else np.float32)(1 / (1 - rate))
        gates.mul_(torch.from_numpy(kept * scale).to(gates.device))
    return near.pool @ hidden.mul_(gates), gates


def _propagate_gated(weight: Tensor, bias: Tensor, gates: Tensor, *place: Any) -> Tensor:
    near = _neighbourhood(*place, weight.dtype)
    return near.pool @ near.of_features(weight).add_(bias).mul_(gates)


def _propagate_back(pooled: Tensor, gates: Tensor, *place: Any) -> tuple[Tensor, Tensor]:
    near = _neighbourhood(*place, gates.dtype)
    hidden = (near.pool.transposed @ pooled).mul_(gates)
    return near.to_features(hidden), hidden.sum(0)


def _neighbourhood(*arguments: Any) -> "Neighbourhood":
    import flatshot.models.neighbourhoods as neighbourhoods  # Only a GCN waits for SciPy.

    return neighbourhoods.neighbourhood_of(*arguments)


define(
    _propagate,
    f"(Tensor weight, Tensor bias, Tensor? seed, float rate, {_PLACE}) -> (Tensor, Tensor)",
    lambda weight, bias, seed, rate, nodes, *_: tuple(
        weight.new_empty(rows, len(bias)) for rows in (len(nodes), torch.library.get_ctx().new_dynamic_size(min=1))
    ),
    torch.Tag.dynamic_output_shape,
)
define(
    _propagate_gated,
    f"(Tensor weight, Tensor bias, Tensor gates, {_PLACE}) -> Tensor",
    lambda weight, bias, gates, nodes, *_: weight.new_empty(len(nodes), len(bias)),
)
define(
    _propagate_back,
    f"(Tensor pooled, Tensor gates, {_PLACE}) -> (Tensor, Tensor)",
    lambda pooled, gates, nodes, features, *_: (
        gates.new_empty(features.shape[1], pooled.shape[1]),
        gates.new_empty(pooled.shape[1]),
    ),
)
