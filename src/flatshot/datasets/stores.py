"""Images by number."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flatshot.core.devices import send
from flatshot.datasets.tasks import Store

_LUMA = (0.299, 0.587, 0.114)
RESIDENT_BYTES = 4 * 2**30
"""More pixels than this stay on the host, memory-mapped, and only each episode's images go to the device."""


class Pixels:
    """Images kept as uint8 `[images, C, H, W]` and handed out as float32 in [0, 1]."""

    def __init__(self, pixels: Tensor) -> None:
        self.pixels = pixels
        self._copies: dict[torch.device, Pixels] = {}

    def __getitem__(self, numbers: Tensor, /) -> Tensor:
        chosen = self.pixels.index_select(0, numbers.flatten().to(self.pixels.device))
        return unit_range(chosen.to(numbers.device)).view(*numbers.shape, *chosen.shape[1:])

    def to(self, device: torch.device, /) -> "Pixels":
        if device == self.pixels.device or self.pixels.nbytes > RESIDENT_BYTES:
            return self
        if device not in self._copies:  # The three splits share one store, and so one copy of it.
            self._copies[device] = Pixels(self.pixels.to(device))
        return self._copies[device]


def unit_range(pixels: Tensor) -> Tensor:
    """Bytes as float32 in [0, 1]."""
    return pixels.float().div_(255)


class ConvertedImages:
    """Another store's images with other channels and another size, for a model that was trained on those."""

    def __init__(self, images: Store, shape: Sequence[int], invert: bool) -> None:
        self._images, self._shape, self._invert = images, shape, invert

    def __getitem__(self, numbers: Tensor) -> Tensor:
        images: Tensor = self._images[numbers.flatten()]
        channels, *size = self._shape
        if channels == 1 and images.shape[1] == 3:
            images = (images * send(torch.tensor(_LUMA, dtype=images.dtype), images.device)[:, None, None]).sum(
                1, keepdim=True
            )
        images = torch.nn.functional.interpolate(images, size, mode="bilinear", antialias=True)
        images = 1 - images if self._invert else images
        return images.expand(-1, channels, -1, -1).reshape(*numbers.shape, *self._shape)

    def to(self, device: torch.device) -> "ConvertedImages":
        return ConvertedImages(self._images.to(device), self._shape, self._invert)
