"""The two-layer graph convolutional network of few-shot node classification."""

import torch
from torch import Tensor, nn

from flatshot.core.errors import FlatshotError, require_count, require_rate
from flatshot.core.graph import Graph
from flatshot.models.blueprints import built_in
from flatshot.models.dense import hidden_layer_co_learner
from flatshot.models.propagation import propagate


class FirstConvolution(nn.Module):
    """Holds W and b of ÂXW + b."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(inputs, width)), nn.Parameter(torch.empty(width))

    def forward(self, nodes: Tensor, graph: Graph, subgraphs: bool, scale: Tensor | None, rate: float) -> Tensor:
        """On to the second convolution's product with Â. To `scale` X's columns is to scale W's rows."""
        weight = self.weight if scale is None else scale[:, None] * self.weight
        return propagate(weight, self.bias, nodes, graph, subgraphs, rate)


class GCN(nn.Module):
    """Made by `gcn`."""

    def __init__(self, inputs: int, outputs: int, width: int, dropout: float) -> None:
        super().__init__()
        self.conv1, self.conv2 = FirstConvolution(inputs, width), nn.Linear(width, width)
        self.head, self.dropout = nn.Linear(width, outputs), dropout
        # The published runs scale by a layer's outputs. Scaled by thousands of sparse inputs, it would barely adapt.
        for layer, size in ((self.conv1, width), (self.conv2, width), (self.head, outputs)):
            for parameter in layer.parameters():
                nn.init.uniform_(parameter, -(size**-0.5), size**-0.5)

    def forward(
        self, nodes: Tensor, graph: Graph | None = None, *, subgraphs: bool = False, scale: Tensor | None = None
    ) -> Tensor:
        """The outputs for `nodes`. With `subgraphs`, each node's features are the mean over its 2-hop subgraph."""
        pooled = self.conv1(nodes, self.checked(nodes, graph), subgraphs, scale, self.dropout if self.training else 0.0)
        outputs: Tensor = self.head(self.conv2(pooled))
        return outputs

    def checked(self, nodes: object, graph: object) -> Graph:
        """`graph`, if this model can read `nodes` in it."""
        if not (isinstance(graph, Graph) and isinstance(nodes, Tensor) and nodes.dtype in (torch.int32, torch.int64)):
            raise FlatshotError("a GCN reads node numbers and their Graph, as datasets.from_graph gives them")
        if nodes.ndim != 1 or len(nodes) == 0:
            raise FlatshotError(f"a GCN reads a vector of one or more node numbers, not shape {list(nodes.shape)}")
        if (columns := graph.features.shape[1]) != len(self.conv1.weight):
            raise FlatshotError(f"the model reads {len(self.conv1.weight)} features, and the graph has {columns}")
        if graph.features.requires_grad:
            raise FlatshotError("a GCN treats the graph's features as constants; detach them")
        return graph


@built_in(hidden_layer_co_learner)
def gcn(inputs: int, outputs: int, *, width: int = 16, dropout: float = 0.5) -> GCN:
    """Two graph convolutions with ReLU and dropout between them, then a linear head.

    It is called as `model(nodes, graph)`, with `[examples]` node numbers, and propagates with the row-normalised
    A + I. After [Kipf and Welling, 2017](https://arxiv.org/abs/1609.02907).

    Args:
        inputs: The number of features of a node.
        outputs: The number of classes of an episode.
        width: The units of each convolution.
        dropout: The share of hidden units that training drops, below 1.

    Examples:
        >>> import torch
        >>> import flatshot as fs
        >>> graph = fs.datasets.Graph(torch.rand(3, 4), torch.tensor([[0, 1], [1, 0]]))
        >>> fs.models.gcn(inputs=4, outputs=5)(torch.tensor([0, 2]), graph).shape
        torch.Size([2, 5])
    """
    for name, value in {"inputs": inputs, "outputs": outputs, "width": width}.items():
        require_count(name, value)
    require_rate("dropout", dropout)
    if dropout >= 1:
        raise FlatshotError(f"dropout must be below 1, not {dropout}")
    return GCN(inputs, outputs, width, dropout)
