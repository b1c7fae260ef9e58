"""Benchmarks and users' own data, as sources of episodes."""

from flatshot.core.graph import Graph
from flatshot.datasets.arrays import from_arrays, from_dataset
from flatshot.datasets.benchmarks.registry import BENCHMARKS, Benchmark
from flatshot.datasets.graphs import from_graph
from flatshot.datasets.groups import GroupTasks
from flatshot.datasets.images.augmentation import Augmented
from flatshot.datasets.images.folders import list_classes
from flatshot.datasets.images.reading import read_images
from flatshot.datasets.sources import load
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
