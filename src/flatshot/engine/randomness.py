"""Makes a forward pass's randomness a function of its key.

A pass is run again for its second derivative and at perturbed weights, and each time must drop the same units.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from flatshot.core import prng, seeds
from flatshot.core.torch_internals import OperatorMode

aten = torch.ops.aten


class KeyedRandomness(OperatorMode):
    """Gives each random operator, in order, its own stream below `key`, or below its `stream`-th key."""

    def __init__(self, key: Tensor, stream: int | None = None) -> None:
        super().__init__()
        self._key, self._stream, self._count = key, stream, itertools.count()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        offset = prng.root("operator", next(self._count))
        if func is seeds.draw_seed:
            return seeds.keyed_seed(self._key, self._stream, offset)
        if self._stream is not None:  # Only now, since most passes draw nothing.
            self._key, self._stream = prng.derive(self._key, self._stream), None
        key = self._key + offset
        if func is aten.bernoulli_.float:
            return _bernoulli_(key, *args)
        if func is aten.native_dropout.default:
            return _dropout(key, *args)
        # Reading the key's value cannot be traced, so a module that gets here runs task by task.
        with keyed_generator(int(key), key.device):
            return func(*args, **kwargs)


@contextmanager
def keyed_generator(key: int, device: torch.device) -> Iterator[None]:
    """Within this the host's and the device's generators start from `key`. Their states are then put back."""
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type if others else "cuda"):
        torch.default_generator.manual_seed(key)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(key)
        elif others:
            torch.get_device_module(device.type).manual_seed(key)
        yield


def _bernoulli_(key: Tensor, tensor: Tensor, probability: float = 0.5) -> Tensor:
    return tensor.copy_(prng.uniform(key, *tensor.shape) < probability)


def _dropout(key: Tensor, x: Tensor, rate: float, training: bool | None) -> tuple[Tensor, Tensor]:
    keep = 1.0 if training is False else 1 - rate
    kept = prng.uniform(key, *x.shape) < keep
    return x * kept * (1 / keep if keep else 0), kept
