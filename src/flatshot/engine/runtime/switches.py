"""PyTorch's switches belong to the whole process, so threads that need one set share it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


class SharedSwitch:
    """The first thread to enter sets it, and the last to leave puts it back."""

    def __init__(self, switched: Callable[[], AbstractContextManager[Any]]) -> None:
        self._switched, self._users, self._counting, self._undo = switched, 0, threading.Lock(), ExitStack()

    @property
    def is_set(self) -> bool:
        return bool(self._users)

    def __enter__(self) -> None:
        with self._counting:
            if not self._users:
                self._undo.enter_context(self._switched())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._counting:
            self._users -= 1
            if not self._users:
                self._undo.close()


@contextmanager
def _without_recurrent_kernels() -> Iterator[None]:
    backends: tuple[Any, ...] = torch.backends.cudnn, torch.backends.mkldnn
    with ExitStack() as stack:
        for backend in backends:
            stack.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False
        yield


# The fused attention and recurrent kernels have no second derivative.
unfused_attention = SharedSwitch(lambda: sdpa_kernel(SDPBackend.MATH))
unfused_recurrence = SharedSwitch(_without_recurrent_kernels)
