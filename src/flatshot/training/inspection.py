"""Runs a model on its first episodes, to learn what cannot be told by looking at it."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor, nn

from flatshot.core.episodes import Episodes, Examples
from flatshot.core.targets import TargetSpec
from flatshot.engine import Loss
from flatshot.engine.audit import first_pass
from flatshot.engine.network import Network, Probe, is_tracking_norm
from flatshot.methods import Method
from flatshot.methods.meta_model import MetaModel
from flatshot.training.heads import confirm_head
from flatshot.training.targets import decide


def inspect(network: Network, method: Method, episodes: Episodes, modes: Mapping[nn.Module, bool]) -> TargetSpec:
    """Settle the assembly's head and frozen norms, and decide the targets. `modes` are the layers' first ones."""
    assembly, loss = network.module, Loss(network.loss.function)
    assert isinstance(assembly, MetaModel)
    loss.written_for = network.loss.written_for
    trainable = {name: tuple(each.shape) for name, each in network.tensors.items() if each.requires_grad}
    probe = Probe.of(network.but(loss=loss), episodes, torch.tensor(0, device=episodes.support_y.device), trainable)
    with assembly.bare():
        task = first_pass(probe)
    ways = 0 if method.head == "linear" else episodes.count_ways()
    if not assembly.head_is_confirmed:
        confirm_head(assembly, method, probe, ways)
    if modes and network.stock_settings() is None:
        assembly.frozen_norms = tuple(sorted({*assembly.frozen_norms, *_find_frozen_norms(assembly, probe, modes)}))

    def trial(outputs: Tensor, targets: Tensor) -> Tensor:
        return task.loss(outputs, Examples(None, targets), task.support_outputs.structured)

    outputs = task.support_outputs.prediction
    outputs = outputs.new_zeros(len(outputs), max(2, ways)) if ways else outputs
    loss.spec = decide(loss, episodes, outputs, trial)
    loss.check(outputs, task.support)
    return loss.spec


def _find_frozen_norms(assembly: MetaModel, probe: Probe, modes: Mapping[nn.Module, bool]) -> list[str]:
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
