"""Times G-Meta and AMM-GNN beside plain PyTorch loops, and prints the Markdown table of docs/graphs.md.

Methods that do not read the graph themselves are left to benchmarks/methods.py.
"""

import argparse
import itertools
import time
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse

import flatshot as fs
from flatshot.methods.graph import sample

DATA, SHOTS = ("citeseer", "amazon-computers"), (1, 5)
METHODS = [name for name, each in fs.methods.METHODS.items() if each.method.subgraphs or each.method.scales_features]


def make_learner(data, method, dropout):
    options = {"inputs": data.train.context.features.shape[1], "outputs": data.train.ways, "dropout": dropout}
    return fs.Learner(fs.models.build(fs.models.Blueprint("gcn", options)), method)


def as_tensor(matrix):
    """In the layout that multiplies fastest, forward and backward."""
    if not sparse.issparse(matrix):
        return torch.from_numpy(matrix)
    if np.prod(matrix.shape) < 10_000:
        return torch.from_numpy(matrix.toarray())
    matrix = matrix.tocsr().sorted_indices()
    with warnings.catch_warnings(action="ignore"):
        rows = torch.sparse_csr_tensor(matrix.indptr, matrix.indices, matrix.data, matrix.shape)
    return rows.to_sparse_coo() if matrix.nnz < 20_000 else rows


class PlainLoop:
    """The same method in ordinary autograd, with sparse matrices that are cut out once an episode.

    As defined, G-Meta encodes subgraph by subgraph and AMM-GNN the whole graph. `tuned` joins the subgraphs into one
    block-diagonal matrix, and crops the whole graph to two hops.
    """

    def __init__(self, learner, graph, tuned):
        self.learner, self.dense_features, self.tuned = learner, graph.features, tuned
        size, features = len(graph.features), graph.features.numpy()
        self.features = features if (features != 0).mean() > 0.15 else sparse.csr_array(features)
        links = sparse.csr_array((np.ones(graph.edges.shape[1], "f"), graph.edges.numpy()), shape=(size, size))
        links += sparse.eye_array(size, dtype="f")
        self.adjacency = sparse.csr_array(links / links.sum(1)[:, None])
        self.whole = as_tensor(self.features), as_tensor(self.adjacency)

    def cut_out(self, nodes):
        """Pieces of graph, each as its features and its two layers' matrices."""
        rows = self.adjacency[nodes.numpy()]
        if self.learner.method.subgraphs:
            reach = rows @ self.adjacency
            members = np.split(reach.indices, reach.indptr[1:-1])
            blocks = [self.adjacency[each][:, each] for each in members]
            means = [torch.from_numpy(block.sum(0)[None] / block.shape[0]) for block in blocks]
            if self.tuned:
                members, blocks, means = [reach.indices], [sparse.block_diag(blocks)], [torch.block_diag(*means)]
            pieces = zip(members, blocks, means, strict=True)
            return [(as_tensor(self.features[each]), as_tensor(block), mean) for each, block, mean in pieces]
        if not self.tuned:
            return [(*self.whole, as_tensor(rows))]
        near = np.unique(rows.indices)
        far = np.unique(self.adjacency[near].indices)
        return [tuple(map(as_tensor, (self.features[far], self.adjacency[near][:, far], rows[:, near])))]

    def loss(self, weights, scale, pieces, labels):
        first, bias, *linears = weights
        first, rate = first if scale is None else scale * first, self.learner.model.dropout
        pooled = torch.cat([pool @ F.dropout((links @ (x @ first) + bias).relu(), rate) for x, links, pool in pieces])
        return F.cross_entropy(F.linear(F.linear(pooled, *linears[:2]), *linears[2:]), labels)

    def step(self, episode):
        learner, scale, (support,), (query,) = self.learner, None, episode.support_x, episode.query_x
        if learner.method.scales_features:
            scale = 1 + 0.01 * learner.meta_model.reader.attention(self.dense_features[sample(support)].T)
        weights, pieces = list(learner.model.parameters()), self.cut_out(support)
        for _ in range(learner.method.inner_steps):
            slopes = torch.autograd.grad(self.loss(weights, scale, pieces, episode.support_y[0]), weights)
            weights = [w.sub(slope, alpha=learner.method.inner_lr) for w, slope in zip(weights, slopes, strict=True)]
        loss = self.loss(weights, scale, self.cut_out(query), episode.query_y[0])
        learner.zero_grad()
        loss.backward()
        learner.optimizer.step()
        return loss.detach()


def contenders(data, method, dropout):
    ours, *theirs = (make_learner(data, method, dropout=dropout) for _ in range(3))
    return ours, *(
        PlainLoop(each, data.train.context, tuned) for each, tuned in zip(theirs, (False, True), strict=True)
    )


def milliseconds(contender, episodes, clock):
    """The mean for an outer step, after one that warms up."""
    contender.step(episodes[:1])
    began = clock()
    for number in range(1, len(episodes)):
        contender.step(episodes[number : number + 1])
    return 1000 * (clock() - began) / (len(episodes) - 1)


def speed(options):
    print(f"Milliseconds an outer step, on {torch.get_num_threads()} threads\n")
    print("| Data | Method | Shots | flatshot | Loop as defined | Tuned loop |\n|---|---|---|---|---|---|")
    for name, method, shots in itertools.product(options.data, options.methods, SHOTS):
        data = fs.datasets.load(name, shots=shots)
        if shots == SHOTS[0]:
            loss, *others = (each.step(data.train.sample(1, seed=1)) for each in contenders(data, method, dropout=0))
            torch.testing.assert_close(others, [loss] * len(others), rtol=1e-2, atol=1e-3)
        count, rounds = (21, 5) if name == "citeseer" else (5, 1)
        entrants = contenders(data, method, dropout=0.5)
        # Each round has new episodes, since flatshot keeps the neighbourhoods that it has cut out.
        times = [
            [milliseconds(each, data.train.sample(count, seed=seed), options.clock) for each in entrants]
            for seed in range(rounds)
        ]
        ours, *loops = np.median(times, axis=0)
        beside = " | ".join(f"{loop:.1f} ({loop / ours:.1f}×)" for loop in loops)
        print(f"| {name} | {method} | {shots} | {ours:.1f} | {beside} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", choices=DATA, default=DATA)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument(
        "--cpu-time",
        dest="clock",
        action="store_const",
        const=time.process_time,
        default=time.perf_counter,
        help="for a busy machine",
    )
    speed(parser.parse_args())


if __name__ == "__main__":
    main()
