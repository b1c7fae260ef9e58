"""Benchmarks and users' own data, as sources of episodes."""

from typing import TYPE_CHECKING

from flatshot.core.lazy import on_first_use

if TYPE_CHECKING:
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

# Names load on first use, so that a predictor does not wait for what downloads and unpacks the benchmarks.
_HOMES = {
    "Augmented": "datasets.images.augmentation",
    "BENCHMARKS": "datasets.benchmarks.registry",
    "Benchmark": "datasets.benchmarks.registry",
    "ClassTasks": "datasets.tasks",
    "Graph": "core.graph",
    "GroupTasks": "datasets.groups",
    "Origin": "datasets.tasks",
    "Splits": "datasets.tasks",
    "Tasks": "datasets.tasks",
    "from_arrays": "datasets.arrays",
    "from_dataset": "datasets.arrays",
    "from_graph": "datasets.graphs",
    "list_classes": "datasets.images.folders",
    "load": "datasets.sources",
    "read_images": "datasets.images.reading",
}
__getattr__ = on_first_use(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
