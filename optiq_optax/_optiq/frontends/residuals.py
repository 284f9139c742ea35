"""Check the functions and data of a least-squares problem."""

from typing import Any

import jax
import numpy as np

from optiq_optax._optiq.frontends import inputs
from optiq_optax._optiq.tracing import tables
from optiq_optax._optiq.tracing.squares import Residuals

_NUMBERS = "biufc"


def as_residuals(functions: Any, data: Any) -> Residuals:
    """One function with its data, or a tuple of each."""
    if callable(functions):
        return Residuals((functions,), (_as_rows(data, "data"),), grouped=False)
    if not (isinstance(functions, tuple | list) and functions and all(map(callable, functions))):
        raise TypeError(
            f"The residuals must be given by a function or a tuple of functions, not {functions!r}."
        )
    data = [None] * len(functions) if data is None else data
    if not isinstance(data, tuple | list) or len(data) != len(functions):
        found = f"has {len(data)}" if isinstance(data, tuple | list) else "is not a tuple"
        raise ValueError(
            f"With {len(functions)} functions of residuals, data needs an entry for each, but it "
            f"{found}. Use None for a function that has no data."
        )
    rows = tuple(_as_rows(each, f"data[{index}]") for index, each in enumerate(data))
    return Residuals(tuple(functions), rows, grouped=True)


def _as_rows(data: Any, name: str) -> Any:
    """A pytree of arrays with the same number of rows. A table becomes a dict of its numbers."""
    if data is None:
        return None
    lengths: dict[str, int] = {}

    def columns(node: Any) -> Any:
        names = getattr(getattr(node, "dtype", None), "names", None) or getattr(node, "columns", ())
        if not len(names):
            return node
        return {name: node[name] for name in names if node[name].dtype.kind in _NUMBERS}

    def convert(path: Any, leaf: Any) -> Any:
        where = name + jax.tree_util.keystr(path)
        if np.ma.is_masked(leaf):
            raise ValueError(f"{where} has masked entries. Drop those rows.")
        if not isinstance(leaf, jax.Array):
            leaf = np.asarray(tables.as_array(leaf))
            if leaf.dtype.kind not in _NUMBERS:
                raise TypeError(f"{where} has type {leaf.dtype}, but data must be numbers.")
            leaf = leaf.astype(
                jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("=")), copy=False
            )
        if leaf.ndim == 0:
            raise ValueError(
                f"{where} is a scalar, but each array in data needs a leading axis of rows. Pass "
                "what the rows share in args."
            )
        lengths[where] = len(leaf)
        return leaf

    def is_column(node: Any) -> bool:
        """A list of numbers is an array, but a tuple of such lists is a tuple of arrays."""
        nested = type(node) is tuple and any(isinstance(item, list | tuple) for item in node)
        return inputs.is_array_in_writing(node) and not nested

    data = jax.tree.map(columns, data, is_leaf=is_column)
    rows = jax.tree.map_with_path(convert, data, is_leaf=is_column)
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{where} has {length}" for where, length in lengths.items())
        raise ValueError(
            f"The arrays in data must have the same number of rows, but {found}. Pass what the "
            "rows share in args, or use a tuple of functions for several groups."
        )
    if not any(lengths.values()):
        raise ValueError(f"{name} is empty: it has no rows.")
    return rows
