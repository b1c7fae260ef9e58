"""A neighbourhood's products and dropout as PyTorch operators.

A neighbourhood's size depends on its nodes. To a trace these operators are opaque and that size is a symbol, so one
traced program serves every episode with no padding.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flatshot.core.graph import Graph

_NEIGHBOURHOOD = "Tensor nodes, Tensor features, Tensor edges, bool subgraphs, ScalarType dtype"


@dataclass(frozen=True, eq=False)
class Propagation:
    """The two weightless products of a GCN, for `nodes` in the whole graph or each in its own subgraph."""

    nodes: Tensor
    graph: Graph
    subgraphs: bool

    def of_features(self, weight: Tensor) -> Tensor:
        """`[features, width]` to the hidden rows of ÂX · weight."""
        return self._product(weight, 0, self._hidden_rows)

    def of_hidden(self, hidden: Tensor) -> Tensor:
        """The hidden rows to `[nodes, width]`."""
        return self._product(hidden, 1, self.nodes.shape[0])

    @cached_property
    def _hidden_rows(self) -> Any:
        return torch.ops.flatshot.neighbourhood_rows(self.nodes, *self.graph, self.subgraphs, self.graph.features.dtype)

    def _product(self, dense: Tensor, layer: int, rows: int) -> Tensor:
        tensors = (tensor.to(dense.device) for tensor in (self.nodes, *self.graph))  # An audit may move the weights.
        arguments = (*tensors, self.subgraphs, dense.dtype)
        product: Tensor = _Product.apply(dense, layer, False, rows, arguments)  # type: ignore[no-untyped-call]
        return product


def dropout(hidden: Tensor, rate: float) -> Tensor:
    """Dropout on rows of symbolic size. One small stock draw seeds it, so it is keyed wherever stock dropout is."""
    _, seed = torch.native_dropout(hidden.new_ones(64), 0.5, True)
    mask: Tensor = torch.ops.flatshot.dropout_mask(seed, hidden.shape, rate, hidden.dtype)
    return hidden * mask


class _Product(torch.autograd.Function):
    """Linear, so its derivative of any order is itself or its transpose."""

    @staticmethod
    def forward(ctx: Any, dense: Tensor, layer: int, transposed: bool, rows: int, arguments: tuple[Any, ...]) -> Any:
        ctx.transpose = layer, not transposed, dense.shape[0], arguments
        return torch.ops.flatshot.neighbourhood_product(dense, layer, transposed, rows, *arguments)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return _Product.apply(cotangent, *ctx.transpose), None, None, None, None  # type: ignore[no-untyped-call]


def _dropout_mask(seed: Tensor, shape: list[int], rate: float, dtype: torch.dtype) -> Tensor:
    generator = np.random.default_rng(int.from_bytes(np.packbits(seed.numpy(force=True)).tobytes()))
    kept = generator.random(shape, np.float32) >= rate
    return torch.as_tensor(kept, dtype=dtype, device=seed.device).mul_(1 / (1 - rate))


def neighbourhood_of(*arguments: Any) -> Any:
    from flatshot.models import neighbourhoods  # Only a GCN waits for SciPy.

    return neighbourhoods.neighbourhood_of(*arguments)


def _define(name: str, schema: str, kernel: Any, fake: Any) -> None:
    """`torch.library.custom_op` would add more to each call than these kernels take."""
    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"flatshot::{name}", fake, lib=_LIBRARY)


_LIBRARY = torch.library.Library("flatshot", "FRAGMENT")
_define(
    "neighbourhood_rows",
    f"({_NEIGHBOURHOOD}) -> SymInt",
    lambda *arguments: neighbourhood_of(*arguments).rows,
    lambda *arguments: torch.library.get_ctx().new_dynamic_size(min=1),
)
_define(
    "neighbourhood_product",
    f"(Tensor dense, int layer, bool transposed, SymInt rows, {_NEIGHBOURHOOD}) -> Tensor",
    lambda dense, layer, transposed, rows, *arguments: neighbourhood_of(*arguments).multiply(layer, dense, transposed),
    lambda dense, layer, transposed, rows, *arguments: dense.new_empty(rows, dense.shape[1]),
)
_define(
    "dropout_mask",
    "(Tensor seed, SymInt[] shape, float rate, ScalarType dtype) -> Tensor",
    _dropout_mask,
    lambda seed, shape, rate, dtype: seed.new_empty(shape, dtype=dtype),
)
