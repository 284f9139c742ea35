"""Ask f itself about a point that is not a regular minimum: along a ray, and within its rounding.

The manual's page on termination states these rules.
"""

import enum
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import NO, dot, first_case, generic_vector, integer, select
from optiq_optax._optiq.core import bounds, restarts, rounding
from optiq_optax._optiq.core.plan import Plan
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.rounding import LEVEL, reach
from optiq_optax._optiq.core.state import Restart, Stage, State
from optiq_optax._optiq.core.status import Status
from optiq_optax._optiq.curvature.protocol import ridge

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
        turned: Whether the ray has been reversed, because f rose along it.
        restart: The restarts that would follow. Its `noise` is the measured rounding of f.
        cause: The `Status` that has shown so far, or `RUNNING`.
        lowest: The lowest point.
        change: On the way out, the last fall. Then the rise at the start of the ray.
        level, steep: Two values of t that bracket the edge of the level ground.
        length: The rise over the slope at `steep`, as a share of what is left of the ray there.
    """

    ray: Array
    turned: Array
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
    """The ray and a restart's offset: the flat parts of the way here, and of a generic move."""
    x, size, box, eps = state.point.x, plan.rounding.size, problem.box, problem.eps
    generic = generic_vector(x) * size
    if box is not None:  # The first restart leaves every bound that does not hold.
        generic = jnp.where(x <= box.lower, size, jnp.where(x >= box.upper, -size, generic))

    # The wide ray is x itself, for a start that was already far out.
    way = x - lax.select(state.stage == Stage.WIDE_RAY, jnp.zeros_like(x), state.memory.start)

    def iterate(k: Array, last: tuple[Array, Array]) -> tuple[Array, Array]:
        flat = plan.proposal.factor.solve((plan.inertia + ridge(plan.model.diagonal)) * last[0])
        flat /= jnp.maximum(reach(flat, size), rounding.underflow(flat, eps))
        return select(k == 0, (way, flat), (flat, last[1]))

    ray, offset = lax.fori_loop(
        0, jnp.where(state.stage > Stage.TEST, 1 + _ITERATIONS, 0), iterate, (generic, x)
    )
    # Any variable may have an inflection within a few roundings, however stiff it seems.
    least = jnp.where(plan.model.free, restarts.LEAST * plan.rounding.x * generic / size, 0)
    length = dot(way / size, ray / size) / jnp.maximum(dot(ray / size, ray / size), 1)
    ray *= jnp.where(state.stage == Stage.NARROW_RAY, jnp.where(length < 0, -1, 1), length)
    # Where f has all but vanished it shows fine detail, so x restarts on the scale that it has now.
    vanished = jnp.abs(state.point.value) <= eps**2 * state.gain
    now = lax.select(vanished, rounding.sizes(x, eps**0.5 * state.memory.start), size)
    return ray, restarts.DISTANCE * offset / jnp.maximum(reach(offset, now), 1) + least


def start(problem: Problem, state: State, plan: Plan, ray: Array, offset: Array) -> Survey:
    x, eps = state.point.x, problem.eps

    # The nearest floats to a minimiser are higher by the last term.
    noise = rounding.ULPS * eps * jnp.abs(state.point.value) + float(jnp.finfo(x.dtype).tiny)
    noise += eps**2 * dot(jnp.abs(plan.model.diagonal) * x, x)
    # If the damping had to be raised, the curvature is negative beyond doubt. But from a bound,
    # that direction may lead out of the box.
    inside = ~jnp.any(plan.model.free & bounds.touches(problem.box, x))
    saddle = (plan.proposal.control > 1) & inside
    verdict = first_case((saddle, Status.STALLED), otherwise=Status.CONVERGED)
    restart = Restart(integer(2), offset, noise, state.num_steps, verdict, state.restart.doubt)
    phase, t, zero = integer(_Phase.JITTER), x.dtype.type(_JITTER), x.dtype.type(0)
    return Survey(ray, NO, restart, phase, t, integer(Status.RUNNING), state.point, *[zero] * 4)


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

    # Looking ahead, the way back leads to the start. Else it may lead to a pole at 0.
    back_to = jnp.where(state.stage == Stage.LOOK_AHEAD, 4 * eps, 1 / 64).astype(t.dtype) - 1

    # The narrow ray has no natural length, so it is tried at several. Rounding grows along a ray.
    narrow = state.stage == Stage.NARROW_RAY
    scan = jnp.where(narrow, _SPACING, 1)
    grown = level * (1 + jnp.abs(t)) ** 2 / 4

    def out() -> Survey:
        # Far out, f may be all rounding. A fall is believed if the last slope accounts for it.
        expected = dot(jnp.abs(move), plan.rounding.grad) - rounding.along(last.lowest.grad, move)
        believed = -rise <= jnp.maximum(level, 2 * expected)
        falls = believed & (-rise > noise * (2 + 2 * t) ** 2)
        far = falls & (t * reach(last.ray, plan.rounding.size) > _FAR)
        endless = far & (-2 * rise > last.change)
        unbounded = endless & (-rise > state.gain)
        unbounded &= plan.rounding.stationary | (state.stage == Stage.LOOK_AHEAD)
        lowest = select(falls, tried, last.lowest)
        # A bowl can be level at one point, but not at two. Level ground that ends at a bound has
        # a minimiser.
        flat = believed & (rise <= grown) & (blocked < restarts.DISTANCE)
        flat &= here.value - lowest.value <= level + eps * state.gain
        further = ~far & (falls | (flat & (t < _SPACING * scan)))
        turns = (rise > 0) & ~flat & ~last.turned & (lowest.value == here.value) & narrow
        return then(
            (further | turns, _Phase.OUT),
            (flat & ~endless, _Phase.BACK),
            otherwise=_Phase.DONE,
            t=jnp.where(further, _SPACING * t, jnp.where(turns, _OUT, back_to)),
            ray=lax.select(turns, -last.ray, last.ray),
            turned=last.turned | turns,
            cause=first_case((unbounded, Status.UNBOUNDED), otherwise=last.cause),
            lowest=lowest,
            change=-rise,
        )

    def back() -> Survey:
        steep = rise > LEVEL * grown
        return then(
            (steep, _Phase.BISECT),
            ((rise >= -grown) & (-t < scan**2 - 1), _Phase.BACK),
            otherwise=_Phase.DONE,
            t=jnp.where(steep, t / 2, _SPACING * t),
            lowest=select(rise < -LEVEL * grown, tried, last.lowest),
            change=rise,
            steep=t,
            length=jnp.where(narrow, 0, 1).astype(t.dtype),
        )

    def bisect() -> Survey:
        # Find where f leaves the level ground. A hinge starts there from zero, and a cliff jumps.
        # An asymptote has only sunk below rounding, and takes a good part of the ray to double.
        inside = rise <= grown + jnp.where(last.change < jnp.inf, eps * last.change, 0)
        length = -rise / (rounding.along(tried.grad, last.ray) * jnp.where(narrow, 1, 1 + t))
        length = jnp.where(rise < last.change / 2, length, 0)
        flat, steep, length = select(inside, (t, last.steep, last.length), (last.level, t, length))
        lower, found = rise < -LEVEL * grown, flat - steep < math.sqrt(eps)
        asymptote = found & ~lower & (length > eps ** (1 / 3))
        return then(
            (found | lower, _Phase.DONE),
            otherwise=_Phase.BISECT,
            t=(flat + steep) / 2,
            cause=first_case((asymptote, Status.ASYMPTOTE), otherwise=last.cause),
            lowest=select(lower, tried, last.lowest),
            level=flat,
            steep=steep,
            length=length,
        )

    return lax.switch(last.phase, [jitter, out, back, bisect])


def status(problem: Problem, state: State, plan: Plan, survey: Survey) -> Array:
    """`RUNNING` if there is a lower point, another survey or a restart to go on with."""
    here, eps = state.point, problem.eps
    # Next to a minimum of zero at zero, the derivatives may fail before the gradient is rounding.
    slight = jnp.abs(here.value) + dot(jnp.abs(plan.model.grad), plan.rounding.size) * eps**0.5
    stationary = plan.rounding.stationary | (slight <= eps**2 * state.gain)
    stationary = stationary if problem.gtol is None else problem.meets_gtol(here)
    stationary &= here.value <= state.best.value + survey.restart.noise  # For `published`.
    goes_on = (survey.lowest.value < here.value) | (state.stage == Stage.LOOK_AHEAD)
    # x may have run so far that f is mostly rounding: its fall, or more than its terms explain.
    noise, start = survey.restart.noise, jnp.abs(state.memory.start_value)
    swamped = (LEVEL * noise > -here.value) & (-here.value > LEVEL * start)
    explained = plan.rounding.worst_value + eps * state.gain + rounding.underflow(noise, eps)
    swamped |= (noise > LEVEL**2 * explained) & (slight > eps**2 * state.gain)
    return first_case(
        (goes_on & (survey.cause == Status.NONFINITE), Status.RUNNING),
        (survey.cause != Status.RUNNING, survey.cause),
        (swamped & (survey.lowest.value == here.value), Status.ILL_CONDITIONED),
        ((state.stage < Stage.RESTART) | stationary, Status.RUNNING),
        (jnp.any(plan.soft), Status.ILL_CONDITIONED),
        otherwise=Status.STALLED,
    )
