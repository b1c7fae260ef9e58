"""Batches convolution and pooling with the tasks as groups of channels, channels last.

`vmap`'s own rules fold tasks into channels for one and into examples for the other, and copy every map in between.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from flatshot.core.torch_internals import schema_of
from flatshot.engine.kernels import first_block
from flatshot.engine.kernels.convolution import channels_last, placeholder

aten = torch.ops.aten


def vmap(module: fx.GraphModule, dimensions: tuple[int | None, ...]) -> Callable[..., Sequence[Tensor]]:
    return torch.vmap(_WithOwnRules(module).run, dimensions)


class _WithOwnRules(fx.Interpreter):
    def run_node(self, n: fx.Node) -> Any:
        if n.target in _RULES and _is_covered(n):
            return _Grouped.apply(n.target, *self.fetch_args_kwargs_from_env(n)[0])  # type: ignore[no-untyped-call]
        if n.target is aten.slice_scatter.default:
            return _slice_scatter(*self.fetch_args_kwargs_from_env(n)[0])
        if n.target is aten.clone.default and n.kwargs.get("memory_format") is torch.channels_last:
            return channels_last(*self.fetch_args_kwargs_from_env(n)[0])
        return super().run_node(n)


def _slice_scatter(x: Tensor, part: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    """`vmap`'s rule needs bounds within the tensor, which those of `x[1:]` and `x[:-1]` are not."""
    return x.slice_scatter(part, dim, *slice(start, end, step).indices(x.shape[dim]))


def _is_covered(node: Any) -> bool:
    """Two-dimensional, without a bias, and not transposed: all that `convolution.conv2d` leaves in a graph."""
    if node.target is aten.convolution.default and (node.args[2] is not None or node.args[6]):
        return False
    if node.target is aten.convolution_backward.default and (node.args[10][2] or node.args[7]):
        return False
    return bool(node.args[0].meta["val"].ndim == 4 and not node.kwargs)


class _Grouped(torch.autograd.Function):
    """An operator with a batching rule of our own. It is never differentiated."""

    @staticmethod
    def forward(operator: Any, *arguments: Any) -> Any:
        return operator(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, dimensions: Any, operator: Any, *arguments: Any) -> Any:
        def tasks_first(argument: Any, dimension: Any) -> Any:
            if not isinstance(argument, Tensor):
                return argument
            return (
                argument.expand(info.batch_size, *argument.shape)
                if dimension is None
                else argument.movedim(dimension, 0)
            )

        results = _RULES[operator](*map(tasks_first, arguments, dimensions[1:]))
        return results, 0 if isinstance(results, Tensor) else tuple(None if each is None else 0 for each in results)


def _merge(maps: Tensor) -> Tensor:
    """`[tasks, examples, channels, h, w]` to `[examples, tasks × channels, h, w]`, without a copy after `_split`."""
    return maps.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)


def _merged_placeholder(maps: Tensor, like: Tensor) -> Tensor:
    tasks, examples, channels, height, width = maps.shape
    return placeholder(like, (examples, tasks * channels, height, width))


def _split(maps: Tensor, tasks: int) -> Tensor:
    return torch.unflatten(maps, 1, (tasks, -1)).movedim(1, 0)


def _convolution(x: Tensor, w: Tensor, *options: Any) -> Tensor:
    *options_but_groups, groups = options
    merged = aten.convolution(_merge(x), channels_last(w.flatten(0, 1)), *options_but_groups, groups * len(x))
    return _split(merged, len(x))


def _convolution_backward(y: Tensor, x: Tensor, w: Tensor, *options: Any) -> tuple[Tensor | None, ...]:
    tasks, (*options_but_groups, groups, wanted) = len(y), options
    y = _merge(y)
    x = _merge(x) if wanted[1] else _merged_placeholder(x, y)
    w = channels_last(w.flatten(0, 1)) if wanted[0] else placeholder(y, (tasks * w.shape[1], *w.shape[2:]))
    of_x, of_w, _ = aten.convolution_backward(y, x, w, *options_but_groups, groups * tasks, wanted)
    return _split(of_x, tasks) if wanted[0] else None, of_w.unflatten(0, (tasks, -1)) if wanted[1] else None, None


def _pool(x: Tensor, *options: Any) -> tuple[Tensor, ...]:
    return tuple(_split(result, len(x)) for result in aten.max_pool2d_with_indices(_merge(x), *options))


def _pool_backward(y: Tensor, x: Tensor, *options: Any) -> Tensor:
    *window, choices = options
    merged = _merge(y)
    return _split(
        aten.max_pool2d_with_indices_backward(merged, _merged_placeholder(x, merged), *window, _merge(choices)), len(y)
    )


def _in_groups(operator: Any, x: Tensor, *arguments: Any) -> Tensor | tuple[Tensor, ...]:
    """An operator of `first_block`. The images keep their planes, since a pixel has too few channels to fill a load."""
    tasks, *options, groups = len(x), *arguments
    named = zip(schema_of(operator).arguments[1:], options, strict=False)
    merged = [_MERGES.get(argument.name, lambda option: option)(value) for argument, value in named]
    results = operator(x.transpose(0, 1).flatten(1, 2), *merged, groups * tasks)
    if operator is first_block.OPERATORS[first_block.correlate_chosen]:
        return torch.unflatten(results, 0, (tasks, -1))
    return _split(results, tasks) if isinstance(results, Tensor) else tuple(_split(each, tasks) for each in results)


_MERGES: dict[str, Callable[[Tensor], Tensor]] = {
    "y": _merge,
    "choices": _merge,
    "w": lambda w: w.flatten(0, 1),
    "centres": torch.flatten,
}
_RULES: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten.max_pool2d_with_indices.default: _pool,
    aten.max_pool2d_with_indices_backward.default: _pool_backward,
    **{operator: partial(_in_groups, operator) for operator in first_block.OPERATORS.values()},
}
