"""A Hugging Face encoder of images or text, cut in two: a frozen part, and last blocks that may adapt."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flatshot.backbones.colours import Colours
from flatshot.backbones.encoders import Encoder, SentenceEncoder, TransformersEncoder
from flatshot.backbones.files import find, loading, require_no_missing_modules
from flatshot.backbones.tail import Tail, blocks_of
from flatshot.core.errors import FlatshotError, require_count
from flatshot.core.extras import need
from flatshot.core.inputs import BackboneRecord, Modality, Pooling

_USUAL_SIDE = 224
_TEXTS_AT_ONCE = 256
_PROBE_TEXTS = ("A short one", "a second example, which is long enough for the first to be padded")
_ROUNDING = 1e-5
"""Between two computations of one unit vector."""


class Backbone(nn.Module):
    """The frozen part of a Hugging Face encoder of images or text.

    It gives a unit vector for each input, `[N, width]`, or if `blocks` are to adapt the tokens that enter them. Call it
    on images `[N, C, H, W]` in [0, 1], or on the two tensors that `tokenize` makes of texts.

    Args:
        name: The model's name on the hub, or its folder.
        blocks: How many of its last transformer blocks are left out, to adapt.
        side: What images are resized to, whole. By default the model's own.
        kind: `image` or `text`, for a model that reads both.
        revision: The hub's commit. By default the latest.
        pooling: How tokens become one vector. By default as the model was trained to.

    Examples:
        A tiny untrained model stands in here for a name such as `facebook/dinov2-small`.

        >>> import tempfile, torch, transformers
        >>> import flatshot as fs
        >>> config = transformers.ViTConfig(hidden_size=12, num_hidden_layers=2, intermediate_size=8, image_size=32)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     transformers.ViTModel(config).save_pretrained(folder)
        ...     transformers.ViTImageProcessor(size=32).save_pretrained(folder)  # doctest: +ELLIPSIS
        ...     backbone = fs.backbones.Backbone(folder)
        [...]
        >>> backbone(torch.rand(10, 3, 64, 48)).shape
        torch.Size([10, 12])
    """

    def __init__(
        self,
        name: str,
        blocks: int = 0,
        side: int | None = None,
        *,
        kind: Modality | None = None,
        revision: str | None = None,
        pooling: Pooling | None = None,
    ) -> None:
        super().__init__()
        require_count("backbone_blocks", blocks, minimum=0)
        require_count("backbone_size", _USUAL_SIDE if side is None else side)
        with loading(name), torch.random.fork_rng(devices=[]), ThreadPoolExecutor(1) as beside:
            self.files = files = find(name, revision)
            self.name, self.blocks = files.name, blocks
            first_module = next(iter(files.module_folders), "")
            digest = beside.submit(lambda: files.digest)  # It reads every weight, and leaves Python free meanwhile.
            self.encoder: Encoder
            if files.module_folders and pooling in (None, "sentence-transformers"):
                self.encoder = SentenceEncoder(files.folder, first_module, kind)
            else:
                self.encoder = TransformersEncoder(files.folder, kind)
            self.kind, self.side = self.encoder.kind, None
            if self.kind == "text" and pooling is None:
                require_no_missing_modules(files)
            if self.kind == "image":
                read_settings = need("transformers").ImageProcessingMixin.get_image_processor_dict
                self.processor, _ = read_settings(files.folder / first_module)
                size = self.processor.get("crop_size") or self.processor.get("size") or _USUAL_SIDE
                self.colours = Colours(files.folder / first_module)
                self.side = side or (min(size.values()) if isinstance(size, dict) else size)
            self.requires_grad_(False).eval()
            if isinstance(self.encoder, TransformersEncoder):
                self.encoder.pooling = pooling or self.encoder.own_pooling(*self.prepare(*self.probes(1)))
            whole, self._digest = self._checked_vectors(), digest.result()
        self.width = whole.shape[1]
        if blocks:
            self._require_cut(whole)

    @property
    def record(self) -> BackboneRecord:
        """What a run keeps, to open it again."""
        tokenizing = self.encoder.tokenizing if self.kind == "text" else None
        return BackboneRecord(
            self.name, self.blocks, self.side, self.files.revision, self._digest, self.encoder.pooling, tokenizing
        )

    def count_tokens(self, texts: Sequence[str]) -> Tensor:
        starts = range(0, len(texts), _TEXTS_AT_ONCE)
        return torch.cat([self.tokenize(texts[start : start + _TEXTS_AT_ONCE])[1].sum(1) for start in starts])

    def tokenize(self, texts: Sequence[str]) -> tuple[Tensor, ...]:
        return self.encoder.tokenize(texts)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if not self.blocks:
            return self.vectors(x, mask)
        outputs = self.encoder.run(*self.prepare(x, mask), output_hidden_states=True)
        tokens: Tensor = outputs.hidden_states[-1 - self.blocks]
        return tokens if mask is None else tokens * mask[..., None]

    def vectors(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """From the whole network, whichever blocks adapt."""
        return F.normalize(self.encoder(*self.prepare(x, mask)), dim=1)

    def prepare(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The encoder's arguments."""
        if self.side is None:
            return x, mask
        if x.shape[2:] != (self.side, self.side):
            x = F.interpolate(x, (self.side, self.side), mode="bicubic")
        return self.colours(x), None

    def probes(self, count: int = 2) -> tuple[Tensor, ...]:
        """One or two fixed inputs, on which two ways to the same features are compared."""
        if self.kind == "text":
            return self.tokenize(_PROBE_TEXTS[:count])
        return (torch.arange(96.0).view(2, 3, 4, 4)[:count].sin().abs(),)

    def tail(self) -> Tail:
        if self.blocks > len(blocks := blocks_of(self.encoder)):
            raise FlatshotError(
                f"backbone {self.name} has {len(blocks)} transformer blocks in a row, so {self.blocks} cannot adapt"
            )
        return Tail(self.encoder, blocks[-self.blocks :])

    def _checked_vectors(self) -> Tensor:
        together, alone = self.vectors(*self.probes(2)), self.vectors(*self.probes(1))
        if not together.isfinite().all():
            raise FlatshotError("its files lack weights that its features need, so those would be random")
        if not agree(together[:1], alone):
            raise FlatshotError("an input's features are random, or depend on the padding of its batch")
        return together

    def _require_cut(self, whole: Tensor) -> None:
        """Architectures differ in what a block is given, so the two parts are tried against the whole."""
        tail = self.tail()
        problem = FlatshotError(f"the blocks of {self.name} do not run on their own; set backbone_blocks to 0")
        try:
            in_two = F.normalize(tail(self(*self.probes())), dim=1)
        except Exception as error:  # Each architecture misses its other arguments in its own way.
            raise problem from error
        if not agree(in_two, whole):
            raise problem


def agree(first: Tensor, second: Tensor) -> bool:
    """Whether two batches of unit vectors are the same."""
    return first.shape == second.shape and torch.allclose(first, second, atol=_ROUNDING)
