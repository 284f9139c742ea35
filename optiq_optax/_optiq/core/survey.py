"""Points that are not regular minima: ask f itself, along a ray and by restarting.

The manual's page on termination states these rules.
"""

import enum
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optiq_optax._optiq.arrays import dot, first_case, generic_vector, select
from optiq_optax._optiq.core import rounding
from optiq_optax._optiq.core.plan import Plan
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.state import Restart, Stage, State
from optiq_optax._optiq.core.status import Status

# These multiples of the rounding of x show the rounding of f.
_JITTERS = np.array([2, -3, 11, -16])
# The ray goes out by this share of itself, which no symmetry of f is likely to match, and then
# `_SPACING` times as far while f falls. It goes back all but to 0, where f may have a pole.
_OUT, _SPACING, _FAR = 1.3, 4.0, 256.0
# Values within this many times the rounding of f are level, and the square of it is a clear rise.
_LEVEL = 16.0
# A restart begins this share of the variables' size away, and has come back once it is this share
# as far. It is given up after so many steps.
_RESTART, _RETURNED, _RESTART_STEPS = 1 / 16, 1 / 8, 40


class _Phase(enum.IntEnum):
    JITTER = 0
    OUT = 1
    BACK = 2
    BISECT = 3
    DONE = 4


class Survey(NamedTuple):
    """What has been seen around x, and at x + t·ray.

    Attributes:
        count: Points tried in this `phase`.
        noise: The rounding of f.
        wall: Whether f stops being finite within the rounding of x.
        lowest: The lowest point, and `fall` how much lower it was than the last.
        rise: How much higher f is at the far end of the ray's steep side.
        level, steep: Two values of t that bracket the end of the level ground.
        length: The rise over the slope, at `steep`.
        cause: The `Status` that the ray shows, or `RUNNING`.
    """

    ray: Array
    offset: Array
    phase: Array
    count: Array
    t: Array
    noise: Array
    wall: Array
    lowest: Point
    fall: Array
    rise: Array
    level: Array
    steep: Array
    length: Array
    cause: Array


def _reach(direction: Array, size: Array) -> Array:
    """The largest move of any variable, as a share of its size."""
    return jnp.max(jnp.abs(direction) / size)


def start(problem: Problem, state: State, plan: Plan, wanted: Array) -> Survey:
    """The ray is the flat part of x, and a restart's offset the flat part of a generic move."""
    x, size, model = state.point.x, plan.rounding.size, plan.model
    generic = generic_vector(x) * size
    if problem.box is not None:
        generic = jnp.where(x <= problem.box.lower, jnp.abs(generic), generic)
        generic = jnp.where(x >= problem.box.upper, -jnp.abs(generic), generic)

    def iterate(k: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        flat = plan.proposal.factor.solve(plan.damping * pair[0])
        flat = jnp.nan_to_num(flat / _reach(flat, size))
        return select(k == 0, (x, _RESTART * flat), (flat, pair[1]))

    ray, offset = lax.fori_loop(0, jnp.where(wanted, 5, 0), iterate, (generic, generic))
    ray *= jnp.nan_to_num(dot(x / size, ray / size) / dot(ray / size, ray / size))
    own, zero, count = jnp.abs(model.curvature.diagonal()), jnp.zeros_like(plan.predicted), np.int32(0)
    # The nearest floats to a minimiser are this much higher.
    noise = (2 * problem.eps) ** 2 * dot(own * x, x) + float(jnp.finfo(x.dtype).tiny)
    noise += rounding.ULPS * problem.eps * jnp.abs(state.point.value)
    running = np.int32(Status.RUNNING)
    return Survey(
        ray, offset, count, count, zero, noise, np.False_, state.point, zero, zero, zero, zero, zero, running
    )


def target(state: State, plan: Plan, survey: Survey) -> Array:
    x = state.point.x
    jitter = jnp.asarray(_JITTERS, x.dtype)[survey.count] * generic_vector(x) * plan.rounding.x
    jitter = jnp.where(plan.model.free, jitter, 0)
    return x + lax.select(survey.phase == _Phase.JITTER, jitter, survey.t * survey.ray)


def advance(
    problem: Problem, state: State, plan: Plan, last: Survey, aim: Array, tried: Point
) -> Survey:
    """Take in the point `tried`, which is `aim` unless a bound was in the way."""
    here, eps, t, ray = state.point, problem.eps, last.t, last.ray
    finite, count = lax.is_finite(tried.value), last.count + 1
    rise, level = tried.value - last.lowest.value, _LEVEL * last.noise
    # Level ground that ends at a bound has a minimiser.
    unblocked = _reach(tried.x - aim, plan.rounding.size) < _RESTART
    is_level = (jnp.abs(rise) <= level) & unblocked

    length = rise / (rounding.along(tried.grad, ray) * jnp.sign(t) * (1 + t))

    def phase(code: _Phase, t: Array | float, **fields: Array) -> Survey:
        t = jnp.asarray(t, here.x.dtype)
        return last._replace(phase=np.int32(code), count=np.int32(0), t=t, **fields)

    def jitter() -> Survey:
        error = jnp.where(finite, jnp.abs(rise + rounding.decrease_by_slope(here, tried)), 0)
        wall = last.wall | (~finite & jnp.all(tried.x == aim))
        seen = {"noise": jnp.maximum(last.noise, 2 * error), "wall": wall}
        onward = select(
            state.stage == Stage.RESTART, phase(_Phase.DONE, 0, **seen), phase(_Phase.OUT, _OUT, **seen)
        )
        return select(count < len(_JITTERS), last._replace(count=count, **seen), onward)

    def out() -> Survey:
        # Far out, f may be all rounding. A fall is believed if the last slope accounts for it.
        move = tried.x - last.lowest.x
        expected = dot(jnp.abs(move), plan.rounding.grad) - rounding.along(last.lowest.grad, move)
        falls = (-rise > last.noise * (1 + t) ** 2) & (-rise <= 2 * expected)
        far = falls & (t * _reach(ray, plan.rounding.size) > _FAR)
        fading = -2 * rise < last.fall
        lowest = select(falls, tried, last.lowest)
        further = last._replace(count=count, t=_SPACING * t, lowest=lowest, fall=-rise)
        gain, start = state.memory.start_value - here.value, state.memory.start_size
        endless = far & ~fading & (-rise > gain) & plan.rounding.stationary
        cause = first_case((endless, Status.UNBOUNDED), otherwise=last.cause)
        much_lower = here.value - lowest.value > level + eps * gain
        share = jnp.clip(1 / _reach(ray, jnp.where(start > 0, start, 1)), 4 * eps, eps**0.5)
        back = phase(_Phase.BACK, share - 1, lowest=lowest, rise=jnp.where(is_level | far, 0, jnp.abs(rise)))
        ends = select(much_lower | (far & ~fading), phase(_Phase.DONE, 0, lowest=lowest, cause=cause), back)
        return select(falls & ~far, further, ends)

    def back() -> Survey:
        ahead = last.rise == 0
        height = lax.select(ahead, rise, last.rise)
        one_sided = (height > _LEVEL * level) & (ahead | is_level)
        steep = jnp.where(ahead, t, _OUT)
        bisect = phase(_Phase.BISECT, steep / 2, steep=steep, rise=height, length=length)
        done = phase(_Phase.DONE, 0, lowest=select(rise < -level, tried, last.lowest))
        return select(one_sided, bisect, done)

    def bisect() -> Survey:
        # Find where f leaves the level ground. A hinge starts there from zero. An asymptote has
        # only sunk below rounding, and still takes a good part of the ray to double.
        inside = rise <= jnp.maximum(level, eps * jnp.nan_to_num(last.rise, posinf=0))
        flat, steep = select(inside, (t, last.steep), (last.level, t))
        kept = lax.select(inside, last.length, length)
        narrower = last._replace(
            count=count, t=(flat + steep) / 2, level=flat, steep=steep, length=kept
        )
        cause = first_case((kept > eps ** (1 / 3), Status.ASYMPTOTE), otherwise=last.cause)
        lower = rise < -level
        done = phase(_Phase.DONE, 0, lowest=select(lower, tried, last.lowest), cause=lax.select(lower, last.cause, cause))
        return select((count > -0.5 * math.log2(eps)) | lower, done, narrower)

    return lax.switch(last.phase, [jitter, out, back, bisect])


def unfinished(survey: Survey) -> Array:
    return survey.phase != _Phase.DONE


def conclude(problem: Problem, state: State, plan: Plan, survey: Survey) -> tuple[Array, Restart]:
    """The status that a survey shows, and the restarts to make if that is `RUNNING`."""
    here, last = state.point, state.stage == Stage.RESTART
    lower = survey.lowest.value < here.value
    floor = plan.rounding.stationary
    stationary = floor if problem.gtol is None else problem.meets_gtol(here)
    stationary &= here.value <= state.best.value + survey.noise  # `published` may have left it.
    status = first_case(
        (survey.cause != Status.RUNNING, survey.cause),
        (lower | (state.stage == Stage.LOOK_AHEAD), Status.RUNNING),
        (survey.wall, Status.NONFINITE),
        (~last | stationary, Status.RUNNING),
        (jnp.any(plan.soft), Status.ILL_CONDITIONED),
        otherwise=Status.STALLED,
    )
    restarts = jnp.where(last & (status == Status.RUNNING), np.int32(2), np.int32(0))
    verdict = first_case((plan.proposal.control > 1, Status.STALLED), otherwise=Status.CONVERGED)
    return status, Restart(restarts, survey.offset, survey.noise, state.num_steps, verdict)


def follow_restart(problem: Problem, state: State, plan: Plan, stalled: Array, regular: Array) -> State:
    """Judge a restart after each trip. Lower: go on from there. Back, or level: it has ended."""
    restart, point, best = state.restart, state.point, state.best
    away, rise = point.x - best.x, point.value - best.value
    noise = restart.noise
    if problem.gtol is not None:
        noise += problem.gtol * jnp.sum(jnp.abs(away))
    active = restart.remaining > 0
    lower = active & (rise < -noise)
    size = jnp.maximum(jnp.abs(best.x), state.memory.start_size)
    returned = _reach(away, jnp.where(size > 0, size, 1)) < _RETURNED * _RESTART
    higher = rise > _LEVEL * noise + problem.eps**2 * (state.memory.start_value - best.value)
    settled = returned | regular | ~lax.is_finite(point.value)
    settled |= ~higher & (state.stage >= Stage.TEST)
    late = state.num_steps >= restart.deadline + _RESTART_STEPS
    ended = active & ~lower & (settled | stalled | late)
    # One that is stuck higher up shows a valley whose slope the steps cannot follow.
    stuck = ended & ~settled & higher
    verdict = first_case((stuck, Status.ILL_CONDITIONED), otherwise=restart.verdict)
    remaining = jnp.where(lower, 0, restart.remaining - ended)
    restart = restart._replace(remaining=remaining, verdict=verdict)
    status = first_case((ended & (remaining == 0), verdict), otherwise=state.status)
    state = state._replace(best=select(lower, point, best), restart=restart, status=status)
    return state, ended & (remaining > 0)
