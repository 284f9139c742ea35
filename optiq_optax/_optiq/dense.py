"""The dense Hessian form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.cpu import MAX_ELEMENTS

# Up to this size elimination in `jnp` beats LAPACK, above all under `vmap`.
SMALL = 16


def matvec(matrix: Array, vector: Array) -> Array:
    """`matrix @ vector`, never in TF32. A small one is a reduction, to fuse with its neighbours."""
    if matrix.size > MAX_ELEMENTS:
        return jnp.dot(matrix, vector, precision="highest")
    return jnp.sum(matrix * vector[None, :], axis=1)


def vecmat(vector: Array, matrix: Array) -> Array:
    """`vector @ matrix`, likewise, with no transposed copy."""
    if matrix.size > MAX_ELEMENTS:
        return jnp.dot(vector, matrix, precision="highest")
    return jnp.sum(matrix * vector[:, None], axis=0)


def dot(a: Array, b: Array) -> Array:
    """`a @ b`, as a reduction for the same reasons."""
    return jnp.sum(a * b)


def norm(vector: Array) -> Array:
    """The Euclidean length."""
    return jnp.sqrt(dot(vector, vector))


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

    @classmethod
    def of(cls, matrix: Array) -> "Elimination":
        """Nothing eliminated yet."""
        n = len(matrix)
        return cls(matrix, jnp.eye(n, dtype=matrix.dtype), jnp.zeros(n, bool))

    def eliminate(self, index: Array | int, wanted: Array | bool = True) -> "Elimination":
        """Eliminate one more variable, if `wanted`."""
        eliminated = self.eliminated | ((jnp.arange(len(self.schur)) == index) & wanted)
        column = self.schur[:, index]
        multipliers = jnp.where(wanted & ~eliminated, column / column[index], 0)[None, :]
        return Elimination(
            self.schur - column[:, None] * multipliers,
            self.motion - self.motion[:, index][:, None] * multipliers,
            eliminated,
        )

    def factor(self) -> "InverseRoot":
        """The factor of the eliminated block."""
        pivots = diagonal(self.schur)
        usable = self.eliminated & (pivots > 0)
        weights = jnp.where(usable, lax.rsqrt(jnp.where(usable, pivots, 1)), 0)
        root = jnp.where(usable[None, :], self.motion * weights[None, :], 0)
        return InverseRoot(root, jnp.all(usable == self.eliminated))


class InverseRoot(NamedTuple):
    """A block's inverse as `root @ root.T`."""

    root: Array
    ok: Array

    def solve(self, rhs: Array) -> Array:
        return matvec(self.root, vecmat(rhs, self.root))


class Cholesky(NamedTuple):
    """A block as `upper.T @ upper`, with the identity outside it.

    LAPACK reads `upper.T` in column order, so solves need no transposed copy.
    """

    upper: Array
    block: Array
    ok: Array

    def solve(self, rhs: Array) -> Array:
        return jax.scipy.linalg.cho_solve((self.upper.T, True), jnp.where(self.block, rhs, 0))

    def inverse_root(self) -> InverseRoot:
        selected = jnp.diag(self.block.astype(self.upper.dtype))
        inverse = jax.scipy.linalg.solve_triangular(self.upper.T, selected, lower=True)
        return InverseRoot(inverse.T, self.ok)


def diagonal(matrix: Array) -> Array:
    """A strided slice, which fuses where `jnp.diagonal` gathers."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


class DenseHessian(NamedTuple):
    """An n by n array behind the `Hessian` interface."""

    entries: Array

    def diagonal(self) -> Array:
        return diagonal(self.entries)

    def multiply(self, vector: Array) -> Array:
        return matvec(self.entries, vector)

    def multiply_abs(self, vector: Array) -> Array:
        return matvec(jnp.abs(self.entries), vector)

    def scaled(self, weights: Array) -> "DenseHessian":
        entries = self.entries * weights[:, None] * weights[None, :]
        return DenseHessian(jnp.where(jnp.isfinite(entries), entries, 0))

    def shifted_block(self, block: Array, shift: Array) -> Array:
        """The block plus `shift` on its diagonal, and the identity outside it."""
        inside = jnp.where(block[:, None] & block[None, :], self.entries, 0)
        on_diagonal = jnp.eye(len(block), dtype=bool)
        return inside + jnp.where(on_diagonal, jnp.where(block, shift, 1)[:, None], 0)

    def factor(self, block: Array, shift: Array) -> InverseRoot | Cholesky:
        matrix = self.shifted_block(block, shift)
        if len(block) > SMALL:
            upper = lax.linalg.cholesky(matrix.T, symmetrize_input=False).T
            return Cholesky(upper, block, jnp.all(diagonal(upper) > 0))
        elimination = lax.fori_loop(
            0, len(block), lambda index, partial: partial.eliminate(index), Elimination.of(matrix)
        )
        return elimination._replace(eliminated=block).factor()
