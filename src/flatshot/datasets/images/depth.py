"""Images in 16-bit files, which seldom use all of those bits and do not say how many they use."""

import io
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile
from torch import Tensor

from flatshot.core.errors import FlatshotError

WHITES = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))
"""The depths that scanners and cameras write into 16-bit files."""
_SHARE_OF_HOT_PIXELS = 0.001
_NEARLY_BLACK = 1 / 16


def levels_of(image: Image.Image) -> NDArray[Any] | None:
    """A 16-bit image as `[H, W]` or `[H, W, 3]`, and `None` for any other."""
    if image.mode.startswith("I"):
        return np.asarray(image)
    if image.format not in ("PNG", "TIFF") or image.mode not in ("RGB", "RGBA") or not (file := _file_of(image)):
        return None
    with Image.open(file) as upper:
        if not _has_deep_colour(upper):
            return None
        high = np.asarray(upper)
    if not np.array_equal(high, np.asarray(image)):  # It was edited, or turned to another frame, after it was opened.
        return None
    return high[..., :3].astype(np.uint16) << 8 | _low_bytes(file)


def _file_of(image: Any) -> Any:
    if image.filename:
        return image.filename if Path(image.filename).is_file() else None
    buffer = getattr(image, "_fp", None)
    return buffer if isinstance(buffer, io.IOBase) and not buffer.closed else None


def _has_deep_colour(unread: Any) -> bool:
    if unread.format == "PNG":
        return ";16" in unread.tile[0][3]
    is_deep = 16 in unread.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    if is_deep and unread.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2:
        raise ValueError("it has 16-bit colour in separate planes, which Pillow misreads; save it interleaved")
    return is_deep


def _low_bytes(file: Any) -> NDArray[np.uint8]:
    """Pillow keeps only a colour's high byte. Told the opposite byte order, it keeps the low one."""
    native = "L" if np.little_endian else "B"
    with Image.open(file) as lower:
        unread: Any = lower
        mode = unread.tile[0][3] if lower.format == "PNG" else unread.tile[0][3][0]
        is_grey = mode == "LA;16B"  # It has no opposite, but its four bytes can be read as four channels.
        opposite = "RGBA" if is_grey else mode[:-1].replace("a", "A") + "LB"[mode[-1].replace("N", native) == "L"]
        unread.tile = [
            ImageFile._Tile(codec, box, offset, opposite if lower.format == "PNG" else (opposite, *arguments[1:]))
            for codec, box, offset, arguments in unread.tile
        ]
        return np.asarray(lower)[..., [1, 1, 1] if is_grey else [0, 1, 2]]


def peak_of(levels: NDArray[Any] | None) -> int:
    """The highest level but for hot pixels. It is 0 only for an image that does not have 16 bits."""
    return 0 if levels is None else max(1, int(np.quantile(levels, 1 - _SHARE_OF_HOT_PIXELS, method="lower")))


def fit_white(peaks: Sequence[int], training: Iterable[Tensor], names: Sequence[object] = ()) -> int | None:
    """The white of the least depth that holds the images numbered in `training`.

    If none of those has 16 bits the other images decide, and if none of them has either it is `None`.
    """
    deep = [number for numbers in training for number in numbers.tolist() if peaks[number]]
    if not (deep := deep or np.flatnonzero(peaks).tolist()):
        return None
    brightest = max(deep, key=peaks.__getitem__)
    white, usual = _white_above(peaks[brightest]), _white_above(statistics.median_high(peaks[n] for n in deep))
    if usual <= _NEARLY_BLACK * white:
        raise FlatshotError(
            f"most 16-bit images use {usual.bit_length()} bits and would be nearly black beside "
            f"{names[brightest] if names else f'item {brightest}'}, which uses {white.bit_length()}; "
            "scale them all to one range"
        )
    return white


def _white_above(peak: int) -> int:
    return next((white for white in WHITES if peak <= white), WHITES[-1])


def white_notes(white: int | None, peaks: Sequence[int]) -> list[str]:
    return [f"16-bit images are read as {white.bit_length()}-bit: {white:,} is white"] if white and any(peaks) else []


def in_bytes(image: Image.Image, white: int | None) -> Image.Image:
    """With 8 bits a channel. Pillow's own conversion clips deep images at 255 where it should scale them."""
    if image.mode == "F":
        return _scaled(np.asarray(image), 1, 1)
    if (levels := levels_of(image)) is None:
        return image
    if white is None and levels.any() and (used := _white_above(peak_of(levels))) < WHITES[-1] and levels.min() >= 0:
        raise ValueError(
            f"it uses {used.bit_length()} of its 16 bits, and no training image had 16 to show which level is white; "
            "scale it to 8 bits as those were"
        )
    if levels.ndim == 3 and white in (None, WHITES[-1]):
        return image
    scaled = _scaled(levels, white or WHITES[-1], WHITES[-1])
    if image.mode == "RGBA":
        scaled.putalpha(image.getchannel("A"))
    return scaled


def _scaled(levels: NDArray[Any], white: int, highest: int) -> Image.Image:
    if not (levels.min() >= 0 and levels.max() <= highest):
        raise ValueError(f"its values are not between 0 and {highest}")
    if (levels > white).mean() > 0.5:
        raise ValueError(f"most of its values are above {white}, which is white in the training images")
    return Image.fromarray((np.minimum(levels / white, 1) * 255).round().astype(np.uint8))
