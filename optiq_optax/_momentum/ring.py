"""A ring of past gradients for one parameter, laid out to be split like that parameter.

The slots are folded into the first axis: a parameter of shape `(n, ...)` has a ring of shape
`(n * slots, ...)`, with all the slots of a row side by side. The rank is the parameter's, so its
partition spec applies, and each device holds every slot of its own rows.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# Row by row, a slot of a long vector would touch every cache line of the ring. Such leaves are
# folded in runs of rows instead. Changing any of these three changes the checkpoint format.
_MIN_ROWS_FOR_RUNS = 4096
_MIN_ROW_SIZE = 32
# Runs never straddle two shards as long as the number of shards divides this.
_SHARD_COUNTS = 2**10 * 3**2 * 5 * 7


def allocate(zeros: jax.Array, slots: int, dtype: Any) -> jax.Array:
    """An empty ring for the leaf of which `zeros` is the image."""
    if dtype is not None and not jnp.iscomplexobj(zeros) and dtype.itemsize < zeros.itemsize:
        zeros = _encode(zeros, dtype)
    rows = jnp.atleast_1d(zeros)
    return lax.collapse(jnp.tile(rows[:, None], (1, slots) + (1,) * (rows.ndim - 1)), 0, 2)


def as_stored(gradient: jax.Array, ring: jax.Array) -> jax.Array:
    """`gradient` as it would read back from `ring`. Rounding has derivative zero."""
    if gradient.dtype == ring.dtype:
        return gradient
    info, gradient = jnp.finfo(_value_dtype(ring)), lax.stop_gradient(gradient)
    if info.nexp < jnp.finfo(gradient.dtype).nexp:
        gradient = jnp.clip(gradient, float(info.min), float(info.max))
    # XLA may drop a pair of casts, but not `reduce_precision`.
    return lax.reduce_precision(gradient, info.nexp, info.nmant)


def read(ring: jax.Array, slot: jax.Array, like: jax.Array, local: bool) -> jax.Array:
    """One slot, in the shape and dtype of `like`."""
    unfolded = _unfold(ring, like, local)
    stored = lax.dynamic_index_in_dim(unfolded, slot, 1, False, allow_negative_indices=False)
    values = stored.view(jnp.bfloat16) if stored.dtype == jnp.uint16 else stored
    return values.reshape(like.shape).astype(like.dtype)


def write(ring: jax.Array, slot: jax.Array, gradient: jax.Array, local: bool) -> jax.Array:
    """The ring with one slot replaced."""
    unfolded = _unfold(ring, gradient, local)
    stored = _encode(as_stored(gradient, ring), _value_dtype(ring))
    stored = stored.reshape(unfolded.shape[:1] + unfolded.shape[2:])
    written = lax.dynamic_update_index_in_dim(
        unfolded, stored, slot, axis=1, allow_negative_indices=False
    )
    return written.reshape(ring.shape)


def _value_dtype(ring: jax.Array) -> Any:
    return jnp.bfloat16 if ring.dtype == jnp.uint16 else ring.dtype


def _encode(values: jax.Array, dtype: Any) -> jax.Array:
    # As bits, since XLA's CPU backend would widen a whole bfloat16 ring to reach one slot.
    values = values.astype(dtype)
    return values.view(jnp.uint16) if dtype == jnp.bfloat16 else values


def _unfold(ring: jax.Array, like: jax.Array, local: bool) -> jax.Array:
    """A view with the slots on axis 1.

    A `local` leaf is one shard inside `shard_map`. It is always folded row by row, since a run
    length taken from its shape would tie the state to the number of shards.
    """
    rows, *row_shape = like.shape or (1,)
    slots = ring.size // like.size
    if not local and rows >= _MIN_ROWS_FOR_RUNS and math.prod(row_shape) < _MIN_ROW_SIZE:
        runs = math.gcd(rows, _SHARD_COUNTS)
        return ring.reshape(runs, slots, rows // runs, *row_shape)
    return ring.reshape(rows, slots, *row_shape)
