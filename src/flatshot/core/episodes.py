"""A batch of few-shot tasks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from flatshot.core.errors import FlatshotError

Nested: TypeAlias = Any
"""A tensor, or tuples, lists and dicts of tensors."""
_SEQUENCES = (tuple, list)


def map_tensors(function: Callable[[Tensor], Tensor], nested: Nested) -> Nested:
    """Apply `function` to every tensor, keeping the structure."""
    # `torch.utils._pytree` does this too, but on small models it would take most of every step.
    if isinstance(nested, _SEQUENCES):
        values = [function(value) if type(value) is Tensor else map_tensors(function, value) for value in nested]
        return getattr(nested, "_make", type(nested))(values)
    if isinstance(nested, Tensor):
        return function(nested)
    if nested is not None and isinstance(nested, Mapping):
        return {name: map_tensors(function, value) for name, value in nested.items()}
    return nested


def tensors_in(nested: Nested) -> list[Tensor]:
    """Every tensor, in order."""
    return _gather((nested,), [])


def _gather(values: Iterable[Nested], tensors: list[Tensor]) -> list[Tensor]:
    for value in values:
        if value is None:
            continue
        if isinstance(value, _SEQUENCES):
            _gather(value, tensors)
        elif isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, Mapping):
            _gather(value.values(), tensors)
    return tensors


class Examples(NamedTuple):
    """A support or a query set. `mask` is false on padding."""

    x: Nested
    y: Tensor
    mask: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Episodes:
    """Tasks, each a support set to learn from and queries to answer.

    Inputs, targets and masks have shape `[tasks, examples, ...]`. Inputs may be tuples or dicts of such tensors. Masks
    are false on padding, which neither the loss nor batch norm sees. `context` is shared by all tasks, such as a graph
    whose node numbers are the inputs, and is the model's last argument. `ways` says that each task numbers so many
    classes of its own from 0, so that any further outputs of the model are spare.
    """

    support_x: Nested
    support_y: Tensor
    query_x: Nested
    query_y: Tensor
    support_mask: Tensor | None = None
    query_mask: Tensor | None = None
    context: Nested = None
    ways: int | None = None
    _vouched_versions: list[int] | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        _check_shapes("support", self.support)
        _check_shapes("query", self.query)
        if len(self.support_y) != len(self.query_y):
            raise FlatshotError(f"the support set has {len(self.support_y)} tasks and the queries {len(self.query_y)}")

    @property
    def support(self) -> Examples:
        return Examples(self.support_x, self.support_y, self.support_mask)

    @property
    def query(self) -> Examples:
        return Examples(self.query_x, self.query_y, self.query_mask)

    @property
    def parts(self) -> tuple[Nested, ...]:
        """The fields of `support`, those of `query`, and the context."""
        return _PARTS(self)

    def __len__(self) -> int:
        return self.support_y.shape[0]

    def __getitem__(self, tasks: slice) -> "Episodes":
        return self._map(lambda tensor: tensor[tasks], self.context)

    def split(self, size: int) -> list["Episodes"]:
        """Into runs of `size` tasks."""
        own = {name: getattr(self, name) for name in _PER_TASK if getattr(self, name) is not None}
        runs = zip(*(_split(nested, size) for nested in own.values()), strict=True)
        pieces, is_vouched = [], self._is_vouched
        for run in runs:
            pieces.append(piece := object.__new__(Episodes))  # Its shapes need no second check.
            vars(piece).update(vars(self), _vouched_versions=None, **dict(zip(own, run, strict=True)))
        return [piece.vouched() for piece in pieces] if is_vouched else pieces

    def to(self, device: torch.device | str | None = None, dtype: torch.dtype | None = None) -> "Episodes":
        """The same episodes on `device`, with floating-point tensors as `dtype`."""

        def move(tensor: Tensor) -> Tensor:
            if tensor.is_inference() and not torch.is_inference_mode_enabled():
                tensor = tensor.clone()  # Adapting needs autograd, which refuses these.
            return tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)

        return self._map(move, map_tensors(move, self.context))

    @property
    def requires_grad(self) -> bool:
        return any(tensor.requires_grad for tensor in tensors_in(self.parts))

    def suits(self, weights: Tensor) -> bool:
        """Whether `to` these weights' device and dtype and `detach` would change nothing."""
        device, dtype = weights.device, weights.dtype
        for each in tensors_in(self.parts):
            is_other_dtype = each.dtype is not dtype and each.is_floating_point()
            if is_other_dtype or each.device != device or each.requires_grad or each.is_inference():
                return False
        return True

    def detach(self) -> "Episodes":
        return self._map(Tensor.detach, map_tensors(Tensor.detach, self.context)) if self.requires_grad else self

    def vouched(self) -> "Episodes":
        """Says that each task has real examples, and all `ways` in its support set. Reading that would stall a GPU."""
        object.__setattr__(self, "_vouched_versions", self._versions())
        return self

    @property
    def _is_vouched(self) -> bool:
        return self._vouched_versions is not None and self._vouched_versions == self._versions()

    def _versions(self) -> list[int] | None:
        """They count the writes to the labels and masks, which end the promise."""
        tensors = tensors_in((self.support_y, self.support_mask, self.query_mask))
        return None if any(map(Tensor.is_inference, tensors)) else [tensor._version for tensor in tensors]

    def with_inputs(self, support_x: Nested, query_x: Nested) -> "Episodes":
        """The same labels and masks with other inputs."""
        return self._like(self.support._replace(x=support_x), self.query._replace(x=query_x), self.context)

    def count_ways(self) -> int:
        """One more than the largest label of a real support example."""
        if self.support_y.is_floating_point() or self.support_y.ndim != 2:
            raise FlatshotError("this method compares classes, so it needs one integer label for each example")
        if self.ways is not None and self._is_vouched:
            return self.ways
        labels = self.support_y if self.support_mask is None else self.support_y * self.support_mask
        return int(labels.max()) + 1

    def require_real_examples(self) -> None:
        for part, mask in {"support": self.support_mask, "query": self.query_mask}.items():
            if mask is not None and not self._is_vouched and not mask.any(1).all():
                raise FlatshotError(f"{part}_mask is false on every example of task {int(mask.any(1).int().argmin())}")

    def _map(self, function: Callable[[Tensor], Tensor], context: Nested) -> "Episodes":
        support, query = map_tensors(function, (self.support, self.query))
        return self._like(support, query, context)

    def _like(self, support: Examples, query: Examples, context: Nested) -> "Episodes":
        like = Episodes(support.x, support.y, query.x, query.y, support.mask, query.mask, context, self.ways)
        return like.vouched() if self._is_vouched else like


_PER_TASK = ("support_x", "support_y", "support_mask", "query_x", "query_y", "query_mask")
_PARTS = attrgetter(*_PER_TASK, "context")
_ALIGNMENT = 64


def _split(nested: Nested, size: int) -> Sequence[Nested]:
    """On a CPU each piece is aligned as a new tensor is, since rounding may depend on that."""
    if not isinstance(nested, Tensor):
        columns = [_split(tensor, size) for tensor in tensors_in(nested)]
        pieces = (piece for run in zip(*columns, strict=True) for piece in run)
        return [map_tensors(lambda _: next(pieces), nested) for _ in columns[0]]
    is_aligned = nested.is_contiguous() and nested[:size].nbytes % _ALIGNMENT == 0
    cut: Any = torch.split if is_aligned or not nested.is_cpu else torch.split_copy
    return list(cut(nested, size))


def _check_shapes(part: str, examples: Examples) -> None:
    inputs = tensors_in(examples.x)
    if not inputs or not isinstance(examples.y, Tensor):
        raise FlatshotError(f"{part}_x and {part}_y must be tensors; torch.as_tensor converts arrays and lists")
    expected = examples.y.shape[:2]
    if len(expected) < 2 or 0 in expected:
        raise FlatshotError(f"{part}_y has shape {list(examples.y.shape)}; it needs [tasks, examples, ...], none empty")
    for tensor in inputs:
        if tensor.shape[:2] != expected:
            raise FlatshotError(
                f"{part}_x has shape {list(tensor.shape)} and {part}_y {list(examples.y.shape)}; "
                "both must start with [tasks, examples]"
            )
    if examples.mask is not None and (examples.mask.shape != expected or examples.mask.dtype != torch.bool):
        raise FlatshotError(f"{part}_mask must be a bool tensor of shape {list(expected)}")
