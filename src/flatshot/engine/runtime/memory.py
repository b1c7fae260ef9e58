"""Measures the memory of tensors in the same way on every device, and returns what the host has freed."""

import ctypes
import weakref
from typing import Any

import torch

from flatshot.core.episodes import tensors_in
from flatshot.core.torch_internals import OperatorMode


def return_freed_memory() -> None:
    """glibc would keep it for the thread that freed it, and the others would take more."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class MemoryMeter(OperatorMode):
    """Counts the bytes of the tensors made within it: their `total`, and the `peak` of those alive at once."""

    def __init__(self) -> None:
        super().__init__()
        self.total, self.peak, self._alive = 0, 0, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        read = {storage.data_ptr() for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            if storage.data_ptr() not in read:
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self._alive += size
        self.total += max(size, 0)
        self.peak = max(self.peak, self._alive)


def _storages(nested: Any) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors_in(nested) if tensor.layout == torch.strided]
