"""Runs a model on its first episodes, to learn what cannot be told by looking at it."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from flatshot import keyed
from flatshot.core.targets import TargetSpec
from flatshot.engine import Loss
from flatshot.engine.audit import first_outputs
from flatshot.engine.network import Network, Probe, is_tracking_norm
from flatshot.episodes import Episodes
from flatshot.errors import FlatshotError
from flatshot.methods import Method
from flatshot.methods.assembly import HEAD_ADVICE, Assembly, Outputs
from flatshot.training.targets import decide


def inspect(network: Network, method: Method, episodes: Episodes, modes: Mapping[nn.Module, bool]) -> TargetSpec:
    """Settle the assembly's head and frozen norms, and decide the targets. `modes` are the layers' first ones."""
    assembly, loss, key = network.module, network.loss, torch.tensor(0, device=episodes.support_y.device)
    assert isinstance(assembly, Assembly)
    trainable = {name: tuple(each.shape) for name, each in network.tensors.items() if each.requires_grad}
    probe = Probe.of(network, episodes, key, trainable)
    with assembly.bare():
        outputs: Outputs = first_outputs(probe)
    ways = 0 if method.head == "linear" else episodes.count_ways()
    if not assembly.head_is_confirmed:
        _confirm_head(assembly, method, _find_head(assembly, probe), ways)
    if modes and network.stock_settings() is None:
        assembly.frozen_norms = tuple(sorted({*assembly.frozen_norms, *_find_frozen_norms(assembly, probe, modes)}))

    scores = outputs.prediction.detach()
    scores = scores.new_zeros(len(scores), max(2, ways)) if ways else scores
    trial = Loss(loss.function)
    trial.spec = decide(trial, episodes, scores, outputs.structured)
    trial.check(scores, probe.task().support)
    return trial.spec


def _confirm_head(assembly: Assembly, method: Method, found: str | None, ways: int) -> None:
    guess = assembly.head_name
    is_built_on = assembly.co_reads == guess is not None or (assembly.uses_head and assembly.rates is not None)
    if found is None and assembly.uses_head and not method.is_metric:
        raise FlatshotError(f"{method.name} needs a head, and no linear layer gives the model's outputs; {HEAD_ADVICE}")
    if found != guess and is_built_on:
        advice = HEAD_ADVICE if found is None else f"pass head={found!r}"
        raise FlatshotError(f"{method.name} needs a head, and the output of {guess!r} is not the model's; {advice}")
    if found is not None and method.is_metric and (size := assembly.model.get_submodule(found).out_features) != ways:
        raise FlatshotError(
            f"the model ends in a linear layer of {size} outputs, which for {ways} classes may be an embedding or a "
            f"classifier; pass head=False to compare its outputs, or head={found!r} to compare its inputs"
        )
    assembly.head_name, assembly.head_is_confirmed = found, True


@torch.no_grad()
def _find_head(assembly: Assembly, probe: Probe) -> str | None:
    """The linear layer whose output is the model's, but for its shape and a softmax, a sigmoid or a temperature."""
    layers = assembly.model.named_modules()
    names: dict[nn.Module, str] = {layer: name for name, layer in layers if isinstance(layer, nn.Linear)}
    ran: list[tuple[nn.Module, Any]] = []
    with ExitStack() as hooks, assembly.bare():
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(lambda layer, _, output: ran.append((layer, output))))
        size = probe.task().support_outputs.prediction.numel()
    for layer, output in reversed(ran):
        if (
            isinstance(output, Tensor)
            and output.numel() == size
            and _reaches_the_output(assembly, probe, layer, output)
        ):
            return names[layer]
    return None


def _reaches_the_output(assembly: Assembly, probe: Probe, layer: nn.Module, output: Tensor) -> bool:
    """Noise is put in its place, since real outputs can be zero, or equal by chance."""
    noise = keyed.normal(probe.key, *output.shape).to(output)
    noise[0] *= 3  # Or a norm would look like a temperature.

    def put_in(_: nn.Module, inputs: Any, own: Tensor) -> Tensor | None:
        return noise.clone() if own.shape == noise.shape else None

    with layer.register_forward_hook(put_in), assembly.bare():
        prediction = probe.task().support_outputs.prediction.flatten().to(noise)
    scaled = noise * prediction.norm() / noise.norm()
    candidates = scaled, noise.log_softmax(-1), noise.softmax(-1), noise.sigmoid()
    return any((prediction - each.flatten()).norm() < 0.01 * each.norm() for each in candidates)


@torch.no_grad()
def _find_frozen_norms(assembly: Assembly, probe: Probe, modes: Mapping[nn.Module, bool]) -> list[str]:
    """The stored means that the model's own code asks `F.batch_norm` to use while its layers are in these `modes`."""
    task = replace(probe, network=probe.network.but(training=True)).task()
    with ExitStack() as stack, assembly.bare():
        for layer, mode in modes.items():
            stack.callback(setattr, layer, "training", layer.training)
            layer.training = mode
        _ = task.support_outputs
    of_layers = {id(layer.running_mean) for layer in assembly.modules() if is_tracking_norm(layer)}
    asked, tensors = task.support_statistics.asked_for, probe.network.tensors
    return [name for name, tensor in tensors.items() if name in asked and id(tensor) not in of_layers]
