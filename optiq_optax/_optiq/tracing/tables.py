"""pandas objects, and other things that NumPy can read, as arguments of a traced function."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_COMPARISONS = ("lt", "le", "gt", "ge")


def is_array_like(leaf: Any) -> bool:
    """Whether NumPy takes `leaf` for an array, and JAX does not."""
    return hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array | np.ndarray | np.generic)


def as_array(leaf: Any) -> Any:
    """The numbers in a table. Anything else stays as it is."""
    if not is_array_like(leaf):
        return leaf
    array = np.asarray(leaf)
    if array.dtype != object:
        return array
    try:
        return array.astype(float)  # Columns of several types, such as floats and booleans.
    except TypeError, ValueError:
        return leaf


def as_operand(leaf: Any, indices: bool = False) -> Any:
    """A `Series` or `DataFrame` that becomes an array where it meets JAX, and not before.

    Until then it must stay a pandas object, whose labels, `mean` and `std` are not NumPy's. Only
    an array can index a JAX array, so with `indices` a column of integers or booleans is one.
    """
    pandas = sys.modules.get("pandas")
    if pandas is None or type(leaf) not in (pandas.Series, pandas.DataFrame):
        return leaf
    operand = _subclasses(pandas, indices)[type(leaf)](leaf)
    return _as_index(operand) if indices else operand


def _as_index(table: Any) -> Any:
    return np.asarray(table) if np.ndim(table) == 1 and table.dtype.kind in "iub" else table


def _to_jax(table: Any) -> jax.Array:
    return jnp.asarray(np.asarray(as_array(table)))


@functools.cache
def _subclasses(pandas: Any, indices: bool) -> dict[type, type]:
    def method(base: type, name: str, operation: Callable[[Any, Any], Any]) -> Callable[..., Any]:
        def apply(self: Any, other: Any) -> Any:
            if isinstance(other, jax.Array):
                return operation(_to_jax(self), other)
            return getattr(base, name)(self, other)

        return apply

    def reflected(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        return lambda right, left: operation(left, right)

    operations = {f"__{name}__": getattr(operator, name) for name in _ARITHMETIC + _COMPARISONS}
    operations |= {f"__r{name}__": reflected(getattr(operator, name)) for name in _ARITHMETIC}
    operations["dot"] = operator.matmul

    def subclass(base: Any, other: type, constructor: str) -> type:
        members: dict[str, Any] = {name: method(base, name, f) for name, f in operations.items()}
        # These two are how pandas keeps a subclass through its own operations.
        members["_constructor"] = property(lambda _: made[base])
        members[constructor] = property(lambda _: made[other])
        if indices and base is pandas.DataFrame:
            members["__getitem__"] = lambda self, key: _as_index(base.__getitem__(self, key))
        kind: type[Any] = type(base.__name__, (base,), {"__jax_array__": _to_jax, **members})
        jax.tree_util.register_pytree_node(  # So that `jit`, `vmap` and `scan` get the array too.
            kind, lambda table: ([_to_jax(table)], None), lambda _, arrays: next(iter(arrays))
        )
        return kind

    series, frame = pandas.Series, pandas.DataFrame
    made: dict[type, type] = {
        series: subclass(series, frame, "_constructor_expanddim"),
        frame: subclass(frame, series, "_constructor_sliced"),
    }
    return made
