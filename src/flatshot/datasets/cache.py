"""Decoded images, written once and memory-mapped from then on."""

import hashlib
import json
import math
import os
import shutil
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pooch
import torch
from filelock import FileLock
from numpy.typing import NDArray
from torch import Tensor

from flatshot.core.errors import FlatshotError
from flatshot.datasets.identity import digest_of
from flatshot.datasets.progress import progress_bar

_FORMAT = 3
"""Raise this when decoding changes, so that older caches are rebuilt."""
_CHECKED_BYTES = 2**26


class Decoded(NamedTuple):
    """Images as uint8 `[images, C, H, W]`, and the numbers of each class's images."""

    pixels: Tensor
    members: dict[str, Tensor]
    digest: str
    """Of both."""


def cache_folder() -> Path:
    """`FLATSHOT_CACHE`, or else a folder in the user's cache directory."""
    return Path(os.environ.get("FLATSHOT_CACHE") or pooch.os_cache("flatshot") / "decoded").expanduser()


def decode_once(
    source: Path,
    files: Sequence[Path],
    shape: Sequence[int],
    count: int,
    decode: Callable[[], Iterable[tuple[str, NDArray[np.uint8]]]],
    description: str = "Decoding images",
    *,
    content: str = "",
) -> Decoded:
    """The `count` pairs of class name and image that `decode` yields.

    It is called only if `files` have changed, or `content`, a digest of whatever else the images depend on.
    """
    stem = cache_folder() / _digest([str(source), str(list(shape))])
    stamp = _digest([str(_FORMAT), content, *map(_stamp, files)])
    if decoded := _open(stem, stamp, shape):
        return decoded
    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(stem.with_suffix(".lock")):
            if not _open(stem, stamp, shape):  # Another process may have written it while this one waited.
                _require_room(stem.parent, count * math.prod(shape))
                with progress_bar() as progress:
                    _write(stem, stamp, shape, progress.track(decode(), count, description=description))
    except OSError as error:
        raise FlatshotError(
            f"cannot write the image cache in {stem.parent} ({error.strerror}); set FLATSHOT_CACHE to another folder"
        ) from error
    if decoded := _open(stem, stamp, shape):
        return decoded
    raise FlatshotError(f"the image cache in {stem.parent} cannot be read back; set FLATSHOT_CACHE to another folder")


def _open(stem: Path, stamp: str, shape: Sequence[int]) -> Decoded | None:
    """The cache, unless it is missing, out of date or damaged."""
    try:
        index = json.loads(stem.with_suffix(".json").read_bytes())
        pixels, members, digest = _map(stem.with_suffix(".pixels"), shape), index["members"], index["digest"]
        if index["stamp"] != stamp or index["checksum"] != _checksum(pixels, members, digest):
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    with warnings.catch_warnings(action="ignore"):  # torch warns that the map is read-only, which is the intent.
        images = torch.from_numpy(pixels)
    return Decoded(images, {name: torch.tensor(numbers) for name, numbers in members.items()}, digest)


def _write(stem: Path, stamp: str, shape: Sequence[int], images: Iterable[tuple[str, NDArray[np.uint8]]]) -> None:
    partial, members = stem.with_suffix(".partial"), defaultdict(list)
    try:
        with partial.open("wb") as file:
            for number, (name, image) in enumerate(images):
                file.write(image.tobytes())
                members[name].append(number)
            file.flush()
            os.fsync(file.fileno())
        digest = digest_of(_map(partial, shape), members)
        checksum = _checksum(_map(partial, shape), members, digest)
        index = {"stamp": stamp, "checksum": checksum, "digest": digest, "members": members}
        # The index vouches for the pixels, so it goes first and comes back last.
        stem.with_suffix(".json").unlink(missing_ok=True)
        partial.replace(stem.with_suffix(".pixels"))
        partial.write_text(json.dumps(index))
        partial.replace(stem.with_suffix(".json"))
    finally:
        partial.unlink(missing_ok=True)


def _map(path: Path, shape: Sequence[int]) -> NDArray[np.uint8]:
    return np.memmap(path, np.uint8, mode="r").reshape(-1, *shape)


def _checksum(pixels: NDArray[np.uint8], members: dict[str, list[int]], digest: str) -> int:
    """Covers every image of a small cache and an even sample of a large one, which must still open quickly."""
    checksum = zlib.crc32(json.dumps([len(pixels), members, digest]).encode())
    return zlib.crc32(pixels[:: math.ceil(pixels.nbytes / _CHECKED_BYTES)].tobytes(), checksum)


def _require_room(folder: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise FlatshotError(
            f"the decoded images need {size / 1e9:.1f} GB but {folder} has {free / 1e9:.1f} GB free; "
            "choose a smaller image size, or set FLATSHOT_CACHE to another folder"
        )


def _stamp(path: Path) -> str:
    try:
        status = path.stat()
    except OSError as error:
        raise FlatshotError(f"cannot read {path}: {error.strerror}") from error
    # Archives and `cp -p` set the modification time, so other content can arrive with the old one.
    return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _digest(lines: Iterable[str]) -> str:
    return hashlib.blake2b(os.fsencode("\n".join(lines)), digest_size=12).hexdigest()
