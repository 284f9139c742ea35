"""The dense form: `jax.hessian`, taken again in a better basis where rounding hides a direction.

Forming H squares the conditioning of the data, so float32 loses the soft direction of an
intercept beside a year. The Hessian of u -> f(x + T u) does not, if the columns of T about
diagonalise H: they pass through the data before anything is squared.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import NO, YES, diagonal, integer, matmul, matvec, select, vecmat
from optiq_optax._optiq.curvature.factors import Cholesky, InverseRoot, eliminate_all
from optiq_optax._optiq.curvature.products import batch_width, exact_or, products
from optiq_optax._optiq.curvature.protocol import Hidden, ridge
from optiq_optax._optiq.tracing.capture import full_precision
from optiq_optax._optiq.tracing.objective import Objective

# Up to this size elimination in `jnp` beats LAPACK.
SMALL = 15
# Up to this size a product with the basis costs nothing beside the rest of a step.
_CHEAP_BASIS = 64
# How many products a CPU needs at once to reuse the data that it reads.
_USEFUL_WIDTH = 64
_CACHE_BYTES = 2**22
# The first change of basis resolves curvature down to about eps^1.5, and the second to eps².
_MAX_PASSES = 3
# The rounding of the basis itself gives a flat direction a curvature of up to this many eps².
_FLAT = 16.0


class Dense(NamedTuple):
    """An n by n Hessian behind the `Curvature` protocol.

    Attributes:
        entries: H, with 0 wherever `finite` is false.
        soft: The block that has been taken again in a better basis, if any.
        basis: T. Its rows are zero outside that block, and Σ_i T_ij² |H_ii| is about 1.
        rebased: TᵀHT.
    """

    entries: Array
    finite: Array
    soft: Array
    basis: Array
    rebased: Array

    @property
    def complete(self) -> Array:
        return YES

    def entries_at(self, objective: Objective, x: Array) -> Array:
        return _hessian(objective, x, self.basis, self.soft, NO)

    def evaluate(
        self, objective: Objective, x: Array, moved: Array, soft: Array
    ) -> tuple[Dense, Array]:
        eps = objective.program.hessian_eps
        first = jnp.where(moved, 0, jnp.where(self.resolves(soft), _MAX_PASSES, 1))

        def take(carry: tuple[Array, Array, Dense]) -> tuple[Array, Array, Dense]:
            index, count, last = carry
            basis, expected = lax.switch(
                index,
                [
                    lambda: (last.basis, jnp.zeros_like(x)),
                    lambda: (last._first_basis(soft), jnp.zeros_like(x)),
                    last._refined_basis,
                ],
            )
            matrix = _hessian(objective, x, basis, soft, index > 0)
            finite = lax.is_finite(matrix)
            matrix = lax.select(finite, matrix, jnp.zeros_like(matrix))
            entries, finite = select(index == 0, (matrix, finite), (last.entries, last.finite))
            # Curvature below the rounding of H is real if a second basis gives the same. It does
            # not if f itself holds a matrix such as XᵀX, whose rounding no basis can undo.
            own = diagonal(matrix)
            faint = (jnp.abs(own) < 4 * eps) & (own != 0)
            noise = faint & (index > 1) & ((jnp.abs(own - expected) > eps**1.4) | (own < 0))
            matrix = jnp.where(jnp.eye(x.size, dtype=bool) & noise[:, None], 0, matrix)
            again = jnp.any(lax.select(index == 0, soft, faint))
            new = Dense(entries, finite, soft & (index > 0), basis, matrix)
            return jnp.where(again, index + 1, _MAX_PASSES), count + 1, new

        carry = first, integer(0), self._replace(soft=self.soft & jnp.any(soft))
        _, count, new = lax.while_loop(lambda carry: carry[0] < _MAX_PASSES, take, carry)
        return new, count

    def _first_basis(self, soft: Array) -> Array:
        """Columns that make the block diagonal, as far as its entries show."""
        own = jnp.where(soft, jnp.abs(self.diagonal()), 0)
        scale, unit = jnp.where(own > 0, lax.rsqrt(own), 1), jnp.eye(len(own), dtype=own.dtype)
        matrix = jnp.where(soft[:, None] & soft[None, :], self.entries, 0)
        # A variable with no curvature gets an eigenvalue of its own, which keeps it apart.
        added = jnp.where(own > 0, ridge(jnp.ones_like(own)), -2 * len(own))
        matrix = matrix * scale[:, None] * scale[None, :] + unit * added[None, :]
        if len(own) > SMALL:
            vectors = lax.linalg.eigh(matrix, symmetrize_input=False)[0]
        else:
            vectors = eliminate_all(matrix, unit)[1]
            lengths = jnp.sum(vectors**2, axis=0)[None, :]
            # A pivot of 0 leaves columns that are not finite.
            vectors = jnp.where(lengths < jnp.inf, vectors * lax.rsqrt(lengths), unit)
        return jnp.where(soft, scale, 0)[:, None] * vectors

    def _refined_basis(self) -> tuple[Array, Array]:
        """Each column less its part along the stiffer ones, and the curvature to expect of it."""
        own = diagonal(self.rebased)[:, None]
        shares = jnp.where(jnp.abs(own) > jnp.abs(own.T), jnp.clip(self.rebased / own, -1, 1), 0)
        change = 0.9 * (jnp.eye(len(own), dtype=own.dtype) - shares)  # Shrunk, to round afresh.
        return matmul(self.basis, change), jnp.sum(change * matmul(self.rebased, change), axis=0)

    def diagonal(self) -> Array:
        return diagonal(self.entries)

    def multiply(self, vector: Array) -> Array:
        return matvec(self.entries, vector)

    def magnitude(self, vector: Array) -> Array:
        return matvec(jnp.abs(self.entries), vector)

    def resolves(self, block: Array) -> Array:
        return jnp.all(block == self.soft) | ~jnp.any(block)

    def factor(self, block: Array, shift: Array) -> InverseRoot | Cholesky:
        n, eps = len(block), float(jnp.finfo(shift.dtype).eps)
        rebased = jnp.all(block == self.soft) & jnp.any(block)
        on_diagonal = jnp.eye(n, dtype=bool)

        def plain() -> Array:
            inside = jnp.where(block[:, None] & block[None, :], self.entries, 0)
            added = jnp.where(block, shift + ridge(self.diagonal()), 1)
            return inside + jnp.where(on_diagonal, added[:, None], 0)

        def turned() -> Array:
            # A flat direction gets a large ridge, or noise in the gradient would drive x along it.
            own = diagonal(self.rebased)
            added = vecmat(jnp.where(block, shift, 0), self.basis**2)
            added += ridge(jnp.where(jnp.abs(own) > _FLAT * eps**2, own, eps**-0.5))
            return self.rebased + jnp.where(on_diagonal, added[:, None], 0)

        if n > SMALL:
            return Cholesky.of(lax.cond(rebased, turned, plain), block, self.basis, rebased)
        unit = (on_diagonal & block[:, None]).astype(shift.dtype)
        return InverseRoot.of(
            lax.select(rebased, turned(), plain()), lax.select(rebased, self.basis, unit)
        )

    def empty_factor(self) -> InverseRoot | Cholesky:
        zeros = jnp.zeros_like(self.entries)
        if len(zeros) > SMALL:
            return Cholesky(zeros, jnp.zeros_like(self.soft), self.basis, NO, NO)
        return InverseRoot(zeros, NO)

    def hidden(self) -> Hidden:
        own, eps = diagonal(self.rebased), float(jnp.finfo(self.rebased.dtype).eps)
        used = jnp.any(self.soft) & (vecmat(jnp.abs(self.diagonal()), self.basis**2) > 0)
        real, flat = (own > _FLAT * eps**2) & (own < eps / 2), jnp.abs(own) <= _FLAT * eps**2
        least = used & (jnp.abs(own) == jnp.min(jnp.where(used, jnp.abs(own), jnp.inf)))
        real, flat = (jnp.sum(used & kind, dtype=jnp.int32) for kind in (real, flat))
        return Hidden(real, flat, matvec(self.basis, least.astype(own.dtype)))

    def matrix(self) -> Array:
        return jnp.where(self.finite, self.entries, jnp.nan)


class DenseForm(NamedTuple):
    """The `Form` of `Dense`."""

    def blank(self, x: Array, xp: Any) -> Dense:
        zeros = xp.zeros((x.size, x.size), x.dtype)
        return Dense(zeros, xp.zeros(zeros.shape, bool), xp.zeros(x.size, bool), zeros, zeros)

    def spare_gradients(self, n: int) -> tuple[int, int]:
        return min(n // 15, 35), min(n // 3, 145)


def in_basis(basis: Array, block: Array, rebased: Array, rows: Array) -> Array:
    """`rows` times T if `rebased`. NaN in a column outside the block does not spread."""
    return lax.cond(
        rebased, lambda: matmul(jnp.where(block[None, :], rows, 0), basis), lambda: rows
    )


@full_precision()
def _hessian(objective: Objective, x: Array, basis: Array, block: Array, rebased: Array) -> Array:
    """TᵀHT if `rebased`, and else H. Where JᵀJ stands in for H, it is (JT)ᵀ(JT)."""
    return exact_or(
        objective,
        lambda objective: _exact(objective, x, basis, block, rebased),
        lambda squares: squares.gram(x, functools.partial(in_basis, basis, block, rebased)),
    )


def _exact(objective: Objective, x: Array, basis: Array, block: Array, rebased: Array) -> Array:
    if objective.hessian_data is not None:
        own = objective.own_hessian(x)
        inside = jnp.where(block[:, None] & block[None, :], own, 0)
        return lax.cond(rebased, lambda: matmul(basis.T, matmul(inside, basis)), lambda: own)
    width, mode = batch_width(objective, _USEFUL_WIDTH, _CACHE_BYTES), objective.program.mode
    if x.size <= min(width, _CHEAP_BASIS) and objective.program.is_plain:

        def moved(u: Array) -> Array:
            return objective(x + lax.select(rebased, jnp.where(block, matvec(basis, u), 0), u))

        return jax.hessian(moved)(jnp.zeros_like(x))

    def seed(k: Array) -> Array:
        return jnp.where(rebased, basis[:, k], (jnp.arange(x.size) == k).astype(x.dtype))

    matrix = in_basis(basis, block, rebased, products(objective, x, seed, x.size, width, ~rebased))
    if mode.second == "forward":
        return matrix
    # Differences, and the adjoint of an adjoint, are only as symmetric as they are accurate. Their
    # error goes on the diagonal, as in `ridge`, so that a singular H does not pass for indefinite.
    error = jnp.where(rebased, 0, objective.program.hessian_eps * jnp.abs(diagonal(matrix)))
    return (matrix + matrix.T) / 2 + jnp.diag(error)
