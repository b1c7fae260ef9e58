"""Runs chunks of tasks side by side on a CPU, where small operators gain little from being split over cores."""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch

from flatshot.core.torch_internals import is_in_operator_mode

Item = TypeVar("Item")
Result = TypeVar("Result")


def side_by_side(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    if (workers := _workers_for(len(items))) == 1:
        return [function(item) for item in items]
    return list(_pool(workers, torch.get_num_threads(), os.getpid()).map(function, items))


@contextmanager
def share_of_cores(items: int) -> Iterator[bool]:
    """Within this the thread has the cores that each of so many `items` would. Says whether that is fewer than all."""
    cores, workers = torch.get_num_threads(), _workers_for(items)
    with ExitStack() as stack:
        if workers > 1:
            stack.callback(torch.set_num_threads, cores)
            torch.set_num_threads(cores // workers)
        yield workers > 1


def _workers_for(items: int) -> int:
    # Whoever is watching the operators, such as a memory meter, sees only this thread.
    return 1 if is_in_operator_mode() else min(torch.get_num_threads(), items)


@functools.cache
def _pool(workers: int, cores: int, process: int) -> ThreadPoolExecutor:
    """Cached by process as well, since threads do not survive a fork."""
    everyone = threading.Barrier(workers)

    def take_share_of_cores(_: int) -> None:
        torch.get_num_threads()  # Triggers the thread's lazy set-up, which would later undo the next line.
        torch.set_num_threads(cores // workers)
        everyone.wait()

    pool = ThreadPoolExecutor(workers, thread_name_prefix="flatshot")
    list(pool.map(take_share_of_cores, range(workers)))
    torch.set_num_threads(cores)  # The workers also changed the default for future threads.
    return pool
