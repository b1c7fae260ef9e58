"""Records the operators that a function runs, as a graph.

Real kernels find each result's shape and strides, many times faster than PyTorch's fake tensors do. The function sees
only shells without values, so code that reads one fails instead of freezing it into the graph.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from flatshot.core import torch_internals as internals
from flatshot.core.episodes import map_tensors
from flatshot.core.torch_internals import FakeTensor, Operator, OperatorMode, Shell
from flatshot.engine.kernels.deferring import Deferred

aten = torch.ops.aten

_REWRITTEN: dict[Any, Callable[..., Tensor]] = {
    # `vmap` has no rule for the operators that functionalising leaves in place of `copy_` and `fill_`.
    aten.copy.default: lambda target, source, *_: source.to(target).expand_as(target),
    aten.fill.Scalar: torch.full_like,
    internals.zeros_without_memory: aten.zeros.default,
}


class Recorded(Shell):
    """What the function has in place of a tensor."""

    node: fx.Node
    value: Tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """One that the function kept goes on as its value."""
        if Deferred in types:
            return NotImplemented
        args, kwargs = map_tensors(lambda each: each.value if isinstance(each, cls) else each, (args, kwargs or {}))
        return func(*args, **kwargs)


MADE_IN_A_TRACE = Recorded, FakeTensor


class _NeedsFakeTensors(Exception):
    """One run does not show this result's size in every other run, or a shell cannot stand for it."""


def record(function: Callable[..., Sequence[Tensor]], arguments: Sequence[Tensor]) -> fx.GraphModule:
    """Each node's `meta["val"]` has its result's shape, strides, dtype and device, and no values.

    A size that depends on values, as a graph neighbourhood's does, is a symbol there.
    """
    try:
        return _Recorder().run(function, _copies(arguments))
    except _NeedsFakeTensors:
        return internals.trace_on_fake_tensors(lambda *args: list(function(*args)), _REWRITTEN, _copies(arguments))


def _copies(arguments: Sequence[Tensor]) -> list[Tensor]:
    """The function may write to its arguments, and two of them may happen to be one tensor today."""
    return [argument.detach().clone() for argument in arguments]


class _Recorder(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self._graph, self._constants = fx.Graph(), dict[str, Tensor]()

    def run(self, function: Callable[..., Sequence[Tensor]], arguments: Sequence[Tensor]) -> fx.GraphModule:
        shells = [self._shell(each, self._graph.placeholder(f"arg{index}")) for index, each in enumerate(arguments)]
        with self:
            results = function(*shells)
        self._graph.output([self._known(result).node for result in results])
        return internals.GraphModuleCompiledOnUse(self._constants, self._graph)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Deferred in types:
            return NotImplemented  # It calls the operators itself, and those are recorded.
        kwargs = kwargs or {}
        with internals.without_function_modes():
            if (parts := _in_other_operators(func)) is not None:
                with self:
                    return parts(*args, **kwargs)
            _require_recordable(func, args)
            return self._call(aten.lift_fresh_copy.default if func is aten.lift_fresh.default else func, args, kwargs)

    def _call(self, func: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        read: dict[int, Recorded] = {}
        values, nodes = self._split(args, read)
        named_values, named_nodes = self._split(list(kwargs.values()), read)
        result = func(*values, **dict(zip(kwargs, named_values, strict=True)))
        if func is aten.is_same_size.default:
            return result
        node = self._graph.create_node("call_function", func, name=_name_of(func))
        node.args = tuple(nodes)  # `create_node` takes several times as long if it is given them.
        if kwargs:
            node.kwargs = dict(zip(kwargs, named_nodes, strict=True))
        return self._shells(result, node, read if internals.schema_of(func).is_mutable else {})

    def _split(self, arguments: Sequence[Any], read: dict[int, Recorded]) -> tuple[list[Any], list[Any]]:
        """The arguments as the kernel takes them, and as the graph does."""
        values, nodes = list(arguments), list(arguments)
        for index, argument in enumerate(arguments):
            if isinstance(argument, Tensor):
                shell = self._known(argument)
                values[index], nodes[index], read[id(shell.value)] = shell.value, shell.node, shell
            elif isinstance(argument, list):
                values[index], nodes[index] = self._split(argument, read)
        return values, nodes

    def _known(self, tensor: Tensor) -> Recorded:
        if isinstance(tensor, Recorded) and tensor.node.graph is self._graph:
            return tensor
        name = f"constant{len(self._constants)}"
        self._constants[name] = tensor
        return self._shell(tensor.clone(), self._graph.create_node("get_attr", name))

    def _shells(self, result: Any, node: fx.Node, written: dict[int, Recorded]) -> Any:
        if isinstance(result, Tensor):
            return self._shell(result, node, written.get(id(result)))
        if isinstance(result, tuple | list):
            items = [self._graph.call_function(operator.getitem, (node, index)) for index in range(len(result))]
            shells = [self._shells(each, item, written) for each, item in zip(result, items, strict=True)]
            node.meta["val"] = type(result)(item.meta.get("val") for item in items)
            return type(result)(shells)
        if result is not None:
            raise _NeedsFakeTensors
        return None

    def _shell(self, value: Tensor, node: fx.Node, written: Recorded | None = None) -> Recorded:
        if value.layout != torch.strided or value.is_conj() or value.is_neg():
            raise _NeedsFakeTensors
        if written is not None and (written.shape, written.stride()) != (value.shape, value.stride()):
            if written.numel() != value.numel():
                raise _NeedsFakeTensors
            written.lay_out_as(value)
        shell = Recorded.like(value) if written is None else written
        shell.node, shell.value, node.meta["val"] = node, value, Shell.like(value)
        return shell


@functools.cache
def _in_other_operators(func: Operator) -> Callable[..., Any] | None:
    """Autograd takes composite operators apart, but not those that another mode calls below it."""
    return _REWRITTEN.get(func) or (func.decompose if internals.is_composite(func) else None)


@functools.cache
def _name_of(func: Operator) -> str:
    return str(func.overloadpacket.__name__)


def _require_recordable(func: Operator, args: Any) -> None:
    tags = func.tags
    if torch.Tag.data_dependent_output in tags or torch.Tag.nondeterministic_seeded in tags:
        raise RuntimeError(f"{func} reads a tensor's values in Python, or draws from a generator")
    if func is aten.index.Tensor:
        may_vary = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    else:
        may_vary = torch.Tag.dynamic_output_shape in tags or func is internals.pack_padded_sequence
    # Other libraries say only in their fake kernels whether a size depends on values.
    if may_vary or func.namespace not in ("aten", "prims", "flatshot"):
        raise _NeedsFakeTensors
