"""Folders of class folders, with or without train, val and test above them."""

import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Unpack

import numpy as np
import torch
from numpy.typing import NDArray

from flatshot.core.errors import FlatshotError
from flatshot.core.inputs import ImageInputs, InputSpec
from flatshot.datasets.cache import decode_once
from flatshot.datasets.features import Pretrained
from flatshot.datasets.identity import digest_of, without_copies
from flatshot.datasets.images.depth import fit_white, white_notes
from flatshot.datasets.images.reading import Survey, choose_shape, read_pixels, survey
from flatshot.datasets.splitting import (
    SPLITS,
    ClassSplit,
    EpisodeSize,
    Labelled,
    SplitOptions,
    noting_copies,
    plan,
    sizes_of,
)
from flatshot.datasets.stores import Pixels
from flatshot.datasets.tasks import Splits

MOST_IMAGES = 5_000_000
# HEIC is listed though Pillow needs a plug-in for it: a phone's photos must be refused by name, never skipped.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif"),
)
_HOUSEKEEPING = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
_SPLIT_BY_FOLDER = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class ImageFiles:
    """A folder's images, numbered class by class and known by their bytes, which are read again only if they change."""

    def __init__(self, folder: Path, files: dict[str, list[Path]], classes: ClassSplit) -> None:
        self._folder, self._names = folder, [name for name, paths in files.items() for _ in paths]
        self.paths = [path for paths in files.values() for path in paths]

        def surveys() -> Iterator[tuple[str, NDArray[np.uint8]]]:
            return self._each(lambda path: np.array(survey(path), np.int64).view(np.uint8))

        surveyed = decode_once(
            folder, self.paths, [8 * len(Survey._fields)], len(self.paths), surveys, "Reading images"
        )
        keys, brightest = surveyed.pixels.view(torch.int64).T
        self.keys, self.brightest = keys.tolist(), brightest.tolist()
        self.members, self._content = surveyed.members, surveyed.digest
        self.digest = digest_of(classes, {name: keys[numbers].sort().values for name, numbers in self.members.items()})

    def decoded(self, spec: ImageInputs, classes: ClassSplit) -> Labelled:
        """The images as `spec` prepares them, through the cache."""

        def decode() -> Iterator[tuple[str, NDArray[np.uint8]]]:
            return self._each(lambda path: read_pixels(path, spec))

        # Each reading has a cache of its own, so that two runs on one folder do not rebuild each other's.
        place = self._folder / digest_of(spec.to_json())
        store = Pixels(decode_once(place, [], spec.shape, len(self.paths), decode, content=self._content).pixels)
        return Labelled(
            store,
            self.members,
            classes,
            spec,
            names=self.paths,
            digest=self.digest,
            key_of=lambda numbers: [self.keys[number] for number in numbers],
        )

    def _each(self, read: Callable[[Path], NDArray[np.uint8]]) -> Iterator[tuple[str, NDArray[np.uint8]]]:
        with ThreadPool(torch.get_num_threads()) as pool:
            yield from zip(self._names, pool.imap(read, self.paths, chunksize=16), strict=True)


def load_folder(
    folder: Path,
    *,
    image_size: int | Sequence[int] | None = None,
    channels: int | None = None,
    pretrained: Pretrained | None = None,
    prepared_as: InputSpec | None = None,
    **options: Unpack[SplitOptions],
) -> Splits:
    """The user's own images. Everything that can be refused from file names is refused before any is decoded."""
    files, listed = list_splits(folder)
    given = {split: names for split, names in listed.items() if split != "train"}
    plan(sizes_of(files), given, EpisodeSize(), **options)
    paths = [path for paths in files.values() for path in paths]
    shape = choose_shape(paths, image_size, channels, pretrained.backbone.side if pretrained else None)

    images = ImageFiles(folder, files, listed)
    # Training classes come first, so an image that is also in a test class stays out of the test.
    in_order = {name: images.members[name] for split in SPLITS for name in listed.get(split, ())}
    members, copies = without_copies(in_order, images.keys)
    given = {split: [name for name in names if name in members] for split, names in given.items()}
    with noting_copies(copies) as notes:
        classes, size, recorded = plan(sizes_of(members), given, EpisodeSize(), **options)
    training = (members[name] for name in classes["train"])
    white = prepared_as.white if isinstance(prepared_as, ImageInputs) else None
    white = white or fit_white(images.brightest, training, images.paths)
    labelled = replace(images.decoded(ImageInputs(shape, white=white), classes), members=members, copies=copies)
    if pretrained:
        labelled, recorded = pretrained.of_images(labelled), recorded | pretrained.options()
    splits = labelled.tasks(str(folder), size, **recorded, image_size=list(shape[1:]), channels=shape[0])
    return replace(splits, notes=notes + white_notes(white, images.brightest))


def list_classes(folder: str | os.PathLike[str]) -> dict[str, list[Path]]:
    """Each class folder's name and the images anywhere below it, both in sorted order.

    Args:
        folder: Holds a folder of images for each class.

    Examples:
        >>> import pathlib, tempfile
        >>> import flatshot as fs
        >>> with tempfile.TemporaryDirectory() as birds:
        ...     pathlib.Path(birds, "wren").mkdir()
        ...     pathlib.Path(birds, "wren", "1.jpg").touch()
        ...     {name: len(files) for name, files in fs.datasets.list_classes(birds).items()}
        {'wren': 1}
    """
    classes: dict[str, list[Path]] = {}
    room = MOST_IMAGES
    for class_folder in _subfolders(folder):
        images = list(islice(_images_below(class_folder), room + 1))
        if not images:
            raise FlatshotError(f"class folder {class_folder} has no images; add some or remove it")
        if (room := room - len(images)) < 0:
            raise FlatshotError(f"{folder} has more than {MOST_IMAGES:,} images, which is the limit")
        # macOS spells accented names in decomposed form, and other systems do not.
        classes.setdefault(unicodedata.normalize("NFC", class_folder.name), []).extend(images)
    if not classes:
        raise FlatshotError(f"{folder} has no class folders; put each class's images in a folder named after it")
    return classes


def list_splits(folder: Path) -> tuple[dict[str, list[Path]], ClassSplit]:
    """Every class's images, and the classes under each split's folder. Without such folders, all are "train"."""
    files: dict[str, list[Path]] = {}
    classes: ClassSplit = {}
    seen: dict[str, Path] = {}
    parents = _split_folders(folder)
    for split, parent in parents.items():
        listed = list_classes(parent)
        for name in listed:
            if (other := seen.setdefault(name.casefold(), parent)) != parent:
                raise FlatshotError(
                    f"class {name!r} is in both {other} and {parent}, but few-shot learning is tested on unseen "
                    f"classes; give {parents['train']} as the data and its classes will be split"
                )
        files |= listed
        classes[split] = list(listed)
    return files, classes


def list_images(path: Path) -> list[Path]:
    """The images anywhere below a folder, or else the file itself."""
    images = list(_images_below(path)) if path.is_dir() else [path]
    if not images:
        raise FlatshotError(f"{path} has no images")
    return images


def _split_folders(folder: Path) -> dict[str, Path]:
    children = _subfolders(folder)
    named = [child for child in children if child.name.lower() in _SPLIT_BY_FOLDER]
    # One folder called "train" among others is a class, as in CIFAR-100.
    if len(named) < min(2, len(children)) or not any(map(_subfolders, named)):
        return {"train": folder}
    parents = {_SPLIT_BY_FOLDER[child.name.lower()]: child for child in named}
    if "train" not in parents or len(parents) < len(named):
        found = ", ".join(child.name for child in named)
        raise FlatshotError(
            f"{folder} has the folders {found}; it needs one for train and at most one for val and test"
        )
    return parents


def _images_below(folder: str | os.PathLike[str]) -> Iterator[Path]:
    parent = Path(folder)
    for entry in _entries(folder):
        if entry.is_dir(follow_symlinks=False):
            yield from _images_below(entry.path)
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            yield parent / entry.name


def _subfolders(folder: str | os.PathLike[str]) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder) if entry.is_dir()]


def _entries(folder: str | os.PathLike[str]) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith(_HOUSEKEEPING)]
    except OSError as error:
        raise FlatshotError(f"cannot read the folder {folder}: {error.strerror}") from error
    return sorted(visible, key=lambda entry: unicodedata.normalize("NFC", entry.name))
