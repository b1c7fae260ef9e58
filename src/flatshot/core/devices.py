"""What differs between devices: how values reach them, and whether they have float64."""

import torch
from torch import Tensor


def send(small: Tensor, device: torch.device) -> Tensor:
    """A few values from the host, without waiting for the device to finish its work, as `.to(device)` would."""
    # Apple's would read the values later, when they may be gone.
    return small.to(device, non_blocking=small.is_cpu and device.type != "mps")
