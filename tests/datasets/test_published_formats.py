"""The readers of published files, on small files in the same formats, downloaded from loopback."""

import hashlib
import io
import os
import pickle
import tarfile
from collections import defaultdict

import numpy as np
import pytest
import torch
from scipy import sparse

from flatshot import datasets
from flatshot.core.errors import FlatshotError
from flatshot.datasets.benchmarks import graph_files, photos
from flatshot.datasets.benchmarks.pickles import as_array, as_sparse, read_pickle


def coloured(number, side):
    """An `[H, W, 3]` image whose red level is `number`, with green in its first row only."""
    image = np.zeros((side, side, 3), np.uint8)
    image[..., 0], image[0, :, 1] = number, 200
    return image


def assert_holds(tasks, name, number, side):
    images = (tasks.store[tasks.members(name)] * 255).round()
    assert torch.equal(images, torch.tensor(coloured(number, side)).permute(2, 0, 1).expand(2, -1, -1, -1).float())


@pytest.fixture
def mini_imagenet_server(server, monkeypatch):
    for part, numbers in [("train", range(64)), ("validation", range(64, 80)), ("test", range(80, 100))]:
        contents = {
            "image_data": np.stack([coloured(number, 84) for number in numbers] * 2),
            "class_dict": {f"n{number:08}": [place, place + len(numbers)] for place, number in enumerate(numbers)},
        }
        server.files[f"mini-imagenet-cache-{part}.pkl"] = pickle.dumps(contents, protocol=2)
    monkeypatch.setattr(photos, "MINI_IMAGENET_URL", server.url)
    return server


def test_mini_imagenet_pickles(mini_imagenet_server, class_counts):
    data = datasets.load("mini-imagenet", queries=1)
    assert class_counts(data) == [64, 16, 20]
    assert_holds(data.val, "n00000070", 70, 84)


def test_a_pickle_without_a_checksum_is_kept_only_if_it_reads(mini_imagenet_server, data_folder):
    files = mini_imagenet_server.files
    files["mini-imagenet-cache-train.pkl"] = files["mini-imagenet-cache-train.pkl"][:-100]
    with pytest.raises(FlatshotError, match="incomplete or not those of the published file"):
        datasets.load("mini-imagenet", queries=1)
    assert not list((data_folder / "mini-imagenet").iterdir())


def test_folders_that_are_not_the_benchmark_are_refused(make_classes):
    make_classes(range(6), under="data/fc100/train")
    make_classes(range(6, 8), under="data/fc100/test")
    with pytest.raises(FlatshotError, match="has 6/0/2 train/val/test classes, but the benchmark has 60/20/20"):
        datasets.load("fc100")


def test_both_cifar_splits_come_from_one_archive(server, monkeypatch, class_counts):
    classes = sorted(" ".join(photos._CIFAR_FS_CLASSES.values()).split()) + [f"other_{n}" for n in range(64)]
    superclasses = " ".join(photos._FC100_SUPERCLASSES.values()).split() + [f"group_{n}" for n in range(12)]
    batch = {
        "data": np.stack([coloured(number, 32).transpose(2, 0, 1).ravel() for number in range(100)]),
        "fine_labels": list(range(100)),
        "coarse_labels": [number % 20 for number in range(100)],
    }
    meta = {"fine_label_names": classes, "coarse_label_names": superclasses}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, contents in [("train", batch), ("test", batch), ("meta", meta)]:
            member, pickled = tarfile.TarInfo(f"cifar-100-python/{name}"), pickle.dumps(contents, protocol=2)
            member.size = len(pickled)
            archive.addfile(member, io.BytesIO(pickled))
    server.files["cifar-100-python.tar.gz"] = buffer.getvalue()
    monkeypatch.setattr(photos, "CIFAR_URL", server.url)
    monkeypatch.setitem(photos.CIFAR_CHECKSUMS, "cifar-100-python.tar.gz", hashlib.md5(buffer.getvalue()).hexdigest())

    cifar_fs, fc100 = datasets.load("cifar-fs", queries=1), datasets.load("fc100", queries=1)
    assert (class_counts(cifar_fs), class_counts(fc100)) == ([64, 16, 20], [60, 20, 20])
    assert set(fc100.val.classes) == {name for number, name in enumerate(classes) if number % 20 < 4}
    assert_holds(cifar_fs.test, "fox", classes.index("fox"), 32)
    assert server.asked == ["cifar-100-python.tar.gz"]


def ring_npz(classes, nodes_per_class=15):
    """A directed ring, with the object arrays that the published files also hold."""
    nodes = classes * nodes_per_class
    matrices = {
        "adj": sparse.csr_array(np.roll(np.eye(nodes), 1, axis=1)),
        "attr": sparse.csr_array(3 * np.eye(classes)[np.arange(nodes) % classes]),
    }
    parts = ("data", "indices", "indptr", "shape")
    arrays = {f"{name}_{part}": getattr(matrix, part) for name, matrix in matrices.items() for part in parts}
    buffer = io.BytesIO()
    np.savez(buffer, labels=np.arange(nodes) % classes, idx_to_class=np.array({0: "Theory"}), **arrays)
    return buffer.getvalue()


def test_corafull(server, monkeypatch, class_counts):
    server.files["cora.npz"] = ring_npz(70)
    monkeypatch.setattr(graph_files, "GRAPH2GAUSS_URL", server.url)
    data = datasets.load("corafull", shots=5)
    episodes = data.test.sample(1)
    assert class_counts(data) == [40, 15, 15]
    assert (episodes.support_x.shape, episodes.query_x.shape) == ((1, 25), (1, 50))
    assert episodes.context.edges.shape == (2, 2 * 1050)
    assert torch.equal(episodes.context.features, torch.eye(70).repeat(15, 1))


def test_another_graph_under_the_same_name_is_refused(data_folder):
    (data_folder / "corafull").mkdir(parents=True)
    (data_folder / "corafull" / "cora.npz").write_bytes(ring_npz(7))
    with pytest.raises(FlatshotError, match="has 7 classes, but the published one has 70"):
        datasets.load("corafull")


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("omniglot", ["omniglot/images_background.zip", "omniglot/images_evaluation.zip"]),
        ("cifar-fs", ["cifar100/cifar-100-python.tar.gz"]),
        ("coauthor-cs", ["gnn-benchmark/ms_academic_cs.npz"]),
    ],
)
def test_a_damaged_file_in_the_data_folder_is_named(name, files, data_folder):
    for file in files:
        (data_folder / file).parent.mkdir(parents=True, exist_ok=True)
        (data_folder / file).write_bytes(b"PK\x03\x04 and no more")
    with pytest.raises(FlatshotError, match=f"{files[0]} is not the published file"):
        datasets.load(name)


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_pickled_arrays_matrices_and_lists_are_read(protocol):
    array = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    pickled = pickle.dumps([array, sparse.csr_matrix(np.eye(3)), defaultdict(list, {0: [1]})], protocol)
    dense, matrix, lists = read_pickle(io.BytesIO(pickled))
    assert np.array_equal(as_array(dense), array)
    assert np.array_equal(as_sparse(matrix).toarray(), np.eye(3))
    assert lists == {0: [1]}


def test_a_pickle_that_would_run_code_is_refused(data_folder, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (data_folder / "mini-imagenet").mkdir(parents=True)
    for part in ("train", "validation", "test"):
        (data_folder / "mini-imagenet" / f"mini-imagenet-cache-{part}.pkl").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(FlatshotError, match=r"it would run \w+\.mkdir, which is refused"):
        datasets.load("mini-imagenet")
    assert not (tmp_path / "ran").exists()
