"""Image files as model inputs. Training and prediction both come through here, so they prepare images alike."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from flatshot.core.errors import FlatshotError, require_count
from flatshot.core.inputs import ImageInputs, InputSpec, Json
from flatshot.datasets.identity import content_key
from flatshot.datasets.images.depth import in_bytes, levels_of, peak_of
from flatshot.datasets.stores import unit_range

ImageLike: TypeAlias = str | os.PathLike[str] | Image.Image

LARGEST_SIDE = 1024
_LARGEST_DEFAULT_SIDE = 84
_SURVEYED_IMAGES = 128
_UPRIGHTING_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Survey(NamedTuple):
    """What must be known of every image before any is prepared."""

    key: int
    """Equal for exact copies."""
    brightest: int
    """The highest level of a 16-bit image, but for hot pixels. It is 0 for other images."""


def survey(source: ImageLike) -> Survey:
    with _blaming(source):
        if isinstance(source, Image.Image):
            levels = levels_of(source)
            return Survey(
                content_key(source.mode, source.size, source.tobytes(), source.getpalette(), levels), peak_of(levels)
            )
        contents = Path(source).read_bytes()
        with Image.open(io.BytesIO(contents)) as image:
            return Survey(content_key(contents), peak_of(levels_of(image)))


def read_images(images: Iterable[ImageLike], inputs: InputSpec | Json) -> Tensor:
    """Prepare new images as a run's training did.

    Args:
        images: Paths of image files, or PIL images.
        inputs: The `spec` of an `Origin` of images, or its `inputs`.

    Returns:
        Float32 `[images, C, H, W]` in [0, 1].

    Examples:
        >>> import flatshot as fs
        >>> from PIL import Image
        >>> origin = fs.datasets.load("digits").train.origin
        >>> fs.datasets.read_images([Image.new("RGB", (64, 32), "white")], origin.spec).shape
        torch.Size([1, 1, 8, 16])
    """
    spec = inputs if isinstance(inputs, InputSpec) else InputSpec.from_json(inputs)
    if not isinstance(spec, ImageInputs):
        raise FlatshotError(f"read_images needs the origin of images, and this one has {spec.kind} inputs")
    pixels = [read_pixels(image, spec) for image in images]
    return unit_range(torch.from_numpy(np.array(pixels, np.uint8).reshape(-1, *spec.shape)))


def read_pixels(image: ImageLike | IO[bytes], spec: ImageInputs) -> NDArray[np.uint8]:
    """One image as bytes `[C, H, W]`: upright, opaque, and resized whole."""
    channels, height, width = spec.shape
    with _opened(image, max(height, width)) as opened:
        plain = _upright(_plain(in_bytes(opened, spec.white), channels), opened.getexif())
        resized = plain.resize((width, height), Image.Resampling.LANCZOS)
    pixels = np.asarray(ImageOps.invert(resized) if spec.inverted else resized)
    return pixels.reshape(height, width, channels).transpose(2, 0, 1)


def choose_shape(
    images: Sequence[ImageLike],
    image_size: int | Sequence[int] | None,
    channels: int | None,
    largest: int | None = None,
) -> tuple[int, int, int]:
    """`[C, H, W]` as asked, or else to suit an even sample of `images`: grey if they all are, and their median size."""
    if image_size is None or channels is None:
        largest = largest or _LARGEST_DEFAULT_SIDE
        looks = [_mode_and_size(image, largest) for image in images[:: len(images) // _SURVEYED_IMAGES + 1]]
        if channels is None:
            channels = 1 if all(Image.getmodebase(mode) == "L" for mode, _ in looks) else 3
        if image_size is None:
            median = np.median([size for _, size in looks], axis=0)
            image_size = [max(1, round(side * min(1, largest / median.max()))) for side in median]
    sides = tuple(image_size) if isinstance(image_size, Sequence) else (image_size, image_size)
    for side in sides:
        require_count("image_size", side)
    if len(sides) != 2 or max(sides) > LARGEST_SIDE:
        raise FlatshotError(f"image_size is a side or (height, width), at most {LARGEST_SIDE}, not {image_size!r}")
    if channels not in (1, 3):
        raise FlatshotError(f"channels must be 1 (grey) or 3 (colour), not {channels!r}")
    return int(channels), int(sides[0]), int(sides[1])


def _mode_and_size(image: ImageLike, side: int) -> tuple[str, tuple[int, int]]:
    with _opened(image, side) as opened:
        upright = _upright(opened, opened.getexif())
        return upright.mode, (upright.height, upright.width)


@contextmanager
def _opened(source: ImageLike | IO[bytes], side: int) -> Iterator[Image.Image]:
    """The image in ample detail for `side`. Whatever fails inside is blamed on `source`."""
    with _blaming(source), ExitStack() as files:
        if isinstance(source, Image.Image):
            image = source
        else:
            image = files.enter_context(Image.open(source))
            # A JPEG far larger than needed decodes several times faster at a reduced scale.
            image.draft(None, (4 * side, 4 * side))
        image.load()
        yield image


def _upright(image: Image.Image, tags: Image.Exif) -> Image.Image:
    # Not ImageOps.exif_transpose, which rewrites all the other tags and fails on a malformed one.
    turn = _UPRIGHTING_BY_ORIENTATION.get(tags.get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


@contextmanager
def _blaming(source: object) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise FlatshotError(f"cannot read image {source}: it is damaged, or not in a format Pillow reads") from error
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file.
        raise FlatshotError(f"cannot read image {source}: {getattr(error, 'strerror', None) or error}") from error


def _plain(image: Image.Image, channels: int) -> Image.Image:
    """What a viewer shows on a white page, as grey or RGB."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB")
