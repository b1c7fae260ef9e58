"""Seeds for operators that draw on the host. Within a task they follow from its key, as dropout's masks do."""

import numpy as np
import torch
from torch import Tensor

from flatshot.core import prng
from flatshot.core.operators import define

_BITS = np.arange(64, dtype=np.uint64)


def _draw_seed(like: Tensor) -> Tensor:
    """A stock dropout mask of 64 units."""
    return _packed(torch.native_dropout(like.new_ones(len(_BITS)), 0.5, True)[1].numpy(force=True), like)


def _keyed_seed(key: Tensor, stream: int | None, offset: int) -> Tensor:
    """That mask as `offset` past the `stream`-th key below `key` gives it. In tensors it takes thirty operators."""
    own = int(key) if stream is None else prng.derive_on_host(int(key), stream)
    return _packed(prng.derive_on_host(own + offset, _BITS) < 2**63, key)


def _packed(bits: "np.typing.NDArray[np.bool_]", like: Tensor) -> Tensor:
    return torch.from_numpy(np.packbits(bits).view(">i8").astype(np.int64)).to(like.device)


def _fake(like: Tensor, *_: object) -> Tensor:
    return like.new_empty(1, dtype=torch.int64)


draw_seed = define(_draw_seed, "(Tensor like) -> Tensor", _fake, torch.Tag.nondeterministic_seeded)
keyed_seed = define(_keyed_seed, "(Tensor key, int? stream, int offset) -> Tensor", _fake)
