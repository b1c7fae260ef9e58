"""Handwritten digits side by side, where a class is the string that they spell (Sun, 2019)."""

import gzip
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flatshot.core import prng
from flatshot.core.inputs import ImageInputs
from flatshot.datasets.benchmarks.downloads import fetch, parsing
from flatshot.datasets.identity import digest_of
from flatshot.datasets.splitting import SPLITS, ClassSplit, Labelled
from flatshot.datasets.stores import Pixels, unit_range

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
_MNIST_CHECKSUMS: dict[str, str | None] = {
    "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
}
_MOST_PER_CLASS = 1000
_PLACEMENT = prng.root("digit placement")


@dataclass(frozen=True)
class DigitStrings:
    """Images composed when asked for: digit i lies somewhere in column i of a black canvas."""

    glyphs: Tensor
    """Single digits, as uint8 `[glyphs, side, side]`."""
    spellings: Tensor
    """The glyphs of each image, by number, `[images, digits]`."""
    height: int
    width: int

    def __getitem__(self, numbers: Tensor, /) -> Tensor:
        return unit_range(self.compose(numbers))

    def compose(self, numbers: Tensor) -> Tensor:
        """The images as uint8 `[*numbers.shape, 1, height, width]`. An image depends on its number alone."""
        digits, side = self.spellings.shape[1], self.glyphs.shape[-1]
        column = self.width // digits
        down, across = prng.uniform(prng.derive(_PLACEMENT, numbers), 2, digits).unbind(-2)
        top = (down * (self.height - side + 1)).long()
        left = (across * (column - side + 1)).long() + column * torch.arange(digits, device=numbers.device)
        steps = torch.arange(side, device=numbers.device)
        places = (top * self.width + left)[..., None, None] + (steps[:, None] * self.width + steps)
        canvas = self.glyphs.new_zeros(*numbers.shape, self.height * self.width)
        canvas.scatter_(-1, places.flatten(-3), self.glyphs[self.spellings[numbers]].flatten(-3))
        return canvas.view(*numbers.shape, 1, self.height, self.width)

    def to(self, device: torch.device, /) -> "DigitStrings":
        return replace(self, glyphs=self.glyphs.to(device), spellings=self.spellings.to(device))


def digit_pairs() -> Labelled:
    """Pairs of scikit-learn's 8×8 digits, few enough to compose in advance."""
    from sklearn.datasets import load_digits

    bundled = load_digits()
    glyphs = torch.from_numpy(bundled.images * (255 / 16)).round().to(torch.uint8)
    spellings, members, classes = _spell(torch.from_numpy(bundled.target), digits=2)
    pixels = DigitStrings(glyphs, spellings, 8, 16).compose(torch.arange(len(spellings)))
    return Labelled(Pixels(pixels), members, classes, ImageInputs((1, 8, 16)), digest=digest_of(pixels))


def multi_mnist(digits: int, side: int) -> Labelled:
    """Strings of MNIST digits on a square canvas."""
    train_images, train_labels, test_images, test_labels = fetch("mnist", MNIST_URL, _MNIST_CHECKSUMS)
    glyphs = torch.cat([_read_idx(train_images, 60_000, 28, 28), _read_idx(test_images, 10_000, 28, 28)])
    labels = torch.cat([_read_idx(train_labels, 60_000), _read_idx(test_labels, 10_000)])
    spellings, members, classes = _spell(labels, digits)
    store, digest = DigitStrings(glyphs, spellings, side, side), digest_of(glyphs, labels, digits)
    return Labelled(store, members, classes, ImageInputs((1, side, side)), digest=digest)


def _spell(labels: Tensor, digits: int) -> tuple[Tensor, dict[str, Tensor], ClassSplit]:
    """The glyphs of every image, the images of every class, and the classes of every split."""
    shuffled = np.random.RandomState(123).permutation(10**digits)
    cuts = np.split(shuffled, [len(shuffled) * 64 // 100, len(shuffled) * 80 // 100])
    classes = {
        split: [f"{number:0{digits}}" for number in sorted(cut)] for split, cut in zip(SPLITS, cuts, strict=True)
    }
    pools = [_share_out(torch.where(labels == digit)[0]) for digit in range(10)]
    spellings = {}
    for split, names in classes.items():
        for name in names:
            columns = [pools[int(digit)][split] for digit in name]
            size = min(_MOST_PER_CLASS, *map(len, columns))
            # Rolled, not sampled: no two images of a class have the same glyph in the same column.
            rolled = [pool.roll(prng.root(name, place) % len(pool))[:size] for place, pool in enumerate(columns)]
            spellings[name] = torch.stack(rolled, dim=1)
    sizes = [len(spelling) for spelling in spellings.values()]
    members = dict(zip(spellings, torch.arange(sum(sizes)).split(sizes), strict=True))
    return torch.cat(list(spellings.values())), members, classes


def _share_out(glyphs: Tensor) -> dict[str, Tensor]:
    """One digit's glyphs dealt 16:4:5, so that test images are made of handwriting that training never saw."""
    turn = torch.arange(len(glyphs)) % 25
    return {"train": glyphs[turn < 16], "val": glyphs[(turn >= 16) & (turn < 20)], "test": glyphs[turn >= 20]}


def _read_idx(path: Path, *shape: int) -> Tensor:
    with parsing(path):
        header_bytes = 4 * (1 + len(shape))
        return torch.tensor(
            np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes).reshape(shape)
        )
