"""Finds a model's head by running it: a layer is the head only if its output becomes the model's."""

from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor, nn

from flatshot.core import prng
from flatshot.core.errors import FlatshotError
from flatshot.engine.network import Probe
from flatshot.methods.meta_model import HEAD_ADVICE, MetaModel
from flatshot.methods.method import Method
from flatshot.methods.part_tensors import depends_on_head, depends_on_weights


class _Last(NamedTuple):
    """The linear layer after which nothing is learned, and from whose output alone the model's follows."""

    name: str
    gives_scores: bool
    """Whether its output is the model's, but for its shape and a temperature, a softmax or a sigmoid."""
    keeps_size: bool
    model_outputs: int
    """For each example."""


def confirm_head(meta_model: MetaModel, method: Method, probe: Probe, ways: int) -> None:
    """A method that reads or remakes the head's input needs class scores of it. The others need only a last layer."""
    last, guess = _find_last(meta_model, probe), meta_model.head_name
    is_needed = meta_model.uses_head and not method.is_metric
    setups = {method.parts[role]: meta_model.setup_for(role, method) for role in meta_model.parts}
    is_built_on = meta_model.co_reads == guess is not None or any(
        depends_on_head(*each) or (meta_model.uses_head and depends_on_weights(*each)) for each in setups.items()
    )
    fits = last and (last.gives_scores if ways else last.keeps_size or is_needed or is_built_on)
    found = last.name if last and fits else None
    if found is None and is_needed:
        raise FlatshotError(f"{method.name} needs a head, and no linear layer gives the model's outputs; {HEAD_ADVICE}")
    if found != guess and is_built_on:
        advice = HEAD_ADVICE if found is None else f"pass head={found!r}"
        raise FlatshotError(f"{method.name} needs a head, and the output of {guess!r} is not the model's; {advice}")
    is_called_so = found is not None and found.rpartition(".")[2] in ("head", "classifier")
    if last and method.is_metric and not is_called_so and last.gives_scores != (last.model_outputs == ways):
        raise FlatshotError(
            f"the model's {last.model_outputs} outputs may be an embedding or a classifier's, for {ways} classes; "
            f"pass head=False to compare them, or head={last.name!r} to compare the inputs of that layer"
        )
    meta_model.head_name, meta_model.head_is_confirmed = found, True


def _find_last(meta_model: MetaModel, probe: Probe) -> _Last | None:
    layers = meta_model.model.named_modules()
    names: dict[nn.Module, str] = {layer: name for name, layer in layers if isinstance(layer, nn.Linear)}
    latest: dict[nn.Module, Any] = {}

    def note(layer: nn.Module, inputs: Any, output: Any) -> None:
        latest.pop(layer, None)
        latest[layer] = output

    with ExitStack() as hooks, meta_model.bare():
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(note))
        real = probe.task().support_outputs.prediction
    # A later one may be an auxiliary head, which the outputs do not read.
    for layer, output in reversed(latest.items()):
        if isinstance(output, Tensor) and output.is_floating_point():
            noise = prng.normal(probe.key, *output.shape).to(output)
            noise[0] *= 3  # Or a norm would look like a temperature.
            try:
                found = _outputs_with(noise, layer, meta_model, probe)
            except (RuntimeError, ValueError):  # What follows does far more than to pass it on.
                return None
            if not found.equal(real):
                last = _Last(names[layer], _are_alike(found, noise), found.numel() == noise.numel(), found[0].numel())
                return last if last.gives_scores or not found.requires_grad else None  # A temperature may be learned.
    return None


def _outputs_with(noise: Tensor, layer: nn.Module, meta_model: MetaModel, probe: Probe) -> Tensor:
    """With `noise` in place of the layer's output, since a real one can be zero, or equal to another by chance."""
    with (
        layer.register_forward_hook(lambda *call: noise.clone() if call[2].shape == noise.shape else None),
        meta_model.bare(),
    ):
        outputs: Tensor = probe.task().support_outputs.prediction
    return outputs


def _are_alike(outputs: Tensor, noise: Tensor) -> bool:
    if outputs.numel() != noise.numel():
        return False
    outputs = outputs.detach().to(noise).reshape(noise.shape)
    candidates = noise * outputs.norm() / noise.norm(), noise.log_softmax(-1), noise.softmax(-1), noise.sigmoid()
    return any((outputs - each).norm() < 0.01 * each.norm() for each in candidates)
