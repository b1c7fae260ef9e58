"""Arrays, `Dataset`s and graphs that the user already has in Python."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from flatshot import datasets
from flatshot.core.errors import FlatshotError

CLASSES = np.arange(24) % 6
VECTORS = np.stack([CLASSES, np.arange(24)], axis=1).astype(float)


@pytest.mark.parametrize(
    "labels",
    [
        CLASSES,
        torch.tensor(CLASSES)[:, None],
        np.array(list("abcdef") * 4),
        [("site", number) for number in CLASSES.tolist()],
        [1, "1", 2, "2", 3, "3"] * 4,
    ],
    ids=["array", "tensor column", "strings", "tuples", "alike when printed"],
)
def test_any_hashable_labels_are_classes(labels, class_counts):
    data = datasets.from_arrays(VECTORS, labels, ways=2)
    episodes = data.train.sample(5)
    assert class_counts(data) == [2, 2, 2]
    assert (episodes.query_x.shape, episodes.query_x.dtype) == ((5, 6, 2), torch.float32)
    assert torch.equal(episodes.query_x[..., 0], episodes.support_x[..., 0].gather(1, episodes.query_y))
    assert (data.test.origin.source, data.test.origin.inputs) == ("", {"kind": "vector", "shape": [2]})


@pytest.mark.parametrize(
    ("x", "kind", "expected"),
    [
        (np.full((24, 5, 7), 51, np.uint8), "image", torch.full((1, 5, 7), 0.2)),
        (np.full((24, 5, 7, 3), 51, np.uint8), "image", torch.full((3, 5, 7), 0.2)),
        (torch.full((24, 3, 5, 7), 0.2), "image", torch.full((3, 5, 7), 0.2)),
        (torch.full((24, 3, 5, 7), -2.0), "array", torch.full((3, 5, 7), -2.0)),
        (np.full((24, 9), 4000, np.int32), "array", torch.full((9,), 4000)),
    ],
    ids=["grey bytes", "channels last", "unit floats", "standardised", "token ids"],
)
def test_only_bytes_are_rescaled(x, kind, expected):
    x.reshape(24, -1)[1:, 0] = np.arange(1, 24) if isinstance(x, np.ndarray) else torch.arange(1, 24) / 24  # No copies.
    tasks = datasets.from_arrays(x, CLASSES, ways=2).train
    torch.testing.assert_close(tasks.store[torch.tensor([0])][0], expected)
    assert (tasks.origin.inputs["kind"], tasks.origin.inputs["shape"]) == (kind, list(expected.shape))


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (VECTORS, CLASSES[1:], r"x has shape \[24, 2\] and y 23 labels"),
        (np.where(VECTORS == 9, np.nan, VECTORS), CLASSES, "example 9 has a value that is missing"),
        (VECTORS, np.where(CLASSES == 4, np.nan, CLASSES), "example 4 has the label nan"),
        (VECTORS, np.eye(6)[CLASSES], "example 0 has the label .* each needs one class"),
        ([[1, 2], [3]], [0, 1], "same shape"),
        (["some", "text"], [0, 1], "must be numbers"),
        (VECTORS, CLASSES % 5, "2 ways need 6 classes"),
    ],
)
def test_bad_arrays_are_refused(x, y, message):
    with pytest.raises(FlatshotError, match=message):
        datasets.from_arrays(x, y, ways=2)


def test_a_dataset_gives_the_episodes_of_its_arrays():
    dataset = TensorDataset(torch.tensor(VECTORS), torch.tensor(CLASSES))
    episodes = datasets.from_dataset(dataset, ways=2, shots=2).test.sample(3)
    assert torch.equal(episodes.query_x, datasets.from_arrays(VECTORS, CLASSES, ways=2, shots=2).test.sample(3).query_x)


def test_a_dataset_of_pil_images_is_prepared_like_a_folder():
    dataset = [(Image.new("RGB", (10 + n, 12), (255, 0, 0)), label) for n, label in enumerate(CLASSES)]
    tasks = datasets.from_dataset(dataset, ways=2, image_size=6).train
    assert torch.equal(tasks.sample(1).support_x[0, :1], datasets.read_images([dataset[0][0]], tasks.origin.inputs))
    assert tasks.origin.inputs["shape"] == [3, 6, 6]


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (iter([]), "must have a length"),
        ([{"image": 1, "label": 2}], r"item 0 of the data set is not an \(input, label\) pair"),
        ([(torch.zeros(2), 0), (torch.zeros(3), 1)], r"item 1 has shape \[3\] and item 0 \[2\]"),
    ],
)
def test_bad_datasets_are_refused(dataset, message):
    with pytest.raises(FlatshotError, match=message):
        datasets.from_dataset(dataset)


def graph(**changes):
    """Six classes of twelve nodes, then six nodes with no class."""
    parts = {
        "x": torch.eye(78, dtype=torch.float64),
        "edge_index": torch.tensor([[0, 1, 0, 2, 77], [1, 0, 1, 2, 3]]),
        "y": torch.cat([torch.arange(72) % 6, torch.full((6,), -1)]),
    }
    return SimpleNamespace(**parts | changes)


@pytest.mark.parametrize("changes", [{}, {"x": torch.eye(78).to_sparse()}, {"y": graph().y[:, None].float()}])
def test_a_graph_is_shared_context_and_its_labelled_nodes_are_inputs(changes, class_counts):
    data = datasets.from_graph(graph(**changes))
    episodes = data.test.sample(20)
    assert class_counts(data) == [2, 2, 2]
    assert data.test.origin.inputs == {"kind": "node", "shape": [78]}
    assert episodes.context.edges.tolist() == [[0, 1, 3, 77], [1, 0, 77, 3]]
    torch.testing.assert_close(episodes.context.features, torch.eye(78))
    assert (data.train.queries, episodes.query_x.shape, episodes.query_x.dtype) == (5, (20, 20), torch.int64)
    assert set(map(str, graph().y[episodes.query_x].unique().tolist())) == set(data.test.classes)
    assert data.test.to("meta").sample(1).context.features.is_meta


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": None}, "the graph has no x"),
        ({"x": torch.zeros(78)}, r"x must be finite numbers of shape \[nodes, features\]"),
        ({"edge_index": torch.tensor([[0], [78]])}, "node numbers from 0 to 77"),
        ({"edge_index": torch.zeros(5, 2, dtype=torch.int64)}, r"shape \[2, edges\]"),
        ({"y": torch.zeros(78, 3)}, "one whole-number label for each of the 78 nodes"),
        ({"y": torch.full((78,), -1)}, "2 ways need 6 classes"),
    ],
)
def test_bad_graphs_are_refused(changes, message):
    with pytest.raises(FlatshotError, match=message):
        datasets.from_graph(graph(**changes))
