"""Random numbers that are a pure function of a key.

A key is an int64 tensor of any shape. Nothing here has state, so a draw is the same alone, in any batch, on any
device and after a restart. The generator is SplitMix64 (Steele, Lea and Flood, 2014).
"""

import hashlib
import math
from typing import Any

import torch
from torch import Tensor

from flatshot.core.devices import as_float64

_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
_ALL_BITS = 2**64 - 1
_MOST_RANKED = 10_000
"""Above every benchmark's largest class. Changing it changes the episodes of stored runs."""


def root(*labels: int | str) -> int:
    """The key of a named stream, such as `root(seed, "train")`."""
    digest = hashlib.blake2b("/".join(map(str, labels)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def derive(key: Tensor | int, number: Tensor | int) -> Tensor:
    """The `number`-th key below `key`. The two broadcast, and at least one is a tensor."""
    step = (number + 1) * _INCREMENT
    state = key + (step if isinstance(step, Tensor) else (step + 2**63) % 2**64 - 2**63)
    assert isinstance(state, Tensor)
    state = (state ^ _shift(state, 30)) * _MULTIPLIERS[0]
    state = (state ^ _shift(state, 27)) * _MULTIPLIERS[1]
    return state ^ _shift(state, 31)


def derive_on_host(key: int, number: Any) -> Any:
    """`derive`, unsigned, for a Python integer or a NumPy array of uint64 as `number`."""
    state = (key & _ALL_BITS) + (number + 1) * (_INCREMENT & _ALL_BITS) & _ALL_BITS
    for bits, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
        state = (state ^ state >> bits) * (multiplier & _ALL_BITS) & _ALL_BITS
    return state ^ state >> 31


def uniform(key: Tensor, *shape: int) -> Tensor:
    """Float32 values in [0, 1), of shape `[*key.shape, *shape]`."""
    return _shift(_bits(key, math.prod(shape)), 40).reshape((*key.shape, *shape)).float() * 2.0**-24


def normal(key: Tensor, *shape: int) -> Tensor:
    """Float64 standard normal values, of shape `[*key.shape, *shape]`. They are on the key's `float64_device`."""
    quantiles: Tensor = torch.special.ndtri(as_float64(uniform(key, *shape)) + 2.0**-25)
    return quantiles


def choose(key: Tensor, count: int, among: int, sizes: Tensor | None = None) -> Tensor:
    """`count` distinct numbers below `among`, in random order, of shape `[*key.shape, count]`.

    `sizes`, shaped like `key`, gives each draw its own lower ceiling. Past its ceiling, a draw is filler.
    """
    if among <= _MOST_RANKED:
        return _by_rank(key, count, among, sizes)
    sizes = torch.full_like(key, among) if sizes is None else sizes
    is_small = sizes <= _MOST_RANKED
    ranked = _by_rank(key, count, max([count, *sizes[is_small].unique().tolist()]), sizes)
    return torch.where(is_small[..., None], ranked, _in_turn(key, count, sizes))


def room_to_choose(among: int) -> int:
    """How many numbers `choose` may hold for each key."""
    return min(among, _MOST_RANKED)


def _by_rank(key: Tensor, count: int, among: int, sizes: Tensor | None) -> Tensor:
    """Gives every candidate a random rank, which takes few operations but room for them all."""
    ranks = _shift(_bits(key, among), 1)
    if sizes is not None:
        ranks = ranks.masked_fill(torch.arange(among, device=key.device) >= sizes[..., None], -1)
    return ranks.topk(count).indices


def _in_turn(key: Tensor, count: int, sizes: Tensor) -> Tensor:
    """Draws each number as a place among those that are left (a Lehmer code), in room for `count` alone."""
    left = (sizes[..., None] - torch.arange(count, device=key.device)).clamp(min=1)
    numbers = _shift(_bits(key, count), 1) % left
    for turn in reversed(range(count - 1)):
        later = numbers[..., turn + 1 :]
        later += later >= numbers[..., turn, None]
    return numbers


def _bits(key: Tensor, count: int) -> Tensor:
    return derive(key[..., None], torch.arange(count, device=key.device))


def _shift(value: Tensor, bits: int) -> Tensor:
    # `>>` copies the sign bit, and the generator needs zeros there.
    return torch.bitwise_and(torch.bitwise_right_shift(value, bits), 2 ** (64 - bits) - 1)
