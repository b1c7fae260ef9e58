"""Turns a function of one task into a flat list of operators, for one task or for many.

The function is traced whole, with its derivatives already taken by ordinary autograd, and only then batched. Nothing is
ever differentiated around `vmap`, which gives wrong second derivatives through PyTorch's norms.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from flatshot.engine.kernels import batching
from flatshot.engine.tracing.recording import record
from flatshot.engine.tracing.rewriting import mutates, simplify

Program = Callable[..., Sequence[Tensor]]


def trace(function: Program, arguments: Sequence[Tensor]) -> fx.GraphModule:
    """Raises if the function's path depends on the values of its arguments."""
    graph = record(function, arguments)
    for node in graph.graph.find_nodes(op="get_attr"):
        if any(user.target is not torch.ops.aten.lift_fresh_copy.default for user in node.users):
            raise RuntimeError("the function reads a tensor that is not among its arguments")
    return _simplified(graph, arguments)


def batch(graph: fx.GraphModule, arguments: Sequence[Tensor], per_task: int) -> fx.GraphModule:
    """`graph` for arguments whose first `per_task` have a leading dimension of tasks."""
    dimensions = tuple(0 if index < per_task else None for index in range(len(arguments)))
    return _simplified(record(batching.vmap(graph, dimensions), arguments), arguments)


def looped(function: Program, per_task: int) -> Program:
    """`function`, run task by task."""

    def run(*arguments: Tensor) -> Sequence[Tensor]:
        results = [function(*select(arguments, per_task, task)) for task in range(len(arguments[0]))]
        return [torch.stack(rows) if len(rows) > 1 else rows[0][None] for rows in zip(*results, strict=True)]

    return run


def select(arguments: Sequence[Tensor], per_task: int, task: int) -> list[Tensor]:
    return [*(argument[task] for argument in arguments[:per_task]), *arguments[per_task:]]


def _simplified(graph: fx.GraphModule, arguments: Sequence[Tensor]) -> fx.GraphModule:
    if any(mutates(node) for node in graph.graph.nodes):
        graph = record(torch.func.functionalize(fx.Interpreter(graph).run), arguments)
    return simplify(graph)
