"""The sparse Hessian form: coloured Hessian-vector products, factored on the host."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.sparse import BCOO

from optiq_optax._optiq.hessian import batch_width, products
from optiq_optax._optiq.host import host_call
from optiq_optax._optiq.ldl import LDL
from optiq_optax._optiq.model import generic_vector
from optiq_optax._optiq.objective import Objective
from optiq_optax._optiq.sparsity import Sparsity

# One cache line of float64 for each gathered row.
_USEFUL_WIDTH = 8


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


class SparseHessian(NamedTuple):
    """The entries of a lower triangle, behind the `Hessian` interface."""

    entries: Array
    sparsity: Sparsity

    def diagonal(self) -> Array:
        return self.entries[self.sparsity.diagonal]

    def multiply(self, vector: Array) -> Array:
        rows, columns = self.sparsity.rows, self.sparsity.columns
        mirrored = jnp.where(rows == columns, 0, self.entries)
        product = jnp.zeros_like(vector).at[rows].add(self.entries * vector[columns])
        return product.at[columns].add(mirrored * vector[rows])

    def multiply_abs(self, vector: Array) -> Array:
        return self._replace(entries=jnp.abs(self.entries)).multiply(vector)

    def scaled(self, weights: Array) -> "SparseHessian":
        entries = self.entries * weights[self.sparsity.rows] * weights[self.sparsity.columns]
        return self._replace(entries=jnp.where(jnp.isfinite(entries), entries, 0))

    def factor(self, block: Array, shift: Array) -> SparseFactor:
        sparsity = self.sparsity
        entries = jnp.where(block[sparsity.rows] & block[sparsity.columns], self.entries, 0)
        entries = entries.at[sparsity.diagonal].add(jnp.where(block, shift, 1))
        ok = host_call(sparsity.ldl.is_definite, (), entries) > 0
        return SparseFactor(entries, block, ok, sparsity.ldl)

    def to_bcoo(self) -> BCOO:
        """Both triangles."""
        rows, columns = self.sparsity.rows, self.sparsity.columns
        (below,) = jnp.nonzero(rows != columns, size=rows.size - self.sparsity.shape[0])
        indices = jnp.stack([rows, columns], axis=1)
        indices = jnp.concatenate([indices, indices[below, ::-1]])
        entries = jnp.concatenate([self.entries, self.entries[below]])
        return BCOO((entries, indices), shape=self.sparsity.shape, unique_indices=True)


def sparse_hessian(objective: Objective, sparsity: Sparsity, x: Array) -> tuple[Array, Array]:
    """The entries in the pattern, and whether they account for one more, generic, product."""
    check = generic_vector(x)
    count = sparsity.num_colours

    def seed(colour: Array) -> Array:
        return jnp.where(colour == count, check, sparsity.colours == colour)

    rows = products(objective, x, seed, count + 1, batch_width(objective, _USEFUL_WIDTH))
    hessian = SparseHessian(rows.ravel()[sparsity.sources], sparsity)
    error = jnp.abs(hessian.multiply(check) - rows[count])
    size, eps = hessian.multiply_abs(jnp.abs(check)), objective.program.eps
    # A row whose terms cancel is as noisy as the others, however small it comes out.
    allowed = eps**0.5 * size + 64 * eps * jnp.max(size)
    return hessian.entries, ~jnp.any(error > allowed)
