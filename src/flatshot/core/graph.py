"""A graph, as data sets give it and models read it."""

from typing import NamedTuple

from torch import Tensor


class Graph(NamedTuple):
    """What a model needs beside node numbers."""

    features: Tensor
    """Float32 `[nodes, features]`."""
    edges: Tensor
    """Int64 `[2, edges]`, sorted: both directions of every link, once each, and no self loops."""
