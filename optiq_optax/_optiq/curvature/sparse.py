"""The sparse Hessian form: coloured Hessian-vector products, factored on the host."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.sparse import BCOO

from optiq_optax._optiq.arrays import NO, YES, generic_vector
from optiq_optax._optiq.curvature.ldl import LDL
from optiq_optax._optiq.curvature.products import batch_width, products
from optiq_optax._optiq.curvature.protocol import Hidden, ridge
from optiq_optax._optiq.curvature.sparsity import Sparsity
from optiq_optax._optiq.tracing.host import host_call
from optiq_optax._optiq.tracing.objective import Objective

# One cache line of float64 for each gathered row.
_USEFUL_WIDTH = 8
_IN_RANGE: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseFactor:
    """A block, with the identity outside it. The host keeps its factor."""

    entries: Array
    block: Array
    ok: Array
    ldl: LDL = dataclasses.field(metadata={"static": True})

    def solve(self, rhs: Array) -> Array:
        return host_call(self.ldl.solve, rhs.shape, self.entries, jnp.where(self.block, rhs, 0))


class Sparse(NamedTuple):
    """The entries of a lower triangle, behind the `Curvature` protocol.

    Attributes:
        entries: With 0 wherever `finite` is false.
        complete: Whether they account for one more, generic, product.
    """

    entries: Array
    finite: Array
    complete: Array
    sparsity: Sparsity

    def entries_at(self, objective: Objective, x: Array) -> Array:
        return self._evaluate(objective, x)[0]

    def evaluate(
        self, objective: Objective, x: Array, moved: Array, soft: Array
    ) -> tuple["Sparse", Array]:
        del soft
        entries, finite, complete = lax.cond(
            moved, lambda: self._evaluate(objective, x), lambda: self[:3]
        )
        return Sparse(entries, finite, complete, self.sparsity), moved.astype(jnp.int32)

    def _evaluate(self, objective: Objective, x: Array) -> tuple[Array, Array, Array]:
        check, count = jnp.asarray(generic_vector(x)), self.sparsity.num_colours

        def seed(colour: Array) -> Array:
            return jnp.where(
                colour == count, check, (self.sparsity.colours == colour).astype(x.dtype)
            )

        rows = products(objective, x, seed, count + 1, batch_width(objective, _USEFUL_WIDTH))
        entries = _take(rows.ravel(), self.sparsity.sources)
        raw, eps = self._replace(entries=entries), objective.program.hessian_eps
        error, size = jnp.abs(raw.multiply(check) - rows[count]), raw.magnitude(jnp.abs(check))
        # A row whose terms cancel is as noisy as the others, however small it comes out.
        complete = ~jnp.any(error > eps**0.5 * size + 64 * eps * jnp.max(size))
        finite = jnp.isfinite(entries)
        return jnp.where(finite, entries, 0), finite, complete

    def diagonal(self) -> Array:
        return _take(self.entries, self.sparsity.diagonal)

    def multiply(self, vector: Array) -> Array:
        rows, columns = self.sparsity.rows, self.sparsity.columns
        mirrored = jnp.where(rows == columns, 0, self.entries)
        terms = jnp.concatenate(
            [self.entries * _take(vector, columns), mirrored * _take(vector, rows)]
        )
        return jnp.zeros_like(vector).at[jnp.concatenate([rows, columns])].add(terms, **_IN_RANGE)

    def magnitude(self, vector: Array) -> Array:
        return self._replace(entries=jnp.abs(self.entries)).multiply(vector)

    def resolves(self, block: Array) -> Array:
        return YES

    def factor(self, block: Array, shift: Array) -> SparseFactor:
        rows, columns, ldl = self.sparsity.rows, self.sparsity.columns, self.sparsity.ldl
        entries = jnp.where(_take(block, rows) & _take(block, columns), self.entries, 0)
        added = _take(jnp.where(block, shift, 1), rows) + ridge(entries)
        entries += jnp.where(rows == columns, added, 0)
        return SparseFactor(entries, block, host_call(ldl.is_definite, (), entries) > 0, ldl)

    def empty_factor(self) -> SparseFactor:
        nobody = jnp.zeros(self.sparsity.shape[0], bool)
        return SparseFactor(self.entries, nobody, NO, self.sparsity.ldl)

    def hidden(self) -> Hidden:
        return Hidden()

    def matrix(self) -> BCOO:
        """Both triangles."""
        rows, columns = self.sparsity.rows, self.sparsity.columns
        below, entries = self.sparsity.below, jnp.where(self.finite, self.entries, jnp.nan)
        indices = jnp.stack([rows, columns], axis=1)
        indices = jnp.concatenate([indices, _take(indices, below)[:, ::-1]])
        entries = jnp.concatenate([entries, _take(entries, below)])
        return BCOO((entries, indices), shape=self.sparsity.shape, unique_indices=True)


class SparseForm(NamedTuple):
    """The `Form` of `Sparse`."""

    sparsity: Sparsity

    def blank(self, x: Array, xp: Any) -> Sparse:
        size = self.sparsity.rows.size
        # The state is donated to each part of a solve, so it gets a pattern of its own.
        pattern = jax.tree.map(xp.array, self.sparsity)
        return Sparse(xp.zeros(size, x.dtype), xp.zeros(size, bool), xp.asarray(True), pattern)

    def spare_gradients(self, n: int) -> tuple[int, int]:
        spare = min(self.sparsity.num_colours // 50, 5)  # Each also takes a solve on the host.
        return spare, spare


def _take(array: Array, indices: Array) -> Array:
    return jnp.asarray(array).at[indices].get(**_IN_RANGE)
