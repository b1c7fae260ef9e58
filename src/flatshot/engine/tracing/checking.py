"""Checks a program against the one that it was made from, before it is trusted."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from flatshot.core import prng
from flatshot.core.devices import in_float64
from flatshot.core.episodes import map_tensors, tensors_in
from flatshot.engine.runtime.precision import tolerance
from flatshot.engine.tracing.fx import Program, looped, select
from flatshot.engine.tracing.rewriting import lower

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4}
_SHARE_MOVED = 0.01


def require_same_trace(graph: fx.GraphModule, function: Program, arguments: Sequence[Tensor]) -> None:
    if not _agree(graph.forward(*arguments), function(*arguments)):
        raise RuntimeError("the trace disagrees with the Python that it was traced from")


def require_same_batched(
    program: Program, batched: fx.GraphModule, single: fx.GraphModule, arguments: Sequence[Tensor], per_task: int
) -> None:
    """On every task, each at weights of its own. `program` is how `batched` will be run.

    Rounding can flip a pooling choice, so float64 decides wherever a lower precision disagrees.
    """
    weights, keys, *others = arguments
    arguments = [weights * (1 + _SHARE_MOVED * prng.uniform(keys, weights.shape[1]).to(weights)), keys, *others]
    if _agree(program(*arguments), looped(single.forward, per_task)(*arguments)):
        return
    doubled = map_tensors(in_float64, arguments)
    if not _agree(_InFloat64(batched).on(*doubled), looped(_InFloat64(single).on, per_task)(*doubled)):
        raise RuntimeError("the batched program disagrees with the single one")


def require_same_compiled(program: Program, graph: fx.GraphModule, arguments: Sequence[Tensor], per_task: int) -> None:
    """On the last task. A compiled program takes its tasks one at a time, and all alike."""
    results = program(*(each[-1:] for each in arguments[:per_task]), *arguments[per_task:])
    check_up_to_rounding(graph, select(arguments, per_task, -1))([result[0] for result in results])


def check_up_to_rounding(
    graph: fx.GraphModule, arguments: Sequence[Tensor], weights: Collection[int] = (0,)
) -> Callable[[Sequence[Tensor]], None]:
    """A function that raises unless it is given the results of `graph`, which is run no more than it must be.

    Other kernels round differently, which can flip a pooling choice. Nudging the arguments that are numbered
    in `weights` shows what that does.
    """

    def nudged(share: float) -> Iterator[Tensor]:
        for number, each in enumerate(arguments):
            if number in weights:
                noise = 2 * prng.uniform(torch.tensor(0, device=each.device), *each.shape).to(each) - 1
            yield each * (1 + share * noise) if number in weights else each

    values = tensors_in([node.meta.get("val") for node in graph.graph.nodes])
    dtypes = {each.dtype for each in values if each.is_floating_point()}
    nudge = tolerance(max(dtypes, key=lambda dtype: torch.finfo(dtype).eps))

    @functools.cache
    def results_at(share: float) -> Sequence[Tensor]:
        return lower(graph)(*nudged(share))

    def require_right(results: Sequence[Tensor]) -> None:
        if all(_are_close(*pair, nudge) for pair in zip(results, results_at(0), strict=True)):
            return
        for ours, theirs, *near in zip(results, *map(results_at, (0, nudge, -nudge)), strict=True):
            if not _are_close(ours, theirs, nudge, slack=sum((each - theirs).norm() for each in near)):
                raise RuntimeError("it disagrees with the trace that it was made from")

    return require_right


def _agree(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    pairs = zip(ours, theirs, strict=True)
    return all(_are_close(first, second, _TOLERANCES.get(second.dtype, 0.0)) for first, second in pairs)


def _are_close(first: Tensor, second: Tensor, share: float, slack: Tensor | float = 0.0) -> bool:
    first, second = first.nan_to_num(0, 1, -1), second.nan_to_num(0, 1, -1)
    return bool((first - second).norm() <= share * (second.norm() + 1e-3) + slack)


class _InFloat64(fx.Interpreter):
    def on(self, *arguments: Tensor) -> Sequence[Tensor]:
        return tensors_in(self.run(*arguments))

    def fetch_args_kwargs_from_env(self, n: fx.Node) -> Any:
        return fx.node.map_aggregate(super().fetch_args_kwargs_from_env(n), in_float64)
