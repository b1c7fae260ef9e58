import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import flatshot as fs
from flatshot import FlatshotError
from flatshot.core.inputs import ImageInputs
from flatshot.prediction import examples

METHODS = [name for name in fs.methods.METHODS if name not in ("g-meta", "amm-gnn")]


def learner_of(method, model=None, **options):
    model = model or fs.models.conv4(1, 8, 3, width=4)
    return fs.Learner(model.double(), method, engine=fs.Engine("plain"), **options)


def images(count):
    return torch.rand(count, 1, 8, 8, dtype=torch.float64)


@pytest.mark.parametrize("method", METHODS)
def test_a_support_set_of_the_trained_size_gives_what_evaluate_scores(method, tmp_path):
    learner, x, y, queries = learner_of(method, norm="transductive"), images(6), torch.arange(6) // 2, images(5)
    expected = learner(fs.Episodes(x[None], y[None], queries[None], y[None, :5]), norm="support")[0].softmax(1)
    predictor = learner.adapt(x, y)
    np.testing.assert_allclose(predictor.predict_proba(queries), expected, atol=1e-9)
    np.testing.assert_allclose(predictor.predict_proba(queries[2:3]), expected[2:3], atol=1e-9)
    predictor.save(tmp_path / "saved")
    np.testing.assert_allclose(fs.load_predictor(tmp_path / "saved").predict_proba(queries), expected, atol=1e-9)


@pytest.mark.parametrize(
    "method", [*METHODS, fs.method("boil", rates="per-weight")], ids=lambda each: getattr(each, "rates", each)
)
def test_any_number_of_classes_and_uneven_shots_work(method, tmp_path):
    patterns, y = torch.eye(5).double(), [0, 1, 1, 2, 3, 3, 3, 4]
    learner = learner_of(method, fs.backbones.adapter(5, 3, width=2))
    learner.adapt(patterns[y], np.array(list("edcba"))[y]).save(tmp_path / "saved")
    predictor = fs.load_predictor(tmp_path / "saved")
    assert predictor.classes == list("abcde")
    assert predictor.predict_proba(patterns).shape == (5, 5)
    assert predictor.predict(patterns).tolist() == list("edcba")


def test_fewer_and_uneven_classes_use_the_trained_head_on_even_ones():
    learner, x, queries = learner_of("maml"), images(3), images(4)
    even = fs.Episodes(x[None, [0, 0, 1, 2]], torch.tensor([[0, 0, 1, 1]]), queries[None], torch.zeros(1, 4).long())
    expected = learner(even)[0, :, :2].softmax(1)
    np.testing.assert_allclose(learner.adapt(x, list("abb")).predict_proba(queries), expected, atol=1e-9)


class Own(nn.Module):
    """Nested inputs, one norm used twice, dropout, a head with no bias, and work after the head."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.drop = nn.Embedding(9, 6), nn.BatchNorm1d(6), nn.Dropout()
        self.head = nn.Linear(6, 2, bias=False)

    def forward(self, ids, weights):
        pooled = self.norm((self.embed(ids) * weights[..., None]).sum(1))
        return self.head(self.drop(self.norm(pooled.tanh()))).log_softmax(1)


@pytest.mark.parametrize("y", [[0, 0, 1, 1], [7, 8, 9, 9]])
def test_a_users_own_module_adapts_saves_and_exports(y, tmp_path):
    x = {"ids": torch.randint(9, (4, 5)), "weights": torch.rand(4, 5)}
    predictor = fs.Learner(Own(), "maml").adapt(x, y)
    expected = predictor.predict_proba(x)
    assert expected.shape == (4, len(set(y)))
    predictor.save(tmp_path / "saved")
    with pytest.raises(FlatshotError, match="your own model"):
        fs.load_predictor(tmp_path / "saved")
    loaded = fs.load_predictor(tmp_path / "saved", model=Own())
    np.testing.assert_allclose(loaded.predict_proba(x), expected)
    names = loaded.export(tmp_path / "own.onnx")["inputs"]
    feed = {name: tensor[:1].numpy() for name, tensor in zip(names, x.values(), strict=True)}
    np.testing.assert_allclose(onnxruntime.InferenceSession("own.onnx").run(None, feed)[0], expected[:1], atol=1e-5)


def test_a_refused_export_names_the_operator(forget_parts):
    class Solving(fs.methods.Ridge):
        def scores(self, queries, support):
            return super().scores(queries, support)

    predictor = fs.Learner(fs.models.mlp(2, 2), fs.method("r2d2", head=Solving())).adapt(torch.eye(2), [0, 1])
    with pytest.raises(FlatshotError, match=r"cannot be written as ONNX: .*linalg_solve"):
        predictor.export("model.onnx")


@pytest.mark.parametrize("method", ["dgs-maml", "cavia", "matchingnet", "r2d2"])
def test_onnx_runtime_agrees(method):
    predictor = fs.Learner(fs.models.conv4(1, 8, 3, width=4), method).adapt(images(4), list("abcd"))
    assert predictor.export("model.onnx")["classes"] == list("abcd")
    session = onnxruntime.InferenceSession("model.onnx")
    for queries in (images(1).float(), images(7).float()):
        np.testing.assert_allclose(
            session.run(None, {"input": queries.numpy()})[0], predictor.predict_proba(queries), atol=1e-5
        )
    with pytest.raises(FlatshotError, match="never overwritten"):
        predictor.export("model.onnx")


def test_values_and_the_co_learner_match_the_learner():
    learner, episodes = fs.Learner(fs.models.mlp(), "cml"), fs.datasets.load("sinusoid").test.sample(1)
    for predict_with in ("head", "co-learner"):
        predictor = learner.adapt(episodes.support_x[0], episodes.support_y[0], predict_with=predict_with)
        expected = learner(episodes, predict_with=predict_with)[0]
        np.testing.assert_allclose(predictor.predict(episodes.query_x[0]), expected, atol=1e-5)
    with pytest.raises(FlatshotError, match="no probabilities"):
        predictor.predict_proba(episodes.query_x[0])


def test_a_predictor_and_its_learner_leave_each_other_alone():
    learner, x, y = learner_of("maml"), images(3), torch.arange(3)
    before = {name: tensor.clone() for name, tensor in learner.state_dict().items()}
    predictors = [learner.adapt(x, y), learner.adapt(x[:2], y[:2])]
    torch.testing.assert_close(learner.state_dict(), before)
    expected = [each.predict_proba(x) for each in predictors]
    learner.step(fs.Episodes(x[None], y[None], x[None], y[None]))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: each.predict_proba(x), predictors * 10))
    for result, wanted in zip(results, expected * 10, strict=True):
        np.testing.assert_array_equal(result, wanted)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(predictors[1])).predict_proba(x), expected[1])


def test_a_saved_predictor_holds_only_json_and_tensors(tmp_path):
    learner_of("maml").adapt(images(3), list("abc")).save(tmp_path / "saved")
    assert {path.suffix for path in (tmp_path / "saved").iterdir()} == {".json", ".jsonl", ".safetensors"}
    with pytest.raises(FlatshotError, match="load_predictor"):
        fs.load(tmp_path / "saved")
    (tmp_path / "saved/weights.safetensors").write_bytes(pickle.dumps(print))
    with pytest.raises(FlatshotError, match="altered"):
        fs.load_predictor(tmp_path / "saved")


def test_bad_examples_are_refused(monkeypatch):
    learner = learner_of("maml")
    learner.origin = fs.datasets.Origin("", {}, ImageInputs((1, 8, 8)))
    monkeypatch.setattr(examples, "MOST_SUPPORT_VALUES", 640)
    for x, y, message in [
        (images(3), list("ab"), "3 examples and 2 targets"),
        (images(2), list("aa"), "all of one class"),
        (images(2), ["a", None], "example 1 has the label None"),
        (images(2) * 255, list("ab"), "between 0 and 1"),
        (images(2) * torch.nan, list("ab"), "example 0 has a value that is missing"),
        (images(2)[..., :5], list("ab"), r"these are \[2, 1, 8, 5\]"),
        (images(11), range(11), "the limit here is 10"),
        (["a.png", "b.png"], list("ab"), "cannot read image a.png"),
        ("nowhere", None, "cannot read the folder nowhere"),
    ]:
        with pytest.raises(FlatshotError, match=message):
            learner.adapt(x, y)
