"""CAVIA's context vector (Zintgraf et al., 2019), attached to a model that knows nothing of it."""

import torch
from torch import Tensor, nn

from flatshot.core.errors import FlatshotError
from flatshot.core.torch_internals import AnyConvolution, BatchOrInstanceNorm


class ContextVector(nn.Module):
    """A vector that starts every task at zero and steers one layer, `site`.

    In a convolutional network it gives a scale and a shift to each channel of the third block. Otherwise it joins the
    input of the first linear layer, which is the same as adding a linear map of it to that layer's output.
    """

    vector: Tensor

    def __init__(self, model: nn.Module, size: int | None) -> None:
        super().__init__()
        layers = list(model.named_modules())
        convolutions = [index for index, (_, layer) in enumerate(layers) if isinstance(layer, AnyConvolution)]
        linears = [(name, layer) for name, layer in layers if type(layer) is nn.Linear]
        self.scales = bool(convolutions)
        size = size or (100 if self.scales else 5)
        if convolutions:
            (self.site, convolution), *following = layers[convolutions[:3][-1] :][:2]
            # A norm would cancel whatever came before it.
            if following and is_norm(following[0][1]):
                self.site = following[0][0]
            self.steer = nn.Linear(size, 2 * len(convolution.get_parameter("weight")), bias=False)
        elif linears:
            self.site = linears[0][0]
            self.steer = nn.Linear(size, linears[0][1].out_features, bias=False)
        else:
            raise FlatshotError(
                "a context vector needs a convolution or a linear layer to steer, and the model has none"
            )
        self.register_buffer("vector", torch.zeros(size), persistent=False)

    def forward(self, output: Tensor) -> Tensor:
        steering: Tensor = self.steer(self.vector)
        if not self.scales:
            return output + steering
        scale, shift = steering.reshape(2, -1, *[1] * (output.ndim - 2)).unbind()
        return output * (1 + scale) + shift


def is_norm(layer: nn.Module) -> bool:
    return isinstance(layer, BatchOrInstanceNorm | nn.LayerNorm | nn.GroupNorm | nn.RMSNorm)
