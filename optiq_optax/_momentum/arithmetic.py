"""Dtype rules, and arithmetic whose value and derivative stay finite at zero."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Arrays by name: each coordinate's part of several sums, or the sums themselves.
Terms = dict[str, jax.Array]


def working_dtype(parameter: jax.Array) -> jnp.dtype:
    """The dtype of `parameter` or float32, whichever is wider."""
    dtype = jnp.result_type(parameter)
    is_wide = jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize >= 4
    return dtype if is_wide else jnp.dtype(jnp.float32)


def real_dtype(x: jax.Array) -> jnp.dtype:
    """The dtype of `abs(x)`."""
    return jnp.finfo(x.dtype).dtype


def times(scalar: jax.Array, x: jax.Array) -> jax.Array:
    """`scalar * x` in the dtype of `x`, for trees that mix precisions."""
    return scalar.astype(x.dtype) * x


def inner(x: jax.Array, y: jax.Array) -> jax.Array:
    """Each coordinate's part of the real inner product."""
    return (x.conj() * y).real


def abs_sq(x: jax.Array) -> jax.Array:
    """Each coordinate's part of the squared norm."""
    return inner(x, x)


def sqrt(x: jax.Array) -> jax.Array:
    """The square root, with derivative 0 at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def ratio(numerator: jax.Array, denominator: jax.Array, otherwise: float) -> jax.Array:
    """The quotient, or `otherwise` where the denominator is zero or not finite."""
    usable = (denominator > 0) & jnp.isfinite(denominator)
    return jnp.where(usable, numerator / jnp.where(usable, denominator, 1), otherwise)


def cosine(product: jax.Array, norm: jax.Array, other_norm: jax.Array) -> jax.Array:
    """From an inner product and two norms: 0 if either vanishes, and never rounded below -1."""
    return jnp.maximum(ratio(product, norm * other_norm, otherwise=0), -1)


def weighted(weight: jax.Array, signal: jax.Array) -> jax.Array:
    """`weight * signal`, where a zero weight also switches off a signal that has overflowed."""
    return weight * jnp.where((weight == 0) & ~jnp.isfinite(signal), 0, signal)


def one_hot(indices: Any, count: int, dtype: Any) -> Any:
    """A factor that adds in a fixed order, which a scatter does not on accelerators."""
    classes = np.arange(count, dtype=np.uint32)[(None,) * indices.ndim]
    return (indices[..., None] == classes).astype(dtype)


def contract(x: Any, x_axes: Sequence[int], y: Any, y_axes: Sequence[int]) -> jax.Array:
    """The product over these axes, at full precision, since consecutive sketches are subtracted."""
    axes = (tuple(x_axes), tuple(y_axes))
    return lax.dot_general(x, y, (axes, ((), ())), precision=lax.Precision.HIGHEST)
