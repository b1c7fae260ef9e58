"""Swaps functions wherever a module calls them, in stock layers and in the user's own code alike."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function

from flatshot.core.torch_internals import fused_weight_norm, next_function_mode
from flatshot.engine.kernels.blocks import Blocks
from flatshot.engine.kernels.norms import Statistics, as_in_support


class Swap(NamedTuple):
    called: Callable[..., Any]
    stand_in: Callable[..., Any]

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(next_function_mode(), SeesNoStandIns):
            return handle_torch_function(self, (), *args, **kwargs)  # type: ignore[arg-type]
        return self.stand_in(*args, **kwargs)


class SeesNoStandIns(TorchFunctionMode):
    """Around `StandIns`, it gets a `Swap` as the function, and not the calls that a stand-in makes."""


class StandIns(TorchFunctionMode):
    def __init__(self, statistics: Statistics, fused: bool, folded: bool) -> None:
        super().__init__()
        self._table: dict[Any, Callable[..., Any]] = {
            F.batch_norm: statistics.batch_norm,
            F.instance_norm: statistics.instance_norm,
            as_in_support: statistics.carry,
            fused_weight_norm: _weight_norm,
            F.hardsigmoid: _hardsigmoid,
            F.embedding: _embedding,
            F.embedding_bag: _embedding_bag,
        }
        if fused:
            self._table |= Blocks(statistics, folded).stand_ins() | {Tensor.view: _view}
            self._table |= {F.adaptive_avg_pool1d: _adaptive_avg_pool1d, F.adaptive_avg_pool2d: _adaptive_avg_pool2d}
        self._table[torch.batch_norm] = partial(_reordered, self._table[F.batch_norm])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (stand_in := self._table.get(func)) is None:
            return func(*args, **(kwargs or {}))
        return Swap(func, stand_in).run(*args, **(kwargs or {}))


def _reordered(
    batch_norm: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, *rest: Any
) -> Tensor:
    training, _, eps, *_ = rest
    return batch_norm(x, mean, var, weight=weight, bias=bias, training=training, eps=eps)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The fused kernel's second derivative is wrong."""
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """The fused kernel has no second derivative."""
    gate = F.relu6(input + 3) / 6
    return input.copy_(gate) if inplace else gate


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Always dense. PyTorch shortens the rows in place and unseen by autograd; here only those looked up are."""
    rows = F.embedding(input, weight, padding_idx, scale_grad_by_freq=scale_grad_by_freq)
    if max_norm is None:
        return rows
    lengths = torch.linalg.vector_norm(fixed := rows.detach(), norm_type, dim=-1, keepdim=True)
    return rows + fixed * torch.where(lengths > max_norm, max_norm / (lengths + 1e-7) - 1, 0)


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    *,
    mode: str,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
    **lookup: Any,
) -> Tensor:
    """The fused kernel has no second derivative."""
    if offsets is None:
        offsets, include_last_offset = torch.arange(len(input), device=input.device) * input.shape[1], False
    ids = input.flatten()
    rows = _embedding(ids, weight, padding_idx, **lookup)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    # Padding, and whatever follows a last offset, goes to one more bag that is then dropped.
    count = len(offsets) - include_last_offset
    bags = torch.bucketize(torch.arange(len(ids), device=ids.device), offsets, right=True) - 1
    if padding_idx is not None:
        bags = torch.where(ids == padding_idx % len(weight), count, bags)
    empty, places = rows.new_zeros(count + 1, rows.shape[1]), bags[:, None].expand_as(rows)
    return empty.scatter_reduce(0, places, rows, "amax" if mode == "max" else mode, include_self=False)[:count]


def _adaptive_avg_pool2d(input: Tensor, output_size: Any) -> Tensor:
    """PyTorch gives a channels-last map's global mean new strides in place, which cannot be compiled."""
    if output_size in (1, (1, 1), [1, 1]):
        return input.mean((-2, -1), keepdim=True)
    return F.adaptive_avg_pool2d(input, output_size)


def _adaptive_avg_pool1d(input: Tensor, output_size: Any) -> Tensor:
    size = output_size if isinstance(output_size, int) else output_size[0]
    return _adaptive_avg_pool2d(input.unsqueeze(-2), (1, size)).squeeze(-2)


def _view(x: Tensor, *shape: Any, **named: Any) -> Tensor:
    """Channels-last maps cannot always be viewed as the user's code expects."""
    if x.ndim in (3, 4) and shape and not isinstance(shape[0], torch.dtype):
        return x.reshape(*shape)
    return x.view(*shape, **named)
