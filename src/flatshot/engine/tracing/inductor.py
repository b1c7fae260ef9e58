"""Compiles a trace into fused kernels, which Inductor keeps on disk for later runs."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from flatshot.core.torch_internals import compile_with_inductor
from flatshot.engine.kernels import first_block
from flatshot.engine.tracing.fx import Program

aten = torch.ops.aten


def compile(module: fx.GraphModule, arguments: Sequence[Tensor]) -> Program:
    module = copy.deepcopy(module)
    for node in module.graph.nodes:
        if node.target is aten.max_pool2d_with_indices_backward.default:
            _unpool_in_place_of(node)
        elif node.target is aten.mul.Tensor and type(node.args[1]) is int and abs(node.args[1]) >= 2**32:
            node.target = torch.ops.flatshot.wrapping_product.default
    module.recompile()
    compiled = compile_with_inductor(module, [argument.detach().contiguous().clone() for argument in arguments])
    return lambda *tensors: compiled(*(tensor.detach().contiguous() for tensor in tensors))


def _unpool_in_place_of(node: Any) -> None:
    """Inductor would add into a map of zeros with atomics."""
    y, x, window, stride, padding, dilation, rounds_up, places = node.args
    size = x.meta["val"].shape
    is_tiled = (list(window), list(stride), list(padding), list(dilation)) == ([2, 2], [2, 2], [0, 0], [1, 1])
    if is_tiled and not rounds_up and len(size) == 4:
        node.target, node.args = first_block.unpool, (y, places, list(size[2:]))


@torch.library.custom_op("flatshot::wrapping_product", mutates_args=())
def _wrapping_product(numbers: Tensor, factor: int) -> Tensor:
    """Hidden from the compiler. The random generator overflows on purpose, and C++ then drops a loop's bounds."""
    return numbers * factor


_wrapping_product.register_fake(lambda numbers, factor: numbers * factor)
