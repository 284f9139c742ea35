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
    except (TypeError, ValueError):
        return leaf


def as_operand(leaf: Any) -> Any:
    """A `Series` or `DataFrame` that becomes an array where it meets JAX, and not before.

    Until then it must stay a pandas object, whose labels, `mean` and `std` are not NumPy's.
    """
    pandas = sys.modules.get("pandas")
    if pandas is None or type(leaf) not in (pandas.Series, pandas.DataFrame):
        return leaf
    return _subclasses(pandas)[type(leaf)](leaf)


@functools.cache
def _subclasses(pandas: Any) -> dict[type, type]:
    def to_jax(table: Any) -> jax.Array:
        return jnp.asarray(np.asarray(as_array(table)))

    def method(base: type, name: str, operation: Callable[[Any, Any], Any]) -> Callable[..., Any]:
        def apply(self: Any, other: Any) -> Any:
            if isinstance(other, jax.Array):
                return operation(to_jax(self), other)
            return getattr(base, name)(self, other)

        return apply

    def reflected(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        return lambda right, left: operation(left, right)

    operations = {f"__{name}__": getattr(operator, name) for name in _ARITHMETIC + _COMPARISONS}
    operations |= {f"__r{name}__": reflected(getattr(operator, name)) for name in _ARITHMETIC}
    operations["dot"] = operator.matmul

    def subclass(base: type, other: type, constructor: str) -> type:
        members = {name: method(base, name, operation) for name, operation in operations.items()}
        # These properties are how pandas keeps a subclass through its own operations.
        constructors = {
            "_constructor": property(lambda _: made[base]),
            constructor: property(lambda _: made[other]),
        }
        return type(base.__name__, (base,), {"__jax_array__": to_jax, **members, **constructors})

    series, frame = pandas.Series, pandas.DataFrame
    made = {
        series: subclass(series, frame, "_constructor_expanddim"),
        frame: subclass(frame, series, "_constructor_sliced"),
    }
    return made
