"""The dense form: `jax.hessian`, taken again in a better basis where rounding hides a direction.

Forming H squares the conditioning of the data, so float32 loses the soft direction of an
intercept beside a year. The Hessian of u -> f(x + T u) does not, if the columns of T are about
the eigenvectors of H: they pass through the data before anything is squared.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optiq_optax._optiq.arrays import diagonal, matvec, select, vecmat
from optiq_optax._optiq.curvature.factors import Cholesky, InverseRoot
from optiq_optax._optiq.curvature.products import batch_width, products
from optiq_optax._optiq.curvature.protocol import ridge
from optiq_optax._optiq.tracing.objective import Objective

# Up to this size elimination in `jnp` beats LAPACK.
SMALL = 40
# Up to this size a product with the basis costs nothing beside the rest of a step.
_CHEAP_BASIS = 64
# How many products a CPU needs at once to reuse the data that it reads.
_USEFUL_WIDTH = 64
# The first change of basis resolves curvature down to about eps^1.5, and the second to eps².
_MAX_PASSES = 3


class Dense(NamedTuple):
    """An n by n Hessian behind the `Curvature` protocol.

    Attributes:
        entries: H, with 0 wherever `finite` is false.
        soft: The block that has been taken again in a better basis, if any.
        basis: T. Its rows are zero outside that block, and Σ_i T_ij² |H_ii| = 1.
        rebased: TᵀHT.
    """

    entries: Array
    finite: Array
    soft: Array
    basis: Array
    rebased: Array

    complete = np.True_

    @classmethod
    def blank(cls, x: Array, xp: Any) -> "Dense":
        zeros = xp.zeros((x.size, x.size), x.dtype)
        return cls(zeros, xp.zeros(zeros.shape, bool), xp.zeros(x.size, bool), zeros, zeros)

    def entries_at(self, objective: Objective, x: Array) -> Array:
        return _hessian(objective, x, self.basis, self.soft, np.False_)

    def evaluate(
        self, objective: Objective, x: Array, moved: Array, soft: Array
    ) -> tuple["Dense", Array]:
        eps = objective.program.eps
        first = jnp.where(moved, 0, jnp.where(self.resolves(soft), _MAX_PASSES, 1))

        def take(carry: tuple[Array, Array, Dense]) -> tuple[Array, Array, Dense]:
            index, count, last = carry
            basis = lax.cond(
                index == 0, lambda: last.basis, lambda: last._better_basis(soft, index > 1)
            )
            matrix = _hessian(objective, x, basis, soft, index > 0)
            finite = lax.is_finite(matrix)
            matrix = lax.select(finite, matrix, jnp.zeros_like(matrix))
            entries, finite = select(index == 0, (matrix, finite), (last.entries, last.finite))
            lost = (jnp.abs(diagonal(matrix)) < 4 * eps) & (diagonal(matrix) != 0)
            again = jnp.any(lax.select(index == 0, soft, lost))
            new = Dense(entries, finite, soft & (index > 0), basis, matrix)
            return jnp.where(again, index + 1, _MAX_PASSES), count + 1, new

        carry = first, np.int32(0), self._replace(soft=self.soft & jnp.any(soft))
        _, count, new = lax.while_loop(lambda carry: carry[0] < _MAX_PASSES, take, carry)
        return new, count

    def _better_basis(self, soft: Array, refine: Array) -> Array:
        """The eigenvectors of the last Hessian, once that is scaled to a unit diagonal."""
        inside = soft[:, None] & soft[None, :]
        matrix = lax.select(refine, self.rebased, jnp.where(inside, self.entries, 0))
        own = jnp.abs(diagonal(matrix))
        scale = jnp.where(own > 0, lax.rsqrt(own), 1)
        # A variable or column with no curvature is an eigenvector already. Keep it apart.
        apart = jnp.eye(len(own), dtype=bool) & (own == 0)[:, None]
        matrix = jnp.where(apart, -2.0 * len(own), matrix * scale[:, None] * scale[None, :])
        vectors = scale[:, None] * lax.linalg.eigh(matrix, symmetrize_input=False)[0]
        basis = lax.select(refine, jnp.dot(self.basis, vectors, precision="highest"), vectors)
        basis = jnp.where(soft[:, None], basis, 0)
        size = vecmat(jnp.abs(self.diagonal()), basis**2)
        return basis * jnp.where(size > 0, lax.rsqrt(size), 1)[None, :]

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

        def in_basis() -> Array:
            # What is still lost in rounding is flat. It keeps the ridge of the plain Hessian, or
            # the noise in the gradient would drive x far along it.
            own = jnp.abs(diagonal(self.rebased))
            added = vecmat(jnp.where(block, shift, 0), self.basis**2)
            added += ridge(jnp.where(own > eps**2, own, 1))
            return self.rebased + jnp.where(on_diagonal, added[:, None], 0)

        if n > SMALL:
            return Cholesky.of(lax.cond(rebased, in_basis, plain), block, self.basis, rebased)
        unit = (on_diagonal & block[:, None]).astype(shift.dtype)
        return InverseRoot.of(
            lax.select(rebased, in_basis(), plain()), lax.select(rebased, self.basis, unit)
        )

    def empty_factor(self) -> InverseRoot | Cholesky:
        no = np.bool_(False)
        zeros = jnp.zeros_like(self.entries)
        if len(zeros) > SMALL:
            return Cholesky(zeros, jnp.zeros_like(self.soft), self.basis, no, no)
        return InverseRoot(zeros, no)

    def spare_gradients(self) -> tuple[int, int]:
        n = len(self.entries)
        return min(n // 15, 35), min(n // 3, 145)

    def matrix(self) -> Array:
        return jnp.where(self.finite, self.entries, jnp.nan)


def _hessian(objective: Objective, x: Array, basis: Array, block: Array, rebased: Array) -> Array:
    """TᵀHT if `rebased`, and else H. NaN in a row outside the block does not spread."""
    width = batch_width(objective, _USEFUL_WIDTH)
    if x.size <= min(width, _CHEAP_BASIS):

        def moved(u: Array) -> Array:
            return objective(x + lax.select(rebased, jnp.where(block, matvec(basis, u), 0), u))

        return jax.hessian(moved)(jnp.zeros_like(x))

    def seed(k: Array) -> Array:
        return jnp.where(rebased, basis[:, k], jnp.arange(x.size) == k)

    rows = products(objective, x, seed, x.size, width)
    project = lambda: jnp.dot(jnp.where(block[None, :], rows, 0), basis, precision="highest")  # noqa: E731
    return lax.cond(rebased, project, lambda: rows)
