"""Decoded images, written once and memory-mapped from then on."""

import errno
import hashlib
import json
import math
import os
import shutil
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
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
_UNUSABLE = (OSError, ValueError, TypeError)
_ADVICE = "set FLATSHOT_CACHE to another folder"


class Decoded(NamedTuple):
    """Images as uint8 `[images, C, H, W]`, and the numbers of each class's images."""

    pixels: Tensor
    members: dict[str, Tensor]
    digest: str
    """Of both."""


def cache_folder() -> Path:
    """`FLATSHOT_CACHE`, or else a folder in the user's cache directory."""
    import pooch  # Not above, since a predictor of images would wait for it.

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
    """The images that `decode` yields, from the cache unless its entry is missing, out of date or damaged.

    Args:
        source: With `shape`, it names the entry. A source keeps only its latest one.
        files: The entry is rebuilt when one of these changes.
        shape: Of one image.
        count: How many images to find room for.
        decode: Yields pairs of a class's name and a uint8 image.
        description: For the progress bar.
        content: A digest of whatever else the images depend on.
    """
    folder, key = cache_folder(), _digest([str(source), str(list(shape))])
    # What an entry depends on is in its name, so a stale one is never opened.
    entry = folder / f"{key}.{_digest([str(_FORMAT), content, *map(_stamp, files)])}.pixels"
    with suppress(*_UNUSABLE):
        return _open(entry, shape)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f".{key}.lock"):
            with suppress(*_UNUSABLE):  # Another process may have written it while this one waited.
                return _open(entry, shape)
            for outdated in folder.glob(f"{key}.*"):
                outdated.unlink()
            _require_room(folder, count * math.prod(shape))
            with progress_bar() as progress:
                _write(entry, shape, progress.track(decode(), count, description=description))
            return _open(entry, shape)
    except OSError as error:
        raise FlatshotError(f"cannot write the image cache in {folder} ({error.strerror}); {_ADVICE}") from error


def _open(entry: Path, shape: Sequence[int]) -> Decoded:
    members, digest, checksum = json.loads(entry.with_suffix(".json").read_bytes())
    if checksum != _checksum(pixels := _map(entry, shape), members, digest):
        raise OSError(errno.EIO, "it does not read back as it was written")
    with warnings.catch_warnings(action="ignore"):  # torch warns that the map is read-only, which is the intent.
        images = torch.from_numpy(pixels)
    return Decoded(images, {name: torch.tensor(numbers) for name, numbers in members.items()}, digest)


def _write(entry: Path, shape: Sequence[int], images: Iterable[tuple[str, NDArray[np.uint8]]]) -> None:
    """The index comes last and vouches for the pixels, so a process that dies leaves nothing that opens."""
    members = defaultdict(list)
    try:
        with entry.open("wb") as file:  # Through a memory map, a full disk would be a crash and not an error.
            for number, (name, image) in enumerate(images):
                file.write(image.tobytes())
                members[name].append(number)
            file.flush()
            os.fsync(file.fileno())
        digest = digest_of(_map(entry, shape), members)
        checksum = _checksum(_map(entry, shape), members, digest)
        entry.with_suffix(".json").write_text(json.dumps([members, digest, checksum]))
    except BaseException:
        entry.unlink(missing_ok=True)
        raise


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
            f"choose a smaller image size, or {_ADVICE}"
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
