"""The sparse Hessian form: coloured Hessian-vector products, and solves on the host."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.sparse import BCOO

from optiq_optax._optiq.arrays import NO, YES, generic_vector
from optiq_optax._optiq.curvature.iterative import Solver
from optiq_optax._optiq.curvature.packing import take
from optiq_optax._optiq.curvature.products import batch_width, products
from optiq_optax._optiq.curvature.protocol import Hidden, ridge
from optiq_optax._optiq.curvature.sparsity import Sparsity
from optiq_optax._optiq.tracing.host import host_call
from optiq_optax._optiq.tracing.objective import Objective

# Gathers and scatters are quickest in narrow batches, whose many intermediates all stay in cache.
_USEFUL_WIDTH, _CACHE_BYTES = 2, 600_000
# An iterative solve for a damped step leaves this share of the residual. Settling removes it.
_ROUGH = 0.05
# Without damping it leaves this share of what a generic vector has along any one direction, so that
# the verdict sees the softest.
_FINE = 0.01


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseFactor:
    """A block, with the identity outside it. The host keeps its factor."""

    entries: Array
    block: Array
    ok: Array
    tolerance: Array
    solver: Solver = dataclasses.field(metadata={"static": True})

    def solve(self, rhs: Array) -> Array:
        rhs = jnp.where(self.block, rhs, 0)
        return host_call(self.solver.solve, rhs.shape, self.entries, rhs, self.tolerance)


class Sparse(NamedTuple):
    """The entries of a lower triangle, behind the `Curvature` protocol.

    Attributes:
        entries: With 0 wherever `finite` is false.
        packed: The same, laid out for products.
        complete: Whether they account for one more, generic, product.
    """

    entries: Array
    packed: Array
    finite: Array
    complete: Array
    sparsity: Sparsity

    def entries_at(self, objective: Objective, x: Array) -> Array:
        return self._evaluate(objective, x)[0]

    def evaluate(
        self, objective: Objective, x: Array, moved: Array, soft: Array
    ) -> tuple[Sparse, Array]:
        del soft
        entries, packed, finite, complete = lax.cond(
            moved, lambda: self._evaluate(objective, x), lambda: self[:4]
        )
        return Sparse(entries, packed, finite, complete, self.sparsity), moved.astype(jnp.int32)

    def _evaluate(self, objective: Objective, x: Array) -> tuple[Array, Array, Array, Array]:
        check, count = jnp.asarray(generic_vector(x)), self.sparsity.num_colours

        def seed(colour: Array) -> Array:
            return jnp.where(
                colour == count, check, (self.sparsity.colours == colour).astype(x.dtype)
            )

        width = batch_width(objective, _USEFUL_WIDTH, _CACHE_BYTES)
        rows = products(objective, x, seed, count + 1, width)
        entries = take(rows.ravel(), self.sparsity.sources)
        raw = self._replace(packed=self.sparsity.packing.pack(entries))
        eps = objective.program.hessian_eps
        error, size = jnp.abs(raw.multiply(check) - rows[count]), raw.magnitude(jnp.abs(check))
        # A row whose terms cancel is as noisy as the others, however small it comes out.
        complete = ~jnp.any(error > eps**0.5 * size + 64 * eps * jnp.max(size))
        finite = jnp.isfinite(entries)
        packed = jnp.where(jnp.isfinite(raw.packed), raw.packed, 0)
        return jnp.where(finite, entries, 0), packed, finite, complete

    def diagonal(self) -> Array:
        return take(self.entries, self.sparsity.diagonal)

    def multiply(self, vector: Array) -> Array:
        return self.sparsity.packing.multiply(self.packed, vector)

    def magnitude(self, vector: Array) -> Array:
        return self.sparsity.packing.multiply(jnp.abs(self.packed), vector)

    def resolves(self, block: Array) -> Array:
        return YES

    def factor(self, block: Array, shift: Array) -> SparseFactor:
        rows, columns, solver = self.sparsity.rows, self.sparsity.columns, self.sparsity.solver
        entries = jnp.where(take(block, rows) & take(block, columns), self.entries, 0)
        added = take(jnp.where(block, shift, 1), rows) + ridge(entries)
        entries += jnp.where(rows == columns, added, 0)
        ok = host_call(solver.is_definite, (), entries) > 0
        return SparseFactor(entries, block, ok, self._tolerance(block, shift), solver)

    def _tolerance(self, block: Array, shift: Array) -> Array:
        """The share of its residual that a solve may leave. With no shift it serves derivatives."""
        eps = float(jnp.finfo(self.entries.dtype).eps)
        damped = jnp.all(~block | (shift > eps**0.75 * jnp.abs(self.diagonal())))
        fine = jnp.where(jnp.any(shift > 0), _FINE / block.size**0.5, eps)
        return jnp.where(damped, _ROUGH, fine).astype(self.entries.dtype)

    def empty_factor(self) -> SparseFactor:
        nobody = jnp.zeros(self.sparsity.shape[0], bool)
        return SparseFactor(
            self.entries, nobody, NO, self.entries.dtype.type(0), self.sparsity.solver
        )

    def hidden(self) -> Hidden:
        return Hidden()

    def matrix(self) -> BCOO:
        """Both triangles."""
        rows, columns = self.sparsity.rows, self.sparsity.columns
        below, entries = self.sparsity.below, jnp.where(self.finite, self.entries, jnp.nan)
        indices = jnp.stack([rows, columns], axis=1)
        indices = jnp.concatenate([indices, take(indices, below)[:, ::-1]])
        entries = jnp.concatenate([entries, take(entries, below)])
        return BCOO((entries, indices), shape=self.sparsity.shape, unique_indices=True)


class SparseForm(NamedTuple):
    """The `Form` of `Sparse`."""

    sparsity: Sparsity

    def blank(self, x: Array, xp: Any) -> Sparse:
        size = self.sparsity.rows.size
        # The state is donated to each part of a solve, so it gets a pattern of its own.
        pattern = jax.tree.map(xp.array, self.sparsity)
        entries, packed = xp.zeros(size, x.dtype), xp.zeros(pattern.packing.places.shape, x.dtype)
        return Sparse(entries, packed, xp.zeros(size, bool), xp.asarray(True), pattern)

    def spare_gradients(self, n: int) -> tuple[int, int]:
        spare = min(self.sparsity.num_colours // 50, 5)  # Each also takes a solve on the host.
        return spare, spare
