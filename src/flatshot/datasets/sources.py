"""The benchmarks by name, and `load`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from flatshot.core.errors import FlatshotError, require_count, require_known
from flatshot.core.inputs import InputSpec, Json, as_spec
from flatshot.datasets.benchmarks.digits import digit_pairs, multi_mnist
from flatshot.datasets.benchmarks.graph_files import corafull, gnn_benchmark, planetoid
from flatshot.datasets.benchmarks.omniglot import omniglot
from flatshot.datasets.benchmarks.photos import cifar_fs, fc100, mini_imagenet
from flatshot.datasets.benchmarks.sinusoid import sinusoid
from flatshot.datasets.features import Pretrained
from flatshot.datasets.graphs import GRAPH_EPISODE, split_graph
from flatshot.datasets.images.folders import load_folder
from flatshot.datasets.splitting import EpisodeSize, Labelled
from flatshot.datasets.tables.loading import Roles, load_table
from flatshot.datasets.tasks import Splits


@dataclass(frozen=True)
class Benchmark:
    """A data set that `load` knows by name."""

    kind: str
    """What one input is, as in `InputSpec.kind`."""
    paper: str
    size: str
    terms: str
    read: Callable[[int], Labelled] | None = field(repr=False)
    """From `split_seed` to the examples; `None` for the sinusoid, which has no classes."""
    episode: EpisodeSize = field(default_factory=EpisodeSize)

    @property
    def defaults(self) -> dict[str, Any]:
        """The episode size that `load` uses unless told otherwise."""
        return self.episode.options() | ({} if self.read else {"ways": None})


_CIFAR_TERMS = "no licence stated; the authors ask to be cited"
_MNIST_TERMS = "commonly given as CC BY-SA 3.0"
_GRAPH_TERMS = "from an MIT-licensed repository; none stated for the data"

BENCHMARKS = {
    "digits": Benchmark(
        "image",
        "Alpaydin and Kaynak, 1998",
        "64/16/20 classes, 8×16 grey; needs no download",
        "CC BY 4.0",
        lambda _: digit_pairs(),
    ),
    "sinusoid": Benchmark(
        "vector",
        "Finn, Abbeel and Levine, 2017",
        "endless regression tasks; needs no download",
        "generated",
        None,
        EpisodeSize(shots=10, queries=10, test_queries=100),
    ),
    "omniglot": Benchmark(
        "image",
        "Lake et al., 2015; split: Vinyals et al., 2016",
        "1028/172/423 characters of 20 drawings, 28×28 grey",
        "MIT",
        lambda _: omniglot(),
    ),
    "double-mnist": Benchmark(
        "image",
        "LeCun et al., 1998; split: Sun, 2019",
        "64/16/20 classes of 1000 images, 64×64 grey",
        _MNIST_TERMS,
        lambda _: multi_mnist(digits=2, side=64),
    ),
    "triple-mnist": Benchmark(
        "image",
        "LeCun et al., 1998; split: Sun, 2019",
        "640/160/200 classes of 1000 images, 84×84 grey",
        _MNIST_TERMS,
        lambda _: multi_mnist(digits=3, side=84),
    ),
    "mini-imagenet": Benchmark(
        "image",
        "Vinyals et al., 2016; split: Ravi and Larochelle, 2017",
        "64/16/20 classes of 600 images, 84×84 colour",
        "ImageNet's: non-commercial research and education only",
        lambda _: mini_imagenet(),
    ),
    "cifar-fs": Benchmark(
        "image",
        "Krizhevsky, 2009; split: Bertinetto et al., 2019",
        "64/16/20 classes of 600 images, 32×32 colour",
        _CIFAR_TERMS,
        lambda _: cifar_fs(),
    ),
    "fc100": Benchmark(
        "image",
        "Krizhevsky, 2009; split: Oreshkin et al., 2018",
        "60/20/20 classes of 600 images, 32×32 colour",
        _CIFAR_TERMS,
        lambda _: fc100(),
    ),
    "citeseer": Benchmark(
        "node",
        "Sen et al., 2008; files: Yang et al., 2016",
        "2/2/2 classes, 3,327 nodes, 3,703 features",
        _GRAPH_TERMS,
        lambda seed: split_graph(planetoid("citeseer"), (2, 2, 2), seed),
        GRAPH_EPISODE,
    ),
    "cora": Benchmark(
        "node",
        "Sen et al., 2008; files: Yang et al., 2016",
        "3/2/2 classes, 2,708 nodes, 1,433 features",
        _GRAPH_TERMS,
        lambda seed: split_graph(planetoid("cora"), (3, 2, 2), seed),
        GRAPH_EPISODE,
    ),
    "amazon-computers": Benchmark(
        "node",
        "McAuley et al., 2015; files: Shchur et al., 2018",
        "4/3/3 classes, 13,752 nodes, 767 features",
        _GRAPH_TERMS,
        lambda seed: split_graph(gnn_benchmark("amazon_electronics_computers.npz"), (4, 3, 3), seed),
        GRAPH_EPISODE,
    ),
    "corafull": Benchmark(
        "node",
        "McCallum et al., 2000; files: Bojchevski and Günnemann, 2018",
        "40/15/15 classes, 19,793 nodes, 8,710 features",
        "not checked; see the graph2gauss repository",
        lambda seed: split_graph(corafull(), (40, 15, 15), seed),
        replace(GRAPH_EPISODE, ways=5),
    ),
    "coauthor-cs": Benchmark(
        "node",
        "Microsoft Academic Graph; files: Shchur et al., 2018",
        "5/5/5 classes, 18,333 nodes, 6,805 features",
        _GRAPH_TERMS,
        lambda seed: split_graph(gnn_benchmark("ms_academic_cs.npz"), (5, 5, 5), seed),
        GRAPH_EPISODE,
    ),
}


def load(
    source: Any,
    *,
    ways: int | None = None,
    shots: int | None = None,
    queries: int | None = None,
    test_queries: int | None = None,
    split_seed: int = 0,
    held_out: Sequence[int] | None = None,
    image_size: int | Sequence[int] | None = None,
    channels: int | None = None,
    target: str | None = None,
    group: str | None = None,
    time: str | None = None,
    text: str | None = None,
    features: Sequence[str] | None = None,
    drop: Sequence[str] | None = None,
    categorical: Sequence[str] | None = None,
    target_type: str | None = None,
    backbone: str | os.PathLike[str] | None = None,
    backbone_blocks: int = 0,
    backbone_size: int | None = None,
    device: torch.device | str = "cpu",
    prepared_as: InputSpec | Json | None = None,  # bridge: Json
) -> Splits:
    """The training, validation and test tasks of a benchmark, a folder of class folders, or a table or data frame.

    What is left out takes the data set's default.

    Args:
        queries: Counts per class, in every split unless `test_queries` gives validation and testing their own.
        split_seed: Draws the classes or groups of each split, where none is published.
        held_out: How many of your own classes or groups go to validation and to testing.
        image_size: With `channels`, what a folder's images are made into.
        target: The table's column to predict. Its classes are the tasks, unless `group` names a column that is.
        time: The column by which each group's support set precedes its queries.
        text: The column to read as the input. Otherwise the inputs are `features`, or all columns but `drop`.
        categorical: Columns whose numbers are only codes.
        target_type: `classes` or `values`. By default numbers are values, unless there are just two different ones.
        backbone: A Hugging Face model or its folder. Inputs become its features, which are computed on `device`.
        backbone_blocks: How many of its last blocks are left to the model, to adapt.
        backbone_size: The side of the images that it sees, if not its own.
        prepared_as: A run's `origin.spec`, whose scaling and categories are then used instead of fitted ones.
    """
    prepared_as = as_spec(prepared_as) if prepared_as else None  # bridge
    require_count("split_seed", split_seed, minimum=0)
    asked: dict[str, Any] = {"ways": ways, "shots": shots, "queries": queries, "test_queries": test_queries}
    own: dict[str, Any] = {"split_seed": split_seed, "held_out": held_out, **asked}
    pixels: dict[str, Any] = {"image_size": image_size, "channels": channels}
    roles, kind = Roles(target, group, time, text, features, drop, categorical, target_type), kind_of(source)
    if kind == "table":
        _refuse(pixels, "is an option for a folder of images, and this is a table")
    else:
        _refuse(roles.given(), f"is an option for a table, and {source} is not one")
    if kind == "benchmark":
        _refuse(
            {"held_out": held_out, **pixels}, f"is an option for a folder of images, and {source} is a fixed benchmark"
        )
    if backbone is None:
        _refuse({"backbone_blocks": backbone_blocks or None, "backbone_size": backbone_size}, "needs a backbone")
    pretrained = None
    if backbone:
        pretrained = Pretrained.named(
            os.fspath(backbone),
            backbone_blocks,
            backbone_size,
            "text" if kind == "table" else "image",
            device,
            prepared_as.backbone if prepared_as else None,
        )

    if kind == "table":
        return load_table(source, roles, pretrained, prepared_as, **own)
    if kind == "folder":
        folder = Path(source).expanduser().resolve()
        return load_folder(folder, pretrained=pretrained, prepared_as=prepared_as, **own, **pixels)
    name = os.fspath(source)
    benchmark = BENCHMARKS[name]
    size = benchmark.episode.unless_given(**asked)
    if pretrained and benchmark.kind != "image":
        raise FlatshotError(f"a backbone reads images or text, and {name} has {benchmark.kind} inputs")
    if benchmark.read is None:
        _refuse({"ways": ways}, f"do not apply: {name} is regression, so it has no ways")
        return sinusoid(name, size, split_seed)
    if pretrained:
        features_of = pretrained.of_images(benchmark.read(split_seed))
        return features_of.tasks(name, size, split_seed=split_seed, **pretrained.options())
    return benchmark.read(split_seed).tasks(name, size, split_seed=split_seed)


def kind_of(source: Any) -> str:
    """`benchmark`, `folder` or `table`."""
    if not isinstance(source, str | os.PathLike):
        return "table"
    name, path = os.fspath(source), Path(source).expanduser()
    if source not in BENCHMARKS and name and path.exists():
        return "folder" if path.is_dir() else "table"
    if name not in BENCHMARKS and (path.name != name or path.suffix):
        raise FlatshotError(f"{name} is not a folder or a file; give class folders, a table or a benchmark's name")
    require_known("data set", name, BENCHMARKS)
    return "benchmark"


def _refuse(options: dict[str, Any], reason: str) -> None:
    for option, value in options.items():
        if value is not None:
            raise FlatshotError(f"{option} {reason}")
