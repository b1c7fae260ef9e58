"""Runs a pretrained model through the library that defines it: transformers or sentence-transformers."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from flatshot.backbones.pooling import ClassToken, Mean, Pooler, SentenceModules
from flatshot.core.errors import FlatshotError
from flatshot.core.extras import need
from flatshot.core.inputs import Modality, Pooling, Tokenizing

MOST_TOKENS = 256
"""Of a text, unless a sentence-transformers model names its own limit."""
_SAFELY = {"trust_remote_code": False}
_KIND_BY_INPUT: dict[str, Modality] = {"pixel_values": "image", "input_ids": "text"}
# These pool a text at its last place, so they were trained on texts that are all padded to the full length.
_PADDED_IN_FULL = ("siglip_text_model", "siglip2_text_model")


class Encoder(nn.Module):
    """Gives a vector for each input: normalised pixels, or token ids and their mask."""

    libraries: tuple[str, ...] = ("transformers",)
    model: Any
    kind: Modality
    pooling: Pooling
    tokenizing: Tokenizing
    """Only if it reads text."""

    @property
    def network(self) -> Any:
        """The transformers model."""
        return self.model

    @property
    def tower(self) -> Any:
        """The part of `network` that reads this kind of input."""
        return getattr(self.network, "text_model" if self.kind == "text" else "vision_model", self.network)

    def run(self, x: Tensor, mask: Tensor | None = None, **options: Any) -> Any:
        """The outputs of `network`."""
        if self.kind == "text":
            run = getattr(self.network, "get_text_features", self.network)
            return run(input_ids=x, attention_mask=mask, **options)
        if self.shuffles_patches:
            options["noise"] = x.new_ones(x.shape[0], self.network.embeddings.patch_embeddings.num_patches).cumsum(1)
        return getattr(self.network, "get_image_features", self.network)(pixel_values=x, **options)

    @property
    def shuffles_patches(self) -> bool:
        """A masked autoencoder sorts them by `noise`, which is random unless it is given."""
        return bool(self.network.config.model_type == "vit_mae")

    def tokenize(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def pooling_layers(self) -> nn.Module:
        """The pooling alone, for a tail. Which layers those are is a guess, so the tail must be checked."""
        raise NotImplementedError


class TransformersEncoder(Encoder):
    def __init__(self, folder: Path, kind: Modality | None) -> None:
        super().__init__()
        transformers = need("transformers")
        config = transformers.AutoConfig.from_pretrained(folder, **_SAFELY)
        # For T5 and its kin this is the encoder without the decoder.
        has_encoder = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        loader = transformers.AutoModelForTextEncoding if has_encoder else transformers.AutoModel
        self.model, report = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **_SAFELY)
        _spoil(self.model, report["missing_keys"])
        self.kind = _choose_kind(self.model, kind)
        if self.shuffles_patches:
            self.model.config.mask_ratio = 0.0
        if self.kind == "text":
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_SAFELY)
            _pad_on_the_right(self.tokenizer)
            config = self.tower.config
            places = getattr(config, "max_position_embeddings", 0)  # XLNet's is −1, for no limit.
            self.tokenizing = Tokenizing(
                prompt="",
                max_length=min(MOST_TOKENS, self.tokenizer.model_max_length, places if places > 0 else MOST_TOKENS),
                padding="max_length" if config.model_type in _PADDED_IN_FULL else "longest",
            )

    def own_pooling(self, x: Tensor, mask: Tensor | None = None) -> Pooling:
        outputs = self.run(x, mask)
        pooled = getattr(outputs, "pooler_output", None)
        if pooled is not None and _has_two_towers(self.model):
            return "pooler"
        # BERT's pooler serves next-sentence prediction. It loses most of a text's meaning, which the mean keeps.
        is_berts = self.kind == "text" and hasattr(self.model, "pooler")
        if pooled is not None and pooled.isfinite().all() and not is_berts:
            return "pooler"
        return "class-token" if outputs.last_hidden_state.ndim == 3 and self.has_class_token else "mean"

    @property
    def has_class_token(self) -> bool:
        names = (name for name, _ in self.tower.named_parameters())
        return self.kind == "image" and any(name.endswith(("cls_token", "class_embedding")) for name in names)

    def tokenize(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        length, padding = self.tokenizing.max_length, self.tokenizing.padding
        options = {"return_attention_mask": True} if padding == "longest" else {}
        tokens = self.tokenizer(
            list(texts), truncation=True, max_length=length, padding=padding, return_tensors="pt", **options
        )
        return _ids_and_mask(tokens)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        outputs = self.run(x, mask)
        if self.pooling == "pooler":
            return torch.flatten(outputs.pooler_output, 1)
        vectors: Tensor = self.pooling_layers()(outputs.last_hidden_state, mask)
        return vectors

    def pooling_layers(self) -> nn.Module:
        if self.pooling != "pooler":
            return Mean() if self.pooling == "mean" else ClassToken()
        pooler = getattr(self.tower, "pooler", None) or getattr(self.tower, "head", None) or ClassToken()
        projection = getattr(self.model, "text_projection" if self.kind == "text" else "visual_projection", None)
        return Pooler(pooler, projection or nn.Identity())


class SentenceEncoder(Encoder):
    """As `SentenceTransformer.encode`: the default prompt, the model's own length, and every module in turn."""

    libraries = ("transformers", "sentence-transformers")

    def __init__(self, folder: Path, first_module: str, kind: Modality | None) -> None:
        super().__init__()
        self.model = need("sentence_transformers").SentenceTransformer(
            str(folder), device="cpu", local_files_only=True, model_kwargs={"dtype": torch.float32}, **_SAFELY
        )
        if not hasattr(self.model[0], "auto_model"):
            raise FlatshotError(f"its first module is {type(self.model[0]).__name__}, and only a Transformer is read")
        _, report = type(self.network).from_pretrained(
            folder / first_module, config=self.network.config, output_loading_info=True
        )
        _spoil(self.network, report["missing_keys"])
        self.kind, self.pooling = _choose_kind(self.network, kind), "sentence-transformers"
        self._shared: dict[str, Any] = {"modality": self.kind}
        if self.kind == "text":
            _pad_on_the_right(self.model.tokenizer)
            prompt = self.model.prompts.get(self.model.default_prompt_name) or ""
            self.tokenizing = Tokenizing(prompt, self.model.max_seq_length, "longest")
            features = self.model.preprocess(["a"], prompt=prompt)
            self._shared |= {key: value for key, value in features.items() if not isinstance(value, Tensor)}

    @property
    def network(self) -> Any:
        return self.model[0].auto_model

    def tokenize(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        return _ids_and_mask(self.model.preprocess(list(texts), prompt=self.tokenizing.prompt))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        inputs = {"pixel_values": x} if mask is None else {"input_ids": x, "attention_mask": mask}
        vectors: Tensor = self.model(self._shared | inputs)["sentence_embedding"]
        return vectors[:, : self.model.truncate_dim]

    def pooling_layers(self) -> nn.Module:
        return SentenceModules(list(self.model)[1:], self.model.truncate_dim)


def _has_two_towers(network: Any) -> bool:
    return hasattr(network, "get_image_features") and hasattr(network, "get_text_features")


def _choose_kind(network: Any, asked: Modality | None) -> Modality:
    if _has_two_towers(network):
        if asked is None:
            raise FlatshotError("it reads both images and text; say which with kind='image' or kind='text'")
        return asked
    own = _KIND_BY_INPUT.get(network.main_input_name)
    if own is None or asked not in (None, own):
        raise FlatshotError(f"it is for {own or network.main_input_name} inputs, not {asked or 'images or text'}")
    return own


def _spoil(network: nn.Module, missing: Collection[str]) -> None:
    """transformers draws at random the weights that a checkpoint lacks. As NaN they show in whatever uses them."""
    for name, tensor in network.state_dict().items():
        if name in missing and tensor.is_floating_point():
            tensor.fill_(torch.nan)


def _pad_on_the_right(tokenizer: Any) -> None:
    """So a token's place is the same in any batch. GPT-2 has no padding token, and under the mask any will do."""
    tokenizer.padding_side = "right"
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token


def _ids_and_mask(tokens: Any) -> tuple[Tensor, Tensor]:
    return tokens["input_ids"], tokens.get("attention_mask", torch.ones_like(tokens["input_ids"]))
