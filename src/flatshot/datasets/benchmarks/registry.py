"""The benchmarks by name."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from flatshot.datasets.benchmarks.digits import digit_pairs, multi_mnist
from flatshot.datasets.benchmarks.graph_files import corafull, gnn_benchmark, planetoid
from flatshot.datasets.benchmarks.omniglot import omniglot
from flatshot.datasets.benchmarks.photos import cifar_fs, fc100, mini_imagenet
from flatshot.datasets.graphs import GRAPH_EPISODE, split_graph
from flatshot.datasets.splitting import EpisodeSize, Labelled


@dataclass(frozen=True)
class Benchmark:
    """A data set that `load` knows by name.

    Examples:
        >>> import flatshot as fs
        >>> digits = fs.datasets.BENCHMARKS["digits"]
        >>> digits.kind, digits.defaults
        ('image', {'ways': 5, 'shots': 1, 'queries': 15})
    """

    kind: str
    """What one input is, as in `InputSpec.kind`."""
    paper: str
    """Who made it, and who split it."""
    size: str
    """Its classes and inputs, in words."""
    terms: str
    """On which it may be used."""
    read: Callable[[int], Labelled] | None = field(repr=False)
    """From `split_seed` to the examples; `None` for the sinusoid, which has no classes."""
    episode: EpisodeSize = field(default_factory=EpisodeSize)
    """Its usual episode size."""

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
"""The data sets that `load` knows by name."""
