"""Batch norm's three modes."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from flatshot.core.errors import UnsupportedModuleError

NORMS = ("support", "transductive", "running")
Measured = TypeVar("Measured")


class Moments(NamedTuple):
    mean: Tensor
    variance: Tensor

    def affine(self, weight: Tensor | None, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
        """The scale and shift of each channel that normalise it and apply the layer's own."""
        scale = torch.rsqrt(self.variance + eps)
        if weight is not None:
            scale = scale * weight
        return scale, -self.mean * scale if bias is None else bias - self.mean * scale


def as_in_support(value: Tensor) -> Tensor:
    """In a pass over queries, what `value` was in the pass over the support set, unless the norm is transductive.

    A layer that looks across its examples calls this, so that no query's output depends on another query.
    """
    carried: Tensor = handle_torch_function(as_in_support, [value], value) if has_torch_function([value]) else value
    return carried


class Statistics:
    """Decides what each batch norm of one forward pass normalises by.

    A pass measures its own statistics, unless the mode is `running`, the layer is frozen, or it is `given` those of an
    earlier pass, which it then uses in order. It never writes stored statistics.
    """

    def __init__(self, mode: str, mask: Tensor | None, given: Iterable[Any] | None = None) -> None:
        self.measured: list[Any] = []
        self.names: dict[int, str] = {}
        """The module's tensors, by id."""
        self.frozen: Collection[str] = ()
        """The stored means that are used in any mode."""
        self.asked_for: set[str | None] = set()
        """And those that a call of `F.batch_norm` asked for, by saying that it is not training."""
        self._mode, self._mask = mode, mask
        self._given = None if given is None else iter(given)

    def uses_stored(self, stored_mean: Tensor | None) -> bool:
        return self._mode == "running" or self.names.get(id(stored_mean)) in self.frozen

    def known(self, stored_mean: Tensor | None, stored_variance: Tensor | None, training: bool) -> Moments | None:
        """The next layer's statistics, if they do not have to be measured."""
        if not training:
            self.asked_for.add(self.names.get(id(stored_mean)))
            if stored_mean is not None and stored_variance is not None and id(stored_mean) not in self.names:
                return Moments(stored_mean, stored_variance)  # Of a frozen network outside the model, as a teacher is.
        if self.uses_stored(stored_mean):
            if stored_mean is None or stored_variance is None:
                raise UnsupportedModuleError("stores no statistics, which norm='running' needs")
            return Moments(stored_mean, stored_variance)
        return self._next_given(Moments)

    def carry(self, value: Tensor) -> Tensor:
        """Stands in for `as_in_support`."""
        return self.keep(value) if (given := self._next_given(Tensor)) is None else given

    def keep(self, measured: Measured) -> Measured:
        self.measured.append(measured)
        return measured

    def _next_given(self, kind: type[Measured]) -> Measured | None:
        if self._given is None:
            return None
        if not isinstance(given := next(self._given, None), kind):
            raise UnsupportedModuleError(
                "runs for the queries or in the loss, but not for the support set; use norm='transductive'"
            )
        return given

    def measure(self, x: Tensor) -> Moments:
        """Of each channel of `x`, over its real examples."""
        return Moments(*_Moments.apply(x, self.shares(x, x.numel() // x.shape[1])))  # type: ignore[no-untyped-call]

    def shares(self, x: Tensor, count: int) -> Tensor | float:
        """The weight of each example of `x` in a mean of `count` values from them all, which is zero on padding."""
        if count == 1:
            raise UnsupportedModuleError(
                "sees one value per channel, which batch norm cannot normalise; "
                "give it more examples, or use norm='running' or a layer norm"
            )
        if self._mask is None:
            return 1 / count
        if len(x) != len(self._mask):
            raise UnsupportedModuleError("must have examples as its first dimension to leave padding out")
        real = self._mask.to(x.dtype).reshape(-1, *[1] * (x.ndim - 1))
        return real / (real.mean() * count)

    def batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        """Stands in for `F.batch_norm`."""
        x = at_least_float32(input)
        moments = self.known(running_mean, running_var, training) or self.keep(self.measure(x))
        return rescale(x, *moments.affine(weight, bias, eps)).to(input.dtype)

    def instance_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None = None,
        running_var: Tensor | None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        use_input_stats: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        """Stands in for `F.instance_norm`, which would otherwise train and evaluate with different statistics."""
        if self.uses_stored(running_mean) and running_mean is not None:
            return self.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
        return torch.nn.functional.instance_norm(input, weight=weight, bias=bias, eps=eps)


class _Moments(torch.autograd.Function):
    """Autograd would take six passes over `x` for this backward, and here it takes one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shares: Tensor | float) -> tuple[Tensor, Tensor]:
        mean = channel_mean(x, shares)
        centred = x - per_channel(mean, x)
        ctx.shares = shares
        ctx.save_for_backward(x, mean)
        return mean, channel_mean(centred * centred, shares)

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_variance: Tensor) -> tuple[Tensor, None]:
        x, mean = ctx.saved_tensors
        slope = 2 * of_variance
        intercept = of_mean - slope * mean
        if isinstance(ctx.shares, Tensor):
            return rescale(x, slope, intercept) * ctx.shares, None
        return rescale(x, slope * ctx.shares, intercept * ctx.shares), None


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def channel_mean(x: Tensor, shares: Tensor | float) -> Tensor:
    others = [0, *range(2, x.ndim)]
    return (x * shares).sum(others) if isinstance(shares, Tensor) else x.sum(others) * shares


def rescale(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return x * per_channel(scale, x) + per_channel(shift, x)


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    """`[channels]` values, shaped to broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 2))
