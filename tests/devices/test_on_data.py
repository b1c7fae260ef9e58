"""Every kind of data trains, is evaluated and predicts as on the CPU."""

import csv
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from under_test import also_without_float64, waits_by_step

import flatshot as fs
from flatshot.datasets.graphs import LabelledGraph
from flatshot.training.pretraining import pretrain

SIZE = {"ways": 2, "shots": 2, "queries": 2}
ONE_STEP = {"inner_steps": 1, "inner_lr": 0.05}
# Data is float32, and a GPU rounds its sines and its resampling otherwise.
TOLERANCE = 1e-4
HOST = torch.device("cpu")


class Case(NamedTuple):
    data: fs.datasets.Splits
    model: torch.nn.Module
    method: str
    examples: tuple[Any, ...] = ()
    """For `adapt`. The first is also what is predicted."""


def small_mlp(data, outputs):
    return fs.models.mlp(data.train.sample(1).query_x.shape[-1], outputs, width=4, depth=1)


def small_convolution():
    layers = torch.nn.Conv2d(1, 2, 3), torch.nn.BatchNorm2d(2), torch.nn.ReLU(), torch.nn.MaxPool2d(3)
    return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(8, 2))


def write_table(name, header, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return name


def images(device):
    pixels = torch.randint(256, (48, 1, 8, 8), dtype=torch.uint8)
    data = fs.datasets.from_arrays(pixels, torch.arange(48) % 8, **SIZE)
    train = fs.datasets.Augmented(data.train, ["warp", "mirror", "colour"])
    return Case(fs.datasets.Splits(train, data.val, data.test), small_convolution(), "maml", (pixels[:4], list("abab")))


def arrays(device):
    x = torch.randn(48, 3)
    data = fs.datasets.from_arrays(x, torch.arange(48) % 8, **SIZE)
    return Case(data, small_mlp(data, 2), "proto-maml", (x[:6], list("abcabc")))


def sinusoid(device):
    data = fs.datasets.load("sinusoid")
    return Case(data, small_mlp(data, 1), "maml", (torch.randn(4, 1), [0.5, 1.0, -1.0, 2.0]))


def table(device):
    rows = [(1e9 + row * 7 % 11, "xyz"[row % 3], f"part {row % 8}") for row in range(48)]
    header = "serial", "finish", "part"
    data = fs.datasets.load(write_table("parts.csv", header, rows), target="part", **SIZE)
    return Case(data, small_mlp(data, 2), "protonet", (write_table("few.csv", header, rows[:10]),))


def grouped_table(device):
    """Its levels are beyond what float32 can tell apart, and its groups are of uneven size."""
    rows = [(f"p{row % 7}", row, row * 5 % 13, 1e9 + row * 3 % 7 / 2) for row in range(45)]
    header = "patient", "day", "dose", "level"
    roles = {"target": "level", "group": "patient", "time": "day"}
    data = fs.datasets.load(write_table("visits.csv", header, rows), **roles, shots=3, queries=3)
    model = fs.configure(data, width=4).learner.model.cpu()
    return Case(data, model, "meta-sgd", (write_table("one.csv", header, rows[::7]),))


def graph(device):
    nodes = LabelledGraph(torch.rand(48, 5), torch.randint(48, (2, 60)), torch.arange(48) % 6)
    return Case(fs.datasets.from_graph(nodes, shots=2, queries=2), fs.models.gcn(5, 2, width=4), "maml")


def backbone_features(device):
    pytest.importorskip("transformers")
    from tiny_backbones import WORDS, save

    if not Path("language").exists():
        save("bert", "language")
    rows = [(f"{word} " * length, word) for word in WORDS for length in range(1, 5)]
    texts = write_table("texts.csv", ("say", "intent"), rows)
    data = fs.datasets.load(texts, backbone="language", text="say", target="intent", device=device.place, **SIZE)
    return Case(data, small_mlp(data, 2), "protonet", (write_table("few.csv", ("say", "intent"), rows[:8]),))


PREDICTED = [images, arrays, sinusoid, table, grouped_table, backbone_features]


def twins_for(case, device, path):
    settings = {} if case.method == "protonet" else ONE_STEP
    return device.twins(case.model, fs.method(case.method, **settings), path=path)


def answers_of(predictor, inputs):
    answers = predictor.predict(inputs) if predictor.classes is None else predictor.predict_proba(inputs)
    return torch.from_numpy(answers - answers.min())


@also_without_float64
@pytest.mark.parametrize("kind", [*PREDICTED, graph])
def test_training_and_evaluation(device, kind):
    case = kind(device)
    there, here = twins_for(case, device, device.path)
    waited = waits_by_step(there, case.data.train, 5, meta_batch=2)
    here.fit(case.data.train, 5, meta_batch=2)
    device.assert_close(there.state_dict(), here.state_dict(), TOLERANCE)
    if device.path == "tuned" and kind is not graph:
        assert waited[2:4] == [[], []]
    there.engine = fs.Engine("plain")
    for metric in (None, "loss"):
        scores = (learner.evaluate(case.data.test, 2, metric=metric).scores for learner in (there, here))
        device.assert_close(*scores, TOLERANCE)


@also_without_float64
@pytest.mark.parametrize("name", ["g-meta", "amm-gnn"])
def test_a_method_for_graphs(device, name):
    case = graph(device)
    there, here = device.twins(case.model, fs.method(name, inner_steps=1), path="plain")
    device.assert_close(*(each.fit(case.data.train, 2, meta_batch=2).state_dict() for each in (there, here)), TOLERANCE)


@also_without_float64
@pytest.mark.parametrize("kind", PREDICTED)
def test_a_predictor(device, kind):
    case = kind(device)
    learners = [learner.fit(case.data.train, 0) for learner in twins_for(case, device, "plain")]
    there, here = (learner.adapt(*case.examples) for learner in learners)
    expected = answers_of(here, case.examples[0])
    device.assert_close(answers_of(there, case.examples[0]), expected, TOLERANCE)
    there.save("predictor")
    model = None if learners[0].describe()["model"] else case.model
    for place in ("cpu", device.place):
        loaded = fs.load_predictor("predictor", model=model, device=place)
        device.assert_close(answers_of(loaded, case.examples[0]), expected, TOLERANCE)


@also_without_float64
def test_an_export_leaves_the_predictor_where_it_was(device):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    case, device = grouped_table(device), type(device)(device.place, torch.float32)
    predictor = twins_for(case, device, "plain")[0].fit(case.data.train, 0).adapt(*case.examples)
    (name,) = predictor.export("model.onnx")["inputs"]
    (rows,) = predictor.reader.read(predictor.reader.gather(case.examples[0]))
    (exported,) = runtime.InferenceSession("model.onnx").run(None, {name: rows.numpy()})
    np.testing.assert_allclose(exported, predictor.predict(case.examples[0]), rtol=0, atol=1e-3)
    assert predictor.adapted.device == device.place


@also_without_float64
def test_pretraining(device):
    case = images(device)
    learners = twins_for(case, device, "plain")
    for learner in learners:
        pretrain(learner, case.data.val, 2, augment=["warp"])
    episodes = case.data.test.sample(2)
    device.assert_close(*(learner(episodes) for learner in learners), 1e-3)


@also_without_float64
def test_the_commands(device, run):
    grouped_table(device)
    options = "visits.csv --target level --group patient --shots 3 --queries 3 --width 4 --path plain --steps 2"
    options += " --meta-batch 2 --episodes 4 --validation-episodes 2 --inner-steps 1"
    there, here = (run(f"train {options} --device {place} --out {place.type}") for place in (device.place, HOST))
    assert there["mse"] == pytest.approx(here["mse"], rel=1e-3)
    assert run(f"evaluate cpu --episodes 4 --device {device.place}")["mse"] == pytest.approx(here["mse"], rel=1e-3)
    assert json.loads(Path(device.place.type, "run.json").read_text())["result"]["device"] == str(device.place)
