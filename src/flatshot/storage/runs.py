"""The run folder: a JSON description, safetensors weights and a log. Reading one never runs code from it."""

import hashlib
import json
import os
import platform
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from flatshot.core.errors import FlatshotError
from flatshot.storage import migrations

FORMAT = 2
DESCRIPTION, WEIGHTS, METRICS = "run.json", "weights.safetensors", "metrics.jsonl"
BEGUN, CHECKPOINTS, _LOCK = "begun.json", "checkpoints", ".lock"
HEADER = ("format", "versions", "weights_sha256")
"""The keys that `write` adds to a description."""
_PLACES_BY_CONTENT = {"digest": ("source",), "files": ("name", "revision")}


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(path.name != _LOCK for path in folder.iterdir())):
        raise FlatshotError(f"{folder} already exists, and a run is never overwritten; choose another folder")


def claim(folder: Path) -> None:
    """Make a new or empty folder, and so find out before any work whether it can be written."""
    require_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system frees the lock when its process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        holder = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout:
        raise FlatshotError(f"{folder} is in use by another process") from None
    with holder:
        yield


def require_same(folder: Path, earlier: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuse to go on with the work in `folder` under other settings or on other data, and show how they differ.

    Data is known by its `digest` and a backbone by its `files`. Only where that is empty does its place decide.
    """
    if differences := list(_differences(earlier, now)):
        raise FlatshotError(
            f"{folder} was begun with {'; '.join(differences[:5])}; give those, or choose another folder"
        )


def _differences(earlier: Mapping[str, Any], now: Mapping[str, Any], within: str = "") -> Iterator[str]:
    places = [place for content, names in _PLACES_BY_CONTENT.items() if earlier.get(content) for place in names]
    for name in dict.fromkeys([*earlier, *now]):
        before, after = earlier.get(name), now.get(name)
        if name in _PLACES_BY_CONTENT:
            yield from [f"other {within} (the content has changed)"] if before and before != after else []
        elif name in places:
            continue
        elif isinstance(before, Mapping) and isinstance(after, Mapping):
            yield from _differences(before, after, name)
        elif isinstance(before, Mapping) or isinstance(after, Mapping):
            yield f"{name}, which is now left out" if after is None else f"no {name}"
        elif before != after:
            yield f"{name} = {before!s:.80}, not {after!s:.80}"


def require_readable(path: Path, version: int) -> None:
    if version > FORMAT:
        raise FlatshotError(f"{path} has run format {version} and this flatshot reads up to {FORMAT}; upgrade flatshot")


def require_new(path: Path) -> None:
    if path.exists():
        raise FlatshotError(f"{path} already exists, and is never overwritten; choose another name")
    if not path.parent.is_dir():
        raise FlatshotError(f"there is no folder {path.parent} to write {path.name} in")


def write(
    folder: Path, description: Mapping[str, Any], weights: Mapping[str, Tensor], metrics: Iterable[Mapping[str, Any]]
) -> None:
    """The description goes last, so a folder that has one is whole."""
    stored = pack(weights)
    versions = {
        "flatshot": metadata.version("flatshot"),
        "torch": torch.__version__,
        "python": platform.python_version(),
    }
    header = {"versions": versions, "weights_sha256": hashlib.sha256(stored).hexdigest()}
    folder.mkdir(parents=True, exist_ok=True)
    replace_file(folder / METRICS, "".join(json.dumps(row) + "\n" for row in metrics).encode())
    replace_file(folder / WEIGHTS, stored)
    write_json(folder / DESCRIPTION, {**header, **description})


def read_description(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise FlatshotError(f"there is no folder {folder}; give the one that `train` wrote")
    if not (folder / DESCRIPTION).is_file():
        advice = "; its `train` command, run again, will finish it" if (folder / CHECKPOINTS).exists() else ""
        raise FlatshotError(f"{folder} is not a finished run: it has no {DESCRIPTION}{advice}")
    return read_json(folder / DESCRIPTION)


@contextmanager
def blaming(folder: Path) -> Iterator[None]:
    """Around the use of a description, whose keys may be missing or of another type."""
    try:
        yield
    except (KeyError, TypeError) as error:
        raise FlatshotError(f"{folder / DESCRIPTION} is damaged: {error!r}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents: dict[str, Any] = json.loads(path.read_bytes())
        version, contents = int(contents["format"]), migrations.upgraded(path.name, contents)
    except (ValueError, KeyError, TypeError) as error:
        raise FlatshotError(f"{path} is damaged: {error}") from None
    require_readable(path, version)
    return contents


def write_json(path: Path, contents: Mapping[str, Any]) -> None:
    body = {key: value for key, value in contents.items() if key != "format"}  # It may have been read from a file.
    replace_file(path, f"{json.dumps({'format': FORMAT, **body}, indent=2)}\n".encode())


def read_weights(folder: Path, description: Mapping[str, Any]) -> dict[str, Tensor]:
    path = folder / WEIGHTS
    if not path.is_file() or hashlib.sha256(stored := path.read_bytes()).hexdigest() != description["weights_sha256"]:
        raise FlatshotError(f"{path} is missing, cut short or altered")
    return {migrations.weights_name(name): tensor for name, tensor in safetensors.torch.load(stored).items()}


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / METRICS).read_bytes().splitlines()]


def pack(tensors: Mapping[str, Tensor]) -> bytes:
    """Copies come first, since safetensors refuses tied weights."""
    contiguous = torch.contiguous_format
    return safetensors.torch.save(
        {name: tensor.detach().to("cpu", copy=True, memory_format=contiguous) for name, tensor in tensors.items()}
    )


def replace_file(path: Path, contents: bytes) -> None:
    """Leaves either the old file or the new one, whenever the process dies."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise FlatshotError(f"cannot write {path}: {error.strerror}") from None
