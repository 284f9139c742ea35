"""The scales of f and of each constraint, so that their units change nothing."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optiq_optax._optiq.arrays import generic_vector
from optiq_optax._optiq.core import bounds
from optiq_optax._optiq.core.problem import Problem

# The scales are the changes over so many generic moves, by this share of each variable's size.
_PROBES, _REACH = 6, 0.1
# The noise in c is its largest fourth difference among so many points on a short line.
_LINE = 6


class Scales(NamedTuple):
    """`worth` is f's change for each variable, `units` each c's, and `noise` c's rounding.

    A c is `felt` if it has changed at all.
    """

    worth: Array
    units: Array
    noise: Array
    felt: Array

    @property
    def penalties(self) -> Array:
        """ρ for a stiffness of 1."""
        return self.worth / self.units / self.units

    def error(self, amounts: Array) -> Array:
        """The largest of these amounts of c, as a share of the terms that make it up."""
        return _REACH * jnp.max(jnp.abs(amounts) / self.units, initial=0)


def first_sizes(x: Array) -> Array:
    """A variable that is 0 shows no unit, and takes that of the others."""
    typical = jnp.mean(jnp.abs(x))
    return jnp.where(x != 0, jnp.abs(x), jnp.where(typical > 0, typical, 1))


def sizes(x: Array, start: Array, eps: float) -> Array:
    """A variable that shrinks keeps its first size as far as the others do."""
    return jnp.maximum(jnp.abs(x), jnp.clip(jnp.mean(jnp.abs(x)), eps ** (2 / 3) * start, start))


def measure(problem: Problem, x: Array, size: Array) -> Scales:
    """A function that does not change near `x` gets its own size, or else 1."""
    moves = generic_vector(jnp.zeros(_PROBES * x.size, x.dtype)).reshape(_PROBES, -1)
    ahead = x + _REACH * size * moves
    ahead = jnp.where(bounds.project(problem.box, ahead) == ahead, ahead, 2 * x - ahead)
    moves = bounds.project(problem.box, ahead) - x
    shares = (problem.eps**0.25 / _REACH / 4 * np.arange(_LINE)).astype(x.dtype)

    def evaluate(move: Array) -> Array:
        value, values = problem.objective.aux(bounds.project(problem.box, x + move))
        return jnp.append(values, value)

    table = lax.map(evaluate, jnp.concatenate([shares[:, None] * moves[:1], moves]))
    changes = jnp.abs(table[_LINE:] - table[:1])
    scales = jnp.mean(jnp.where(lax.is_finite(changes), changes, 0), axis=0)
    own = jnp.where(lax.is_finite(table[0]) & (table[0] != 0), jnp.abs(table[0]), 1)
    felt, scales = scales[:-1] > 0, jnp.where(scales > 0, scales, own)
    noise = jnp.max(jnp.abs(jnp.diff(table[:_LINE, :-1], 4, axis=0)), axis=0)
    noise = jnp.where(lax.is_finite(noise), noise, 0)
    return Scales(scales[-1] / x.size**0.5, scales[:-1], noise, felt)
