"""Several processes that train one learner, on `torch.distributed`. With no process group there is one rank."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from flatshot.core.errors import FlatshotError

Result = TypeVar("Result")


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def own() -> int:
    return dist.get_rank() if count() > 1 else 0


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join the processes that `torchrun` started, if it did."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def share(tasks: int) -> slice:
    """This rank's tasks. Shares differ in size by at most one, and may be empty."""
    return slice(tasks * own() // count(), tasks * (own() + 1) // count())


def total(tensors: list[Tensor]) -> list[Tensor]:
    """Each tensor's sum over the ranks, in one exchange."""
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    try:
        dist.all_reduce(flat)
    except RuntimeError as error:
        raise FlatshotError(f"lost touch with another rank; run the same command again to go on ({error})") from error
    pieces = torch.split(flat, [tensor.numel() for tensor in tensors])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]


def from_first(action: Callable[[], Result], *, distributed: bool = True) -> Result:
    """Only the first rank acts, so only it needs the files. Every rank gets its result, or its refusal."""
    if not distributed or count() == 1:
        return action()
    outcome: list[Any] = [None]
    if own() == 0:
        try:
            outcome[0] = action()
        except (FlatshotError, OSError) as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    result: Result = outcome[0]
    return result
