"""Probe f along rays, for directions in which the Hessian cannot tell what f does."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.dense import dot
from optiq_optax._optiq.model import ROUNDING, Model, Point, along
from optiq_optax._optiq.problem import Problem
from optiq_optax._optiq.state import first_case, select

# Probes are this factor apart.
_SPACING = 4.0
# A slope that at least doubles this many times running is no accident of rounding.
_STREAK = 3
_BISECTIONS = 26
# A power of 2, so that shrinking rounds nothing.
_SHRINK = 2.0**-16


class Shape(enum.IntEnum):
    """What f does first along a ray."""

    UNKNOWN = 0
    FALLS = 1
    RISES = 2
    FLAT = 3
    BOUND = 4  # Flat as far as the bounds allow.
    WALL = 5  # Flat until it stops being finite.


class Ray(NamedTuple):
    """The points x + t * direction, for t from `first` to `last`.

    A fall in value counts only if `descend`. Otherwise the slope must steepen too.
    """

    direction: Array
    first: Array
    last: Array
    descend: Array


class Sighting(NamedTuple):
    """The end of a walk along a ray. If f falls, `lowest` is as far as it does."""

    shape: Array
    t: Array
    lowest: Point
    slope: Array
    steepest: Array
    streak: Array
    num_grads: Array
    done: Array


def out_of_range(point: Point) -> Array:
    """Whether the variables or -f are so large that the next step could overflow."""
    largest = float(jnp.finfo(point.x.dtype).max)
    return (jnp.max(jnp.abs(point.x)) > largest**0.48) | (point.value < -(largest**0.75))


def _slope_noise(problem: Problem, model: Model, direction: Array) -> tuple[Array, Array]:
    """Rounding the point at t changes the slope by about `constant + t * growth`."""
    size = jnp.abs(direction) * model.scale
    pull = ROUNDING * problem.eps * model.hessian.multiply_abs(size)
    return dot(pull, model.size), dot(pull, size)


def _probe(
    problem: Problem, start: Point, direction: Array, t: Array
) -> tuple[Point, Array, Array]:
    """The point at t, the slope there, and which variables a bound has stopped."""
    target, residue = start.x + t * direction, 256 * problem.eps * start.x
    # Where a variable cancels, rounding could carry it across a pole at zero.
    target = jnp.where(jnp.abs(target) < jnp.abs(residue), residue, target)
    point = problem.evaluate(target)
    stopped = jnp.zeros(target.shape, bool) if problem.box is None else point.x != target
    return point, along(point.grad, jnp.where(stopped, 0, direction)), stopped


def walk(problem: Problem, start: Point, model: Model, ray: Ray, wanted: Array) -> Sighting:
    """Step outwards until f is seen to rise, or follow it for as long as it falls."""
    growth = _slope_noise(problem, model, ray.direction)[1]
    constant = dot(jnp.abs(ray.direction) * model.scale, model.grad_noise)

    def visit(last: Sighting) -> Sighting:
        t = last.t * _SPACING
        point, slope, stopped = _probe(problem, start, ray.direction, t)
        finite = jnp.isfinite(point.value)
        noise = constant + t * growth
        clear = finite & (jnp.abs(slope) > noise)
        steeper = clear & (jnp.sign(slope) == jnp.sign(last.slope))
        streak = jnp.where(
            steeper & (jnp.abs(slope) >= 2 * jnp.abs(last.slope)), last.streak + 1, 0
        )

        # A change in value is believed if the slopes can account for it, or no rounding could.
        steepest = jnp.fmax(last.steepest, jnp.abs(slope))
        change = jnp.abs(point.value - start.value) - t * noise
        changed = finite & (change > model.value_noise)
        changed &= (change <= 2 * t * steepest) | (change > model.worst_value_noise)
        lower = point.value < start.value
        falls = (changed & lower & ray.descend) | ((streak >= _STREAK) & (slope < 0))
        rises = (changed & ~lower) | ((streak >= _STREAK) & (slope > 0))

        falling = last.shape == Shape.FALLS
        blocked = jnp.all(stopped | (ray.direction == 0))
        shape = first_case(
            (falling | falls, Shape.FALLS),
            (rises, Shape.RISES),
            (~finite, Shape.WALL),
            (blocked | ((t >= ray.last) & jnp.any(stopped)), Shape.BOUND),
            (~(t < ray.last), Shape.FLAT),
            otherwise=Shape.UNKNOWN,
        )
        # Values that tie within rounding are ranked by the slope.
        gap = point.value - last.lowest.value
        tied = jnp.abs(gap) <= ROUNDING * problem.eps * jnp.abs(last.lowest.value)
        improved = jnp.where(tied, slope <= 0, gap < 0)
        follow = (shape == Shape.FALLS) & improved & (clear | ~tied) & (slope < 0)
        follow &= ~out_of_range(point)
        return Sighting(
            shape,
            t,
            select(improved, point, last.lowest),
            slope,
            steepest,
            streak,
            last.num_grads + 1,
            done=(shape != Shape.UNKNOWN) & ~follow,
        )

    slope, zero = along(start.grad, ray.direction), jnp.int32(0)
    first = Sighting(zero, ray.first / _SPACING, start, slope, jnp.abs(slope), zero, zero, ~wanted)
    return lax.while_loop(lambda sighting: ~sighting.done, visit, first)


def fades_gradually(
    problem: Problem, start: Point, model: Model, direction: Array, rise: Array, wanted: Array
) -> tuple[Array, Array]:
    """Tell an asymptote from a hinge, when f is flat at t = 0 and has risen by t = `rise`.

    Behind the edge of the flat region a hinge's slope grows from zero. An asymptote's slope has
    only sunk under rounding or underflow there, so it is much the same a little further on.

    Where only the ratios of some variables matter, as in x / |x|, f seems to rise gradually as
    they near zero. Shrinking them in exact proportion shows that it does not.

    Returns:
        Whether it is an asymptote, and the number of gradients used.
    """
    constant, growth = _slope_noise(problem, model, direction)
    beyond = max(1e-6, 256 * problem.eps) * jnp.maximum(rise, 1)

    class Edge(NamedTuple):
        tried: Array
        flat: Array
        steep: Array
        slope: Array
        gradual: Array

    def bisect(edge: Edge) -> Edge:
        t = jnp.where(edge.tried < _BISECTIONS, (edge.flat + edge.steep) / 2, edge.steep + beyond)
        slope = _probe(problem, start, direction, t)[1]
        inside = slope <= constant + t * growth
        flat, steep = jnp.where(inside, t, edge.flat), jnp.where(inside, edge.steep, t)
        edge_slope = jnp.where(inside | (edge.tried == _BISECTIONS), edge.slope, slope)
        return Edge(edge.tried + 1, flat, steep, edge_slope, slope < 2 * edge.slope)

    first = Edge(jnp.int32(0), 0 * rise, rise, 0 * rise, jnp.array(False))
    edge = lax.while_loop(lambda edge: wanted & (edge.tried <= _BISECTIONS), bisect, first)
    underflow = float(jnp.finfo(rise.dtype).tiny) / problem.eps**1.5 * jnp.max(jnp.abs(direction))
    gradual = edge.gradual | (wanted & (edge.slope > 0) & (edge.slope < underflow))

    collapsing = start.x * (start.x + 2 * rise * direction) < 0
    shrunk = problem.evaluate(jnp.where(collapsing, _SHRINK * start.x, start.x))
    level = jnp.abs(shrunk.value - start.value) <= model.value_noise
    only_ratios = level & (jnp.sum(collapsing & (shrunk.x == _SHRINK * start.x)) > 1)
    return gradual & ~only_ratios, edge.tried
