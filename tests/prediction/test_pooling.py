"""A backbone's features against the answer of the library that defines the model."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from tiny_backbones import MEAN, save, save_sentence_model

import flatshot as fs
from flatshot.backbones import Backbone, last_blocks

TEXTS = ["card", "fees limit refund " * 3, "limit login"]
PROMPTED = {"prompts": {"query": "balance transfer "}, "default_prompt_name": "query"}


@pytest.fixture
def images():
    return torch.rand(3, 3, 16, 16)


def normalised(images):
    return images - torch.tensor(MEAN)[:, None, None]


def assert_same_direction(found, expected):
    torch.testing.assert_close(found, F.normalize(expected.flatten(1), dim=1), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"image_processor_type": "ViTImageProcessor", "image_mean": MEAN, "do_normalize": False}, lambda x: x),
        ({"image_processor_type": "ViTImageProcessor"}, lambda x: 2 * x - 1),
        ({"image_processor_type": "MobileViTImageProcessor", "crop_size": 16}, lambda x: x.flip(1)),
    ],
)
def test_pixels_are_prepared_as_the_backbones_own_processor_does(settings, expected, images):
    model = save("resnet")
    Path("resnet/preprocessor_config.json").write_text(json.dumps(settings | {"size": 16}))
    assert_same_direction(Backbone("resnet")(images), model(expected(images)).pooler_output)


def pooler(model, pixels):
    return model(pixels).pooler_output


def classifiers_input(model, pixels):
    model.classifier = torch.nn.Identity()
    return model(pixels).logits


def unmasked_class_token(model, pixels):
    model.config.mask_ratio = 0.0
    return model(pixels).last_hidden_state[:, 0]


def image_features(model, pixels):
    return model.get_image_features(pixel_values=pixels).pooler_output


IMAGE_ANSWERS = {
    **dict.fromkeys(("dinov2", "vit", "deit", "swin", "resnet", "convnext", "siglip-vision"), pooler),
    **dict.fromkeys(("vit-classifier", "deit-classifier", "beit", "ijepa"), classifiers_input),
    **dict.fromkeys(("clip", "siglip"), image_features),
    "mae": unmasked_class_token,
}


@pytest.mark.parametrize("name", IMAGE_ANSWERS)
def test_an_image_model_is_pooled_its_own_way(name, images):
    expected = IMAGE_ANSWERS[name](save(name), normalised(images))
    backbone = Backbone(name, kind="image")
    assert_same_direction(backbone(images), expected)
    assert torch.equal(backbone(images), backbone(images))


@pytest.mark.parametrize("name", ["dinov2", "vit", "vit-classifier", "deit", "ijepa", "mae", "clip", "siglip"])
def test_the_last_blocks_end_in_the_same_pooling(name, images):
    expected = IMAGE_ANSWERS[name](save(name), normalised(images))
    tail = last_blocks(name, 1, 2, kind="image").tail
    assert_same_direction(F.normalize(tail(Backbone(name, 1, kind="image")(images))), expected)
    assert all(parameter.isfinite().all() for parameter in tail.parameters())


def mean_token(model, tokens):
    return model(input_ids=tokens.input_ids).last_hidden_state.mean(1)


TEXT_ANSWERS = {
    **dict.fromkeys(("bert", "bert-masked", "gpt2"), lambda model, tokens: mean_token(model.base_model, tokens)),
    "t5": lambda model, tokens: mean_token(model.encoder, tokens),
    **dict.fromkeys(
        ("clip", "siglip"), lambda model, tokens: model.get_text_features(input_ids=tokens.input_ids).pooler_output
    ),
}


@pytest.mark.parametrize("name", TEXT_ANSWERS)
def test_a_text_in_a_batch_gets_the_models_answer_for_it_alone(name):
    model, tokenizer = save(name), transformers.AutoTokenizer.from_pretrained(name)
    padding = "max_length" if name == "siglip" else False
    alone = [TEXT_ANSWERS[name](model, tokenizer(text, padding=padding, return_tensors="pt")) for text in TEXTS]
    backbone = Backbone(name, kind="text")
    assert_same_direction(backbone(*backbone.tokenize(TEXTS)), torch.cat(alone))


@pytest.mark.parametrize("blocks", [0, 1])
@pytest.mark.parametrize(
    "options",
    [{}, {"pooling": "cls", "dense": True}, {"pooling": "max", "length": 6}, {"pooling": "lasttoken", **PROMPTED}],
    ids=["mean", "cls and dense", "max and short", "last and prompted"],
)
def test_a_sentence_transformer_gives_what_it_encodes(options, blocks):
    expected = save_sentence_model("sentences", **options).encode(TEXTS, convert_to_tensor=True)
    backbone = Backbone("sentences", blocks)
    features = backbone(*backbone.tokenize(TEXTS))
    assert_same_direction(backbone.tail()(features) if blocks else features, expected)


def test_a_prompt_that_the_model_leaves_out_of_its_pooling_is_left_out():
    expected = save_sentence_model("sentences", include_prompt=False, **PROMPTED).encode(TEXTS, convert_to_tensor=True)
    backbone = Backbone("sentences")
    assert_same_direction(backbone(*backbone.tokenize(TEXTS)), expected)
    with pytest.raises(fs.FlatshotError, match="set backbone_blocks to 0"):
        Backbone("sentences", 1)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("fnet", {}, "depend on the padding"),
        ("clip", {}, "reads both images and text"),
        ("clip", {"kind": "text", "blocks": 1}, "set backbone_blocks to 0"),
        ("gpt2", {"blocks": 1}, "set backbone_blocks to 0"),
        ("resnet", {"blocks": 1}, "has 0 transformer blocks"),
        ("bert", {"blocks": 3}, "has 2 transformer blocks"),
    ],
)
def test_what_cannot_be_right_is_refused_by_name(name, options, message):
    save(name)
    with pytest.raises(fs.FlatshotError, match=f"{name}.*{message}"):
        Backbone(name, **options)


def test_a_model_that_is_random_even_when_it_is_not_training_is_refused(monkeypatch):
    save("vit")
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda self, x: F.dropout(x, 0.5))
    with pytest.raises(fs.FlatshotError, match="features are random"):
        Backbone("vit")


@pytest.mark.parametrize(
    ("make", "lost"),
    [(lambda folder: save("clip", folder), "projection"), (save_sentence_model, "layer.1.output.dense")],
    ids=["two towers", "sentences"],
)
def test_files_that_lack_a_weight_that_is_used_are_refused(make, lost):
    make("model")
    weights = safetensors.torch.load(Path("model/model.safetensors").read_bytes())
    safetensors.torch.save_file(
        {key: each for key, each in weights.items() if lost not in key}, "model/model.safetensors"
    )
    with pytest.raises(fs.FlatshotError, match="lack weights"):
        Backbone("model", kind="text")


def test_a_sentence_transformers_own_code_is_never_run():
    save("bert")
    Path("bert/modules.json").write_text(json.dumps([{"idx": 0, "name": "0", "path": "", "type": "own.Module"}]))
    with pytest.raises(fs.FlatshotError, match=r"own\.Module is code of its own"):
        Backbone("bert")
