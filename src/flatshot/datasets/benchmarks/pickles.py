"""Published pickles, read so that nothing in them can run.

A pickle calls whatever it names. Here the few names that arrays need all give an inert `_Record`, and any other name
is refused. `as_array` and `as_sparse` then build the real thing from the recorded bytes.
"""

import pickle
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

_RECORDED = {
    *("numpy.ndarray", "numpy.dtype", "numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct"),
    *("scipy.sparse.csr.csr_matrix", "scipy.sparse._csr.csr_matrix", "__builtin__.list", "builtins.list"),
}


class _Record:
    """Stands in for a class: keeps what it was called with and the state it was given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match f"{module}.{name}":
            case "collections.defaultdict":
                return lambda *_: {}
            case "_codecs.encode":  # Bytes, as Python 3 writes them for Python 2.
                return lambda text, _: text
            case known if known in _RECORDED:
                return _Record
            case other:
                raise pickle.UnpicklingError(f"it would run {other}, which is refused")


def read_pickle(file: IO[bytes]) -> Any:
    """The plain values of a pickle from Python 2 or 3, with records in place of arrays."""
    return _Unpickler(file, encoding="latin1").load()


def as_array(record: _Record) -> NDArray[Any]:
    """The read-only NumPy array that was pickled as `record`."""
    _, shape, dtype, fortran, raw = record.state
    element = np.dtype(dtype.arguments[0]).newbyteorder(dtype.state[1])
    values = np.frombuffer(raw.encode("latin1") if isinstance(raw, str) else raw, element)
    return values.reshape(shape, order="F" if fortran else "C")


def as_sparse(record: _Record) -> Any:
    """The SciPy matrix that was pickled as `record`."""
    data, indices, indptr = (as_array(record.state[part]) for part in ("data", "indices", "indptr"))
    return checked_csr(data, indices, indptr, record.state["_shape"])


def checked_csr(data: NDArray[Any], indices: NDArray[Any], indptr: NDArray[Any], shape: Any) -> Any:
    """A sparse matrix from a file's arrays. SciPy trusts indices unless asked to check them."""
    matrix = sparse.csr_array((data, indices, indptr), shape=tuple(shape), copy=True)
    matrix.check_format(full_check=True)
    return matrix
