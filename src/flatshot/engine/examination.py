"""Puts every kind of candidate before a chooser, with no model to trace first."""

from torch import Tensor

from flatshot.engine.autotuning.chooser import Chooser
from flatshot.engine.autotuning.substitution import with_fastest_forms
from flatshot.engine.kernels import first_block
from flatshot.engine.kernels.convolution import INPUT, OUTPUT, WEIGHT, Geometry, channels_last, derivative
from flatshot.engine.tracing import fx


def examine_convolution(chooser: Chooser, geometry: Geometry, like: Tensor) -> None:
    """Its forward pass and both gradients, on the device and in the dtype of `like`."""

    def all_three(x: Tensor, w: Tensor) -> list[Tensor]:
        y = derivative(geometry, OUTPUT, x, w, None)
        return [derivative(geometry, INPUT, None, w, y), derivative(geometry, WEIGHT, x, None, y)]

    arguments = [channels_last(like.new_zeros(shape)) for shape in geometry[:2]]
    with_fastest_forms(fx.trace(all_three, arguments), chooser)


def examine_first_block(chooser: Chooser, geometry: Geometry, like: Tensor) -> None:
    window, options = list(geometry.weight_shape[2:]), (geometry.padding, geometry.groups)
    products, pool, chosen, correlate = first_block.OPERATORS.values()

    def all_four(x: Tensor, w: Tensor) -> list[Tensor]:
        y, choices = pool(x, w, *options)
        sums = products(x.float(), x.float().mean((0, 2, 3)), window, *options)
        return [*sums, chosen(x, w, choices, *options), correlate(x, y, choices, window, *options)]

    with_fastest_forms(fx.trace(all_four, [like.new_zeros(shape) for shape in geometry[:2]]), chooser)
