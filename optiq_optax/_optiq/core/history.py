"""A record of every step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class History(NamedTuple):
    """Row k describes the solve after k steps; rows past `num_steps` hold NaN, 0 or False.

    Under `jax_debug_nans` they hold 0 in place of NaN.

    Attributes:
        value: The objective.
        grad_norm: The largest entry of the projected gradient.
        time_step: How long the step followed the gradient flow.
        num_quiescent: The size of the quiescent set.
        x: The iterates, like `x0` with a leading axis. Only with `history="full"`.
        quiescent: The quiescent sets, in the same form.
    """

    value: Array
    grad_norm: Array
    time_step: Array
    num_quiescent: Array
    x: Any = None
    quiescent: Any = None


def blank_history(rows: int, full: bool, nan: bool, x: Array, xp: Any) -> History:
    """A history with nothing recorded. Its floats are NaN if `nan`, and else 0."""
    fill = xp.nan if nan else 0
    blank = xp.full(rows, fill, x.dtype)
    history = History(blank, blank, blank, xp.zeros(rows, xp.int32))
    if not full:
        return history
    shape = rows, x.size
    return history._replace(x=xp.full(shape, fill, x.dtype), quiescent=xp.zeros(shape, bool))


def write(history: History, index: Array, row: History, wanted: Array) -> History:
    """Put `row` at `index`, if `wanted`."""
    if history.x is None:
        row = row._replace(x=None, quiescent=None)

    def put(rows: Array, new: Array) -> Array:
        return lax.dynamic_update_index_in_dim(rows, jnp.where(wanted, new, rows[index]), index, 0)

    return jax.tree.map(put, history, row)
