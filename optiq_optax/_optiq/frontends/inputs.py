"""Check what users pass, and put it in the solver's form."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def _is_numbers(node: Any) -> bool:
    """Whether `node` is a plain, possibly nested, list or tuple of plain numbers."""
    if type(node) not in (list, tuple) or not node:
        return False
    return all(isinstance(item, int | float | np.number) or _is_numbers(item) for item in node)


def is_array_in_writing(node: Any) -> bool:
    return _is_numbers(node) and np.array(node, dtype=object).size == len(jax.tree.leaves(node))


def as_start(x0: Any, name: str = "x0") -> chex.ArrayTree:
    """A pytree of float arrays. A list or tuple of plain numbers counts as one array."""

    def convert(path: Any, leaf: Any) -> Array | np.ndarray:
        if isinstance(leaf, list | tuple | int | float) and not isinstance(leaf, bool):
            leaf = np.asarray(leaf, float)
        dtype = getattr(leaf, "dtype", type(leaf).__name__)
        if not hasattr(leaf, "shape") or dtype not in (np.float32, np.float64):
            # Under `jit` a Python integer arrives as a weakly typed array.
            if getattr(leaf, "weak_type", False) and jnp.issubdtype(dtype, jnp.integer):
                return leaf.astype(float)
            raise TypeError(
                f"{name}{jax.tree_util.keystr(path)} has type {dtype}, but OptiQ needs real "
                "float32 or float64 variables. Cast it, or pass it in args if it is data."
            )
        if isinstance(leaf, jax.Array):
            return leaf.astype(dtype) if leaf.weak_type else leaf
        return np.asarray(leaf, jax.dtypes.canonicalize_dtype(dtype))

    start = jax.tree.map_with_path(convert, x0, is_leaf=is_array_in_writing)
    if not sum(leaf.size for leaf in jax.tree.leaves(start)):
        raise ValueError(f"{name} is empty: it holds no variables to minimise over.")
    return start


def as_args(args: Any) -> tuple:
    """As in SciPy, anything but a plain tuple is the one extra argument."""
    return args if type(args) is tuple else (args,)


def check_amount(name: str, value: Any, whole: bool = False) -> None:
    """Raise unless `value` is a scalar that is at least 0."""
    kind = "whole number" if whole else "number"
    is_number = isinstance(value, int | float | np.number | np.ndarray | jax.Array)
    if not is_number or np.shape(value) != ():
        raise TypeError(f"{name} must be a {kind}, not {value!r}.")
    if isinstance(value, jax.core.Tracer):
        return
    if not (float(value) >= 0 and (not whole or float(value).is_integer())):
        raise ValueError(f"{name} must be a {kind} that is at least 0, not {value}.")


def as_scalar(value: Any, dtype: Any) -> Any:
    """One dtype however `value` was written, so that nothing compiles again."""
    if isinstance(value, jax.core.Tracer):
        return jnp.asarray(value, dtype)
    largest = np.iinfo(dtype).max if np.issubdtype(dtype, np.integer) else np.inf
    return np.asarray(min(float(value), largest), dtype)
