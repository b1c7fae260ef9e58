"""The multi-layer perceptron of the sinusoid benchmark."""

from collections import OrderedDict
from typing import Any

from torch import nn

from flatshot.core.errors import require_count
from flatshot.models.blueprints import CoLearner, built_in


def hidden_layer_co_learner(model: Any) -> CoLearner:
    """One hidden layer as wide as the head's input, which it reads."""
    width, outputs = model.head.in_features, model.head.out_features
    return CoLearner(nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs)), "head")


@built_in(hidden_layer_co_learner)
def mlp(inputs: int = 1, outputs: int = 1, *, width: int = 40, depth: int = 2) -> nn.Sequential:
    """A multi-layer perceptron: hidden ReLU layers and a linear head.

    The defaults give the 1-40-40-1 network of [Finn et al., 2017](https://arxiv.org/abs/1703.03400).

    Args:
        inputs: The length of an input, which comes as `[examples, inputs]`.
        outputs: The number of classes, or of values to predict.
        width: The units of each hidden layer.
        depth: The number of hidden layers.

    Examples:
        >>> import torch
        >>> import flatshot as fs
        >>> fs.models.mlp(inputs=3, outputs=2)(torch.rand(10, 3)).shape
        torch.Size([10, 2])
    """
    for name, value in {"inputs": inputs, "outputs": outputs, "width": width, "depth": depth}.items():
        require_count(name, value)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number in range(1, depth + 1):
        layers[f"hidden{number}"] = nn.Linear(inputs if number == 1 else width, width)
        layers[f"relu{number}"] = nn.ReLU()
    layers["head"] = nn.Linear(width, outputs)
    return nn.Sequential(layers)
