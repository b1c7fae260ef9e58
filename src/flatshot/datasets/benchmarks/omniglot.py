"""Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015) in the split of Vinyals et al. (2016)."""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from flatshot.core.inputs import ImageInputs
from flatshot.datasets.benchmarks.downloads import fetch, parsing
from flatshot.datasets.cache import decode_once
from flatshot.datasets.images.reading import read_pixels
from flatshot.datasets.splitting import SPLITS, Labelled
from flatshot.datasets.stores import Pixels

URL = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python/"
_CHECKSUMS: dict[str, str | None] = {
    "images_background.zip": "68d2efa1b9178cc56df9314c21c6e718",
    "images_evaluation.zip": "6b91aef0f799c5bb55b94e3f2daec811",
}
_DRAWINGS = {"images_background.zip": 19_280, "images_evaluation.zip": 13_180}
_SPEC = ImageInputs((1, 28, 28), inverted=True)
_VAL_ALPHABETS = {"Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)"}
_TEST_ALPHABETS = {
    *("Kannada", "Keble", "Malayalam", "Manipuri", "Mongolian", "Old_Church_Slavonic_(Cyrillic)"),
    *("Oriya", "Sylheti", "Syriac_(Serto)", "Tengwar", "Tibetan", "ULOG"),
}


def omniglot() -> Labelled:
    """White strokes on black at 28×28. Each quarter turn of a training character is a class of its own."""
    archives = fetch("omniglot", URL, _CHECKSUMS)
    pixels, members, digest = decode_once(
        archives[0].parent, archives, _SPEC.shape, sum(_DRAWINGS.values()), lambda: _drawings(archives)
    )
    classes = {split: [name for name in sorted(members) if _split_of(name) == split] for split in SPLITS}

    characters = list(classes["train"])
    sizes = [len(members[name]) for name in characters]
    upright = pixels[torch.cat([members[name] for name in characters])]
    for turns in (1, 2, 3):
        names = [f"{name} turned {90 * turns}" for name in characters]
        members |= zip(names, (len(pixels) + torch.arange(len(upright))).split(sizes), strict=True)
        pixels = torch.cat([pixels, upright.rot90(turns, (2, 3))])
        classes["train"] += names
    return Labelled(Pixels(pixels), members, classes, _SPEC, digest=digest)


def _drawings(archives: list[Path]) -> Iterator[tuple[str, NDArray[np.uint8]]]:
    for path in archives:
        with parsing(path), zipfile.ZipFile(path) as archive:
            names = sorted(name for name in archive.namelist() if name.endswith(".png") and "/." not in name)
            if len(names) != _DRAWINGS[path.name]:
                raise ValueError(f"it has {len(names)} drawings, not {_DRAWINGS[path.name]}")
            for name in names:
                alphabet, character, _ = name.split("/")[-3:]
                yield f"{alphabet}/{character}", read_pixels(io.BytesIO(archive.read(name)), _SPEC)


def _split_of(name: str) -> str:
    alphabet, character = name.split("/")
    # The published split cuts one alphabet in two: Gurmukhi's last four characters are test classes.
    if alphabet in _TEST_ALPHABETS or (alphabet == "Gurmukhi" and character > "character41"):
        return "test"
    return "val" if alphabet in _VAL_ALPHABETS else "train"
