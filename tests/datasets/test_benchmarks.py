"""The benchmarks on their real files, where `FLATSHOT_DATA` has them, and `digits`, which needs none."""

import io
import subprocess
import sys
import zipfile

import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits

from flatshot import datasets
from flatshot.datasets.benchmarks.downloads import data_folder
from flatshot.datasets.benchmarks.graph_files import planetoid


@pytest.mark.parametrize(
    ("name", "subfolder", "counts", "shape"),
    [
        ("digits", None, [64, 16, 20], [1, 8, 16]),
        ("omniglot", "omniglot", [4 * 1028, 172, 423], [1, 28, 28]),
        ("double-mnist", "mnist", [64, 16, 20], [1, 64, 64]),
        ("triple-mnist", "mnist", [640, 160, 200], [1, 84, 84]),
        ("mini-imagenet", "mini-imagenet", [64, 16, 20], [3, 84, 84]),
        ("cifar-fs", "cifar-fs", [64, 16, 20], [3, 32, 32]),
        ("fc100", "fc100", [60, 20, 20], [3, 32, 32]),
    ],
)
def test_image_benchmarks(name, subfolder, counts, shape, real_data, class_counts):
    if subfolder:
        real_data(subfolder)
    data = datasets.load(name)
    episodes = data.test.sample(2)
    assert class_counts(data) == counts
    assert data.test.origin.inputs == {"kind": "image", "shape": shape, "inverted": name == "omniglot"}
    assert [episodes.support_x.shape, episodes.query_x.shape] == [(2, 5, *shape), (2, 75, *shape)]
    assert (episodes.query_x.dtype, episodes.query_x.min(), episodes.query_x.max()) == (torch.float32, 0, 1)


@pytest.mark.parametrize(
    ("name", "subfolder", "counts", "shape", "links"),
    [
        ("citeseer", "planetoid", [2, 2, 2], (3327, 3703), 4552),
        ("cora", "planetoid", [3, 2, 2], (2708, 1433), 5278),
        ("amazon-computers", "gnn-benchmark", [4, 3, 3], (13752, 767), 245_861),
        ("coauthor-cs", "gnn-benchmark", [5, 5, 5], (18333, 6805), 81_894),
    ],
)
def test_graph_benchmarks(name, subfolder, counts, shape, links, real_data, class_counts):
    real_data(subfolder)
    data = datasets.load(name)
    train, test = data.train.sample(3), data.test.sample(3)
    assert class_counts(data) == counts
    assert (train.context.features.shape, train.context.edges.shape) == (shape, (2, 2 * links))
    assert (train.support_x.shape, train.query_x.shape, test.query_x.shape) == ((3, 2), (3, 10), (3, 20))


@pytest.mark.parametrize(("name", "published"), [("cora", 0.81), ("citeseer", 0.74)])
def test_planetoid_labels_sit_on_the_right_nodes(name, published, real_data):
    real_data("planetoid")
    graph = planetoid(name)
    start, end = graph.y[graph.edge_index]
    # The share of links within a class, which falls towards chance if the index file is misread.
    assert (start == end).float().mean() == pytest.approx(published, abs=0.01)


def test_the_seed_draws_a_graphs_classes(real_data):
    real_data("planetoid")
    draws = [datasets.load("cora", split_seed=seed).test.classes for seed in (0, 0, 1, 2, 3)]
    assert draws[0] == draws[1]
    assert len(set(draws)) > 2


def examples_of(tasks, name):
    return tasks.store[tasks.members(name)]


def test_omniglot_turns_training_characters_only_and_cuts_gurmukhi(real_data):
    real_data("omniglot")
    data = datasets.load("omniglot")
    upright = examples_of(data.train, "Greek/character01")
    assert torch.equal(examples_of(data.train, "Greek/character01 turned 270"), upright.rot90(3, (2, 3)))
    assert not any("turned" in name for name in (*data.val.classes, *data.test.classes))
    assert [sum("Gurmukhi" in name for name in tasks.classes) for tasks in (data.train, data.test)] == [4 * 41, 4]


def test_a_new_omniglot_file_is_prepared_as_in_training(real_data):
    real_data("omniglot")
    train = datasets.load("omniglot").train
    with zipfile.ZipFile(data_folder() / "omniglot" / "images_background.zip") as archive:
        first = min(name for name in archive.namelist() if "/Greek/character01/0" in name)
        image = datasets.read_images([Image.open(io.BytesIO(archive.read(first)))], train.origin.inputs)[0]
    assert torch.equal(image, examples_of(train, "Greek/character01")[0])
    assert image.median() == 0


def test_a_digits_class_spells_its_name_in_handwriting_of_its_own_split():
    bundled = load_digits()
    digit_of = {
        image.astype("uint8").tobytes(): digit for image, digit in zip(bundled.images, bundled.target, strict=True)
    }
    data, seen = datasets.load("digits"), []
    for tasks in (data.train, data.val, data.test):
        seen.append(set())
        for name in tasks.classes:
            for half, digit in zip((examples_of(tasks, name) * 16).round().byte().chunk(2, -1), name, strict=True):
                glyphs = {glyph.tobytes() for glyph in half.numpy()}
                assert len(glyphs) == len(half)
                assert {digit_of[glyph] for glyph in glyphs} == {int(digit)}
                seen[-1] |= glyphs
    assert len(set().union(*seen)) == sum(map(len, seen))


def test_double_mnist_puts_each_whole_digit_somewhere_in_its_column(real_data):
    real_data("mnist")
    tasks = datasets.load("double-mnist").val
    numbers = tasks.members(tasks.classes[0])
    images = tasks.store.compose(numbers)
    ink = torch.stack([column.sum((1, 2, 3)) for column in images.chunk(2, -1)], 1)
    first_rows = images[:, 0].any(2).byte().argmax(1)
    assert len(numbers) == 1000
    assert torch.equal(ink, tasks.store.glyphs[tasks.store.spellings[numbers]].sum((2, 3)))
    assert len(first_rows.unique()) > 30
    assert torch.equal(images[7:8], tasks.store.compose(numbers[7:8]))
    assert tasks.to("meta").sample(2).query_x.shape == (2, 75, 1, 64, 64)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_triple_mnist_leaves_most_of_two_gibibytes_for_training(real_data):
    real_data("mnist")
    program = """
from flatshot import datasets
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
before = peak()
datasets.load("triple-mnist", ways=20).train.sample(4)
print(peak() - before)
"""
    kibibytes = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    assert int(kibibytes) < 400 * 1024
