"""A lock for an object that may be copied or pickled."""

import threading
from typing import Any


class Turns:
    """Lets one thread in at a time. A copy has a lock of its own."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def __reduce__(self) -> Any:
        return Turns, ()
