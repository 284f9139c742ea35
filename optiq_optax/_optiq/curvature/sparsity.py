"""Hessian patterns: reading, detecting and colouring them."""

import dataclasses
import functools
import gc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from optiq_optax._optiq.curvature.ldl import LDL
from optiq_optax._optiq.extras import require
from optiq_optax._optiq.tracing.objective import Objective

# Analysed patterns that are kept, so that passing one again compiles nothing.
_PATTERNS_KEPT = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sparsity:
    """An analysed Hessian pattern: the lower triangle with its diagonal, row by row.

    Attributes:
        rows, columns: Where each entry stands.
        diagonal, below: Which entries are on the diagonal, and which are not.
        colours: Variables of one colour share a Hessian-vector product.
        sources: Where each entry stands among the flattened products.
    """

    rows: Array
    columns: Array
    diagonal: Array
    below: Array
    colours: Array
    sources: Array
    num_colours: int = dataclasses.field(metadata={"static": True})
    ldl: LDL = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return self.colours.size, self.colours.size

    @property
    def nnz(self) -> int:
        """The number of entries in both triangles."""
        return 2 * self.rows.size - self.colours.size

    def __repr__(self) -> str:
        return f"Sparsity(shape={self.shape}, nnz={self.nnz}, num_colours={self.num_colours})"


def as_sparsity(pattern: Any, objective: Objective) -> Sparsity:
    """Analyse whatever was passed as `sparsity`."""
    if isinstance(pattern, str) and pattern == "auto":
        return detect(objective)
    return read(pattern, objective.program.layout.size)


def read(pattern: Any, n: int | None = None) -> Sparsity:
    """Analyse a pattern that is given as a matrix, for `n` variables if that is known."""
    if isinstance(pattern, list):
        pattern = np.asarray(pattern)
    if not hasattr(pattern, "shape"):
        raise TypeError(
            "sparsity must be a SciPy or BCOO matrix, the result of hessian_sparsity, or "
            f"'auto', not {pattern!r}."
        )
    n = pattern.shape[0] if n is None else n
    if pattern.shape != (n, n):
        raise ValueError(f"sparsity has shape {pattern.shape}, but x0 has {n} variables.")
    if isinstance(pattern, Sparsity):
        return pattern
    try:
        if scipy.sparse.issparse(pattern):
            stored = pattern.tocoo()
            rows, columns = stored.row, stored.col
        elif hasattr(pattern, "indices"):
            rows, columns = np.asarray(pattern.indices).T
        else:
            rows, columns = np.nonzero(np.asarray(pattern))
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(
            "sparsity is traced, so its pattern cannot be read. Close over it, or pass the result "
            "of hessian_sparsity, which can be an argument under jit."
        ) from error
    inside = (rows < n) & (columns < n)  # BCOO pads with indices that are out of range.
    return analyse(rows[inside], columns[inside], n)


def detect(objective: Objective) -> Sparsity:
    """The pattern for every x and every float in `args`. All other data counts by its value."""

    def describe(leaf: Any, floats_vary: bool) -> _Content | jax.ShapeDtypeStruct:
        aval, traced = jax.typeof(leaf), isinstance(leaf, jax.core.Tracer)
        is_integer = jnp.issubdtype(aval.dtype, jnp.integer)
        if traced and is_integer and aval.size > 1:
            raise ValueError(
                "Cannot detect the Hessian's pattern while integer arrays, which may be indices, "
                "are traced. Call hessian_sparsity outside jit, and pass its result as sparsity."
            )
        is_float = jnp.issubdtype(aval.dtype, jnp.floating)
        if not traced and (is_integer or aval.dtype == bool or (is_float and not floats_vary)):
            return _Content(np.array(leaf, aval.dtype))
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype)

    constants = [describe(leaf, floats_vary=False) for leaf in objective.constants]
    arguments = [describe(leaf, floats_vary=True) for leaf in objective.arguments]
    return _detect(jax.tree.structure(objective), (*constants, *arguments))


class _Content:
    """An array that can key a cache."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __hash__(self) -> int:
        return hash(self.array.tobytes())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Content) and np.array_equal(self.array, other.array)


@functools.lru_cache(_PATTERNS_KEPT)
def _detect(treedef: Any, leaves: tuple[Any, ...]) -> Sparsity:
    asdex = require("asdex", "sparse")
    layout = treedef.unflatten(leaves).program.layout

    def fun(x: Array, unknown: list[Array]) -> Array:
        rest = iter(unknown)
        data = [leaf.array if isinstance(leaf, _Content) else next(rest) for leaf in leaves]
        return treedef.unflatten(data)(x)

    collecting = gc.isenabled()
    gc.disable()  # asdex makes millions of sets, and scanning them for cycles doubles its time.
    try:
        with jax.core.eval_context():  # asdex computes with the constants, under `jit` too.
            unknown = [jnp.zeros_like(leaf) for leaf in leaves if not isinstance(leaf, _Content)]
            found = asdex.hessian_sparsity(fun, np.zeros(layout.size, layout.dtype), unknown)
    except Exception as error:
        raise ValueError(
            f"Cannot detect the Hessian's pattern ({type(error).__name__}: {error}). Pass it "
            "yourself, as sparsity=scipy.sparse.coo_array((ones, (rows, columns))), in "
            "ravel_pytree order."
        ) from error
    finally:
        if collecting:
            gc.enable()
    return analyse(found.rows, found.cols, layout.size)


def analyse(rows: np.ndarray, columns: np.ndarray, n: int) -> Sparsity:
    """Either triangle will do, with or without duplicates and the diagonal."""
    low = np.concatenate([np.minimum(rows, columns), np.arange(n)])
    high = np.concatenate([np.maximum(rows, columns), np.arange(n)])
    lower = scipy.sparse.csr_matrix((np.ones(low.size, bool), (high, low)), (n, n))
    return _analyse(_Content(lower.indptr), _Content(lower.indices))


@functools.lru_cache(_PATTERNS_KEPT)
def _analyse(indptr: _Content, indices: _Content) -> Sparsity:
    starts, columns = indptr.array, indices.array
    n = starts.size - 1
    lower = scipy.sparse.csr_matrix((np.ones(columns.size, bool), columns, starts), (n, n))
    ldl = LDL(lower.T)
    rows = np.repeat(np.arange(n), np.diff(starts))
    colours, rank = colour((lower + lower.T).tocsr())
    row_leads = rank[rows] < rank[columns]
    leader, follower = np.where(row_leads, rows, columns), np.where(row_leads, columns, rows)
    arrays = {"rows": rows, "columns": columns, "diagonal": starts[1:] - 1, "colours": colours}
    arrays["below"] = np.flatnonzero(rows != columns)
    arrays["sources"] = colours[leader] * n + follower
    with jax.core.eval_context():
        on_device = {name: jax.device_put(array.astype(np.int32)) for name, array in arrays.items()}
    return Sparsity(**on_device, num_colours=int(colours.max()) + 1, ldl=ldl)


def colour(pattern: scipy.sparse.csr_matrix) -> tuple[np.ndarray, np.ndarray]:
    """Colour a symmetric pattern greedily, busiest variable first.

    Entry (i, j) is read from the product for the colour of whichever variable comes first, in the
    row of the other. So a busy row is never read, and an arrowhead needs two colours.

    Returns:
        Each variable's colour, and its place in that order.
    """
    order = np.argsort(-np.diff(pattern.indptr), kind="stable")
    ordered = pattern[order][:, order]
    starts = ordered.indptr.tolist()
    read_in_row = [0] * order.size  # A bit for each colour.
    colours = np.empty_like(order)
    for place, variable in enumerate(order):
        neighbours = ordered.indices[starts[place] : starts[place + 1]].tolist()
        taken = 0
        for row in neighbours:
            taken |= read_in_row[row]
        bit = ~taken & (taken + 1)
        for row in neighbours:
            if row >= place:
                read_in_row[row] |= bit
        colours[variable] = bit.bit_length() - 1
    return colours, np.argsort(order)
