"""Benchmarks and users' own data, as sources of episodes."""

from flatshot.core.graph import Graph
from flatshot.datasets.arrays import from_arrays, from_dataset
from flatshot.datasets.augmentation import Augmented
from flatshot.datasets.catalogue import BENCHMARKS, Benchmark, load
from flatshot.datasets.folders import list_classes
from flatshot.datasets.graphs import from_graph
from flatshot.datasets.groups import GroupTasks
from flatshot.datasets.images import read_images
from flatshot.datasets.tasks import ClassTasks, Origin, Splits, Tasks

__all__ = [
    "BENCHMARKS",
    "Augmented",
    "Benchmark",
    "ClassTasks",
    "Graph",
    "GroupTasks",
    "Origin",
    "Splits",
    "Tasks",
    "from_arrays",
    "from_dataset",
    "from_graph",
    "list_classes",
    "load",
    "read_images",
]
