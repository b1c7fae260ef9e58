"""What differs between devices: how values reach them, and whether they have float64."""

from typing import Any

import torch
from torch import Tensor

WITHOUT_FLOAT64 = {"mps"}


def float64_device(device: torch.device) -> torch.device:
    """Where work that needs float64 is done for tensors on `device`: there, or else on the CPU."""
    return torch.device("cpu") if device.type in WITHOUT_FLOAT64 else device


def as_float64(tensor: Tensor) -> Tensor:
    """On its `float64_device`."""
    return tensor.to(float64_device(tensor.device)).double()


def in_float64(argument: Any) -> Any:
    """What stands in for any argument of an operator, when the operator is to be run in float64."""
    if isinstance(argument, Tensor):
        return as_float64(argument) if argument.is_floating_point() else argument.to(float64_device(argument.device))
    if isinstance(argument, torch.device):
        return float64_device(argument)
    return torch.float64 if isinstance(argument, torch.dtype) and argument.is_floating_point else argument


def send(small: Tensor, device: torch.device) -> Tensor:
    """A few values from the host, without waiting for the device to finish its work, as `.to(device)` would."""
    # Apple's would read the values later, when they may be gone.
    return small.to(device, non_blocking=small.is_cpu and device.type != "mps")
