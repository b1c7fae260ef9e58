"""Tiny models of real architectures, in local folders, so that nothing is downloaded."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import transformers
from tiny_backbones import WORDS, save, save_sentence_model
from transformers.core_model_loading import WeightRenaming

import flatshot as fs
from flatshot.backbones import Backbone

ROLES = {"text": "say", "target": "intent", "ways": 2}
TEXT_OPTIONS = ("--text", "say", "--target", "intent", "--ways", 2)


def save_vision():
    save("dinov2", "vision")


def write_texts(path, lengths=(1, 5, 3)):
    rows = [(f"{word} " * length, word) for word in WORDS for length in lengths]
    pd.DataFrame(rows, columns=["say", "intent"]).to_csv(path)


@pytest.fixture
def language():
    save("bert", "language")
    write_texts("texts.csv")
    return "language"


def stored_features(path, backbone):
    return fs.datasets.load(path, backbone=backbone, **ROLES).train.store[torch.arange(21)]


def fresh_features(path, name):
    backbone = Backbone(name)
    return backbone(*backbone.tokenize(pd.read_csv(path).say.tolist()))


def test_features_are_the_models_own_and_are_computed_once(pictures, monkeypatch):
    save_vision()
    tasks = fs.datasets.load(pictures, backbone="vision", ways=2).train
    pixels = fs.datasets.read_images(tasks.names, tasks.origin.inputs) - torch.tensor([0.5, 0.4, 0.3])[:, None, None]
    expected = transformers.AutoModel.from_pretrained("vision")(pixels).pooler_output
    torch.testing.assert_close(tasks.store[torch.arange(28)], expected / expected.norm(dim=1, keepdim=True))

    seen, forward = [], Backbone.forward
    monkeypatch.setattr(Backbone, "forward", lambda self, x: seen.append(len(x)) or forward(self, x))
    fs.datasets.load(tasks.origin.source, **tasks.origin.options)
    assert sum(seen) == 1  # To learn the shape.


@pytest.mark.parametrize("blocks", [0, 1])
def test_images_train_predict_and_export(train, command, refusal, pictures, blocks):
    save_vision()
    result = train(pictures, "--ways", 2, "--backbone", "vision", "--backbone-blocks", blocks)
    assert command("evaluate", "run")["accuracy"] == result["accuracy"]
    learner = fs.load("run")
    assert any("blocks" in name for name in learner.meta_model.adapted_names(learner.method)) == bool(blocks)
    predictor, files = learner.adapt(pictures), sorted(pictures.glob("*/0.png"))
    assert predictor.classes == [file.parent.name for file in files]
    predictor.export("model.onnx")
    pixels = fs.datasets.read_images(files, learner.origin.inputs).numpy()
    (chances,) = onnxruntime.InferenceSession("model.onnx").run(None, {"images": pixels})
    np.testing.assert_allclose(chances, predictor.predict_proba(files), atol=1e-4)

    save_vision()
    assert "have changed since the run was trained" in refusal("evaluate", "run")


@pytest.mark.parametrize("name", ["mae", "siglip"])
def test_other_poolings_of_images_export(train, pictures, name):
    save(name)
    train(pictures, "--ways", 2, "--backbone", name)
    predictor, files = fs.load("run").adapt(pictures), sorted(pictures.glob("*/0.png"))
    predictor.export("model.onnx")
    pixels = fs.datasets.read_images(files, predictor.reader.spec).numpy()
    (chances,) = onnxruntime.InferenceSession("model.onnx").run(None, {"images": pixels})
    np.testing.assert_allclose(chances, predictor.predict_proba(files), atol=1e-4)


@pytest.mark.parametrize(("name", "blocks"), [("bert", 1), ("sentences", 0), ("sentences", 1), ("clip", 0)])
def test_a_texts_prediction_ignores_the_padding_and_exports(train, name, blocks):
    write_texts("texts.csv")
    if name == "sentences":
        save_sentence_model(name, "cls", dense=True, length=8, prompts={"q": "login "}, default_prompt_name="q")
    else:
        save(name)
    train("texts.csv", *TEXT_OPTIONS, "--backbone", name, "--backbone-blocks", blocks)
    predictor, texts = fs.load("run").adapt("texts.csv"), ["card", "fees " * 9, "limit login"]
    together = predictor.predict_proba(texts)
    np.testing.assert_allclose(predictor.predict_proba(texts[:1]), together[:1], atol=1e-5)

    about = predictor.export("model.onnx")["preparation"]["backbone"]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        [about["prompt"] + text for text in texts],
        padding=about["padding"],
        max_length=about["max_length"],
        truncation=True,
        return_tensors="np",
    )
    feed = {name: tokens[name] for name in ("input_ids", "attention_mask")}
    np.testing.assert_allclose(onnxruntime.InferenceSession("model.onnx").run(None, feed)[0], together, atol=1e-4)


def test_a_pooling_that_cannot_be_exported_is_refused_by_name(train):
    write_texts("texts.csv")
    save_sentence_model("sentences", include_prompt=False, prompts={"q": "login "}, default_prompt_name="q")
    train("texts.csv", *TEXT_OPTIONS, "--backbone", "sentences")
    with pytest.raises(fs.FlatshotError, match="sentences cannot be written as ONNX"):
        fs.load("run").adapt("texts.csv").export("model.onnx")


def test_each_table_gets_its_own_features_in_its_own_order(language):
    write_texts("other.csv", lengths=(2, 1, 6))
    for path in ("texts.csv", "other.csv"):
        torch.testing.assert_close(stored_features(path, language), fresh_features(path, language))


def test_features_are_computed_again_when_only_the_pooling_changes():
    write_texts("texts.csv")
    save_sentence_model("sentences")
    before = stored_features("texts.csv", "sentences")
    settings = Path("sentences/1_Pooling/config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"pooling_mode": "max"}))
    after = stored_features("texts.csv", "sentences")
    torch.testing.assert_close(after, fresh_features("texts.csv", "sentences"))
    assert (after - before).abs().max() > 0.01


@pytest.mark.parametrize("blocks", [0, 1])
def test_the_same_files_in_another_folder_are_the_same_backbone(train, command, refusal, language, monkeypatch, blocks):
    result = train("texts.csv", *TEXT_OPTIONS, "--backbone", language, "--backbone-blocks", blocks)
    learner = fs.load("run")
    shutil.move(language, "moved")
    Path("moved/README.md").write_text("A model card decides nothing.")
    data = fs.datasets.load("texts.csv", **learner.origin.options | {"backbone": "moved"})
    assert learner.evaluate(data.test, 4).accuracy == result["accuracy"]
    assert "set FLATSHOT_BACKBONE" in refusal("evaluate", "run")
    monkeypatch.setenv("FLATSHOT_BACKBONE", "moved")
    assert command("evaluate", "run")["accuracy"] == result["accuracy"]


@pytest.mark.parametrize("blocks", [0, 1])
def test_a_run_goes_on_only_with_its_own_backbones_files(command, refusal, language, blocks):
    brief = ("--episodes", 2, "--validation-episodes", 2, "--meta-batch", 1, "--path", "plain", "--out", "run")
    line = ("train", "texts.csv", *TEXT_OPTIONS, "--backbone", language, "--backbone-blocks", blocks, *brief, "--steps")
    command(*line, 1)
    assert command(*line, 2)["resumed_from"] == 1
    save("bert", language)
    for steps in (2, 3):
        assert "have changed since the run was trained" in refusal(*line, steps)


def test_a_run_is_not_scored_on_another_backbones_features(train, language):
    train("texts.csv", *TEXT_OPTIONS, "--backbone", language)
    save("bert", "another")
    with pytest.raises(fs.FlatshotError, match="are another model's"):
        fs.load("run").evaluate(fs.datasets.load("texts.csv", backbone="another", **ROLES).test)


def test_a_run_opens_after_transformers_renames_and_reorders_weights(train, command, language, monkeypatch):
    result = train("texts.csv", *TEXT_OPTIONS, "--backbone", language, "--backbone-blocks", 1, "--method", "meta-sgd")
    fs.load("run").adapt("texts.csv").save("predictor")
    before = fs.load_predictor("predictor").predict_proba(WORDS)
    load = transformers.AutoModelForTextEncoding.from_pretrained

    def load_as_a_later_release(*arguments, **options):
        model, report = load(*arguments, **options)
        for block in model.encoder.layer:
            layers = block._modules
            vars(block)["intermediate"] = layers["widening"] = layers.pop("intermediate")
            block._modules = dict(reversed(layers.items()))
        model._weight_conversions = [WeightRenaming("intermediate", "widening")]
        return model, report

    monkeypatch.setattr(transformers.AutoModelForTextEncoding, "from_pretrained", load_as_a_later_release)
    assert "encoder.layer.1.widening.dense.weight" in Backbone(language).encoder.model.state_dict()
    assert command("evaluate", "run")["accuracy"] == result["accuracy"]
    np.testing.assert_array_equal(fs.load_predictor("predictor").predict_proba(WORDS), before)
    np.testing.assert_array_equal(fs.load("run").adapt("texts.csv").predict_proba(WORDS), before)


def test_an_unsuitable_backbone_is_refused(language, pictures):
    for options, message in [
        ({"backbone": language}, "is for text inputs"),
        ({"backbone": pictures}, "cannot use the backbone"),
        ({"backbone_blocks": 1}, "needs a backbone"),
    ]:
        with pytest.raises(fs.FlatshotError, match=message):
            fs.datasets.load(pictures, ways=2, **options)
