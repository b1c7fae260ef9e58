"""Data is known by its content, wherever it lies and whatever it is called."""

import hashlib
import json
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import chain, islice
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from flatshot.datasets.coded import Coded

_MARKS = 5
_STAND_IN = secrets.token_hex()
"""For a column in a text of JSON. No data has it."""

KeyOf: TypeAlias = Callable[[Sequence[int]], list[int]]
"""From examples' numbers to the `content_key` of what each was read from."""


def digest_of(*parts: Any) -> str:
    """32 hex digits that depend only on the content of `parts`: tensors, arrays, bytes and JSON values, nested freely.

    A tensor and an array of the same type, shape and values have the same digest. The order of a dict does not count.
    """
    columns: list[Coded[Any]] = []

    def as_json(value: Any) -> Any:
        if isinstance(value, Coded):
            columns.append(value)
            return _STAND_IN
        return _as_json(value)

    first, *pieces = json.dumps(parts, sort_keys=True, default=as_json).split(f'"{_STAND_IN}"')
    digest = hashlib.sha256(first.encode())
    for column, piece in zip(columns, pieces, strict=True):
        digest.update(_listed(column))
        digest.update(piece.encode())
    return digest.hexdigest()[:32]


def _listed(column: Coded[Any]) -> bytes:
    """The JSON of its rows, with each different value written once."""
    return f"[{', '.join(Coded(_each_as_json(column.values), column.codes).tolist())}]".encode()


def _each_as_json(values: list[Any]) -> list[str]:
    return json.dumps(values, separators=("\n", ""))[1:-1].splitlines()


def content_key(*parts: Any) -> int:
    """A digest of one example, short enough for an int64."""
    return int(digest_of(*parts)[:15], 16)


def content_keys(columns: Sequence[list[Any]]) -> list[int]:
    """The `content_key` of each row's list of numbers and texts."""
    texts = map(", ".join, zip(*map(_each_as_json, columns), strict=True))
    return [int(hashlib.sha256(f"[[{text}]]".encode()).hexdigest()[:15], 16) for text in texts]


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"sha256": hashlib.sha256(value).hexdigest()}
    if isinstance(value, Tensor) and value.dtype == torch.int64 and value.layout == torch.strided:
        kind, raw = "int64", value.numpy(force=True).ravel()  # Quicker, for the rows of each of many groups.
    elif isinstance(value, Tensor):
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
    some = {name: (rows := numbers.numpy())[:: -(-len(rows) // _MARKS)].tolist() for name, numbers in members.items()}
    keys = iter(key_of(list(chain.from_iterable(some.values()))))
    return {name: sorted(set(islice(keys, len(numbers)))) for name, numbers in some.items()}


def recognised(members: Mapping[str, Tensor], key_of: KeyOf, marks: Mapping[str, Sequence[int]]) -> dict[str, set[str]]:
    """For each class of `members` that holds at least half the marks of some marked classes, the names of those."""
    owners = defaultdict(list)
    for owner, own_keys in marks.items():
        for key in own_keys:
            owners[key].append(owner)
    marked = {name: owners.keys() & key_of(numbers.tolist()) for name, numbers in members.items()}
    holders = Counter(key for keys in marked.values() for key in keys)
    found = {}
    for name, keys in marked.items():
        # A row that several classes hold, as in a table of few categories, does not show that one was renamed.
        held = Counter(owner for key in keys for owner in owners[key] if owner == name or holders[key] == 1)
        if same := {owner for owner, count in held.items() if 2 * count >= len(marks[owner])}:
            found[name] = same
    return found
