"""The forms that an operator of a traced graph can take."""

import importlib.util
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from flatshot.core.episodes import tensors_in
from flatshot.engine.kernels import first_block, matrix_products
from flatshot.engine.kernels.convolution import INPUT, OUTPUT, WEIGHT, Geometry, derivative
from flatshot.engine.runtime.precision import rounds_to_tf32

aten = torch.ops.aten

_CONVOLUTIONS = {OUTPUT: "forward", INPUT: "input_gradient", WEIGHT: "weight_gradient"}
_FIRST_BLOCK = {operator: plain for plain, operator in first_block.OPERATORS.items()}
# Pixels, filters, terms, warps and stages.
_TILES = {
    "forward": [(128, 64, 32, 4, 3), (64, 64, 32, 4, 3)],
    "input_gradient": [(128, 64, 32, 4, 3), (64, 64, 32, 4, 3)],
    "weight_gradient": [(32, 64, 128, 2, 3), (32, 64, 64, 2, 3)],
    "convolve_and_pool": [(64, 64, 32, 4, 1)],
    "convolve_chosen": [(64, 64, 32, 4, 1)],
    "correlate_chosen": [(32, 64, 32, 4, 2)],
    "patch_products": [(64, 64, 32, 4, 2)],
}
# Full float32 holds each factor in two parts, and the tiles above would spill from the registers.
_TILES_OF_THREE_PASSES = _TILES | {
    "forward": [(128, 64, 32, 8, 3), (64, 64, 32, 4, 3)],
    "input_gradient": [(128, 64, 32, 8, 3), (64, 64, 32, 4, 3)],
    "weight_gradient": [(32, 64, 128, 8, 3), (32, 64, 64, 4, 3)],
    "convolve_and_pool": [(32, 64, 32, 4, 1)],
    "convolve_chosen": [(32, 64, 32, 4, 1)],
    "correlate_chosen": [(16, 64, 32, 4, 2)],
}
_MOST_TERMS_MULTIPLIED = 63
_LARGEST_OFFSET = 2**31 - 1


class Operation(NamedTuple):
    """One call of an operator, with the forms that can stand in for it."""

    description: str
    operands: list[fx.Node]
    forms: dict[str, Callable[..., Any]]
    """By name, the plain one first. Each takes the operands."""


def operation_at(node: Any) -> Operation | None:
    if node.target in _FIRST_BLOCK:
        return _in_first_block(node)
    if node.target is aten.convolution.default:
        x, w, bias, *options = node.args
        return _convolution(node, OUTPUT, [x, w, None], *options) if bias is None else None
    if node.target is aten.convolution_backward.default and sum(node.args[-1]) == 1 and not node.args[-1][2]:
        y, x, w, _, *options, wanted = node.args
        return _convolution(node, wanted.index(True), [x, w, y], *options)
    return None


def _convolution(node: fx.Node, wanted: int, factors: list[Any], *options: Any) -> Operation | None:
    stride, padding, dilation, is_transposed, _, groups = options
    input_shape, weight_shape = (tuple(factor.meta["val"].shape) for factor in factors[:2])
    if is_transposed or len(input_shape) != 4 or list(dilation) != [1, 1] or len(stride) != 2 or len(padding) != 2:
        return None
    if stride[0] != stride[1] or (wanted == INPUT and stride[0] > 1):
        return None
    geometry = Geometry(input_shape, weight_shape, list(stride), list(padding), [1, 1], groups)
    name, operands = _CONVOLUTIONS[wanted], factors[:wanted] + factors[wanted + 1 :]

    def grouped(*given: Tensor) -> Tensor:
        all_three = [*given[:wanted], None, *given[wanted:]]
        return derivative(geometry, wanted, *all_three)

    forms: dict[str, Callable[..., Any]] = {
        "grouped": grouped,
        "matrix product": partial(getattr(matrix_products, name), geometry),
    }
    forms |= {title: partial(form, geometry) for title, form in _in_triton(name, node).items()}
    shapes = f"{list(input_shape)} by {list(weight_shape)}, stride {stride[0]}, padding {geometry.padding}"
    return Operation(f"convolution's {name.replace('_', ' ')}, {shapes}", operands, forms)


def _in_first_block(node: Any) -> Operation:
    plain, operands = _FIRST_BLOCK[node.target], [each for each in node.args if isinstance(each, fx.Node)]
    options, values = node.args[len(operands) :], [each.meta["val"] for each in (*operands, node)]
    forms = {"plain": plain}
    if plain is not first_block.patch_products or values[-1][0].shape[-1] <= _MOST_TERMS_MULTIPLIED:
        forms |= _in_triton(plain.__name__, node)
    shapes = " and ".join(str(list(value.shape)) for value in values[:2])
    return Operation(
        f"the first block's {plain.__name__}, {shapes}, {', '.join(map(str, options))}",
        operands,
        {title: lambda *given, form=form: form(*given, *options) for title, form in forms.items()},
    )


def _in_triton(name: str, node: fx.Node) -> dict[str, Callable[..., Any]]:
    like, *others = tensors_in([each.meta["val"] for each in (*node.all_input_nodes, node)])
    largest = max(tensor.untyped_storage().nbytes() // tensor.itemsize for tensor in (like, *others))
    if like.dtype == torch.float64 or largest > _LARGEST_OFFSET or not runs_triton(like.device):
        return {}
    from flatshot.engine.kernels import triton_forms

    tiles = _TILES_OF_THREE_PASSES if like.dtype == torch.float32 and not rounds_to_tf32() else _TILES
    return {
        f"Triton {'×'.join(map(str, tile[:3]))}": partial(getattr(triton_forms, name), triton_forms.Tile(*tile))
        for tile in tiles[name]
    }


def runs_triton(device: torch.device) -> bool:
    """On an NVIDIA GPU with TensorFloat-32, or on a CPU under Triton's interpreter."""
    if device.type == "cuda":
        is_able = torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        is_able = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    return is_able and importlib.util.find_spec("triton") is not None
