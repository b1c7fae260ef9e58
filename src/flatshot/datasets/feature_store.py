"""A backbone's features, kept in one `.npy` file and memory-mapped from there."""

import math
import shutil
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray
from torch import Tensor

from flatshot.core.errors import FlatshotError
from flatshot.datasets.cache import cache_folder
from flatshot.datasets.identity import digest_of
from flatshot.datasets.progress import progress_bar
from flatshot.datasets.tasks import look_up

_CHECKED_BYTES = 2**26
_DTYPE = np.dtype(np.float32)
_ADVICE = "set FLATSHOT_CACHE to another folder"


class FeatureStore:
    """Features by number. They stay on disk, since a data set's tokens may be larger than any memory.

    Args:
        key: A digest of all that decides the features.
        order: The inputs' numbers, in the order in which `features` yields them.
        shape: Of one input's features.
        features: Each input's in turn. It is consumed only if the cache has no sound file for `key`.
    """

    def __init__(self, key: str, order: Tensor, shape: tuple[int, ...], features: Iterable[Tensor]) -> None:
        folder = cache_folder() / "features"
        if (values := _open(folder, key)) is None:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with FileLock(folder / f".{key}.lock"):
                    if (values := _open(folder, key)) is None:  # Another process may have written it meanwhile.
                        values = _write(folder, key, (len(order), *shape), features)
            except OSError as error:
                raise FlatshotError(f"cannot write the features in {folder} ({error.strerror}); {_ADVICE}") from error
        with warnings.catch_warnings(action="ignore"):  # torch warns that the map is read-only, which is the intent.
            self._values, self._places = torch.from_numpy(values), order.argsort()

    def __getitem__(self, numbers: Tensor, /) -> Tensor:
        found: Tensor = look_up(self._values, self._places[numbers.cpu()])
        return found.to(numbers.device)

    def to(self, device: torch.device, /) -> "FeatureStore":
        return self


def _open(folder: Path, key: str) -> NDArray[np.float32] | None:
    for path in folder.glob(f"{key}.*.npy"):
        with suppress(Exception):  # NumPy raises many kinds on a damaged header.
            if path.name == _name(key, values := np.lib.format.open_memmap(path, "r")):
                return values
    return None


def _write(folder: Path, key: str, shape: tuple[int, ...], features: Iterable[Tensor]) -> NDArray[np.float32]:
    for damaged in folder.glob(f"{key}.*"):
        damaged.unlink()
    if (size := _DTYPE.itemsize * math.prod(shape)) > (free := shutil.disk_usage(folder).free):
        raise FlatshotError(
            f"the features need {size / 1e9:.1f} GB but {folder} has {free / 1e9:.1f} GB free; "
            f"leave out backbone_blocks, or {_ADVICE}"
        )
    partial = folder / f"{key}.partial"
    try:
        # Through a memory map, a full disk would be a crash and not an error.
        with partial.open("wb") as file, progress_bar() as progress:
            np.lib.format.write_array_header_1_0(file, {"descr": _DTYPE.str, "fortran_order": False, "shape": shape})
            for each in progress.track(features, shape[0], description="Computing features"):
                file.write(each.float().numpy().tobytes())
        name = _name(key, np.lib.format.open_memmap(partial, "r"))
        return np.lib.format.open_memmap(partial.replace(folder / name), "r")
    finally:
        partial.unlink(missing_ok=True)


def _name(key: str, values: NDArray[np.float32]) -> str:
    """It vouches for the content: all of a small file's, and an even sample of a large one's."""
    return f"{key}.{digest_of(len(values), values[:: math.ceil(values.nbytes / _CHECKED_BYTES)])}.npy"
