"""The quadratic model at a point, in variables that have no units, and its rounding levels."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optiq_optax._optiq.dense import dot
from optiq_optax._optiq.hessian import Factor, Hessian

# How many units of rounding an ordinary floating-point computation is taken to gather.
ROUNDING = 8.0
# Where f is all but linear in a variable, its scale lets a unit step be this many times its size.
_LINEAR_REACH = 10.0


class Point(NamedTuple):
    """A point with its value and gradient. The value is infinite where the point is unusable."""

    x: Array
    value: Array
    grad: Array


class Model(NamedTuple):
    """m(s) = grad·s + s·hessian·s / 2, where s is the change in `scale * x`.

    Attributes:
        grad: Zero for variables that are not free.
        hessian: Its diagonal is at most 1, and its rows are zero for variables that are not free.
        free: The variables that no bound holds.
        scale: About the square root of each variable's curvature.
        size: `scale * |x|`.
        ridge: The rounding of the diagonal. Added to it, it makes a singular block solvable.
        resolution: Steps below this are lost in the rounding of x.
        grad_noise: The rounding to expect in `grad`.
        value_noise: The rounding to expect in f, if it is built like a sum of squares.
        worst_value_noise: The same if its terms cancel.
    """

    grad: Array
    hessian: Hessian
    free: Array
    scale: Array
    size: Array
    ridge: Array
    resolution: Array
    grad_noise: Array
    value_noise: Array
    worst_value_noise: Array

    def decrease(self, step: Array) -> Array:
        """-m(step)."""
        return -dot(step, self.grad + 0.5 * self.hessian.multiply(step))

    def hides(self, step: Array) -> Array:
        """Whether all of `step` is lost in the rounding of x."""
        return ~jnp.any(jnp.abs(step) > self.resolution)


def lengths(span: Array) -> Array:
    """A length for each variable. One that has only ever been 0 shows no unit, and gets 1."""
    return jnp.where(span > 0, span, 1)


def _scale(point: Point, hessian: Hessian, span: Array) -> Array:
    """What turns each variable into units of sqrt(f)."""
    curvature = jnp.nan_to_num(jnp.abs(hessian.diagonal()), posinf=0)
    slope = jnp.nan_to_num(jnp.abs(point.grad), posinf=0) / (_LINEAR_REACH * lengths(span))
    slope = jnp.where((span > 0) | (curvature == 0), slope, 0)
    scale = jnp.sqrt(jnp.maximum(curvature, slope))
    return jnp.where(scale > 0, scale, 1 / lengths(span))


def build(point: Point, hessian: Hessian, free: Array, span: Array, eps: float) -> Model:
    """`span` is the size of each variable, now or in the past."""
    scale = _scale(point, hessian, span)
    scaled = hessian.scaled(jnp.where(free, 1 / scale, 0))
    curvature = jnp.abs(scaled.diagonal())
    size, value = jnp.abs(point.x) * scale, jnp.abs(point.value)
    coupled = scaled.multiply_abs(size)
    energy = dot(size, coupled)
    unit = ROUNDING * eps
    # A variable that tends to zero has ever finer rounding, so its start sets where to stop.
    negligible = eps**1.5 * span * scale + eps**2 * jnp.max(jnp.where(free, size, 0))
    resolution = 2 * eps * jnp.maximum(size, coupled) + negligible
    smallest = float(jnp.finfo(scale.dtype).tiny) / eps
    underflow = smallest**0.5 + smallest / scale
    value_noise = unit * (value + jnp.sqrt(value) * jnp.sqrt(energy))
    value_noise += 16 * dot(curvature, resolution**2)
    return Model(
        grad=jnp.where(free, point.grad / scale, 0),
        hessian=scaled,
        free=free,
        scale=scale,
        size=size,
        ridge=2 * eps * jnp.where(curvature > 0, curvature, eps),
        resolution=resolution,
        grad_noise=unit * (coupled + jnp.sqrt(curvature * value))
        + curvature * negligible
        + underflow,
        value_noise=value_noise,
        worst_value_noise=value_noise + unit * (energy + dot(curvature, (span * scale) ** 2)),
    )


def along(grad: Array, move: Array) -> Array:
    """grad·move, where a variable that stays on its bound may have an infinite gradient."""
    return jnp.sum(jnp.where(move == 0, 0, grad * move))


def decrease_between(start: Point, end: Point, expected: Array, model: Model, eps: float) -> Array:
    """How far f fell, taken from the gradients where rounding hides it in the values.

    Gradients do not see a constant added to f, so the last steps go as well with one as without.
    """
    by_value = start.value - end.value
    by_slope = -0.5 * along(start.grad + end.grad, end.x - start.x)
    gap = jnp.abs(by_value - by_slope)
    as_expected = jnp.abs(by_slope - expected) <= 0.5 * expected
    trusted = (gap <= ROUNDING * eps * jnp.abs(start.value)) | (
        as_expected & (gap <= model.worst_value_noise)
    )
    return jnp.where(trusted & jnp.isfinite(end.value), by_slope, by_value)


def generic_vector(like: Array) -> Array:
    """Fixed signs and sizes with no pattern, so that no symmetry of f hides a direction."""
    uniform = np.random.default_rng(0).uniform(-0.5, 0.5, like.size)
    return jnp.asarray(uniform + 0.5 * np.sign(uniform), like.dtype)


def jitter(size: Array, seed: Array) -> Array:
    """A different move of up to `size` for each seed."""
    return size * jnp.sin(1e3 * seed.astype(size.dtype) * generic_vector(size))


def softest_direction(factor: Factor, iterations: Array | int, start: Array) -> Array:
    """The direction of least curvature, by inverse iteration. Its largest entry is 1."""

    def iterate(_: Array, vector: Array) -> Array:
        vector = factor.solve(vector)
        return vector / jnp.max(jnp.abs(vector))

    return lax.fori_loop(0, iterations, iterate, start)


def is_singular(model: Model, softest: Array) -> Array:
    """Whether the least curvature is lost in rounding. It is not if nothing is free."""
    return dot(softest, model.hessian.multiply(softest)) <= 4 * dot(softest, model.ridge * softest)


def at_floor(model: Model) -> Array:
    """Whether every entry of the gradient could be rounding noise."""
    return jnp.all(jnp.abs(model.grad) <= 16 * model.grad_noise)
