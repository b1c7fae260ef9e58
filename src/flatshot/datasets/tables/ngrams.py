"""Text with no pretrained model: the runs of characters in it, which needs no vocabulary and suits any script.

The features are those of scikit-learn's `HashingVectorizer` with `char_wb`, which takes over a second to import.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from flatshot.datasets.coded import Array

_LENGTHS = (2, 3, 4, 5)
_TEXTS_AT_ONCE = 256


class Ngrams:
    """Which runs of two to five characters each text has, hashed into `WIDTH` places, at unit length."""

    WIDTH = 4096

    def __init__(self, texts: Sequence[str]) -> None:
        blocks = [_places(texts[first : first + _TEXTS_AT_ONCE]) for first in range(0, len(texts), _TEXTS_AT_ONCE)]
        self._places, self._sizes = map(np.concatenate, zip(*blocks, strict=True))
        self._ends = self._sizes.cumsum()

    def __getitem__(self, numbers: Tensor, /) -> Tensor:
        texts = numbers.flatten().numpy(force=True)
        sizes = self._sizes[texts]
        rows = np.arange(len(texts)).repeat(sizes)
        places = self._places[np.arange(len(rows)) + (self._ends[texts] - sizes.cumsum())[rows]]
        dense = np.zeros((len(texts), self.WIDTH), np.float32)
        dense[rows, places] = 1 / np.sqrt(sizes[rows])
        return torch.from_numpy(dense).view(*numbers.shape, self.WIDTH).to(numbers.device)

    def to(self, device: torch.device, /) -> "Ngrams":
        return self


def _places(texts: Sequence[str]) -> tuple[Array, Array]:
    """The places that each text fills, end to end, and how many those are. A run lies within a word and its spaces."""
    padded = ["".join(f" {word} " for word in text.lower().split()) for text in texts]
    data = np.frombuffer("".join(padded).encode(errors="surrogatepass") + bytes(4), np.uint8)
    starts = np.flatnonzero(data[:-3] & 0xC0 != 0x80)  # Of each character, and of what follows the last.
    words = ((data[starts[:-1]] == ord(" ")).cumsum() - 1) // 2
    firsts = [np.flatnonzero(words[: 1 - length] == words[length - 1 :]) for length in _LENGTHS]
    ends = np.concatenate([starts[each + length] for each, length in zip(firsts, _LENGTHS, strict=True)])
    first = np.concatenate(firsts)
    hashes = _murmur3(data, starts[first], ends - starts[first]).view(np.int32)
    is_filled = np.zeros((len(texts), Ngrams.WIDTH), bool)
    is_filled[np.arange(len(texts)).repeat(list(map(len, padded)))[first], abs(hashes) % Ngrams.WIDTH] = True
    rows, places = np.divmod(np.flatnonzero(is_filled), Ngrams.WIDTH)
    return places.astype(np.int16), np.bincount(rows, minlength=len(texts))


def _murmur3(data: Array, starts: Array, sizes: Array) -> Array:
    """Austin Appleby's 32-bit MurmurHash3, with seed 0, of each piece of `data`. Four spare bytes end it."""
    blocks = np.lib.stride_tricks.sliding_window_view(data, 4).copy().view("<u4")[:, 0]
    state = np.zeros(len(starts), np.uint32)
    for done in range(0, sizes.max(initial=0) - 3, 4):
        long = np.flatnonzero(sizes >= done + 4)
        state[long] = _rotated(state[long] ^ _scrambled(blocks[starts[long] + done]), 13) * 5 + 0xE6546B64
    left = sizes % 4
    state ^= _scrambled(blocks[starts + sizes - left] & ((1 << 8 * left) - 1).astype(np.uint32))
    state ^= sizes.astype(np.uint32)
    state = (state ^ state >> 16) * 0x85EBCA6B
    state = (state ^ state >> 13) * 0xC2B2AE35
    return state ^ state >> 16


def _scrambled(blocks: Array) -> Array:
    return _rotated(blocks * 0xCC9E2D51, 15) * 0x1B873593


def _rotated(values: Array, bits: int) -> Array:
    return values << bits | values >> 32 - bits
