import json
import unicodedata

import pytest
import torch
from PIL import Image

from flatshot import datasets
from flatshot.core.errors import FlatshotError
from flatshot.datasets.images import folders


def names(numbers):
    return tuple(f"c{number:02}" for number in numbers)


def test_labels_match_images_and_no_image_is_drawn_twice(make_classes, class_counts):
    data = datasets.load(make_classes(range(50)), ways=3)
    episodes = data.test.sample(20)
    assert class_counts(data) == [32, 8, 10]
    support, queries = ((x[:, :, 0, 0, :2] * 255).round().long() for x in (episodes.support_x, episodes.query_x))
    assert torch.equal(queries[..., 1], support[..., 1].gather(1, episodes.query_y))
    assert set(names(queries[..., 1].flatten().tolist())) == set(data.test.classes)
    assert all(len(task.unique(dim=0)) == 9 for task in torch.cat([support, queries], 1))


def test_the_origin_rebuilds_the_splits_even_with_other_ways(make_classes):
    data = datasets.load(make_classes(range(15), size=(6, 9)), split_seed=4)
    origin = data.test.origin
    options = json.loads(json.dumps(origin.options))
    assert origin.inputs == {"kind": "image", "shape": [1, 6, 9], "inverted": False}
    assert torch.equal(datasets.load(origin.source, **options).test.sample(2).query_x, data.test.sample(2).query_x)
    assert datasets.load(origin.source, **options | {"ways": 2}).test.classes == data.test.classes
    assert datasets.load(origin.source, split_seed=5).test.classes != data.test.classes


def test_adding_classes_never_moves_a_training_class_into_the_test_split(make_classes):
    before = datasets.load(make_classes(range(15)))
    after = datasets.load(make_classes(range(15, 30)), **before.train.origin.options)
    assert set(before.train.classes) < set(after.train.classes)


@pytest.mark.parametrize(
    "spelling", [("train", "val", "test"), ("Training", "VALIDATION", "Test"), ("train", "dev", "test")]
)
def test_the_users_own_split_is_kept(spelling, make_classes):
    parts = (range(3), range(3, 5), range(5, 7))
    for name, numbers in zip(spelling, parts, strict=True):
        folder = make_classes(numbers, under=f"images/{name}")
    data = datasets.load(folder, ways=2)
    assert [data.train.classes, data.val.classes, data.test.classes] == list(map(names, parts))


def test_validation_classes_come_from_train_when_there_are_none(make_classes, class_counts):
    make_classes(range(6), under="images/train")
    data = datasets.load(make_classes([6, 7], under="images/test"), ways=2)
    assert class_counts(data) == [4, 2, 2]
    assert data.test.classes == names([6, 7])


def test_the_supervised_layout_is_refused_with_a_way_out(make_classes, class_counts):
    make_classes(range(6), under="images/train")
    folder = make_classes(range(6), under="images/test")
    with pytest.raises(FlatshotError, match=f"class 'c00' is in both .* give {folder / 'train'} as the data"):
        datasets.load(folder, ways=2)
    assert class_counts(datasets.load(folder / "train", ways=2)) == [2, 2, 2]


def test_classes_may_be_called_train_and_test(make_classes, class_counts):
    folder = make_classes(range(6))
    (folder / "c00").rename(folder / "train")
    (folder / "c01").rename(folder / "test")
    assert class_counts(datasets.load(folder, ways=2)) == [2, 2, 2]


def test_queries_suit_the_smallest_class(make_classes):
    folder = make_classes(range(6), images=20)
    assert datasets.load(folder, ways=2).train.queries == 15
    data = datasets.load(make_classes([6], images=6), ways=2, shots=2)
    assert data.train.origin.options["queries"] == data.test.queries == 4


@pytest.mark.parametrize(
    ("made", "options", "shape"),
    [
        ({"size": (100, 200), "mode": "RGB"}, {}, [3, 42, 84]),
        ({"size": (20, 20), "mode": "LA"}, {}, [1, 20, 20]),
        ({"mode": "RGB"}, {"channels": 1, "image_size": 12}, [1, 12, 12]),
        ({}, {"channels": 3, "image_size": (4, 6)}, [3, 4, 6]),
    ],
)
def test_the_shape_follows_the_files_unless_given(made, options, shape, make_classes):
    data = datasets.load(make_classes(range(6), **made), ways=2, **options)
    assert list(data.train.sample(1).query_x.shape[2:]) == data.train.origin.inputs["shape"] == shape


def test_prediction_reads_the_pixels_that_training_saw(make_classes):
    folder = make_classes(range(6))
    Image.effect_mandelbrot((400, 300), (-2, -1, 1, 1), 50).convert("RGB").save(folder / "c02" / "big.jpg")
    data = datasets.load(folder, ways=2)
    tasks = next(tasks for tasks in (data.train, data.val, data.test) if "c02" in tasks.classes)
    read = datasets.read_images(datasets.list_classes(folder)["c02"], tasks.origin.inputs)
    assert torch.equal(read, tasks.store[tasks.members("c02")])


def test_listing_finds_images_and_nothing_else(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café")
    images = ["猫/B.JPG", "猫/a.jpeg", "猫/раз/c.Png", f"{decomposed}/قطة.webp"]
    strays = [
        ".DS_Store",
        "猫/.DS_Store",
        "猫/Thumbs.db",
        "猫/._a.jpeg",
        "猫/notes.txt",
        "__MACOSX/猫/a.jpg",
        ".git/a.png",
    ]
    for name in images + strays:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    paths = [tmp_path / name for name in images]
    assert datasets.list_classes(tmp_path) == {"café": paths[3:], "猫": paths[:3]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ways": 5}, r"5 ways need 15 classes \(5 each for train, val, test\), but there are 7.* ask for 2 ways"),
        ({"shots": 3}, r"class 'c0\d' has 3 examples but needs 4"),
        ({"shots": 2, "queries": 5}, r"class 'c0\d' has 3 examples but needs 7"),
        ({"held_out": [2, 4]}, "2 ways need 2 classes, but the train split has 1"),
        ({"held_out": 3}, "held_out is the numbers of validation and test classes"),
        ({"image_size": 5000}, "at most 1024"),
        ({"image_size": 0}, "image_size must be a whole number"),
        ({"channels": 4}, "channels must be 1 .* or 3"),
    ],
)
def test_bad_options_are_refused_before_decoding(options, message, make_classes, tmp_path):
    with pytest.raises(FlatshotError, match=message):
        datasets.load(make_classes(range(7)), **{"ways": 2} | options)
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("options", [{}, {"image_size": 8, "channels": 1}])
def test_an_unreadable_image_is_named(options, make_classes):
    folder = make_classes(range(6))
    (folder / "c03" / "1.png").write_text("not an image")
    with pytest.raises(FlatshotError, match=f"cannot read image {folder / 'c03' / '1.png'}"):
        datasets.load(folder, ways=2, **options)


def test_folders_without_classes_or_images_are_named(make_classes):
    folder = make_classes(range(6))
    with pytest.raises(FlatshotError, match="c00 has no class folders"):
        datasets.load(folder / "c00")
    (folder / "empty").mkdir()
    with pytest.raises(FlatshotError, match="empty has no images"):
        datasets.load(folder, ways=2)


def test_too_many_images_are_refused(make_classes, monkeypatch):
    monkeypatch.setattr(folders, "MOST_IMAGES", 17)
    with pytest.raises(FlatshotError, match="more than 17 images"):
        datasets.load(make_classes(range(6)), ways=2)
