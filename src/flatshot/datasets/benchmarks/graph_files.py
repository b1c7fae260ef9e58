"""The published graphs: Planetoid's pickles (Yang, Cohen and Salakhutdinov, 2016) and sparse `.npz` files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from flatshot.datasets.benchmarks.downloads import fetch, parsing
from flatshot.datasets.benchmarks.pickles import as_array, as_sparse, checked_csr, read_pickle
from flatshot.datasets.graphs import LabelledGraph

PLANETOID_URL = "https://github.com/kimiyoung/planetoid/raw/master/data/"
GNN_BENCHMARK_URL = "https://github.com/shchur/gnn-benchmark/raw/master/data/npz/"
GRAPH2GAUSS_URL = "https://github.com/abojchevski/graph2gauss/raw/master/data/"
_PLANETOID_CHECKSUMS: dict[str, dict[str, str | None]] = {
    "citeseer": {
        "ind.citeseer.allx": "28486b4b9c4ee076b4eee2febd89ba86",
        "ind.citeseer.ally": "f0df7e5f859245e32987bfd224d01657",
        "ind.citeseer.tx": "c25ab826a7e95c0922ab625de705f7df",
        "ind.citeseer.ty": "356894a73b7a7eff43c3580f2fcf92a4",
        "ind.citeseer.graph": "5f88483d5f5cc2b26b987bbbfb695005",
        "ind.citeseer.test.index": "70af39d4dff8aaa5c63f8dc526b16534",
    },
    "cora": {
        "ind.cora.allx": "c9083193a57057dd1238321e140194d7",
        "ind.cora.ally": "125d70817fe1fdbfdcad991995e81579",
        "ind.cora.tx": "b29c36916768e1d2f55391c1aa9317ac",
        "ind.cora.ty": "48bf43f54fa5b86089a4bd0299795f10",
        "ind.cora.graph": "b37c419cec179f45834467630c278e4c",
        "ind.cora.test.index": "9b822cae1d01f41e8bf8782e20367c0e",
    },
}


def planetoid(name: str) -> LabelledGraph:
    """CiteSeer or Cora. The files hold the first nodes in order, and the rest in the order that an index file gives."""
    first_x, first_y, last_x, last_y, links, index = fetch("planetoid", PLANETOID_URL, _PLANETOID_CHECKSUMS[name])
    features = [_unpickle(path, lambda record: as_sparse(record).toarray()) for path in (first_x, last_x)]
    labels = [_unpickle(path, lambda record: as_array(record).argmax(1)) for path in (first_y, last_y)]
    edges = _unpickle(links, lambda lists: torch.tensor([(a, b) for a, ends in lists.items() for b in ends]).T)
    with parsing(index):
        listed = np.concatenate([np.arange(len(features[0])), np.loadtxt(index, np.int64)])
        # Fifteen of CiteSeer's nodes are listed nowhere: they keep their edges, with no features and no class.
        nodes = listed.max() + 1
        x, y = np.zeros((nodes, features[0].shape[1]), np.float32), np.full(nodes, -1, np.int64)
        x[listed], y[listed] = np.concatenate(features), np.concatenate(labels)
    return LabelledGraph(torch.from_numpy(x), edges, torch.from_numpy(y))


def gnn_benchmark(file_name: str) -> LabelledGraph:
    """A graph of Shchur et al. (2018)."""
    return _read_npz(*fetch("gnn-benchmark", GNN_BENCHMARK_URL, {file_name: None}, check=_read_npz))


def corafull() -> LabelledGraph:
    """The whole Cora citation graph, from Bojchevski and Günnemann (2018)."""
    return _read_npz(*fetch("corafull", GRAPH2GAUSS_URL, {"cora.npz": None}, check=_read_npz))


def _unpickle(path: Path, convert: Callable[[Any], Any]) -> Any:
    with parsing(path), path.open("rb") as file:
        return convert(read_pickle(file))


def _read_npz(path: Path) -> LabelledGraph:
    with parsing(path), path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
        adjacency, words = (
            checked_csr(*(arrays[f"{matrix}_{part}"] for part in ("data", "indices", "indptr", "shape")))
            for matrix in ("adj", "attr")
        )
        labels = arrays["labels"].astype(np.int64)
        if not adjacency.shape == (words.shape[0], len(labels)) == adjacency.shape[::-1]:
            raise ValueError("its edges, features and labels count different numbers of nodes")
    # Word counts become presence or absence, as in PyTorch Geometric, whose loader the published results used.
    x = (words > 0).astype(np.float32).toarray()
    return LabelledGraph(*map(torch.from_numpy, (x, np.array(adjacency.nonzero(), np.int64), labels)))
