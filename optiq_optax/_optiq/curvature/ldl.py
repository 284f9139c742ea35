"""Sparse LDL' factorisation on the host, by qdldl or LAPACK."""

import threading

import numpy as np
import scipy.sparse
from scipy.linalg import lapack

from optiq_optax._optiq.extras import require


class LDL:
    """Solves with matrices that share one pattern, which is ordered and analysed once.

    Each call names its matrix in full, so calls are pure: solves in other threads or `vmap` lanes
    can cost this one a refactorisation, but cannot change its result.
    """

    def __init__(self, upper: scipy.sparse.csc_matrix) -> None:
        """`upper` is the upper triangle of the pattern, with its diagonal."""
        self._matrix = upper.astype(np.float64)
        self._matrix.data[:] = 0
        self._matrix.setdiag(1)
        self._solver = require("qdldl", "sparse").Solver(self._matrix, upper=True)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple:
        return LDL, (self._matrix,)

    def operations(self) -> float:
        """About how many multiplications a factorisation takes."""
        return float(np.sum(np.diff(self._solver.factors()[0].indptr) ** 2.0)) / 2

    def _factor(self, entries: np.ndarray) -> None:
        if not np.array_equal(entries, self._matrix.data):
            self._matrix.data[:] = entries
            self._solver.update(self._matrix, upper=True)

    def is_definite(self, entries: np.ndarray) -> bool:
        """Whether the matrix with these upper entries is positive definite."""
        with self._lock:
            self._factor(entries)
            return bool(np.all(self._solver.factors()[1] > 0))

    def solve(self, entries: np.ndarray, rhs: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
        del tolerance
        if not rhs.any():  # As for an empty block, whose matrix was never meant to be factored.
            return rhs
        with self._lock:
            self._factor(entries)
            return self._solver.solve(rhs.astype(np.float64))


class Tridiagonal:
    """The same for a chain, by LAPACK, which takes half the time. It needs two variables."""

    def __init__(self, upper: scipy.sparse.csc_matrix) -> None:
        self._diagonal = upper.indptr[1:].astype(np.intp) - 1
        self._linked = np.diff(upper.indptr)[1:] > 1
        self._last: tuple = (None,)

    def _factor(self, entries: np.ndarray) -> tuple:
        last = self._last  # Read once, since another thread may replace it.
        if not np.array_equal(entries, last[0]):
            beside = entries[self._diagonal[1:] - 1] * self._linked
            self._last = last = entries.copy(), *lapack.dpttrf(entries[self._diagonal], beside)
        return last[1:]

    def is_definite(self, entries: np.ndarray) -> bool:
        return bool(np.all(self._factor(entries)[0] > 0))

    def solve(self, entries: np.ndarray, rhs: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
        del tolerance
        return lapack.dpttrs(*self._factor(entries)[:2], rhs)[0] if rhs.any() else rhs
