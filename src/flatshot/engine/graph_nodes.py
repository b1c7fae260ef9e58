"""Questions about the autograd graph behind a result."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction


def nodes_behind(results: Iterable[Tensor], seen: set[Any] | None = None) -> Iterator[Any]:
    """Each node that is not yet `seen`, which it then is."""
    seen, pending = set() if seen is None else seen, [tensor.grad_fn for tensor in results]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            yield node


def stray_leaf(nodes: Iterable[Any], own: Collection[Tensor]) -> Tensor | None:
    """A tensor other than `own` that is waiting for a gradient from these nodes."""
    known = {id(None), *map(id, own)}
    return next((node.variable for node in nodes if id(getattr(node, "variable", None)) not in known), None)


def users_function(node: Any) -> type | None:
    """The `autograd.Function` behind `node`, unless it is flatshot's or there is none."""
    function: type | None = node._forward_cls if isinstance(node, BackwardCFunction) else None  # type: ignore[attr-defined]
    return None if function is None or function.__module__.startswith("flatshot.") else function
