"""Data is known by its content, wherever it lies and whatever it is called."""

import hashlib
import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def digest_of(*parts: Any) -> str:
    """32 hex digits that depend only on the content of `parts`: tensors, arrays, bytes and JSON values, nested freely.

    A tensor and an array of the same type, shape and values have the same digest. The order of a dict does not count.
    """
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=_as_json).encode()).hexdigest()[:32]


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
    return {"type": kind, "shape": list(value.shape), "sha256": hashlib.sha256(raw).hexdigest()}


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
