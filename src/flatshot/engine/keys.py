"""Dictionary keys for what is traced and audited."""

from collections.abc import Hashable, Mapping
from numbers import Number
from typing import Any

import torch
from torch import Tensor

_PLAIN = frozenset(
    {bool, int, str, bytes, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}
)


class Key:
    """A dictionary key that hashes and compares its large contents only once."""

    def __init__(self, *contents: Hashable) -> None:
        self._contents, self._hash = contents, hash(contents)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if is_equal := isinstance(other, Key) and other._contents == self._contents:
            self._contents = other._contents  # The next comparison then finds the same objects, and ends at once.
        return is_equal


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
    if isinstance(nested, (tuple, list)):
        return type(nested), *[None if item is None else signature(item) for item in nested]
    if isinstance(nested, Mapping):
        return tuple([(name, signature(value)) for name, value in nested.items()])
    return constant(nested) or type(nested).__qualname__
