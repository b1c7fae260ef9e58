"""How G-Meta and AMM-GNN read a graph, both as Tan et al. (2022) run them."""

import numpy as np
import torch
from torch import Tensor, nn

from flatshot.core import prng
from flatshot.core.episodes import Nested
from flatshot.core.errors import FlatshotError
from flatshot.core.operators import define
from flatshot.engine import as_in_support
from flatshot.methods.method import Method
from flatshot.models.graph import GCN

SAMPLED_NODES = 10
_STRENGTH = 0.01


class GraphReader(nn.Module):
    """Runs a GCN on 2-hop subgraphs, or on features scaled by 1 + 0.01a, or both.

    a is `attention`, a linear map of the values that a feature has at sampled nodes. It never adapts.
    """

    def __init__(self, model: nn.Module, method: Method) -> None:
        super().__init__()
        if not isinstance(model, GCN):
            raise FlatshotError(
                f"{method.name} changes how a GCN reads its graph, and the model is a {type(model).__name__}; "
                "use models.gcn on node data, or another method"
            )
        self.subgraphs = method.subgraphs
        self.attention = nn.Linear(SAMPLED_NODES, 1) if method.scales_features else None

    def read(self, model: nn.Module, nodes: Nested, graph: Nested) -> Tensor:
        assert isinstance(model, GCN)
        scale = None
        if self.attention is not None:
            features = model.checked(nodes, graph).features
            sampled = features.index_select(0, as_in_support(sample(nodes)))
            scale = 1 + _STRENGTH * self.attention(sampled.T)[:, 0]
        outputs: Tensor = model(nodes, graph, subgraphs=self.subgraphs, scale=scale)
        return outputs


def sample(nodes: Tensor) -> Tensor:
    """Ten of `nodes`, repeating if they are fewer. The set is the key, so their order cannot give labels away."""
    sampled: Tensor = _SAMPLE(nodes)
    return sampled


def _sample_nodes(nodes: Tensor) -> Tensor:
    """On the host, where it is one operator and not twenty at every inner step."""
    numbers = nodes.numpy(force=True)
    ranks = prng.derive_on_host(int(numbers.sum()), numbers.astype(np.uint64)).view(np.int64)
    return torch.from_numpy(numbers[ranks.argsort()][np.arange(SAMPLED_NODES) % len(numbers)]).to(nodes.device)


_SAMPLE = define(_sample_nodes, "(Tensor nodes) -> Tensor", lambda nodes: nodes.new_empty(SAMPLED_NODES))
