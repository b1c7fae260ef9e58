"""Node classification: an input is a node's number, and the graph is the context that all tasks share."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from flatshot.core.errors import FlatshotError
from flatshot.core.graph import Graph
from flatshot.core.inputs import NodeInputs
from flatshot.datasets.identity import digest_of
from flatshot.datasets.splitting import ClassSplit, EpisodeSize, Labelled, SplitOptions, draw_classes, plan, sizes_of
from flatshot.datasets.tasks import Splits

GRAPH_EPISODE = EpisodeSize(ways=2, queries=5, test_queries=10)


class LabelledGraph(NamedTuple):
    """A graph as PyTorch Geometric names its parts. Nodes with a negative label are in no episode."""

    x: Tensor
    edge_index: Tensor
    y: Tensor


def from_graph(data: Any, **options: Unpack[SplitOptions]) -> Splits:
    """Tasks from the node classes of a PyTorch Geometric `Data`, or of anything with `x`, `edge_index` and `y`.

    An episode's inputs are node numbers, and its `context` is the `Graph`.

    Args:
        data: Has features `x`, `[nodes, features]`; links `edge_index`, `[2, edges]`; and labels `y`, `[nodes]`,
            negative for a node that has no class.
        **options: `ways`, `shots`, `queries`, `test_queries`, `split_seed` and `held_out`, as for `load`.

    Examples:
        >>> from types import SimpleNamespace
        >>> import torch
        >>> import flatshot as fs
        >>> graph = SimpleNamespace(x=torch.rand(60, 4), edge_index=torch.randint(60, (2, 99)), y=torch.arange(60) % 6)
        >>> episodes = fs.datasets.from_graph(graph, ways=2, shots=3).train.sample(4)
        >>> episodes.support_x.shape, episodes.context.features.shape
        (torch.Size([4, 6]), torch.Size([60, 4]))
    """
    graph = _checked(data)
    members = _members(graph.y)
    classes, size, recorded = plan(sizes_of(members), {}, GRAPH_EPISODE, **options)
    return _labelled(graph, members, classes).tasks("", size, **recorded)


def split_graph(graph: LabelledGraph, counts: Sequence[int], split_seed: int) -> Labelled:
    """A benchmark's classes, drawn at random into training, validation and test splits of these `counts`."""
    members = _members(graph.y)
    if len(members) != sum(counts):
        raise FlatshotError(f"this graph has {len(members)} classes, but the published one has {sum(counts)}")
    return _labelled(graph, members, draw_classes(members, counts[1:], split_seed))


def _labelled(graph: LabelledGraph, members: dict[str, Tensor], classes: ClassSplit) -> Labelled:
    nodes, width = graph.x.shape
    start, end = graph.edge_index[:, graph.edge_index[0] != graph.edge_index[1]]
    pairs = torch.cat([start * nodes + end, end * nodes + start]).unique()
    context = Graph(graph.x, torch.stack([pairs // nodes, pairs % nodes]))
    spec = NodeInputs((width,))
    return Labelled(torch.arange(nodes), members, classes, spec, context, digest=digest_of(context, graph.y))


def _members(labels: Tensor) -> dict[str, Tensor]:
    return {str(label): torch.where(labels == label)[0] for label in labels[labels >= 0].unique().tolist()}


def _checked(data: Any) -> LabelledGraph:
    for part in LabelledGraph._fields:
        if getattr(data, part, None) is None:
            raise FlatshotError(f"the graph has no {part}; it needs node features x, edge_index and node labels y")
    x, edges, y = (torch.as_tensor(getattr(data, part)).detach().cpu().to_dense() for part in LabelledGraph._fields)
    if x.ndim != 2 or not x.isfinite().all():
        raise FlatshotError(f"x must be finite numbers of shape [nodes, features]; it has shape {list(x.shape)}")
    if edges.shape[:-1] != (2,) or edges.is_floating_point() or ((edges < 0) | (edges >= len(x))).any():
        raise FlatshotError(f"edge_index must have shape [2, edges] and hold node numbers from 0 to {len(x) - 1}")
    if y.shape not in ((len(x),), (len(x), 1)) or (y != y.long()).any():
        raise FlatshotError(f"y must be one whole-number label for each of the {len(x)} nodes, negative for none")
    return LabelledGraph(x.float(), edges.long(), y.flatten().long())
