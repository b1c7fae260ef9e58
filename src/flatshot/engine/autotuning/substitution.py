"""Puts the fastest form of each convolution into a traced graph."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from flatshot.core import prng
from flatshot.core.devices import in_float64
from flatshot.core.episodes import Nested, map_tensors, tensors_in
from flatshot.engine.autotuning.candidates import Operation, operation_at
from flatshot.engine.autotuning.chooser import Chooser
from flatshot.engine.runtime.precision import tolerance

# Rounding decides between corners of a pool that are nearly equal.
_SHARE_OF_CHOICES_FLIPPED = 0.01


def with_fastest_forms(module: fx.GraphModule, chooser: Chooser) -> fx.GraphModule:
    graph = copy.deepcopy(module.graph)
    for node in list(graph.nodes):
        if (operation := operation_at(node)) is None:
            continue
        if node.target is torch.ops.aten.convolution_backward.default:  # One of its three results is wanted.
            for user in [user for user in node.users if user.users]:
                node.meta = user.meta
                user.replace_all_uses_with(node)
        forms = {name: _laid_out_as(node.meta["val"], form) for name, form in operation.forms.items()}
        node.target, node.args = _fastest(operation._replace(forms=forms), chooser), tuple(operation.operands)
    graph.eliminate_dead_code()
    return fx.GraphModule(module, graph)


def _laid_out_as(traced: Nested, form: Callable[..., Nested]) -> Callable[..., Nested]:
    """Later operators, such as group norm's, were traced for these strides and are wrong on others."""
    strides = [tensor.stride() for tensor in tensors_in(traced)]

    def restrided(result: Tensor, stride: tuple[int, ...]) -> Tensor:
        return result if result.stride() == stride else result.new_empty_strided(result.shape, stride).copy_(result)

    def chosen(*tensors: Tensor) -> Nested:
        wanted = iter(strides)
        return map_tensors(lambda result: restrided(result, next(wanted)), form(*tensors))

    return chosen


def _fastest(operation: Operation, chooser: Chooser) -> Callable[..., Any]:
    like = operation.operands[0].meta["val"]
    work = f"{operation.description}, {str(like.dtype).removeprefix('torch.')}"
    return chooser.recall(work, operation.forms, like.device) or _tried(work, operation, chooser)


def _tried(work: str, operation: Operation, chooser: Chooser) -> Callable[..., Any]:
    """On random values, since in a whole program rounding flips pooling choices and hides a small fault."""
    likes = [operand.meta["val"] for operand in operation.operands]
    arguments, (plain, *_) = [_random(like, number) for number, like in enumerate(likes)], operation.forms.values()

    @functools.cache
    def exact() -> list[Tensor]:
        return tensors_in(plain(*map(in_float64, arguments)))

    def require_right(results: Any) -> None:
        for ours, theirs in zip(tensors_in(results), exact(), strict=True):
            ours = ours.to(theirs.device)
            if ours.shape != theirs.shape:
                raise RuntimeError(f"it gives shape {list(ours.shape)}, and not {list(theirs.shape)}")
            if ours.is_floating_point():
                error, allowed = (ours - theirs).abs().max() / theirs.abs().max().clamp(min=1), tolerance(ours.dtype)
            else:
                error, allowed = (ours != theirs).float().mean(), _SHARE_OF_CHOICES_FLIPPED
            if not error <= allowed:
                raise RuntimeError(f"it is off by {error:.2g}, where {allowed:.2g} is allowed")

    return chooser.choose(work, operation.forms, arguments, require_right)


def _random(like: Tensor, number: int) -> Tensor:
    """From −2 to 2, or the corners of a pool. In the layout of `like`, on which the times depend."""
    empty = torch.empty_like(torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device))
    values = 4 * prng.uniform(torch.full((), prng.root("operand", number), device=like.device), *like.shape)
    return empty.copy_(values - 2 if like.is_floating_point() else values)
