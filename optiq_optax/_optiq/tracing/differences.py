"""The derivative of a gradient along a direction, by central differences that size their step.

With D(h) = (g(x + hv) - g(x - hv)) / 2h, the step is right where D(h) and D(h / 4) agree: longer
ones see the third derivative, and shorter ones the rounding of g. The two are then extrapolated
to h = 0. For a variable of ordinary scale the first pair agrees, which takes four gradients.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

_RATIO = 4.0
# The step shrinks at most so many times, and then grows at most so many.
_LEVELS = 20
# Two differences that are further apart than this share say nothing.
_USELESS = 0.25


class _Search(NamedTuple):
    """The step is the first one times 4^level. `first` and `last` are differences."""

    level: Array
    first: Array
    last: Array
    best: Array
    error: Array
    best_level: Array
    done: Array


def near(x: Array, box: tuple[Array, Array] | None, size: Array) -> tuple[Array, Array]:
    """The part of `box` within a quarter of each variable's `size`. Beyond, an ODE may blow up."""
    size += jnp.mean(size) / 8  # A variable at 0 moves on the scale of the others.
    radius, (lower, upper) = jnp.where(size > 0, size, 1) / 4, box or (-jnp.inf, jnp.inf)
    return jnp.maximum(x - radius, lower), jnp.minimum(x + radius, upper)


def derivative(
    gradient: Callable[[Array], Array],
    x: Array,
    direction: Array,
    box: tuple[Array, Array] | None,
    eps: float,
) -> Array:
    """The derivative of `gradient` along `direction`, from points inside `box`."""
    lower, upper = (-jnp.inf, jnp.inf) if box is None else box
    direction = jnp.where(lower < upper, direction, 0)
    weights, magnitude = jnp.abs(direction), jnp.abs(x)

    def longest(moves: Array) -> Array:
        return jnp.min(jnp.where(weights > 0, moves / weights, jnp.inf))

    # The first step stops short of a bound, and of zero, whose sign a model may rely on, unless
    # the variable is all but there.
    size = jnp.maximum(magnitude, 1)
    moves = eps**0.25 * size
    for room in (magnitude / 2, x - lower, upper - x):
        moves = jnp.where(room > eps ** (2 / 3) * size, jnp.minimum(moves, room), moves)
    ceiling = longest(jnp.minimum(size / eps**0.5, (upper - lower) / 2))
    # With a power of two, x ± h is exact along an axis.
    start = jnp.ldexp(x.dtype.type(0.5), jnp.frexp(jnp.minimum(longest(moves), ceiling))[1])
    floor = _RATIO * eps * jnp.max(jnp.where(weights > 0, magnitude / weights, 0))

    def step_at(level: Array) -> Array:
        return jnp.ldexp(start, 2 * level)

    def advance(search: _Search) -> _Search:
        level, step = search.level, step_at(search.level)
        # Beside a bound the centre moves inwards, and the error is of first order in the step.
        centre = jnp.clip(x, lower + step * weights, upper - step * weights)
        points = jnp.stack([centre + step * direction, centre - step * direction])
        ahead, behind = lax.map(gradient, jnp.clip(points, lower, upper))
        new = (ahead - behind) / (2 * step)
        first = jnp.where(level == 0, new, search.first)
        last = jnp.where(level == 1, first, search.last)
        fine, coarse = jnp.where(level > 0, last, new), jnp.where(level > 0, new, last)
        share = jnp.where(jnp.any(centre != x), 1 / (_RATIO - 1), 1 / (_RATIO**2 - 1))
        estimate = fine + share * (fine - coarse)

        def length(change: Array) -> Array:
            return jnp.sum(jnp.where(weights > 0, weights * jnp.abs(change), 0))

        error = length(fine - coarse) / length(fine)
        better = (error < search.error) & (level != 0)
        best_error = jnp.where(better, error, search.error)
        best_level = jnp.where(better, level, search.best_level)
        worse = (best_error < _USELESS**2) & ~(error <= 2 * best_error)
        # Longer steps are tried only if shorter ones than the first pair did no better.
        turn = (level < 0) & (worse | (level == -_LEVELS) | (step < floor))
        following = jnp.where(turn, 1, jnp.where(level > 0, level + 1, level - 1))
        done = (best_error <= 4 * eps**0.5) | (turn & (best_level < -1)) | (worse & (level > 0))
        done |= (following > _LEVELS) | (step_at(following) > ceiling)
        # If no pair agrees, as where f is flat to second order, keep the entries that did at first.
        agreed = jnp.where(jnp.abs(fine - coarse) <= _USELESS * jnp.abs(fine), estimate, 0)
        best = jnp.where(better, estimate, jnp.where(level == -1, agreed, search.best))
        return _Search(following, first, new, best, best_error, best_level, done)

    zeros, zero = jnp.zeros_like(x), jnp.int32(0)
    search = _Search(zero, zeros, zeros, zeros, x.dtype.type(_USELESS), zero, ~jnp.any(weights > 0))
    return lax.while_loop(lambda search: ~search.done, advance, search).best
