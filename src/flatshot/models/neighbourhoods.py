"""The part of a graph that a two-layer GCN reads for a few nodes, cut out once and kept as ready matrices.

Â is the row-normalised A + I and X the features. Each layer is a product with a matrix that holds no weights: the
first with rows of ÂX, which gives the hidden rows, and the second with rows of Â, which pools them for each node.
"""

import math
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from flatshot.core.errors import FlatshotError

Array: TypeAlias = Any
"""A NumPy array or a SciPy CSR array."""

_DENSE_ABOVE, _DENSE_SIZE = 0.15, 2**12
_KEPT_BYTES, _KEPT_COUNT = 192 * 2**20, 2048


class _Rows(NamedTuple):
    """The parts of a CSR array. SciPy takes longer to make one of them than a small one takes to use."""

    data: Array
    indices: Array
    indptr: Array
    shape: tuple[int, int]

    def toarray(self) -> Array:
        dense = np.zeros(self.shape, self.data.dtype)
        dense[np.arange(len(dense)).repeat(self.indptr[1:] - self.indptr[:-1]), self.indices] = self.data
        return dense


class Matrix:
    """Multiplies tensors of one dtype and device from the left."""

    def __init__(self, array: Array | _Rows, dtype: torch.dtype, device: torch.device) -> None:
        if not isinstance(array, np.ndarray) and math.prod(array.shape) <= _DENSE_SIZE:
            array = array.toarray()
        self._array, self._dtype, self._device = array, dtype, device
        *indices, values = (array,) if isinstance(array, np.ndarray) else (array.indices, array.indptr[:-1], array.data)
        self._indices = [torch.from_numpy(part).to(device) for part in indices]
        self._values = torch.from_numpy(values).to(device, dtype)
        self.nbytes = sum(part.nbytes for part in (*self._indices, self._values))

    def __matmul__(self, dense: Tensor) -> Tensor:
        if not self._indices:
            return self._values.mm(dense)
        # On narrow operands this is several times faster than PyTorch's own sparse product.
        columns, starts = self._indices
        return torch.embedding_bag(dense, columns, starts, False, 0, False, self._values)[0]

    @cached_property
    def transposed(self) -> "Matrix":
        if isinstance(array := self._array, np.ndarray):
            return Matrix(array.T, self._dtype, self._device)
        columns = sparse.csc_array((array.data, array.indices, array.indptr), shape=array.shape[::-1])
        return Matrix(columns.tocsr(), self._dtype, self._device)


@dataclass(frozen=True)
class Neighbourhood:
    factors: list[Matrix]
    """Of the first layer's matrix, to apply in turn."""
    pool: Matrix

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in (*self.factors, self.pool))

    def of_features(self, dense: Tensor) -> Tensor:
        """`[features, width]` to the hidden rows."""
        for factor in self.factors:
            dense = factor @ dense
        return dense

    def to_features(self, dense: Tensor) -> Tensor:
        """The transpose of `of_features`."""
        for factor in reversed(self.factors):
            dense = factor.transposed @ dense
        return dense


class _Neighbourhoods:
    """One graph, and the neighbourhoods lately cut from it."""

    def __init__(self, features: Tensor, edges: Tensor) -> None:
        self.edges, self.versions = edges, _versions(features, edges)
        size, ends = len(features), edges.numpy(force=True).astype(np.int32)
        values = features.to(torch.promote_types(features.dtype, torch.float32)).numpy(force=True)
        is_dense = np.count_nonzero(values) > _DENSE_ABOVE * values.size
        # The copy lets `features`, and with it this entry, be freed.
        self._features: Array = values.copy() if is_dense else sparse.csr_array(values)
        links = sparse.csr_array((np.ones(ends.shape[1], bool), ends), shape=(size, size))
        self._adjacency = (links + links.T + sparse.eye_array(size, dtype=bool)).astype(values.dtype)
        self._degrees = np.diff(self._adjacency.indptr).astype(values.dtype)
        self._adjacency.data /= np.repeat(self._degrees, np.diff(self._adjacency.indptr))
        self._kept: dict[Hashable, Neighbourhood] = {}
        self._kept_bytes, self._lock = 0, threading.Lock()

    def get(self, nodes: list[int], subgraphs: bool, dtype: torch.dtype) -> Neighbourhood:
        key = (*nodes, subgraphs, dtype)
        if (neighbourhood := self._kept.get(key)) is None:
            if not 0 <= min(nodes) <= max(nodes) < len(self._degrees):
                raise FlatshotError(f"node numbers must be from 0 to {len(self._degrees) - 1} in this graph")
            arrays = (self._subgraphs if subgraphs else self._neighbours)(np.array(nodes))
            *factors, pool = (Matrix(array, dtype, self.edges.device) for array in arrays)
            self._keep(key, neighbourhood := Neighbourhood(factors, pool))
        return neighbourhood

    def _keep(self, key: Hashable, neighbourhood: Neighbourhood) -> None:
        """Tasks that are computed together take their steps in turn, so all their neighbourhoods must fit."""
        with self._lock:
            while self._kept and (self._kept_bytes > _KEPT_BYTES or len(self._kept) > _KEPT_COUNT):
                self._kept_bytes -= self._kept.pop(next(iter(self._kept))).nbytes
            if self._kept.setdefault(key, neighbourhood) is neighbourhood:
                self._kept_bytes += neighbourhood.nbytes

    @cached_property
    def _propagated(self) -> Array:
        return self._adjacency @ self._features

    def _neighbours(self, nodes: Array) -> tuple[Array, ...]:
        """The whole graph's answer needs a hidden row only for each neighbour."""
        neighbours, pool = _without_empty_columns(self._adjacency[nodes])
        return self._propagated[neighbours], pool

    def _subgraphs(self, nodes: Array) -> tuple[Array, ...]:
        """A hidden row for each member of each node's 2-hop subgraph, which keeps Â's entries among its members."""
        reach = self._adjacency[nodes] @ self._adjacency
        members, sizes = reach.indices, np.diff(reach.indptr)
        links = self._adjacency[members]
        cuts = links.indptr[reach.indptr]
        for is_member, start, end in zip(reach.toarray() > 0, cuts, cuts[1:], strict=False):
            links.data[start:end] *= is_member.take(links.indices[start:end])
        links.eliminate_zeros()
        # Mean pooling after the second layer weighs a member by its column's mean, and links go both ways.
        shares = self._degrees[members] * (links @ (1 / self._degrees)) / np.repeat(sizes, sizes)
        rows = np.arange(len(members), dtype=members.dtype)
        pool = _Rows(shares, rows, reach.indptr, (len(nodes), len(members)))
        distinct, links = _without_empty_columns(links)
        return self._features[distinct], links, pool


def _without_empty_columns(matrix: Array) -> tuple[Array, Array]:
    """The columns in use, and the matrix of those alone."""
    is_used = np.zeros(matrix.shape[1], bool)
    is_used[matrix.indices] = True
    used, places = np.flatnonzero(is_used), is_used.cumsum(dtype=matrix.indptr.dtype) - 1
    return used, _Rows(matrix.data, places.take(matrix.indices), matrix.indptr, (matrix.shape[0], len(used)))


_GRAPHS: dict[int, _Neighbourhoods] = {}
"""By the `id` of the features, for as long as those live."""


def neighbourhood_of(
    nodes: Tensor, features: Tensor, edges: Tensor, subgraphs: bool, dtype: torch.dtype
) -> Neighbourhood:
    """Every inner step of an episode asks for the same neighbourhood, and only the first pays for it."""
    if (kept := _GRAPHS.get(id(features))) is None:
        weakref.finalize(features, _GRAPHS.pop, id(features), None)
    if kept is None or kept.edges is not edges or kept.versions != _versions(features, edges):
        _GRAPHS[id(features)] = kept = _Neighbourhoods(features, edges)
    return kept.get(nodes.tolist(), subgraphs, dtype)


def _versions(*tensors: Tensor) -> list[int]:
    return [tensor._version for tensor in tensors if not tensor.is_inference()]
