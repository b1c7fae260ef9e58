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
from flatshot.methods.inspection.head import confirm_head
from flatshot.methods.inspection.targets import decide
from flatshot.methods.meta_model import MetaModel
from flatshot.methods.method import Method


def inspect(network: Network, method: Method, episodes: Episodes) -> TargetSpec:
    """Settle the model's head and frozen norms, and decide the targets."""
    meta_model, loss = network.module, Loss(network.loss.function)
    assert isinstance(meta_model, MetaModel)
    loss.written_for = network.loss.written_for
    trainable = {name: tuple(each.shape) for name, each in network.tensors.items() if each.requires_grad}
    probe = Probe.of(network.but(loss=loss), episodes, torch.tensor(0, device=episodes.support_y.device), trainable)
    with meta_model.bare():
        task = first_pass(probe)
    ways = episodes.count_ways() if method.needs_classes else 0
    if not meta_model.head_is_confirmed:
        confirm_head(meta_model, method, probe, ways)
    if (resting := meta_model.resting_at_first) is not None and network.stock_settings() is None:
        modes = {layer: name not in resting for name, layer in meta_model.model.named_modules()}
        found = _find_frozen_norms(meta_model, probe, modes)
        meta_model.frozen_norms = tuple(sorted({*meta_model.frozen_norms, *found}))

    def trial(outputs: Tensor, targets: Tensor) -> Tensor:
        return task.loss(outputs, Examples(None, targets), task.support_outputs.structured)

    outputs = task.support_outputs.prediction
    outputs = outputs.new_zeros(len(outputs), max(2, ways)) if ways else outputs
    loss.spec = decide(loss, episodes, outputs, trial)
    loss.check(outputs, task.support)
    meta_model.resting_at_first = None
    return loss.spec


def _find_frozen_norms(meta_model: MetaModel, probe: Probe, modes: Mapping[nn.Module, bool]) -> list[str]:
    """The stored means that the model's own code asks `F.batch_norm` to use while its layers are in these `modes`."""
    task = replace(probe, network=probe.network.but(training=True)).task()
    with ExitStack() as stack, meta_model.bare():
        for layer, mode in modes.items():
            stack.callback(setattr, layer, "training", layer.training)
            layer.training = mode
        _ = task.support_outputs
    of_layers = {id(layer.running_mean) for layer in meta_model.modules() if is_tracking_norm(layer)}
    asked, tensors = task.support_statistics.asked_for, probe.network.tensors
    return [name for name, tensor in tensors.items() if name in asked and id(tensor) not in of_layers]
