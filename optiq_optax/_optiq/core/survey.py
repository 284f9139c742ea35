"""Ask f itself about a point that is not a regular minimum: along a ray, and within its rounding.

The manual's page on termination states these rules.
"""

import enum
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optiq_optax._optiq.arrays import dot, first_case, generic_vector, select
from optiq_optax._optiq.core import restarts, rounding
from optiq_optax._optiq.core.plan import Plan
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.rounding import LEVEL, reach, sizes
from optiq_optax._optiq.core.state import Restart, Stage, State
from optiq_optax._optiq.core.status import Status

# f is tried at so many points near x, the first this many roundings away and each other
# this many times as far as the last.
_JITTERS, _JITTER = 4, -2.0
# The ray goes out by a multiple of itself that no symmetry of f is likely to match, and then
# `_SPACING` times as far while f falls, up to `_FAR` times the variables' size.
_OUT, _SPACING, _FAR = 1.3, 4.0, 256.0
# Inverse iterations that leave the flat part of x.
_ITERATIONS = 4


class _Phase(enum.IntEnum):
    JITTER = 0
    OUT = 1
    BACK = 2
    BISECT = 3
    DONE = 4


class Survey(NamedTuple):
    """What has been seen around x, and at x + t·ray.

    Attributes:
        restart: The restarts that would follow. Its `noise` is the measured rounding of f.
        cause: The `Status` that has shown so far, or `RUNNING`.
        lowest: The lowest point.
        change: On the way out, the last fall. Then the rise at the end of the ray that is steep.
        level, steep: Two values of t that bracket the edge of the level ground.
        length: The rise over the slope at `steep`, as a share of what is left of the ray there.
    """

    ray: Array
    restart: Restart
    phase: Array
    t: Array
    cause: Array
    lowest: Point
    change: Array
    level: Array
    steep: Array
    length: Array


def directions(problem: Problem, state: State, plan: Plan) -> tuple[Array, Array]:
    """The ray is the flat part of x, and a restart's offset the flat part of a generic move."""
    x, size, box, eps = state.point.x, plan.rounding.size, problem.box, problem.eps
    generic = generic_vector(x) * size
    if box is not None:  # The first restart leaves every bound that does not hold.
        generic = jnp.where(x <= box.lower, size, jnp.where(x >= box.upper, -size, generic))

    def iterate(k: Array, last: tuple[Array, Array]) -> tuple[Array, Array]:
        flat = plan.proposal.factor.solve(plan.inertia * last[0])
        flat /= jnp.maximum(reach(flat, size), rounding.underflow(flat, eps))
        return select(k == 0, (x, restarts.DISTANCE * flat), (flat, last[1]))

    ray, offset = lax.fori_loop(
        0, jnp.where(state.stage > Stage.TEST, 1 + _ITERATIONS, 0), iterate, (generic, x)
    )
    # Any variable may have an inflection within a few roundings, however stiff it seems.
    least = jnp.where(plan.model.free, restarts.LEAST * plan.rounding.x * generic / size, 0)
    return ray, offset + least


def start(problem: Problem, state: State, plan: Plan, ray: Array, offset: Array) -> Survey:
    x, size, eps = state.point.x, plan.rounding.size, problem.eps
    ray *= dot(x / size, ray / size) / jnp.maximum(dot(ray / size, ray / size), 1)

    # The nearest floats to a minimiser are higher by the last term.
    noise = rounding.ULPS * eps * jnp.abs(state.point.value) + float(jnp.finfo(x.dtype).tiny)
    noise += (2 * eps) ** 2 * dot(jnp.abs(plan.model.diagonal) * x, x)
    # If the damping had to be raised, the curvature is negative beyond doubt.
    verdict = first_case((plan.proposal.control > 1, Status.STALLED), otherwise=Status.CONVERGED)
    restart = Restart(np.int32(2), offset, noise, state.num_steps, verdict)
    phase, t, zero = np.int32(_Phase.JITTER), x.dtype.type(_JITTER), x.dtype.type(0)
    return Survey(ray, restart, phase, t, np.int32(Status.RUNNING), state.point, *[zero] * 4)


def target(state: State, plan: Plan, survey: Survey) -> Array:
    x = state.point.x
    jitter = jnp.where(plan.model.free, generic_vector(x) * plan.rounding.x, 0)
    return x + survey.t * lax.select(survey.phase == _Phase.JITTER, jitter, survey.ray)


def unfinished(survey: Survey) -> Array:
    return survey.phase != _Phase.DONE


def advance(
    problem: Problem, state: State, plan: Plan, last: Survey, aim: Array, tried: Point
) -> Survey:
    """Take in the point `tried`, which is `aim` unless a bound was in the way."""
    here, eps, t, noise = state.point, problem.eps, last.t, last.restart.noise
    rise, move, level = tried.value - last.lowest.value, tried.x - last.lowest.x, LEVEL * noise
    blocked = reach(tried.x - aim, plan.rounding.size)
    # Level ground that ends at a bound has a minimiser.
    is_level = (jnp.abs(rise) <= level) & (blocked < restarts.DISTANCE)
    length = rise / (rounding.along(tried.grad, last.ray) * jnp.sign(t) * (1 + t))

    def then(*cases: tuple[Array, _Phase], otherwise: _Phase, **fields: Any) -> Survey:
        return last._replace(phase=first_case(*cases, otherwise=otherwise), **fields)

    def jitter() -> Survey:
        # So near, the gradients give the true change in f, and the rest is rounding.
        error, finite = jnp.abs(rise + rounding.decrease_by_slope(here, tried)), rise < jnp.inf
        restart = last.restart._replace(noise=jnp.maximum(noise, jnp.where(finite, 2 * error, 0)))
        cause = first_case((finite | (blocked > 0), last.cause), otherwise=Status.NONFINITE)
        more = jnp.abs(t) < abs(_JITTER) ** _JITTERS
        cases = (more, _Phase.JITTER), (state.stage == Stage.RESTART, _Phase.DONE)
        t_next = jnp.where(more, _JITTER * t, _OUT)
        return then(*cases, otherwise=_Phase.OUT, t=t_next, restart=restart, cause=cause)

    def out() -> Survey:
        # Far out, f may be all rounding. A fall is believed if the last slope accounts for it.
        expected = dot(jnp.abs(move), plan.rounding.grad) - rounding.along(last.lowest.grad, move)
        falls = (-rise > noise * (2 + 2 * t) ** 2) & (-rise <= 2 * expected)
        far = falls & (t * reach(last.ray, plan.rounding.size) > _FAR)
        endless = far & (-2 * rise > last.change)
        unbounded = endless & (-rise > state.gain) & plan.rounding.stationary
        lowest = select(falls, tried, last.lowest)
        negligible = level + eps * state.gain
        lower = here.value - lowest.value > negligible
        fades = (
            (rise < 0)
            & (-rise <= jnp.minimum(negligible, 2 * expected))
            & (blocked < restarts.DISTANCE)
        )
        # The way back stops short of 0, where f may have a pole, at the scale of the start.
        start = reach(last.ray, sizes(0 * move, state.memory.start_size))
        back = jnp.clip(1 / start, 4 * eps, eps**0.5) - 1
        return then(
            (falls & ~far, _Phase.OUT),
            (lower | endless, _Phase.DONE),
            otherwise=_Phase.BACK,
            t=jnp.where(falls & ~far, _SPACING * t, back),
            cause=first_case((unbounded, Status.UNBOUNDED), otherwise=last.cause),
            lowest=lowest,
            change=jnp.where(
                falls & ~far, -rise, jnp.where(is_level | far | fades, 0, jnp.abs(rise))
            ),
        )

    def back() -> Survey:
        level_ahead = last.change == 0
        height, steep = select(level_ahead, (rise, t), (last.change, jnp.full_like(t, _OUT)))
        one_sided = (height > LEVEL * level) & (level_ahead | is_level)
        lowest = select(rise < -level, tried, last.lowest)
        fields = {"t": steep / 2, "change": height, "steep": steep, "length": length}
        return then((one_sided, _Phase.BISECT), otherwise=_Phase.DONE, lowest=lowest, **fields)

    def bisect() -> Survey:
        # Find where f leaves the level ground. A hinge starts there from zero. An asymptote has
        # only sunk below rounding, and still takes a good part of the ray to double.
        inside = rise <= level + jnp.where(last.change < jnp.inf, eps * last.change, 0)
        flat, steep, kept = select(inside, (t, last.steep, last.length), (last.level, t, length))
        lower, found = rise < -level, jnp.abs(steep - flat) < math.sqrt(eps)
        asymptote = found & ~lower & (kept > eps ** (1 / 3))
        return then(
            (found | lower, _Phase.DONE),
            otherwise=_Phase.BISECT,
            t=(flat + steep) / 2,
            cause=first_case((asymptote, Status.ASYMPTOTE), otherwise=last.cause),
            lowest=select(lower, tried, last.lowest),
            level=flat,
            steep=steep,
            length=kept,
        )

    return lax.switch(last.phase, [jitter, out, back, bisect])


def status(problem: Problem, state: State, plan: Plan, survey: Survey) -> Array:
    """`RUNNING` if there is a lower point, another survey or a restart to go on with."""
    here, eps = state.point, problem.eps
    stationary = plan.rounding.stationary if problem.gtol is None else problem.meets_gtol(here)
    stationary &= here.value <= state.best.value + survey.restart.noise  # For `published`.
    goes_on = (survey.lowest.value < here.value) | (state.stage == Stage.LOOK_AHEAD)
    # x may have run so far that f is mostly rounding: its fall, or more than its terms explain.
    noise, start = survey.restart.noise, jnp.abs(state.memory.start_value)
    swamped = (LEVEL * noise > -here.value) & (-here.value > LEVEL * start)
    swamped |= noise * eps**0.5 > plan.rounding.worst_value + eps * state.gain + rounding.underflow(
        noise, eps
    )
    return first_case(
        (goes_on & (survey.cause == Status.NONFINITE), Status.RUNNING),
        (survey.cause != Status.RUNNING, survey.cause),
        (swamped & (survey.lowest.value == here.value), Status.ILL_CONDITIONED),
        ((state.stage < Stage.RESTART) | stationary, Status.RUNNING),
        (jnp.any(plan.soft), Status.ILL_CONDITIONED),
        otherwise=Status.STALLED,
    )
