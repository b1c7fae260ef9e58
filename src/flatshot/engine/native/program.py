"""Compiles a traced graph, whole or in two stages."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from flatshot.engine.native import placement
from flatshot.engine.native.arrays import Array
from flatshot.engine.native.compiled import Argument, Compiled
from flatshot.engine.native.linking import Linker
from flatshot.engine.native.lowering import lower


@dataclass(frozen=True)
class Stages:
    """A program in two calls. `first` gives the first result and the activations, and `second` the other results."""

    first: Compiled
    second: Compiled
    """It takes the activations after the other arguments."""
    kept_bytes: int
    """For each task."""

    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        result, kept = self.first(*arguments)
        return result, *self.second(*arguments, kept)

    def is_worth_it_for(self, tasks: int) -> bool:
        return self.first.is_worth_it_for(tasks) and self.second.is_worth_it_for(tasks)


def compile(module: fx.GraphModule, per_task: int) -> Compiled:
    """For arguments whose first `per_task` lead with a dimension of tasks."""
    lowered, linker = lower(module), Linker()
    program = Compiled(linker, lowered.steps, _arguments(lowered.inputs, per_task), lowered.outputs, lowered.constants)
    program.link(linker.library(lowered.declarations))
    return program


def compile_in_stages(module: fx.GraphModule, per_task: int, late: int) -> Stages:
    """For a graph whose first result does not depend on argument number `late`. The first stage does not read that.

    Its first argument is the weights.
    """
    lowered, linker = lower(module), Linker()
    arguments, (early_output, *late_outputs) = _arguments(lowered.inputs, per_task), lowered.outputs
    early, later = placement.split(lowered.steps, [each.buffer for each in (lowered.inputs[late], *late_outputs)])
    # What comes from the weights alone is quickly made again, and in a wide network would be most of what is kept.
    of_weights, _ = placement.split(early, [each.buffer for each in (*lowered.inputs[1:], early_output)])
    later = placement.with_their_inputs(later, of_weights)
    handed_on = placement.handed_on(set(early) - set(of_weights), later)
    early, whole = placement.needed(early, [early_output.buffer, *handed_on]), placement.gather(handed_on)
    kept = Array((whole.nbytes,), (1,), torch.int8, whole)
    first = Compiled(linker, early, arguments, [early_output, kept], lowered.constants)
    second = Compiled(linker, later, [*arguments, Argument(-1, True, kept)], late_outputs, lowered.constants)
    library = linker.library(lowered.declarations)
    first.link(library)
    second.link(library)
    return Stages(first, second, whole.nbytes)


def _arguments(inputs: Sequence[Array], per_task: int) -> list[Argument]:
    return [Argument(number, number < per_task, array) for number, array in enumerate(inputs)]
