"""Sparse LDL' factorisation on the host, by qdldl."""

import threading

import numpy as np
import scipy.sparse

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

    def _factor(self, entries: np.ndarray) -> None:
        if not np.array_equal(entries, self._matrix.data):
            self._matrix.data[:] = entries
            self._solver.update(self._matrix, upper=True)

    def is_definite(self, entries: np.ndarray) -> bool:
        """Whether the matrix with these upper entries is positive definite."""
        with self._lock:
            self._factor(entries)
            return bool(np.all(self._solver.factors()[1] > 0))

    def solve(self, entries: np.ndarray, rhs: np.ndarray) -> np.ndarray:
        if not rhs.any():  # As for an empty block, whose matrix was never meant to be factored.
            return rhs
        with self._lock:
            self._factor(entries)
            return self._solver.solve(rhs.astype(np.float64))
