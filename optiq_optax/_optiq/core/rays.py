"""Follow f along a line: on for as long as it falls, or both ways to the edge of level ground.

The manual's page on termination states these rules.
"""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import NO, dot, first_case, integer, select
from optiq_optax._optiq.core import rounding
from optiq_optax._optiq.core.plan import Plan
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.rounding import FAR, LEVEL, along, reach
from optiq_optax._optiq.core.state import State
from optiq_optax._optiq.core.status import Status

# f is linear along a step that keeps this share of its slope.
_LINEAR = 0.9
# Level ground is scanned to this many sizes, since the variable that scales the ray may be near 0.
_WIDE = 64 * FAR
# One side is steep if it rises this many times more than the other may.
_STEEP = 8.0
# This many times rise / slope past its edge, a hinge up to the cubic has ended. An exponential or
# a power tail has a twentieth of its slope left, and so more than `_TAIL`.
_PAST, _TAIL = 3.0, 1e-2


class Phase(enum.IntEnum):
    FALL = 0
    BEHIND = 1
    AHEAD = 2
    BISECT = 3
    TAIL = 4
    DONE = 5


class Ray(NamedTuple):
    """The points `x + (t - 1) * direction`.

    Attributes:
        lowest: The lowest of them, if it is clearly lower than x.
        rise, slope: The change in f to the last one, and the slope there.
        steep, level: Two values of t that bracket the edge of the level ground.
        edge: The rise, beyond rounding, that marks that edge.
        blocked: Whether a bound was in the way behind x.
        status: The cause that has been found, or `RUNNING`.
    """

    direction: Array
    t: Array
    phase: Array
    lowest: Point
    rise: Array
    slope: Array
    steep: Array
    level: Array
    edge: Array
    blocked: Array
    status: Array


def shortcut(problem: Problem, state: State, plan: Plan, end: Point) -> tuple[Array, Array]:
    """Whether many more steps like the one to `end` lie ahead, and the ray that would be quicker.

    They do if the rounding of H kept it short, or if it is long though f has all but vanished.
    """
    move, fall = end.x - state.point.x, state.point.value - end.value
    linear = along(end.grad, move) < _LINEAR * dot(plan.model.grad, move)
    vanished = plan.rounding.is_long(move) & (fall < problem.eps**2 * state.gain)
    crawls = (linear & jnp.any(plan.soft)) | (plan.hidden.flat > 0) | vanished
    way = end.x - rounding.origin(end.x, state.memory.start)
    flat = jnp.where(jnp.abs(plan.model.diagonal) * way**2 < problem.eps * state.gain, way, 0)
    heading = lax.select(vanished, flat, lax.select(linear, move, way))
    return crawls & (fall > plan.rounding.value), heading


def target(state: State, ray: Ray) -> Array:
    return (state.point.x - ray.direction) + ray.t * ray.direction  # Precise near t = 0.


def start(state: State, plan: Plan) -> Ray:
    """A scan is scaled by the variable that moves most, which is at 0 when t is."""
    x, size, heading = state.point.x, plan.rounding.size, state.restart.heading
    # One that only offsets another's move may itself be all but 0.
    offsets = jnp.abs(plan.model.diagonal) * heading**2 > state.restart.noise
    size = jnp.where(offsets, jnp.maximum(size, jnp.abs(heading)), size)
    leads = (jnp.arange(x.size) == jnp.argmax(jnp.abs(heading) / size)).astype(x.dtype)
    scaled = heading / jnp.sum(heading * leads) * jnp.sum(jnp.where(x < 0, -size, size) * leads)
    zero, one = x.dtype.type(0), x.dtype.type(1)
    fall, scan = (heading, 3 * one, integer(Phase.FALL)), (scaled, zero, integer(Phase.BEHIND))
    direction, t, phase = select(state.restart.scans, scan, fall)
    running = integer(Status.RUNNING)
    return Ray(direction, t, phase, state.point, zero, zero, one, one, zero, NO, running)


def advance(problem: Problem, state: State, plan: Plan, last: Ray, tried: Point) -> Ray:
    """Take in the point `tried`, which is the target unless a bound was in the way."""
    x, size, eps, t = state.point.x, plan.rounding.size, problem.eps, last.t
    rise, slope = tried.value - last.lowest.value, along(tried.grad, last.direction)
    new, noise = last._replace(rise=rise, slope=slope), state.restart.noise + plan.rounding.value

    def fall() -> Ray:
        move = tried.x - last.lowest.x
        # Far out, f may be all rounding. A fall is believed if the last slope accounts for it.
        expected = dot(jnp.abs(move), plan.rounding.grad) - along(last.lowest.grad, move)
        falls = -rise > 4 * plan.rounding.value_after(tried.x - x) + 4 * state.restart.noise
        falls &= -rise <= 2 * expected
        # No minimum can lie ahead if the curvature that it takes would be lost in rounding.
        endless = falls & (reach(tried.x - x, size) > FAR)
        endless &= rise < jnp.minimum(2 * last.rise, -state.gain)
        endless &= -rise < eps / LEVEL * dot(jnp.abs(plan.model.diagonal) * move, move)
        return new._replace(
            t=4 * t,
            phase=first_case((falls & ~endless, Phase.FALL), otherwise=Phase.DONE),
            lowest=select(falls, tried, last.lowest),
            status=first_case((endless, Status.UNBOUNDED), otherwise=Status.RUNNING),
        )

    grown = 4 * noise * (1 + jnp.abs(t - 1)) ** 2 + eps**2 * state.gain  # The rounding of f at t.
    # Level ground that ends at a bound has a minimiser.
    blocked = reach(tried.x - target(state, last), size) > 1 / 16

    def behind() -> Ray:
        return new._replace(t=2 - t, phase=integer(Phase.AHEAD), steep=t, blocked=blocked)

    def ahead() -> Ray:
        """Compare the two sides. If neither is steep, or both are, try four times as far."""
        sides = (rise, t, blocked), (last.rise, last.steep, last.blocked)
        (high, steep, _), (low, _, ends) = select(
            jnp.abs(rise) > jnp.abs(last.rise), sides, sides[::-1]
        )
        value = jnp.abs(last.lowest.value)
        edge = eps**0.5 * jnp.minimum(jnp.abs(high), state.gain)
        one_sided = ((jnp.abs(low) <= grown + jnp.minimum(edge, 4 * value)) & ~ends) | (high < 0)
        one_sided &= jnp.abs(high) > _STEEP * (edge + grown)
        scale = state.gain + value + rounding.underflow(noise, eps)
        hopeless = (t > _WIDE) | (jnp.abs(low) > grown + eps**0.5 * state.gain)
        return new._replace(
            t=jnp.where(one_sided, (steep + 1) / 2, 1 - 4 * (t - 1)),
            phase=first_case(
                (LEVEL * grown > scale, Phase.DONE),
                (one_sided, Phase.BISECT),
                (hopeless, Phase.DONE),
                otherwise=Phase.BEHIND,
            ),
            steep=steep,
            edge=edge,
        )

    def bisect() -> Ray:
        edge = last.edge + grown
        steep, level = select(jnp.abs(rise) > edge, (t, last.level), (last.steep, t))
        found, lower = (rise > edge) & (rise < 4 * edge), rise < -edge
        # Towards 0 it halves the exponent, since x may have run out over many decades.
        geometric = lax.sqrt(level) * lax.sqrt(jnp.maximum(steep, rounding.underflow(t, eps)))
        middle = jnp.where((steep >= 0) & (steep < level), geometric, (steep + level) / 2)
        closed = jnp.abs(middle - level) <= 4 * eps * jnp.abs(level)
        return new._replace(
            t=lax.select(found, t - _PAST * rise / slope, middle),
            phase=first_case(
                (found, Phase.TAIL), (lower | closed, Phase.DONE), otherwise=Phase.BISECT
            ),
            lowest=select(lower, tried, last.lowest),
            steep=steep,
            level=level,
        )

    def tail() -> Ray:
        fades = (slope / last.slope > _TAIL) & (rise < last.rise / 2) & (rise > -grown)
        fades &= (t - last.steep) * (1 - last.steep) > 0
        # If only ratios matter, a slight error in the ray makes such a tail around 0.
        units = jnp.where(jnp.abs(last.direction) > size / 16, size, jnp.inf)
        inner = jnp.minimum(jnp.abs(t - last.steep) + 1 / FAR, reach(state.memory.start, units))
        outside = reach(target(state, last._replace(t=last.steep)), units) > inner
        fades &= outside
        # Past a hinge the slope has gone, but what is left of it explains what is left of the rise.
        ended = ~(slope / last.slope > _TAIL) & (rise <= grown + 2 * slope * (t - 1))
        ended &= rise < last.rise
        # Hinges may lie close together, so it goes on while f has digits left.
        more = fades & (rise > _TAIL * last.edge + LEVEL**2 * eps * state.gain + 4 * noise)
        return new._replace(
            t=t - _PAST * rise / slope,
            steep=t,
            phase=first_case((more, Phase.TAIL), otherwise=Phase.DONE),
            status=first_case(
                (fades & ~more, Status.ASYMPTOTE),
                (outside & ~fades & ~ended, Status.ILL_CONDITIONED),
                otherwise=Status.RUNNING,
            ),
        )

    return lax.switch(last.phase, [fall, behind, ahead, bisect, tail])
