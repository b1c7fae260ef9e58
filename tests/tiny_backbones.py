"""Tiny, randomly initialised models of real architectures, saved to folders so that no test downloads one."""

import json
from pathlib import Path

import torch
import transformers as hf

WORDS = ["refund", "balance", "transfer", "card", "login", "limit", "fees"]
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
MEAN = [0.5, 0.4, 0.3]
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
PATCHES = SIZES | {"image_size": 16, "patch_size": 8}
TEXT = SIZES | {"vocab_size": len(TOKENS), "max_position_embeddings": 32, "pad_token_id": 0}
TOWERS = {"text_config": TEXT | {"bos_token_id": 2, "eos_token_id": 3}, "vision_config": PATCHES}
STAGES = {"hidden_sizes": [4, 8], "depths": [1, 1]}

MODELS = {
    "dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(**PATCHES, mlp_ratio=1)),
    "vit": lambda: hf.ViTModel(hf.ViTConfig(**PATCHES)),
    "vit-classifier": lambda: hf.ViTForImageClassification(hf.ViTConfig(**PATCHES)),
    "deit": lambda: hf.DeiTModel(hf.DeiTConfig(**PATCHES)),
    "deit-classifier": lambda: hf.DeiTForImageClassification(hf.DeiTConfig(**PATCHES)),
    "beit": lambda: hf.BeitForImageClassification(hf.BeitConfig(**PATCHES, use_relative_position_bias=True)),
    "ijepa": lambda: hf.IJepaForImageClassification(hf.IJepaConfig(**PATCHES)),
    "mae": lambda: hf.ViTMAEModel(hf.ViTMAEConfig(**PATCHES)),
    "swin": lambda: hf.SwinModel(
        hf.SwinConfig(image_size=16, patch_size=2, embed_dim=4, depths=[1, 1], num_heads=[1, 2], window_size=2)
    ),
    "resnet": lambda: hf.ResNetModel(hf.ResNetConfig(**STAGES, embedding_size=4, layer_type="basic")),
    "convnext": lambda: hf.ConvNextModel(hf.ConvNextConfig(**STAGES, num_stages=2)),
    "siglip-vision": lambda: hf.SiglipVisionModel(hf.SiglipVisionConfig(**PATCHES)),
    "siglip": lambda: hf.SiglipModel(hf.SiglipConfig(**TOWERS)),
    "clip": lambda: hf.CLIPModel(hf.CLIPConfig(**TOWERS, projection_dim=6)),
    "bert": lambda: hf.BertModel(hf.BertConfig(**TEXT)),
    "bert-masked": lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=len(TOKENS), n_embd=8, n_layer=2, n_head=2)),
    "t5": lambda: hf.T5Model(hf.T5Config(vocab_size=len(TOKENS), d_model=8, d_kv=4, d_ff=8, num_layers=2, num_heads=2)),
    "fnet": lambda: hf.FNetModel(hf.FNetConfig(**TEXT)),
}


def save(name, folder=None):
    """Returns the model. No weight keeps its first value, since norms and biases would hide a wrong layer."""
    folder, model = Path(folder or name), MODELS[name]().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    if model.main_input_name == "pixel_values" or name in ("clip", "siglip"):
        processor = {
            "image_processor_type": "ViTImageProcessor",
            "size": 16,
            "image_mean": MEAN,
            "image_std": [1.0] * 3,
        }
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    if model.main_input_name == "input_ids":
        options = {
            "gpt2": {"pad_token": None, "eos_token": "[SEP]", "padding_side": "left"},
            "siglip": {"model_input_names": ["input_ids"]},
        }
        vocabulary = {token: place for place, token in enumerate(TOKENS)}
        hf.BertTokenizer(vocabulary, model_max_length=32, **options.get(name, {})).save_pretrained(folder)
    return model


def save_sentence_model(folder, pooling="mean", *, dense=False, length=32, include_prompt=True, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    save("bert", folder)
    steps = [
        modules.Transformer(str(folder), max_seq_length=length),
        modules.Pooling(8, pooling, include_prompt=include_prompt),
        *([modules.Dense(8, 5)] if dense else []),
        modules.Normalize(),
    ]
    model = SentenceTransformer(modules=steps, device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return model
