"""Random changes to images, made on their device from each episode's own key."""

import copy
import math
from collections.abc import Collection
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from flatshot.core import prng
from flatshot.core.episodes import Episodes
from flatshot.core.errors import FlatshotError, require_known
from flatshot.datasets.tasks import Tasks, identity_of

CHANGES = ("shift", "warp", "mirror", "colour")
_SHIFT, _TURN, _STRETCH, _COLOUR = 0.1, math.radians(12), 0.15, 0.3
# Drawing an episode derives keys by small positive numbers.
_SUPPORT_KEY, _QUERY_KEY = -2, -3


class Augmented(Tasks):
    """Data augmentation: the episodes of `tasks`, with each image changed at random on its own.

    Args:
        tasks: Tasks of images, `[C, H, W]` in [0, 1].
        changes: Any of these. `shift` moves an image by up to a tenth of its side. `warp` turns it by up to 12°, and
            stretches and shears it by 15%. `mirror` swaps left and right half the time. `colour` changes brightness,
            contrast and saturation by up to 30%.

    Examples:
        >>> import flatshot as fs
        >>> tasks = fs.datasets.Augmented(fs.datasets.load("digits").train, ["shift", "warp"])
        >>> tasks.sample(4).support_x.shape
        torch.Size([4, 5, 1, 8, 16])
    """

    def __init__(self, tasks: Tasks, changes: Collection[str]) -> None:
        for change in changes:
            require_known("augmentation", change, CHANGES)
        if not isinstance(images := tasks.sample(1).query_x, Tensor) or images.ndim != 5:
            raise FlatshotError("augmentation changes images, and these inputs are not")
        self._tasks, self._changes = tasks, frozenset(changes)
        self.split, self.ways, self.classes, self.origin = tasks.split, tasks.ways, tasks.classes, tasks.origin
        self.device = tasks.device

    def draw(self, keys: Tensor) -> Episodes:
        episodes = self._tasks.draw(keys)
        return episodes.with_inputs(
            support_x=self._changed(episodes.support_x, prng.derive(keys, _SUPPORT_KEY)),
            query_x=self._changed(episodes.query_x, prng.derive(keys, _QUERY_KEY)),
        )

    def _changed(self, images: Tensor, keys: Tensor) -> Tensor:
        draws = 2 * prng.uniform(keys, images.shape[1], 10).flatten(0, 1).to(images.dtype) - 1
        changed = images.flatten(0, 1)
        if self._changes - {"colour"}:
            changed = _moved(changed, draws[:, :7], self._changes)
        if "colour" in self._changes:
            changed = _recoloured(changed, draws[:, 7:])
        return changed.view_as(images)

    def to(self, device: torch.device | str) -> Self:
        moved = copy.copy(self)
        moved._tasks, moved.device = self._tasks.to(device), torch.device(device)
        return moved


@identity_of.register
def _identity_of_augmented(tasks: Augmented) -> dict[str, Any]:
    return identity_of(tasks._tasks) | {"augment": sorted(tasks._changes)}


def _moved(images: Tensor, draws: Tensor, changes: Collection[str]) -> Tensor:
    """All moves are one resampling. Without a warp it takes whole pixels, and so does not blur."""
    shift, warp, mirror = draws[:, :2], draws[:, 2:6] * ("warp" in changes), draws[:, 6]
    turn, (wider, taller, shear) = _TURN * warp[:, 0], (_STRETCH * warp[:, 1:]).unbind(1)
    side = torch.where((mirror < 0) & ("mirror" in changes), -1.0, 1.0)
    across, down = (2 * _SHIFT * ("shift" in changes) * shift).unbind(1)
    aspect = images.shape[2] / images.shape[3]
    entries = [
        *(side * (1 + wider) * turn.cos(), (shear - turn.sin()) * aspect, across),
        *(side * turn.sin() / aspect, (1 + taller) * turn.cos(), down),
    ]
    grid = F.affine_grid(torch.stack(entries, 1).view(-1, 2, 3), list(images.shape), align_corners=False)
    mode = "bilinear" if "warp" in changes else "nearest"
    return F.grid_sample(images, grid, mode, padding_mode="border", align_corners=False)


def _recoloured(images: Tensor, draws: Tensor) -> Tensor:
    brightness, contrast, saturation = (1 + _COLOUR * draws)[..., None, None, None].unbind(1)
    images = images.mean(1, keepdim=True).lerp(images, saturation)
    return (brightness * images.mean((1, 2, 3), keepdim=True).lerp(images, contrast)).clamp(0, 1)
