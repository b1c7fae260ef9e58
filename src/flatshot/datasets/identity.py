"""Data is known by its content, wherever it lies and whatever it is called."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

_MARKS = 5

KeyOf: TypeAlias = Callable[[int], int]
"""From an example's number to the `content_key` of what it was read from."""


def digest_of(*parts: Any) -> str:
    """32 hex digits that depend only on the content of `parts`: tensors, arrays, bytes and JSON values, nested freely.

    A tensor and an array of the same type, shape and values have the same digest. The order of a dict does not count.
    """
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=_as_json).encode()).hexdigest()[:32]


def content_key(*parts: Any) -> int:
    """A digest of one example, short enough for an int64."""
    return int(digest_of(*parts)[:15], 16)


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"sha256": hashlib.sha256(value).hexdigest()}
    if isinstance(value, Tensor):
        dense = value.detach().cpu().to_dense().resolve_conj()
        kind, raw = str(dense.dtype).removeprefix("torch."), dense.contiguous().view(-1).view(torch.uint8).numpy()
    elif not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"a {type(value).__name__} has no digest")
    elif isinstance(value, np.generic) or value.dtype.kind in "OUT":
        return value.tolist()
    else:
        kind, raw = value.dtype.name, value.ravel().view(np.uint8)
    return {"type": kind, "shape": list(value.shape), "sha256": hashlib.sha256(raw.data).hexdigest()}


def without_copies(members: Mapping[str, Tensor], keys: Sequence[Hashable]) -> tuple[dict[str, Tensor], int]:
    """`members` with only the first of the examples that share a key, and the number left out.

    `keys[n]` stands for the content of example `n`. A class that holds nothing but copies is left out with them.
    """
    seen: set[Hashable] = set()
    kept = {}
    for name, numbers in members.items():
        originals = []
        for number in numbers.tolist():
            if keys[number] not in seen:
                seen.add(keys[number])
                originals.append(number)
        if originals:
            kept[name] = torch.tensor(originals)
    return kept, sum(map(len, members.values())) - len(seen)


def marks_of(members: Mapping[str, Tensor], key_of: KeyOf) -> dict[str, list[int]]:
    """The keys of a few examples from all through each class, by which `recognised` knows it in other data."""
    return {
        name: sorted({key_of(number) for number in numbers[:: -(-len(numbers) // _MARKS)].tolist()})
        for name, numbers in members.items()
    }


def recognised(members: Mapping[str, Tensor], key_of: KeyOf, marks: Mapping[str, Sequence[int]]) -> dict[str, set[str]]:
    """For each class of `members` that holds at least half the marks of some marked classes, the names of those."""
    owners = defaultdict(list)
    for owner, own_keys in marks.items():
        for key in own_keys:
            owners[key].append(owner)
    marked = {name: owners.keys() & map(key_of, numbers.tolist()) for name, numbers in members.items()}
    holders = Counter(key for keys in marked.values() for key in keys)
    found = {}
    for name, keys in marked.items():
        # A row that several classes hold, as in a table of few categories, does not show that one was renamed.
        held = Counter(owner for key in keys for owner in owners[key] if owner == name or holders[key] == 1)
        if same := {owner for owner, count in held.items() if 2 * count >= len(marks[owner])}:
            found[name] = same
    return found
