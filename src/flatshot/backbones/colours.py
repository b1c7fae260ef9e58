"""What a backbone's own image processor does to a pixel, as arithmetic that a GPU can run and an export can hold."""

from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

from flatshot.core.errors import FlatshotError
from flatshot.core.extras import need

_BLACK_AND_PRIMARIES = ((0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255))
_ANOTHER = (40, 110, 200)


class Colours(nn.Module):
    """From `[N, 1 or 3, H, W]` in [0, 1] to the values that the network reads.

    Processors scale, shift and swap channels in many ways, so the map is measured on images of one colour.
    """

    black: Tensor
    mixing: Tensor

    def __init__(self, folder: Path) -> None:
        super().__init__()
        processor = need("transformers").AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        images = [Image.new("RGB", (64, 64), colour) for colour in (*_BLACK_AND_PRIMARIES, _ANOTHER)]
        pixels = processor(images=images, return_tensors="pt")["pixel_values"].float()
        if pixels.ndim != 4:
            raise FlatshotError("its image processor cuts images into pieces, and only whole ones are read")
        black, *primaries, another = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2]
        self.register_buffer("black", black, persistent=False)
        self.register_buffer("mixing", torch.stack(primaries) - black, persistent=False)
        if not torch.allclose(self(torch.tensor(_ANOTHER).view(1, 3, 1, 1) / 255).flatten(), another, 1e-4, 1e-4):
            raise FlatshotError("its image processor does more to a colour than to scale and shift it")

    def forward(self, x: Tensor) -> Tensor:
        return (x.expand(-1, 3, -1, -1).movedim(1, -1) @ self.mixing + self.black).movedim(-1, 1).contiguous()
