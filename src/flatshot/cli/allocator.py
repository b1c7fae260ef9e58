"""Stops the C allocator from handing a step's memory back to the system, only to fault it in again at the next."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
# Blocks above the last of these are still returned at once. It is the most that glibc allows.
_SETTINGS = {_TRIM_THRESHOLD: 2**29, _TOP_PAD: 2**26, _MMAP_THRESHOLD: 2**25}


def keep_freed_memory() -> None:
    """For the whole process, so it yields to anyone who has tuned the allocator through the environment."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        for setting, value in _SETTINGS.items():
            ctypes.CDLL(None).mallopt(setting, value)
