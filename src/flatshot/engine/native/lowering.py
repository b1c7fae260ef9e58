"""Turns a traced graph into steps."""

import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from flatshot.core.episodes import tensors_in
from flatshot.core.torch_internals import decomposition_of
from flatshot.engine.native.arrays import Array, Lazy, constant
from flatshot.engine.native.compiled import Compiled
from flatshot.engine.native.operators import RULES
from flatshot.engine.native.placement import needed
from flatshot.engine.native.steps import STEPS, Buffer, Step, Steps, kernel, setting
from flatshot.engine.native.values import TYPES, Unsupported
from flatshot.engine.tracing.fx import trace

_LONGEST_FORMULA = 48
_DEEPEST_DECOMPOSITION = 6
# They read the memory behind a tensor, which is laid out otherwise here.
_READ_STORAGE = ("as_strided", "as_strided_copy", "as_strided_scatter", "_reshape_alias")


class Lowered(NamedTuple):
    steps: list[Step]
    declarations: set[str]
    inputs: list[Array]
    constants: dict[Buffer, Tensor]
    outputs: list[Array]


def lower(module: fx.GraphModule) -> Lowered:
    """Raises `Unsupported` if not even PyTorch's operators could run on its buffers."""
    for result in tensors_in([node.meta.get("val") for node in module.graph.nodes]):
        if not all(isinstance(size, int) for size in result.shape):
            raise Unsupported("a size that depends on values")
    inputs = [_room_for(node.meta["val"]) for node in module.graph.find_nodes(op="placeholder")]
    constants: dict[Buffer, Tensor] = {}
    with setting(STEPS, steps := Steps()):
        results = _run(module, inputs, constants, depth=0)
        outputs = [Array.empty(result.shape, result.dtype) for result in results]
        for result, output in zip(results, outputs, strict=True):
            with kernel(output.size, may_have_twin=False):
                result.write(output)
    wanted = needed(steps.in_order, [output.buffer for output in outputs])
    return Lowered(wanted, steps.declarations, inputs, constants, outputs)


def _run(module: fx.GraphModule, inputs: Sequence[Lazy], constants: dict[Buffer, Tensor], depth: int) -> Any:
    values: dict[fx.Node, Any] = {}
    given = iter(inputs)
    *nodes, output = module.graph.nodes
    for node in nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            value: Any = next(given)
        elif node.op == "get_attr":
            value = _room_for(tensor := getattr(module, node.target))
            constants[value.buffer] = tensor.contiguous()
        elif node.target is operator.getitem:
            value = args[0][args[1]]
        elif isinstance(program := getattr(node.target, "__wrapped__", None), Compiled):
            value = program.within_another(args, constants)
        else:
            value = _call(node, args, kwargs, constants, depth)
        is_worth_storing = isinstance(value, Lazy) and value.cost > (0 if len(node.users) > 1 else _LONGEST_FORMULA)
        values[node] = value.stored if is_worth_storing else value
    return fx.map_arg(output.args[0], values.__getitem__)


def _call(node: Any, args: Any, kwargs: Any, constants: dict[Buffer, Tensor], depth: int) -> Any:
    """By its rule, or else by the rules of the operators that PyTorch spells it with, or else in PyTorch."""
    like, family = node.meta["val"], getattr(node.target, "overloadpacket", None)
    tensors = tensors_in([like, *(each.meta["val"] for each in node.all_input_nodes)])
    if family is None or family.__name__ in _READ_STORAGE or any(each.layout != torch.strided for each in tensors):
        raise Unsupported(node.target)
    if isinstance(like, Tensor) and not like.numel():
        return constant(0, like.shape, like.dtype)
    if all(each.dtype in TYPES for each in tensors):
        with suppress(Unsupported):
            if rule := RULES.get(node.target) or RULES.get(family):
                return rule(like, *args, **kwargs)
        with suppress(Unsupported):
            if depth < _DEEPEST_DECOMPOSITION and (graph := _decomposed(_Call.of(node))):
                return _shaped_as(like, _run(graph, _lazies_in((args, kwargs)), constants, depth + 1))
    if depth:
        raise Unsupported(node.target)
    return _in_pytorch(node, args, kwargs)


@dataclass(frozen=True)
class _Operand:
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class _Call:
    """An operator with its arguments, of whose tensors only the shapes and dtypes are kept."""

    target: Any
    arguments: Any
    spelling: str
    """Tells 1 from 1.0."""

    @classmethod
    def of(cls, node: fx.Node) -> "_Call":
        def operand(source: fx.Node) -> Any:
            return _Operand(tuple(source.meta["val"].shape), source.meta["val"].dtype)

        arguments = fx.map_arg((node.args, node.kwargs), operand)
        return cls(node.target, arguments, repr(arguments))

    def __hash__(self) -> int:
        return hash((self.target, self.spelling))

    def on(self, function: Callable[..., Any], *tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        args, kwargs = fx.node.map_aggregate(
            self.arguments, lambda each: next(given) if isinstance(each, _Operand) else each
        )
        return tensors_in(function(*args, **kwargs))

    @property
    def operands(self) -> list[_Operand]:
        return _of_type(_Operand, self.arguments)


@functools.lru_cache(maxsize=1024)
def _decomposed(call: _Call) -> fx.GraphModule | None:
    if (decomposition := decomposition_of(call.target)) is None:
        return None
    zeros = [torch.zeros(each.shape, dtype=each.dtype, device="cpu") for each in call.operands]
    try:
        return trace(functools.partial(call.on, decomposition), zeros)
    except (RuntimeError, TypeError):  # It reads a value, or declines these arguments.
        return None


def _in_pytorch(node: fx.Node, args: Any, kwargs: Any) -> Any:
    """The operands are laid out as they were traced, since some operators are wrong on other strides."""
    call, traced = _Call.of(node), tensors_in(fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"]))
    operands = [
        lazy.stored_in(_room_for(like, like.stride()).order)
        for lazy, like in zip(_lazies_in((args, kwargs)), traced, strict=True)
    ]
    results = [_room_for(like, like.stride()) for like in tensors_in(node.meta["val"])]

    def run(memory_of: Callable[[Buffer], tuple[Tensor, int]]) -> None:
        def tensor(array: Array) -> Tensor:
            owner, start = memory_of(array.buffer.twin or array.buffer)
            offset, empty = start // array.dtype.itemsize + array.offset, owner.new_empty(0, dtype=array.dtype)
            return empty.set_(owner.untyped_storage(), offset, array.shape, array.strides)

        for room, result in zip(results, call.on(call.target, *map(tensor, operands)), strict=True):
            tensor(room).copy_(result)

    buffers = [array.buffer.twin or array.buffer for array in (*operands, *results)]
    STEPS.get().in_order.append(Step(buffers, {array.buffer for array in results}, in_pytorch=run))
    return _shaped_as(node.meta["val"], results)


def _room_for(like: Tensor, strides: Sequence[int] | None = None) -> Array:
    """Dense, with its dimensions in the order of `strides`."""
    if like.layout != torch.strided:
        raise Unsupported(like.layout)
    order = strides and sorted(range(like.ndim), key=lambda dim: -strides[dim])
    return Array.empty(like.shape, like.dtype, order or None)


def _shaped_as(like: Any, results: Sequence[Lazy]) -> Any:
    """One result, or a list with `None` where the operator gives none."""
    if [(tuple(each.shape), each.dtype) for each in tensors_in(like)] != [(each.shape, each.dtype) for each in results]:
        raise Unsupported("other results than the operator's own")
    given = iter(results)
    return next(given) if isinstance(like, Tensor) else [None if each is None else next(given) for each in like]


def _of_type(kind: type, nested: Any) -> list[Any]:
    leaves: list[Any] = []
    fx.node.map_aggregate(nested, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


_lazies_in = functools.partial(_of_type, Lazy)
