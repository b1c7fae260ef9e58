"""Python functions as PyTorch operators, which a trace keeps whole."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("flatshot", "FRAGMENT")


def define(kernel: Callable[..., Any], schema: str, fake: Callable[..., Any], *tags: torch.Tag) -> Any:
    """`kernel` as an operator. `torch.library.custom_op` would add more to each call than a small one takes."""
    name = kernel.__name__.removeprefix("_")
    _LIBRARY.define(name + schema, tags=tags)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"flatshot::{name}", fake, lib=_LIBRARY)
    torch.library.register_vmap(f"flatshot::{name}", _refuse_batch, lib=_LIBRARY)
    return getattr(torch.ops.flatshot, name).default


def _refuse_batch(*_: object) -> Any:
    raise RuntimeError("the operator works on the host, so its tasks run one by one")
