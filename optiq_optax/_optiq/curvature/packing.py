"""A symmetric sparse matrix in rows of one length, which XLA multiplies without a long scatter."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

_IN_RANGE: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
# The sum over a row is written out, so rows are kept short.
_LONGEST = 16
# Adding an extra row to its owner costs as much as this many entries.
_SCATTER_COST = 12


class Packing(NamedTuple):
    """A row that is too long goes on in extra rows, after the first n. The last axis is the row.

    Attributes:
        columns: The column of each entry.
        places: Where each stands in the lower triangle, or -1 for padding.
        owners: The row that each extra row belongs to.
    """

    columns: Any
    places: Any
    owners: Any

    def pack(self, entries: Array) -> Array:
        return jnp.where(self.places < 0, 0, take(entries, jnp.maximum(self.places, 0)))

    @jax.jit
    def multiply(self, packed: Array, vector: Array) -> Array:
        terms = (part * take(vector, at) for part, at in zip(packed, self.columns, strict=True))
        sums = functools.reduce(operator.add, terms)
        return sums[: vector.size].at[self.owners].add(sums[vector.size :], **_IN_RANGE)


def packing(both: scipy.sparse.csr_matrix) -> Packing:
    """`both` is as `mirrored` gives it."""
    n, lengths = both.shape[0], np.diff(both.indptr)

    def cost(width: int) -> int:
        return n * width + np.sum((lengths - 1) // width) * (width + _SCATTER_COST)

    width = min(range(1, _LONGEST + 1), key=cost)
    extra, rows = (lengths - 1) // width, np.repeat(np.arange(n), lengths)
    owners = np.repeat(np.arange(n), extra)
    part, slot = np.divmod(np.arange(both.nnz) - both.indptr[rows], width)
    rows = np.where(part == 0, rows, n + (np.cumsum(extra) - extra)[rows] + part - 1)
    columns = np.tile(np.append(np.arange(n), owners), (width, 1))
    places = np.full_like(columns, -1)
    columns[slot, rows], places[slot, rows] = both.indices, both.data
    return Packing(columns, places, owners)


def mirrored(triangle: Any) -> scipy.sparse.csr_matrix:
    """Both triangles. Each entry is the place at which it is stored in `triangle`."""
    numbered = triangle.astype(np.int64)
    numbered.data[:] = np.arange(1, triangle.nnz + 1)
    both = numbered.maximum(numbered.T).tocsr()
    both.data -= 1
    return both


def take(array: Array, indices: Array) -> Array:
    return jnp.asarray(array).at[indices].get(**_IN_RANGE)
