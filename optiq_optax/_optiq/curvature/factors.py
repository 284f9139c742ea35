"""Factors of a dense symmetric matrix."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import diagonal, matvec, vecmat


class Elimination(NamedTuple):
    """A symmetric matrix with some variables eliminated, one column operation each.

    Attributes:
        schur: The Schur complement in the other variables; the diagonal keeps the pivots.
        motion: Column j moves variable j by 1, and the variables eliminated before it by
            whatever keeps their residuals still.
        eliminated: The mask of eliminated variables.
    """

    schur: Array
    motion: Array
    eliminated: Array

    def eliminate(self, index: Array, wanted: Array) -> Elimination:
        """Eliminate one more variable, if `wanted`."""
        eliminated = self.eliminated | ((jnp.arange(len(self.schur)) == index) & wanted)
        schur, motion = _subtract_column(self.schur, self.motion, index, wanted & ~eliminated)
        return Elimination(schur, motion, eliminated)


def _subtract_column(schur: Array, motion: Array, index: Array, rest: Array) -> tuple[Array, Array]:
    """Clear row `index` of the columns in the mask `rest`."""

    def column(matrix: Array) -> Array:
        return lax.dynamic_slice_in_dim(matrix, index, 1, -1, allow_negative_indices=False)

    row = lax.dynamic_slice_in_dim(schur, index, 1, allow_negative_indices=False)
    multipliers = jnp.where(rest[None, :], row / column(row), 0)
    return schur - column(schur) * multipliers, motion - column(motion) * multipliers


def eliminate_all(matrix: Array, basis: Array) -> tuple[Array, Array]:
    """The `schur` of a whole `Elimination`, and `basis` times its `motion`."""
    n = len(matrix)
    return lax.fori_loop(
        0,
        n,
        lambda k, pair: _subtract_column(pair[0], pair[1], k, jnp.arange(n) > k),
        (matrix, basis),
    )


class InverseRoot(NamedTuple):
    """A block's inverse as `root @ root.T`."""

    root: Array
    ok: Array

    @classmethod
    def of(cls, matrix: Array, basis: Array) -> InverseRoot:
        """For `basis @ inv(matrix) @ basis.T`, by elimination."""
        schur, motion = eliminate_all(matrix, basis)
        pivots = diagonal(schur)
        return cls(motion * lax.rsqrt(pivots)[None, :], jnp.all(pivots > 0))

    def solve(self, rhs: Array) -> Array:
        return matvec(self.root, vecmat(rhs, self.root))


def cholesky(matrix: Array) -> tuple[Array, Array]:
    """The lower factor, and whether there is one. A failure fills it with NaN."""
    lower = lax.linalg.cholesky(matrix.T, symmetrize_input=False)  # LAPACK reads by columns.
    return lower, lower[-1, -1] > 0


class Cholesky(NamedTuple):
    """A block as `lower @ lower.T`: in the columns of `basis` if `rebased`, else as it stands."""

    lower: Array
    block: Array
    basis: Array
    rebased: Array
    ok: Array

    @classmethod
    def of(cls, matrix: Array, block: Array, basis: Array, rebased: Array) -> Cholesky:
        lower, ok = cholesky(matrix)
        return cls(lower, block, basis, rebased, ok)

    def solve(self, rhs: Array) -> Array:
        rhs = lax.cond(self.rebased, lambda: vecmat(rhs, self.basis), lambda: rhs)
        rhs = jnp.where(self.block | self.rebased, rhs, 0)
        solved = jax.scipy.linalg.cho_solve((self.lower, True), rhs)
        solved = lax.cond(self.rebased, lambda: matvec(self.basis, solved), lambda: solved)
        return jnp.where(self.block, solved, 0)
