"""Opens the runs of flatshot 0.1.0, which recorded only a backbone's name and a digest of its weights.

It took the mean of a text's tokens, an image's first token or the mean of its map, whatever the model. Such a run keeps
that pooling, unless it was wrong for the model.
"""

import functools
import hashlib

import torch
from torch import nn

from flatshot.backbones.encoders import TransformersEncoder
from flatshot.backbones.files import Files, find, loading, whereabouts
from flatshot.backbones.networks import with_adapter
from flatshot.backbones.pretrained import Backbone, agree
from flatshot.backbones.tail import Blocks
from flatshot.core.errors import FlatshotError
from flatshot.core.extras import need
from flatshot.core.inputs import BackboneRecord, Pooling
from flatshot.models.blueprints import built_in

_LONG_TEXT = "a " * 1000


def upgraded(record: BackboneRecord) -> BackboneRecord:
    """As `Backbone.record` gives it today."""
    if not record.weights:
        return record
    name = whereabouts(record.name)
    with loading(name):
        files = find(name)
        digest = files.digest
    return _described(files, digest, record.weights, record.blocks, record.side)


@functools.lru_cache(maxsize=4)
def _described(files: Files, _digest: str, weights: str, blocks: int, side: int | None) -> BackboneRecord:
    """The digest is there for the cache's key."""
    if _digest_of_weights(files) != weights:
        raise FlatshotError(
            f"the weights of backbone {files.name} have changed since the run was trained, or transformers now lays "
            "them out differently; restore them and that version of transformers, or train again"
        )
    return _as_trained(files.name, blocks, side).record


@built_in()
def last_blocks(backbone: str, blocks: int, outputs: int, *, width: int = 32) -> nn.Sequential:
    """The model of those runs, whose weights have the names that transformers gives them."""
    whole = _as_trained(whereabouts(backbone), blocks, None)
    tail = whole.tail()
    tail.blocks = Blocks(tail.blocks.in_turn, {str(number): each for number, each in enumerate(tail.blocks.in_turn)})
    return with_adapter(tail, whole.width, outputs, width)


def _as_trained(name: str, blocks: int, side: int | None) -> Backbone:
    with loading(name):
        folder = str(find(name).folder)  # Offline, what that release cached is all there is to go by.
    try:
        today, then = Backbone(folder, side=side), Backbone(name, side=side, pooling="mean")
        pooling = _pooling(today, then)
    except FlatshotError as error:
        raise FlatshotError(f"the run was trained on wrong features of {name}, so train again: {error}") from error
    return Backbone(name, blocks, side, pooling=pooling)


def _pooling(today: Backbone, then: Backbone) -> Pooling:
    """Today's where it gives the same features, so that the run also takes data that is loaded afresh."""
    encoder = then.encoder
    assert isinstance(encoder, TransformersEncoder)
    if encoder.shuffles_patches:
        raise FlatshotError("its patches were masked at random")
    if then.kind == "image" and not _only_standardises(then):
        raise FlatshotError("its image processor was not followed")
    if then.kind == "image" and encoder.run(*then.prepare(*then.probes(1))).last_hidden_state.ndim == 3:
        if not encoder.has_class_token:
            raise FlatshotError("it was pooled at a class token that it lacks")
        encoder.pooling = "class-token"
    if not agree(today.vectors(*today.probes()), then.vectors(*then.probes())):
        if today.encoder.pooling == "sentence-transformers":
            raise FlatshotError("its own pooling, prompt or later modules were ignored")
        return encoder.pooling
    cuts_alike = then.kind == "image" or today.count_tokens([_LONG_TEXT]) == then.count_tokens([_LONG_TEXT])
    return today.encoder.pooling if cuts_alike else encoder.pooling


def _only_standardises(backbone: Backbone) -> bool:
    (pixels,) = backbone.probes()
    mean, spread = (
        torch.tensor(backbone.processor.get(key, default)).view(-1, 1, 1)
        for key, default in (("image_mean", 0.0), ("image_std", 1.0))
    )
    return torch.allclose(backbone.colours(pixels), (pixels - mean) / spread, atol=1e-4)


def _digest_of_weights(files: Files) -> str:
    with loading(files.name), torch.random.fork_rng(devices=[]):
        loader = need("transformers").AutoModel
        model = loader.from_pretrained(files.folder, dtype=torch.float32, trust_remote_code=False)
    digest = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        if not name.startswith("pooler"):
            digest.update(tensor.contiguous().numpy())
    return digest.hexdigest()
