"""Hessian patterns: reading, detecting and colouring them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from optiq_optax._optiq.curvature.detection.graph import TooDense
from optiq_optax._optiq.curvature.detection.interpreter import ALWAYS_HELD, dependence
from optiq_optax._optiq.curvature.iterative import Solver, solver_for
from optiq_optax._optiq.curvature.packing import Packing, mirrored, packing
from optiq_optax._optiq.tracing.objective import Objective

# Analysed patterns that are kept, so that passing one again compiles nothing.
_PATTERNS_KEPT = 16
_OWN = "sparsity=scipy.sparse.coo_array((ones, (rows, columns))), in ravel_pytree order."


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sparsity:
    """An analysed Hessian pattern: the lower triangle with its diagonal, row by row.

    Attributes:
        rows, columns: Where each entry stands.
        diagonal, below: Which entries are on the diagonal, and which are not.
        colours: Variables of one colour share a Hessian-vector product.
        sources: Where each entry stands among the flattened products.
        packing: Both triangles, laid out for products.
        solver: Solves on the host with any matrix of this pattern.
    """

    rows: Array
    columns: Array
    diagonal: Array
    below: Array
    colours: Array
    sources: Array
    packing: Packing
    num_colours: int = dataclasses.field(metadata={"static": True})
    solver: Solver = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return self.colours.size, self.colours.size

    @property
    def nnz(self) -> int:
        """The number of entries in both triangles."""
        return 2 * self.rows.size - self.colours.size

    def __repr__(self) -> str:
        return f"Sparsity(shape={self.shape}, nnz={self.nnz}, num_colours={self.num_colours})"


def as_sparsity(pattern: Any, objective: Objective, constrained: bool) -> Sparsity:
    """Analyse whatever was passed as `sparsity`. It may lack what constraints add to f's."""
    if isinstance(pattern, str) and pattern == "auto":
        return detect(objective)
    given = read(pattern, objective.program.layout.size)
    if constrained and not isinstance(given.rows, jax.core.Tracer):
        with contextlib.suppress(ValueError):  # Each Hessian is checked against the pattern.
            found = detect(objective)
            rows, columns = np.hstack([[each.rows, each.columns] for each in (given, found)])
            return analyse(rows, columns, given.shape[0])
    return given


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
    return _hessian_pattern(*_described(objective))


def _described(objective: Objective) -> tuple[Any, tuple[Any, ...]]:
    """The structure of `objective`, and the shape or the value of each leaf."""

    def describe(leaf: Any, floats_vary: bool) -> _Content | jax.ShapeDtypeStruct:
        aval, traced = jax.typeof(leaf), isinstance(leaf, jax.core.Tracer)
        is_integer = jnp.issubdtype(aval.dtype, jnp.integer)
        if traced and is_integer and aval.size > 1:
            raise ValueError(
                "Cannot detect the sparsity pattern while integer arrays, which may be indices, "
                "are traced. Call hessian_sparsity outside jit, and pass its result as sparsity."
            )
        is_float = jnp.issubdtype(aval.dtype, jnp.floating)
        if not traced and (is_integer or aval.dtype == bool or (is_float and not floats_vary)):
            return _Content(np.array(leaf, aval.dtype))
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype)

    constants = [describe(leaf, floats_vary=False) for leaf in objective.constants]
    arguments = [describe(leaf, floats_vary=True) for leaf in objective.arguments]
    bare = dataclasses.replace(objective, hessian_data=None, box=None)
    return jax.tree.structure(bare), (*constants, *arguments)


class _Content:
    """An array that can key a cache."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __hash__(self) -> int:
        return hash(self.array.tobytes())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Content) and np.array_equal(self.array, other.array)


@functools.lru_cache(_PATTERNS_KEPT)
def _hessian_pattern(treedef: Any, leaves: tuple[Any, ...]) -> Sparsity:
    def product(objective: Objective, x: Array, direction: Array) -> Array:
        if objective.program.mode.second == "differences":
            return objective.grad(direction)
        return objective.hessian_product(x)(direction)

    found = _pattern(product, treedef, leaves)
    n = found.shape[0]
    if found.nnz > max(ALWAYS_HELD, n * n // 4):
        raise _too_dense(n)
    rows, columns = found.nonzero()
    return analyse(rows, columns, n)


def _pattern(
    product: Callable[[Objective, Array, Array], Array], treedef: Any, leaves: tuple[Any, ...]
) -> scipy.sparse.csr_array:
    """How `product(objective, x, direction)` depends on the direction, at any x.

    So JAX's own derivative rules are followed, and the user's, and only linear operations matter.
    """
    layout = treedef.unflatten(leaves).program.layout
    x = jax.ShapeDtypeStruct((layout.size,), layout.dtype)
    data = [leaf.array if isinstance(leaf, _Content) else leaf for leaf in leaves]
    try:
        return dependence(lambda v, x, *data: product(treedef.unflatten(data), x, v), x, x, *data)
    except TooDense:
        raise _too_dense(layout.size) from None
    except Exception as error:
        raise ValueError(
            f"Cannot detect the sparsity pattern ({type(error).__name__}: {error}). Pass {_OWN}"
        ) from error


def _too_dense(n: int) -> ValueError:
    return ValueError(
        f"Cannot detect a sparse pattern: too many of the {n:,} variables seem to interact. A mean "
        "or a norm inside a nonlinear function couples them all, as does a matrix in args, or an "
        f"index that depends on x. Leave out sparsity. Or, if the problem is sparse, pass {_OWN}"
    )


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
    solver = solver_for(lower.T)
    rows = np.repeat(np.arange(n), np.diff(starts))
    both = mirrored(lower)
    colours, rank = colour(both)
    row_leads = rank[rows] < rank[columns]
    leader, follower = np.where(row_leads, rows, columns), np.where(row_leads, columns, rows)
    arrays: dict[str, Any] = {
        "rows": rows,
        "columns": columns,
        "diagonal": starts[1:] - 1,
        "colours": colours,
    }
    arrays["below"] = np.flatnonzero(rows != columns)
    arrays["sources"] = colours[leader] * n + follower
    arrays["packing"] = packing(both)
    with jax.core.eval_context():
        on_device = jax.tree.map(lambda array: jax.device_put(array.astype(np.int32)), arrays)
    return Sparsity(**on_device, num_colours=int(colours.max()) + 1, solver=solver)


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
