"""Rewrites of a traced graph that keep its values and save time or memory."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from flatshot.core.torch_internals import Operator, schema_of

aten = torch.ops.aten

_NO_OPS = (aten.detach.default, aten.alias.default, aten.lift_fresh.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim)
_READ_STORAGE = (aten.view_as_complex.default, aten.as_strided.default, aten.view.dtype)
# Called as tensor methods, these cost a third as much Python. Small models spend most of their time there.
_POINTWISE = {
    aten.add.Tensor: "add",
    aten.sub.Tensor: "sub",
    aten.mul.Tensor: "mul",
    aten.mul.Scalar: "mul",
    aten.div.Tensor: "div",
    aten.div.Scalar: "div",
    aten.neg.default: "neg",
    aten.relu.default: "relu",
    aten.bitwise_and.Scalar: "bitwise_and",
    aten.bitwise_xor.Tensor: "bitwise_xor",
}
_METHODS = _POINTWISE | {
    aten.reshape.default: "reshape",
    aten.permute.default: "permute",
    aten.expand.default: "expand",
    aten.transpose.int: "transpose",
    aten.t.default: "t",
    aten.sum.dim_IntList: "sum",
    aten.mm.default: "mm",
    aten.bmm.default: "bmm",
}
_COMMUTATIVE = (aten.add.Tensor, aten.mul.Tensor)


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, Operator) and schema_of(node.target).is_mutable


def simplify(module: fx.GraphModule) -> fx.GraphModule:
    """Drop operators that do nothing, repeat an earlier one, or feed no output."""
    graph = module.graph
    if any(mutates(node) for node in graph.nodes):
        raise RuntimeError("the function writes to a tensor that it does not own")
    graph.eliminate_dead_code()
    earlier: dict[Any, fx.Node] = {}
    keeps_copies = any(node.target in _READ_STORAGE for node in graph.nodes)
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        _merge_views(node)
        if node.target is aten.add.Tensor and not node.kwargs and isinstance(node.args[1], fx.Node):
            node.args = tuple(sorted(node.args, key=_is_zeros))
        if _does_nothing(node) or (_only_copies(node) and not keeps_copies):
            node.replace_all_uses_with(node.args[0])
        elif (twin := earlier.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)) is not node:
            node.replace_all_uses_with(twin)
    graph.eliminate_dead_code()
    module.recompile()
    return module


def _merge_views(node: Any) -> None:
    if node.target in _RESHAPES:
        # A view could fail, since real kernels do not always choose the strides that tracing assumed.
        node.target, node.args = aten.reshape.default, (node.args[0], list(_shape(node)))
    elif node.target in (aten.t.default, aten.transpose.int) and len(_shape(node)) > 1:
        order, (first, second) = list(range(len(_shape(node)))), node.args[1:] or (0, 1)
        order[first], order[second] = order[second], order[first]
        node.target, node.args = aten.permute.default, (node.args[0], order)
    if node.target is aten.reshape.default and node.args[0].target is node.target:
        node.args = node.args[0].args[0], node.args[1]
    if node.target is aten.permute.default and node.args[0].target is node.target:
        source, order = node.args[0].args
        node.args = source, [order[index] for index in node.args[1]]


def _does_nothing(node: Any) -> bool:
    if node.target in (aten.reshape.default, aten.expand.default):
        return bool(_shape(node) == _shape(node.args[0]))
    if node.target is aten.permute.default:
        return list(node.args[1]) == list(range(len(node.args[1])))
    return node.target in _NO_OPS


def _is_zeros(node: Any) -> bool:
    """The second derivatives of ReLU and pooling add whole maps of them."""
    return getattr(node, "target", None) in (aten.zeros.default, aten.zeros_like.default)


def _only_copies(node: Any) -> bool:
    if node.target is aten.add.Tensor and _is_zeros(node.args[1]):
        before, after = node.args[0].meta["val"], node.meta["val"]
        return bool(_shape(node) == _shape(node.args[0]) and before.dtype == after.dtype)
    if node.target in (aten.mul.Tensor, aten.mul.Scalar):
        return type(node.args[1]) is int and node.args[1] == 1 and node.args[0].meta["val"].is_floating_point()
    return node.target is aten.clone.default and not node.kwargs


def lower(module: fx.GraphModule) -> Callable[..., Sequence[Tensor]]:
    """The graph as Python to run. Arithmetic overwrites an operand that nothing reads again."""
    graph = copy.deepcopy(module.graph)
    for node in graph.find_nodes(op="call_function", target=aten.max_pool2d_with_indices_backward.default):
        _forget_pooled_map(node)
    position = {node: index for index, node in enumerate(graph.nodes)}
    calls = {}
    for node in graph.nodes:
        if node.target in _COMMUTATIVE and not node.kwargs and _may_overwrite(node, node.args[1], position):
            spare = _may_overwrite(node, node.args[0], position)
            node.args = node.args if spare else node.args[::-1]
        if node.target in _METHODS:
            in_place = node.target in _POINTWISE and _may_overwrite(node, node.args[0], position)
            calls[node] = _METHODS[node.target] + "_" * in_place
    for node, method in calls.items():
        node.op, node.target = "call_method", method
    return fx.GraphModule(module, graph).forward


def _forget_pooled_map(node: Any) -> None:
    """Pooling's backward reads its full-size input only for the shape, and would keep it alive through the pass."""
    gradient, full = node.args[0], node.args[1].meta["val"]
    with node.graph.inserting_before(node):
        stand_in = node.graph.call_function(aten.new_empty_strided.default, (gradient, list(full.shape), full.stride()))
    stand_in.meta["val"] = full
    node.update_arg(1, stand_in)


def _may_overwrite(node: fx.Node, operand: Any, position: dict[fx.Node, int]) -> bool:
    if not isinstance(operand, fx.Node) or not _owns_memory(operand):
        return False
    is_last_read = all(position[user] <= position[node] and _owns_memory(user) for user in operand.users)
    before, after = operand.meta["val"], node.meta["val"]
    return is_last_read and (before.shape, before.dtype, before.stride()) == (after.shape, after.dtype, after.stride())


def _owns_memory(node: Any) -> bool:
    """Whether the result is certainly fresh: neither an input nor a view of one of its operands."""
    target = node.args[0].target if node.target is operator.getitem else node.target
    return isinstance(target, Operator) and (torch.Tag.pointwise in target.tags or target in _FRESH)


_FRESH = (
    aten.convolution.default,
    aten.convolution_backward.default,
    aten.max_pool2d_with_indices.default,
    aten.max_pool2d_with_indices_backward.default,
    aten.threshold_backward.default,
    aten.sum.dim_IntList,
    aten.mm.default,
    aten.bmm.default,
    aten.addmm.default,
    aten.cat.default,
    aten.new_empty.default,
    aten.new_empty_strided.default,
)


def _shape(node: fx.Node) -> Any:
    return getattr(node.meta.get("val"), "shape", node)
