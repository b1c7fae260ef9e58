"""The benchmarks of colour photographs: mini-ImageNet, and CIFAR-100 split as CIFAR-FS or FC100.

Each is read from train, val and test folders if the data folder has them, and otherwise from the published pickles.
"""

import tarfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from flatshot.core.errors import FlatshotError
from flatshot.core.inputs import ImageInputs
from flatshot.datasets.benchmarks.downloads import data_folder, fetch, parsing
from flatshot.datasets.benchmarks.pickles import as_array, read_pickle
from flatshot.datasets.cache import Decoded, decode_once
from flatshot.datasets.identity import content_key, digest_of
from flatshot.datasets.images.folders import ImageFiles, list_splits
from flatshot.datasets.splitting import SPLITS, ClassSplit, Labelled
from flatshot.datasets.stores import Pixels

MINI_IMAGENET_URL = "https://zenodo.org/record/7978538/files/"
CIFAR_URL = "https://www.cs.toronto.edu/~kriz/"
CIFAR_CHECKSUMS: dict[str, str | None] = {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"}
_IMAGES = 60_000
_MINI_IMAGENET_SHAPE, _CIFAR_SHAPE = (3, 84, 84), (3, 32, 32)

_CIFAR_FS_CLASSES = {
    "val": "beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree motorcycle otter sea shark "
    "television tractor",
    "test": "baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose snail sweet_pepper table "
    "telephone wardrobe whale woman worm",
}
_FC100_SUPERCLASSES = {
    "val": "large_carnivores large_omnivores_and_herbivores non-insect_invertebrates small_mammals",
    "test": "aquatic_mammals insects medium_mammals people",
}


def mini_imagenet() -> Labelled:
    """In the split of Ravi and Larochelle (2017), which has a file of its own for each part."""
    folder, counts = data_folder() / "mini-imagenet", (64, 16, 20)
    if (folder / "train").is_dir():
        return _from_folders(folder, _MINI_IMAGENET_SHAPE, counts)
    names = [f"mini-imagenet-cache-{part}.pkl" for part in ("train", "validation", "test")]
    paths = fetch(folder.name, MINI_IMAGENET_URL, dict.fromkeys(names), check=_read_mini_imagenet)
    decoded = decode_once(folder, paths, _MINI_IMAGENET_SHAPE, _IMAGES, lambda: _mini_imagenet_images(paths))
    return _from_groups(folder, decoded, counts, lambda split, _: split)


def is_re_encoded(name: str) -> bool:
    """Whether the benchmark is read from JPEG files, when its published pixels are raw."""
    files = (data_folder() / name).glob("train/*/*") if name in ("mini-imagenet", "cifar-fs", "fc100") else ()
    return any(file.suffix.lower() in (".jpg", ".jpeg") for file in files)


def cifar_fs() -> Labelled:
    """Split by class (Bertinetto et al., 2019)."""
    return _cifar("cifar-fs", (64, 16, 20), lambda _, name: _split_holding(name, _CIFAR_FS_CLASSES))


def fc100() -> Labelled:
    """Split by superclass, so that test classes are less like the training classes (Oreshkin et al., 2018)."""
    return _cifar("fc100", (60, 20, 20), lambda superclass, _: _split_holding(superclass, _FC100_SUPERCLASSES))


def _cifar(name: str, counts: Sequence[int], split_of: Callable[[str, str], str]) -> Labelled:
    if (data_folder() / name / "train").is_dir():
        return _from_folders(data_folder() / name, _CIFAR_SHAPE, counts)
    [archive] = fetch("cifar100", CIFAR_URL, CIFAR_CHECKSUMS)
    decoded = decode_once(archive, [archive], _CIFAR_SHAPE, _IMAGES, lambda: _cifar_images(archive))
    return _from_groups(archive, decoded, counts, split_of)


def _split_holding(name: str, held_out: dict[str, str]) -> str:
    return next((split for split, names in held_out.items() if name in names.split()), "train")


def _from_folders(folder: Path, shape: tuple[int, ...], counts: Sequence[int]) -> Labelled:
    files, classes = list_splits(folder)
    _check_counts(folder, classes, counts)
    return ImageFiles(folder, files, classes).decoded(ImageInputs(shape), classes)


def _from_groups(
    source: Path, decoded: Decoded, counts: Sequence[int], split_of: Callable[[str, str], str]
) -> Labelled:
    """From classes cached as "group/name", where the group and the name decide the split."""
    classes: ClassSplit = {split: [] for split in SPLITS}
    members = {}
    for label, numbers in decoded.members.items():
        group, name = label.split("/", 1)
        classes[split_of(group, name)].append(name)
        members[name] = numbers
    _check_counts(source, classes, counts)
    classes = {split: sorted(names) for split, names in classes.items()}
    return Labelled(
        Pixels(decoded.pixels),
        members,
        classes,
        ImageInputs(tuple(decoded.pixels.shape[1:])),
        digest=digest_of(decoded.digest, classes),
        key_of=lambda numbers: [content_key(decoded.pixels[number]) for number in numbers],
    )


def _check_counts(source: Path, classes: ClassSplit, counts: Sequence[int]) -> None:
    found = [len(classes.get(split, ())) for split in SPLITS]
    if found != list(counts) or len(set().union(*classes.values())) != sum(counts):
        raise FlatshotError(
            f"{source} has {'/'.join(map(str, found))} train/val/test classes, "
            f"but the benchmark has {'/'.join(map(str, counts))}, all different"
        )


def _mini_imagenet_images(paths: list[Path]) -> Iterator[tuple[str, NDArray[np.uint8]]]:
    for split, path in zip(SPLITS, paths, strict=True):
        for name, images in _read_mini_imagenet(path).items():
            for image in images:
                yield f"{split}/{name}", image.transpose(2, 0, 1)


def _read_mini_imagenet(path: Path) -> dict[str, list[NDArray[np.uint8]]]:
    with parsing(path), path.open("rb") as file:
        contents = read_pickle(file)
        images = as_array(contents["image_data"])
        if images.shape[1:] != (84, 84, 3) or images.dtype != np.uint8:
            raise ValueError("its images are not 84×84 RGB bytes")
        return {name: [images[number] for number in numbers] for name, numbers in contents["class_dict"].items()}


def _cifar_images(path: Path) -> Iterator[tuple[str, NDArray[np.uint8]]]:
    with parsing(path), tarfile.open(path, "r:gz") as archive:
        parts = {
            name: read_pickle(file)
            for member in archive
            if (name := PurePosixPath(member.name).name) in ("meta", "train", "test")
            and (file := archive.extractfile(member))
        }
        superclasses, classes = parts["meta"]["coarse_label_names"], parts["meta"]["fine_label_names"]
        for part in (parts["train"], parts["test"]):
            images = as_array(part["data"]).view(np.uint8).reshape(-1, *_CIFAR_SHAPE)
            for coarse, fine, image in zip(part["coarse_labels"], part["fine_labels"], images, strict=True):
                yield f"{superclasses[coarse]}/{classes[fine]}", image
