"""JᵀJ for fewer residuals than variables, kept as J and factored in the residuals' space.

By Woodbury's identity, (JᵀJ + D)⁻¹ = D⁻¹ - D⁻¹Jᵀ (I + J D⁻¹Jᵀ)⁻¹ J D⁻¹, which for m residuals and
n variables takes m²n operations and mn numbers, in place of n³ and n².
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import NO, YES, diagonal, matmul, matvec, norm, vecmat
from optiq_optax._optiq.curvature.factors import cholesky
from optiq_optax._optiq.curvature.protocol import Hidden, ridge
from optiq_optax._optiq.tracing.squares import Squares

# AAᵀ is taken again in a better basis if the rounding of its diagonal is above this share of I.
_ROUNDED = 1 / 8
# A product is taken to lose this many units in the last place.
_ULPS = 4.0


class WideFactor(NamedTuple):
    """In the block `scale` is D^-1/2, `rows` is A = J D^-1/2, and `lower @ lower.T` is I + AAᵀ."""

    rows: Array
    scale: Array
    lower: Array
    ok: Array

    def solve(self, rhs: Array) -> Array:
        def inverse(pull: Array) -> Array:
            return jax.scipy.linalg.cho_solve((self.lower, True), pull)

        rhs *= self.scale
        pull = inverse(matvec(self.rows, rhs))
        move = rhs - vecmat(pull, self.rows)
        # Those two terms cancel along the stiff directions, whose part comes from A move = pull.
        soft = move - vecmat(inverse(matvec(self.rows, move)), self.rows)
        # If the rest is only the rounding of `rhs`, it would drive x along the null space.
        real = norm(soft) > _ULPS * float(jnp.finfo(rhs.dtype).eps) * norm(rhs)
        return self.scale * (jnp.where(real, soft, 0) + vecmat(inverse(pull), self.rows))


class Wide(NamedTuple):
    """J behind the `Curvature` protocol.

    Attributes:
        entries: J, with 0 where it is not finite.
        squares: The diagonal of JᵀJ.
    """

    entries: Array
    squares: Array

    @property
    def complete(self) -> Array:
        return YES

    def entries_at(self, objective: Squares, x: Array) -> Array:
        return objective.jacobian(x)

    def evaluate(
        self, objective: Squares, x: Array, moved: Array, soft: Array
    ) -> tuple[Wide, Array]:
        del soft

        def take() -> Wide:
            entries = jnp.nan_to_num(objective.jacobian(x), posinf=0, neginf=0)
            return Wide(entries, jnp.sum(entries**2, axis=0))

        return lax.cond(moved, take, lambda: self), moved.astype(jnp.int32)

    def diagonal(self) -> Array:
        return self.squares

    def multiply(self, vector: Array) -> Array:
        return vecmat(matvec(self.entries, vector), self.entries)

    def magnitude(self, vector: Array) -> Array:
        # The roundings of a residual's many terms add up like a random walk.
        residuals = lax.sqrt(jnp.sum((self.entries * vector[None, :]) ** 2, axis=1))
        return vecmat(residuals, jnp.abs(self.entries))

    def resolves(self, block: Array) -> Array:
        return YES

    def factor(self, block: Array, shift: Array) -> WideFactor:
        eps = float(jnp.finfo(shift.dtype).eps)
        added = shift + eps**1.5 * self.squares  # Or rounding would drive x along the null space.
        scale = jnp.where(block & (added > 0), lax.rsqrt(added), 0)
        rows = self.entries * scale[None, :]
        matrix = matmul(rows, rows.T)

        def rebased() -> tuple[Array, Array]:
            """Turning the residuals changes no step, and leaves the rows all but orthogonal."""
            turned = matmul(lax.linalg.eigh(matrix, symmetrize_input=False)[0].T, rows)
            return turned, matmul(turned, turned.T)

        rounded = eps * jnp.max(diagonal(matrix)) > _ROUNDED
        rows, matrix = lax.cond(rounded, rebased, lambda: (rows, matrix))
        matrix += jnp.diag(1 + ridge(diagonal(matrix)))
        return WideFactor(rows, scale, *cholesky(matrix))

    def empty_factor(self) -> WideFactor:
        unit = jnp.eye(len(self.entries), dtype=self.entries.dtype)
        return WideFactor(self.entries, jnp.zeros_like(self.squares), unit, NO)

    def hidden(self) -> Hidden:
        return Hidden()

    def matrix(self) -> None:
        return None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WideForm:
    """The `Form` of `Wide`."""

    num_residuals: int = dataclasses.field(metadata={"static": True})

    def blank(self, x: Array, xp: Any) -> Wide:
        return Wide(xp.zeros((self.num_residuals, x.size), x.dtype), xp.zeros_like(x))

    def spare_gradients(self, n: int) -> tuple[int, int]:
        return 0, 0
