"""Puts the fastest form of each convolution into a traced graph."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from flatshot.core.devices import float64_device
from flatshot.core.episodes import tensors_in
from flatshot.engine.autotuning.candidates import Operation, operation_at
from flatshot.engine.autotuning.chooser import Chooser
from flatshot.engine.runtime.precision import tolerance

# Rounding decides between corners of a pool that are nearly equal.
_SHARE_OF_CHOICES_FLIPPED = 0.01


def with_fastest_forms(module: fx.GraphModule, chooser: Chooser) -> fx.GraphModule:
    graph = copy.deepcopy(module.graph)
    for node in list(graph.nodes):
        if (operation := operation_at(node)) is not None:
            _replace(node, _fastest(operation, chooser), operation.operands)
    graph.eliminate_dead_code()
    return fx.GraphModule(module, graph)


def _replace(node: fx.Node, form: Callable[..., Any], operands: list[fx.Node]) -> None:
    def chosen(*tensors: Tensor) -> Any:
        return form(*tensors)

    if node.target is torch.ops.aten.convolution_backward.default:  # It gave three results, of which one was wanted.
        for user in [user for user in node.users if user.target is operator.getitem and user.users]:
            node.meta = user.meta
            user.replace_all_uses_with(node)
    node.target, node.args = chosen, tuple(operands)


def _fastest(operation: Operation, chooser: Chooser) -> Callable[..., Any]:
    """Tried on random values, since in a whole program rounding flips pooling choices and hides a small fault."""
    likes = [operand.meta["val"] for operand in operation.operands]
    generator = torch.Generator(likes[0].device).manual_seed(0)
    arguments, (plain, *_) = [_random(like, generator) for like in likes], operation.forms.values()

    @functools.cache
    def exact() -> list[Tensor]:
        moved = [each.to(float64_device(each.device)) for each in arguments]
        return tensors_in(plain(*(each.double() if each.is_floating_point() else each for each in moved)))

    def require_right(results: Any) -> None:
        for ours, theirs in zip(tensors_in(results), exact(), strict=True):
            ours = ours.to(theirs.device)
            if ours.shape != theirs.shape:
                raise RuntimeError(f"it gives shape {list(ours.shape)}, and not {list(theirs.shape)}")
            if ours.is_floating_point():
                error, allowed = (ours - theirs).abs().max() / theirs.abs().max(), tolerance(ours.dtype)
            else:
                error, allowed = (ours != theirs).float().mean(), _SHARE_OF_CHOICES_FLIPPED
            if not error <= allowed:
                raise RuntimeError(f"it is off by {error:.2g}, where {allowed:.2g} is allowed")

    work = f"{operation.description}, {str(likes[0].dtype).removeprefix('torch.')}"
    return chooser.choose(work, operation.forms, arguments, require_right)


def _random(like: Tensor, generator: torch.Generator) -> Tensor:
    """In the layout of `like`, on which the times depend."""
    empty = torch.empty_like(torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device))
    return empty.normal_(generator=generator) if like.is_floating_point() else empty.random_(4, generator=generator)
