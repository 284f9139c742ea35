"""The quadratic model at a point, and how much of x, f and the gradient is rounding there."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import dot
from optiq_optax._optiq.core import bounds
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.curvature.protocol import Curvature, Hidden
from optiq_optax._optiq.rules.rule import MANY, Model
from optiq_optax._optiq.tracing import cpu

# How many units in the last place an ordinary floating-point computation is taken to lose.
ULPS = 8.0
# Values of f within this many times its measured rounding are level.
LEVEL = 16.0
# A move of this many times a variable's size has run far out.
FAR = 256.0
# Where f is all but linear in a variable, its weight lets a unit step be this many times its size.
_LINEAR_REACH = 10.0
# A variable that has shrunk to this share of its start is as good as zero.
_ZERO = 1e-38


class Rounding(NamedTuple):
    """Estimates from the size of the terms that the Hessian implies.

    Attributes:
        size: Each variable's size, now or at the start. One that has only been 0 gets 1.
        x: Steps below this are lost.
        grad: The rounding of the gradient.
        value: The rounding of f, if it is built like a sum of squares.
        growth: What a unit move of each variable adds to that.
        worst_value: `value` if its terms cancel.
        stationary: Whether every entry of the gradient could be rounding.
    """

    size: Array
    x: Array
    grad: Array
    value: Array
    growth: Array
    worst_value: Array
    stationary: Array

    def value_after(self, move: Array) -> Array:
        return self.value + dot(self.growth, jnp.abs(move))

    def hides(self, step: Array) -> Array:
        """Whether all of `step` is lost in the rounding of x."""
        return ~jnp.any(jnp.abs(step) > self.x)

    def is_long(self, step: Array) -> Array:
        """Whether `step` changes some variable by a good part of its size."""
        return jnp.any(jnp.abs(step) > self.size / 64)


def sizes(x: Array, start: Array) -> Array:
    """A variable that has only ever been 0 shows no unit, and gets 1."""
    span = jnp.maximum(jnp.abs(x), jnp.abs(start))
    return jnp.where(span > 0, span, 1)


def origin(x: Array, start: Array) -> Array:
    """Where each variable has come from: its start, or near 0 if it stayed put or changed sign."""
    now, then = jnp.abs(x), jnp.abs(start)
    travelled = (x * start >= 0) & (jnp.abs(x - start) > jnp.maximum(now, then) / 16)
    return lax.select(travelled, start, lax.sign(x) * jnp.minimum(then, now / 16))


def reach(move: Array, size: Array) -> Array:
    """The largest move of any variable, as a share of its size."""
    return jnp.max(jnp.abs(move) / size)


def underflow(like: Array, eps: float) -> float:
    """Smaller numbers have lost digits."""
    return float(jnp.finfo(like.dtype).tiny) / eps


def build(
    problem: Problem, point: Point, curvature: Curvature, start: Array
) -> tuple[Model, Rounding]:
    """The model at `point`, and its rounding."""
    diagonal, terms = curvature.diagonal(), curvature.magnitude(jnp.abs(point.x))
    model, rounding = cpu.kernel(_build, problem, point, diagonal, terms, start)
    return model._replace(curvature=curvature), rounding


def _build(
    problem: Problem, point: Point, diagonal: Array, terms: Array, start: Array
) -> tuple[Model, Rounding]:
    eps, tiny = problem.eps, underflow(point.x, problem.eps)
    x, value, own = jnp.abs(point.x), jnp.abs(point.value), jnp.abs(diagonal)
    span, size = jnp.maximum(x, jnp.abs(start)), sizes(x, start)
    slope = jnp.abs(point.grad)
    slope = jnp.where(own == 0, slope + eps**0.5 * value / size, jnp.where(span > 0, slope, 0))
    slope /= _LINEAR_REACH * size
    weights = jnp.maximum(own, jnp.where(lax.is_finite(slope), slope, 0))
    weights = jnp.where(weights > 0, weights, 1 / size**2)

    energy = dot(x, terms)
    # A variable that tends to zero has ever finer rounding. These set where to stop.
    floor = _ZERO * span + (eps**2 * lax.sqrt(energy) + tiny**0.5) * lax.rsqrt(weights)
    resolution = 2 * eps * jnp.maximum(x, terms / weights) + floor
    resolution = jnp.minimum(resolution, eps**0.5 * size)  # However slight its effect on f.
    noise = ULPS * eps * (terms + lax.sqrt(own) * lax.sqrt(value)) + weights * floor
    noise += eps * value / (4 * size) + tiny
    typical = eps * (ULPS * value + lax.sqrt(value) * lax.sqrt(energy) / 4)
    typical += dot(own * resolution, resolution)
    worst = typical + ULPS * eps * (energy + dot(own * span, span))

    near = 2 * eps * x + floor + eps * jnp.fmin(size, value / jnp.abs(point.grad))
    free = ~bounds.held(problem.box, point.x, point.grad, near, noise)
    model = Model(jnp.where(free, point.grad, 0), None, diagonal, free, weights, point.x)  # type: ignore[arg-type]
    return model, Rounding(
        size,
        resolution,
        noise,
        typical,
        eps * lax.sqrt(own) * lax.sqrt(value) / 4,
        worst,
        jnp.all(jnp.abs(model.grad) <= 4 * noise),
    )


def along(grad: Array, move: Array) -> Array:
    """grad·move, where a variable that stays on its bound may have an infinite gradient."""
    return jnp.sum(lax.select(move == 0, move, grad * move))


def decrease_by_slope(start: Point, end: Point) -> Array:
    """How far f fell, by the trapezoid rule."""
    return -0.5 * along(start.grad + end.grad, end.x - start.x)


def decrease(
    start: Point,
    end: Point,
    expected: Array,
    model: Model,
    rounding: Rounding,
    eps: float,
    hidden: Hidden,
) -> Array:
    """How far f fell, taken from the gradients where rounding hides it in the values.

    Gradients do not see a constant added to f, so the last steps go as well with one as without.
    The result is 0 if the fall is not to be believed.
    """
    resolved = (hidden.real > 0) & (hidden.flat == 0)  # A direction below rounding is real.
    move, by_slope = end.x - start.x, decrease_by_slope(start, end)
    by_value, finite = start.value - end.value, lax.is_finite(start.value - end.value)
    gap, long, noise = jnp.abs(by_value - by_slope), rounding.is_long(move), LEVEL * rounding.value
    # The slopes overrule the values if the model bears them out and the values do not. But over a
    # long move their own rounding is the larger, and a `resolved` f has no terms that cancel.
    overrule = (jnp.abs(by_slope - expected) <= 0.5 * expected) & (gap > 0.5 * expected)
    overrule &= gap <= lax.select(long | resolved, noise, rounding.worst_value)
    trusted = finite & (overrule | (gap <= ULPS * eps * jnp.abs(start.value)))

    # Rounding in the gradient would drive x ever further along a line of minima, so the values
    # must bear out a long move. A clear rise is left for settling to undo.
    drifts = rounding.stationary & long & (by_value > -noise)
    drifts &= (
        rounding.value_after(move) + lax.select(resolved, -2 * rounding.value, 4 * gap) > by_slope
    )
    if hidden.softest is not None:  # A better basis may have shown that there is no such line.
        drifts &= (hidden.real + hidden.flat > 0) | jnp.all(hidden.softest == 0)
    if move.size > MANY:  # Some of so many are near 0 by chance, and any move is long for them.
        drifts &= by_slope < eps**0.5 * dot(model.weights * move, move)
    # Far out, f may be all rounding. A fall is believed if the slopes could account for it.
    promised = jnp.abs(expected) + rounding.worst_value
    unexplained = by_value > LEVEL * jnp.clip(by_slope, promised, LEVEL * promised)
    return jnp.where(finite & (drifts | unexplained), 0, lax.select(trusted, by_slope, by_value))
