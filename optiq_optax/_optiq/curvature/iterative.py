"""Conjugate gradients on the host, for a pattern whose factor would fill in."""

import itertools
import threading

import numpy as np
import scipy.sparse

from optiq_optax._optiq.curvature.fill import Fill
from optiq_optax._optiq.curvature.ldl import LDL, Tridiagonal
from optiq_optax._optiq.curvature.packing import mirrored

# A pattern is factored if that costs no more than this many iterations, or is quick in any case.
_ITERATIONS_PER_STEP = 1000
_QUICK = 1e7
# An iteration costs about one operation of a factorisation for each entry, and this many for each
# variable. A step takes about so many solves.
_PER_VARIABLE, _SOLVES_PER_STEP = 4, 4
# About the chance that a matrix passes for definite though it is not.
_DOUBT = 1e-4
# SciPy warns of a matrix that is stored by more diagonals than this.
_MOST_DIAGONALS = 100


def solver_for(upper: scipy.sparse.csc_matrix) -> Solver:
    """The quicker way to solve with matrices whose upper triangle has this pattern."""
    if upper.shape[0] > 1 and scipy.sparse.triu(upper, 2).nnz == 0:
        return Tridiagonal(upper)
    budget = max(_ITERATIONS_PER_STEP * _iteration_cost(upper), _QUICK)
    fill = Fill(upper, budget)
    return fill.whole if fill.within(budget) and fill.whole else Iterative(upper, fill)


def _iteration_cost(upper: scipy.sparse.csc_matrix) -> int:
    return 2 * upper.nnz + _PER_VARIABLE * upper.shape[0]


class Iterative:
    """Has the methods of `LDL`. It works on the matrix scaled to a unit diagonal.

    A matrix so ill-conditioned that iterating has cost as much as a factor would is factored after
    all. So no matrix costs more than a few times what the better of the two ways does.
    """

    def __init__(self, upper: scipy.sparse.csc_matrix, fill: Fill) -> None:
        self._upper, self._fill, self._lock = upper, fill, threading.Lock()
        both = mirrored(upper)
        both.data += 1  # So that 0 is free to mark the padding of a diagonal.
        rows, columns = both.nonzero()
        if np.unique(rows - columns).size <= min(1.5 * both.nnz / upper.shape[0], _MOST_DIAGONALS):
            both = both.todia()  # A regular mesh, whose products then need no indices.
        self._sources, self._matrix = both.data, both.astype(np.float64)
        self._columns = np.repeat(np.arange(upper.shape[0]), np.diff(upper.indptr))
        self._random = np.random.default_rng(0).normal(size=upper.shape[0])
        self._entries, self._scale = np.zeros(0), np.zeros(0)
        self._concave = np.zeros(upper.shape[0])
        self._factor: LDL | None = None

    def __reduce__(self) -> tuple:
        return solver_for, (self._upper,)

    @np.errstate(all="ignore")
    def is_definite(self, entries: np.ndarray) -> bool:
        """While every curvature that CG meets is positive, so are the roots of its polynomial.

        The residual then keeps all that the right-hand side has along the eigenvectors of
        eigenvalues <= 0. For a standard normal one, that is above `_DOUBT` but for that chance.
        """
        with self._lock:
            if not self._load(entries):
                return False
            # Gershgorin's theorem, for the matrix as it was given.
            if np.all(abs(self._matrix) @ (1 / self._scale) < 2 / self._scale):
                return True
            # The damping is raised a little at a time, so the last proof often still holds.
            if _dot(self._concave, self._matrix @ self._concave) < 0:
                return False
            definite = self._iterate(self._random, _DOUBT)[1]
            return definite if self._factor is None else self._factor.is_definite(entries)

    @np.errstate(all="ignore")
    def solve(self, entries: np.ndarray, rhs: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
        """Until the scaled residual is below `tolerance` times the first."""
        with self._lock:
            if not rhs.any() or not self._load(entries):
                return rhs
            scaled = self._scale * rhs
            size = np.abs(scaled).max()  # So that no square overflows or vanishes.
            scaled /= size
            solution = self._iterate(scaled, float(tolerance) * _dot(scaled, scaled) ** 0.5)[0]
            if self._factor is not None:
                return self._factor.solve(entries, rhs, tolerance)
            return size * self._scale * solution

    def _load(self, entries: np.ndarray) -> bool:
        """Make this the current matrix, unless its diagonal already shows that it is indefinite."""
        if not np.array_equal(entries, self._entries):
            diagonal = entries[self._upper.indptr[1:] - 1].astype(np.float64)
            if not np.all((diagonal > 0) & (diagonal < np.inf)):
                return False
            self._entries, self._scale, self._factor = entries.copy(), diagonal**-0.5, None
            scaled = entries * self._scale[self._upper.indices] * self._scale[self._columns]
            np.take(np.append(0, scaled), self._sources, out=self._matrix.data, mode="clip")
        return True

    def _iterate(self, rhs: np.ndarray, target: float) -> tuple[np.ndarray, bool]:
        """The solution, and whether every curvature was positive. Or else it sets `_factor`."""
        solution, residual, direction = np.zeros_like(rhs), rhs.copy(), rhs.copy()
        square, cost = _dot(rhs, rhs), _SOLVES_PER_STEP * _iteration_cost(self._upper)
        for count in itertools.count():
            if self._fill.within(count * cost):
                self._factor = self._fill.whole
            if self._factor is not None or not square > target**2:
                break
            product = self._matrix @ direction
            if not (curvature := _dot(direction, product)) > 0:
                self._concave = direction
                return solution, False
            product *= square / curvature
            residual -= product
            solution += np.multiply(direction, square / curvature, out=product)
            last, square = square, _dot(residual, residual)
            direction *= square / last
            direction += residual
        return solution, True


Solver = Tridiagonal | LDL | Iterative


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    """Not by BLAS, whose threads would compete with XLA's."""
    return float(np.einsum("i,i", a, b))
