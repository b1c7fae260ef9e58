"""Dictionary keys for what is traced and audited."""

from collections.abc import Hashable
from numbers import Number
from typing import Any

import torch
from torch import Tensor

_PLAIN = frozenset(
    {bool, int, str, bytes, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}
)


class Key:
    """A dictionary key that hashes its large contents only once."""

    def __init__(self, *contents: Hashable) -> None:
        self._contents, self._hash = contents, hash(contents)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, Key) and other._contents == self._contents)


def constant(value: object) -> Hashable | None:
    """A key that is equal only for the same immutable value, unlike 1 and 1.0, or `None` if `value` is not one."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, Number | range):
        return kind, repr(value)
    return None


def signature(nested: Any) -> Hashable:
    """The structure, shapes and types of nested tensors. Of any other object it has the type alone."""
    if isinstance(nested, Tensor):
        return nested.shape, nested.dtype, nested.device, nested.layout
    if isinstance(nested, dict):
        return tuple([(name, signature(value)) for name, value in nested.items()])
    if isinstance(nested, tuple | list):
        return type(nested), *map(signature, nested)
    return constant(nested) or type(nested).__qualname__
