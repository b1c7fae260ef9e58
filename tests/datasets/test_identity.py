"""Data is known by its content: digests, copied images, and the range of 16-bit scans."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from flatshot import datasets
from flatshot.core.errors import FlatshotError
from flatshot.datasets.identity import digest_of, without_copies


def test_a_digest_depends_on_content_alone():
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    same = [values, np.asfortranarray(values), torch.from_numpy(values), torch.tensor(values.T.copy()).T]
    assert len({digest_of(each) for each in same}) == 1
    assert digest_of({"a": 1, "b": [values]}) == digest_of({"b": [same[2]], "a": np.int64(1)})

    others = [
        *((each,) for each in (values, values.reshape(3, 2), values.view(np.int32), values + 1, values[:0])),
        *((each,) for each in (torch.tensor(1.0), torch.tensor(1.0).bfloat16(), torch.tensor([True]), b"ab", 1, "1")),
        *(("ab", "c"), ("a", "bc"), (np.array(["ab", "c"], object),)),
    ]
    assert len({digest_of(*parts) for parts in others}) == len(others)


def test_only_the_first_of_equal_examples_is_kept():
    members = {"a": torch.tensor([0, 1, 2]), "b": torch.tensor([3, 4]), "c": torch.tensor([5])}
    kept, left_out = without_copies(members, ["x", "y", "x", "y", "z", "z"])
    assert {name: numbers.tolist() for name, numbers in kept.items()} == {"a": [0, 1], "b": [4]}
    assert left_out == 3


def drawn_images(tasks):
    episodes = tasks.sample(50)
    return [
        [image.numpy().tobytes() for image in task] for task in torch.cat([episodes.support_x, episodes.query_x], 1)
    ]


def assert_no_image_is_met_twice(data):
    by_split = [drawn_images(tasks) for tasks in (data.train, data.val, data.test)]
    assert all(len(set(episode)) == len(episode) for episodes in by_split for episode in episodes)
    images = [set().union(*episodes) for episodes in by_split]
    assert len(set().union(*images)) == sum(map(len, images))


def test_copied_files_are_in_one_split_and_once_in_an_episode(make_classes):
    for split, numbers in {"train": (0, 1), "val": (2, 3), "test": (4, 5)}.items():
        folder = make_classes(numbers, under=f"images/{split}")
    for copy in ("train/c00/copy.png", "val/c02/copy.png", "test/c04/copy.png"):
        shutil.copy(folder / "train/c00/0.png", folder / copy)
    data = datasets.load(folder, ways=2)
    assert_no_image_is_met_twice(data)
    assert [data.train.names[number].name for number in data.train.members("c00")] == ["0.png", "1.png", "2.png"]
    assert data.notes == ["left out 3 exact copies of other images"]

    for number in (1, 2):
        shutil.copy(folder / "test/c05/0.png", folder / f"test/c05/{number}.png")
    with pytest.raises(FlatshotError, match=r"'c05' has 1 examples but needs 2 .*left out 5 exact copies"):
        datasets.load(folder, ways=2)


PIXELS = np.random.default_rng(0).integers(256, size=(24, 3, 4, 4), dtype=np.uint8)[[*range(24), *range(6), 7]]
LABELS = np.arange(31) % 6


@pytest.mark.parametrize(
    "load",
    [
        lambda: datasets.from_arrays(PIXELS, LABELS, ways=2),
        lambda: datasets.from_arrays(PIXELS / 64 - 2, LABELS, ways=2),
        lambda: datasets.from_dataset([(Image.fromarray(x.T), y) for x, y in zip(PIXELS, LABELS, strict=True)], ways=2),
    ],
    ids=["bytes", "standardised", "PIL"],
)
def test_copied_images_in_memory_are_left_out(load):
    assert_no_image_is_met_twice(data := load())
    assert data.notes == ["left out 7 exact copies of other images"]


def test_groups_may_share_an_image_and_equal_vectors_are_different_examples():
    assert datasets.from_arrays(PIXELS, LABELS / 2, groups=LABELS).notes == ["left out 6 exact copies of other images"]
    assert len(datasets.from_arrays(np.ones((30, 2)), LABELS[:30], ways=2).train.sample(1).query_y[0]) == 8


def test_a_benchmark_keeps_its_copies_and_its_digest_follows_its_files(make_classes, data_folder):
    for split, numbers in {"train": range(64), "val": range(64, 80), "test": range(80, 100)}.items():
        folder = make_classes(numbers, under=f"data/cifar-fs/{split}", images=2) / "cifar-fs"
    before = datasets.load("cifar-fs", queries=1).test.origin.digest
    shutil.copy(folder / "test/c80/0.png", folder / "test/c80/1.png")
    tasks = datasets.load("cifar-fs", queries=1).test
    assert len(tasks.members("c80")) == 2 and tasks.origin.digest != before


def scans(bits):
    """Six classes of three ramps. The first image has a hot pixel."""
    ramp = np.linspace(0, 0.9 * (2**bits - 1), 64 * 64).reshape(64, 64)
    levels = np.stack([np.roll(ramp, number, 0) for number in range(18)]).astype(np.uint16)
    levels[0, 0, 0] = 2**16 - 1
    return [(Image.fromarray(each), number // 3) for number, each in enumerate(levels)]


def write(images, folder):
    for number, (image, label) in enumerate(images):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        image.save(folder / str(label) / f"{number:02}.png")
    return folder


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_scans_in_16_bit_files_fill_the_range_in_training_and_in_prediction(bits, tmp_path):
    images = scans(bits)
    for data in (datasets.load(write(images, tmp_path / "scans"), ways=2), datasets.from_dataset(images, ways=2)):
        stored, inputs = data.train.store[torch.arange(18)], data.train.origin.inputs
        assert inputs["white"] == 2**bits - 1
        assert stored.mean((1, 2, 3)).tolist() == pytest.approx([0.45] * 18, abs=0.005)
        assert torch.equal(datasets.read_images([image for image, _ in images], inputs), stored)
        dim = Image.fromarray(np.full((8, 8), 2**bits // 10, np.uint16))
        assert datasets.read_images([dim], inputs).mean() == pytest.approx(0.1, abs=0.005)


def test_the_range_is_fitted_on_training_classes_and_a_runs_own_is_kept_for_other_data(tmp_path):
    folder = write(scans(10), tmp_path / "scans")
    first = datasets.load(folder, ways=2)
    Image.fromarray(np.arange(1100, dtype=np.uint16)[None]).save(folder / first.test.classes[0] / "bright.png")
    assert datasets.load(folder, ways=2).train.origin.inputs == first.train.origin.inputs

    as_12_bit = datasets.load(folder, ways=2, prepared_as=replace(first.train.origin.spec, white=4095))
    assert as_12_bit.train.sample(1).query_x.mean() == pytest.approx(0.45 / 4, abs=0.005)
    assert datasets.load(folder, ways=2).train.sample(1).query_x.mean() == pytest.approx(0.45, abs=0.005)
    with pytest.raises(FlatshotError, match="most of its values are above 1023"):
        datasets.read_images([scans(16)[0][0]], first.train.origin.inputs)
