"""Holds what a part learns and carries, and lends it to the part at any values."""

import copy
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from flatshot.core.errors import FlatshotError
from flatshot.engine import Layout
from flatshot.methods.parts import Part, Setup
from flatshot.models import seeded

AnyPart = TypeVar("AnyPart", bound=Part)


class PartTensors(nn.Module):
    """What `build` returned is `learned`, and the state is its buffers."""

    def __init__(self, part: Part, setup: Setup) -> None:
        super().__init__()
        learned = part.build(setup)
        if not isinstance(learned, nn.Module | nn.Parameter | None):
            raise FlatshotError(
                f"{type(part).__name__}.build must return an nn.Parameter or a module, such as an nn.ParameterDict, "
                f"and not a {type(learned).__name__}"
            )
        self.learned = copy.deepcopy(learned)  # Or two learners might share it.
        for name, tensor in part.initial_state(setup).items():
            self.register_buffer(name, torch.as_tensor(tensor).detach().to(torch.float64, copy=True))

    @property
    def shapes(self) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in (*self.named_parameters(), *self.named_buffers())}

    @property
    def state(self) -> dict[str, Tensor]:
        return dict(self.named_buffers(recurse=False))

    def lend(self, part: AnyPart, prefix: str, tensors: Mapping[str, Tensor], *rows: int) -> AnyPart:
        """`part` with those of `tensors` that begin with `prefix`, and a copy of its state for each of the `rows`."""
        own = *self.named_parameters(prefix), *self.named_buffers(prefix)
        values = {id(tensor): tensors[name] for name, tensor in own}
        state = {name: values[id(each)].expand((*rows, *each.shape)).clone() for name, each in self.state.items()}
        learned = self.learned
        return part.bound(_with(learned, values) if isinstance(learned, nn.Module) else values.get(id(learned)), state)


def flat_state(part: Part, like: Mapping[str, Tensor], *rows: int) -> Tensor:
    """`[*rows, S]`: the state that a lent part has now. It must still have the names and shapes of `like`."""
    for name in sorted(part.state.keys() | like.keys()):
        if name not in like:
            raise FlatshotError(f"{part.kind} assigns self.state[{name!r}], which its initial_state does not give")
        if (now := getattr(part.state.get(name), "shape", None)) != (wanted := (*rows, *like[name].shape)):
            raise FlatshotError(
                f"{part.kind} must leave self.state[{name!r}] a tensor of shape {list(wanted)}"
                f"{', with a row for each task' * bool(rows)}, and not {now if now is None else list(now)}"
            )
    return Layout.of(like, like).flatten(part.state, *rows).detach()


def _with(module: nn.Module, values: Mapping[int, Tensor]) -> nn.Module:
    """A twin that computes with other tensors. `functional_call` would change the module, which threads share."""
    twin = type(module).__new__(type(module))  # A parametrised module refuses `copy.copy`.
    slots: dict[str, Any] = vars(twin)
    slots.update(vars(module))
    for name in ("_parameters", "_buffers"):
        slots[name] = {key: values.get(id(tensor)) for key, tensor in slots[name].items()}
    children = slots["_modules"].items()
    slots["_modules"] = {key: None if child is None else _with(child, values) for key, child in children}
    slots["training"] = False
    if isinstance(twin, nn.RNNBase):  # It keeps a list of its weights.
        twin._flat_weights = [getattr(twin, name) for name in twin._flat_weights_names]
    return twin


@functools.lru_cache(maxsize=256)
def shapes_for(part: Part, setup: Setup) -> dict[str, torch.Size]:
    """Of the tensors that the part would make."""
    with seeded(0):
        return PartTensors(part, setup).shapes


def depends_on_head(part: Part, setup: Setup) -> bool:
    """Whether it keeps values for each of the head's inputs or outputs."""
    return shapes_for(part, replace(setup, head=(2, 2))) != shapes_for(part, replace(setup, head=(3, 3)))


def depends_on_weights(part: Part, setup: Setup) -> bool:
    """Whether it keeps values for each of the adapted tensors or weights."""
    more = replace(setup, weights=setup.weights + Layout(("another",), ((2,),)))
    return shapes_for(part, more) != shapes_for(part, setup)
