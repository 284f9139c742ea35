"""Test a point that is not a regular minimum: start again beside it, and take ordinary steps.

The manual's page on termination states these rules.
"""

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import NO, dot, first_case, generic_vector, integer, select
from optiq_optax._optiq.core import bounds, rounding
from optiq_optax._optiq.core.plan import Plan
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.rounding import FAR, LEVEL, reach
from optiq_optax._optiq.core.state import Restart, Stage, State
from optiq_optax._optiq.core.status import Status

# The noise in f is measured at so many points: 2, 4, 8 and 16 roundings away, on alternate sides.
JITTERS = 4
# A sideways restart begins this share of the variables' size away.
_DISTANCE = 1 / 16
# A restart has come back once each variable is this share as far.
_RETURNED = 1 / 8
# It is given up after so many steps.
_MAX_STEPS = 45
# If so many points have seemed minima and were not, the solve is creeping down a slope.
CREEP = 2
# A Newton step that fails has left something to gain if it promised this many roundings of f
# within the variables' size.
_PROMISE = 6.0


def jitter(state: State, plan: Plan, count: Array) -> Array:
    """The next point at which to measure the noise."""
    x = state.point.x
    ulp = jnp.minimum(plan.rounding.x, 2 * jnp.finfo(x.dtype).eps * plan.rounding.size)
    offset = lax.select(plan.model.free, generic_vector(x) * ulp, jnp.zeros_like(x))
    return x + (-2) ** (count + 1).astype(x.dtype) * offset


def noise_at(state: State, aim: Array, tried: Point) -> Array:
    """So near, the gradients give the true change in f, and the rest is rounding."""
    error = tried.value - state.point.value + rounding.decrease_by_slope(state.point, tried)
    measured = jnp.where(lax.is_finite(error), 2 * jnp.abs(error), 0)
    undefined = jnp.where(jnp.all(aim == tried.x), jnp.inf, 0)  # On a bound, f may be anything.
    return jnp.where(tried.value < jnp.inf, measured, undefined)


def _aside(direction: Array, size: Array) -> Array:
    """A move along `direction` to where a sideways restart begins."""
    length = reach(direction, size) + float(jnp.finfo(size.dtype).tiny)
    return direction / length * _DISTANCE


def prepare(problem: Problem, state: State, plan: Plan) -> Restart:
    """What a failed test hands on: its doubt, and its softest direction if no other is hidden."""
    offset, (real, flat, softest) = jnp.zeros_like(plan.softest), plan.hidden
    if softest is not None:
        single = (real + flat <= 1) & (plan.proposal.control < problem.eps**0.5)
        offset = lax.select(single, _aside(softest, plan.rounding.size), offset)
    last, new = state.restart, (_doubt(problem, state, plan), offset)
    doubt, offset = select(last.remaining > 0, (last.doubt, last.offset), new)
    return last._replace(doubt=doubt, offset=offset)


def _doubt(problem: Problem, state: State, plan: Plan) -> Array:
    """Whether the point may only seem flat.

    It may if earlier restarts have crept down a slope that sinks below rounding. Or if the terms
    of f cancel, and rounding hides a second direction beside one that is known to be real. Or
    if no direction is flat, and the Newton step along a faint one promised a fall that it missed.
    Or if a variable has run far out, to where f hardly feels it.
    """
    (real, flat, _), value = plan.hidden, jnp.abs(state.point.value)
    cancels = plan.rounding.value > rounding.ULPS**2 * problem.eps * value
    hidden = cancels & (value > problem.eps**1.5 * state.gain) & (real > 0) & (real + flat > 1)
    promised = plan.predicted / jnp.maximum(reach(plan.proposal.step, plan.rounding.size), 1)
    hidden |= (real > 0) & (flat == 0) & (promised > _PROMISE * plan.rounding.value)
    x, own = state.point.x, jnp.abs(plan.model.diagonal)
    faded = (own > 0) & (own * x**2 < problem.eps * state.gain) & plan.model.free
    hidden |= jnp.any(faded & (jnp.abs(x) > FAR * jnp.max(jnp.abs(state.memory.start))))
    if problem.objective.program.mode.second == "differences":  # They cannot tell real from flat.
        hidden = jnp.any(plan.soft)
    if problem.objective.hessian_data is not None:
        # The user's Hessian may be wrong, if it shows a regular minimum that the probe did not.
        hidden |= ~jnp.any(plan.soft) & jnp.all((plan.model.diagonal > 0) | ~plan.model.free)
    return (state.memory.descents >= CREEP) | hidden


def widened(problem: Problem, state: State, plan: Plan) -> Array:
    """`Memory.start`. Where H is indefinite, a variable too near 0 for f to feel is widened."""
    own, size = jnp.abs(plan.model.diagonal), plan.rounding.size
    noise = rounding.ULPS * problem.eps * jnp.abs(state.point.value)
    felt = lax.sqrt(LEVEL * noise / own) / _DISTANCE
    widens = (plan.proposal.control > problem.eps**0.5) & (size < _DISTANCE * felt)
    return jnp.where(widens & (felt < jnp.maximum(jnp.max(size), 1)), felt, state.memory.start)


def begin(
    problem: Problem, state: State, plan: Plan, measured: Array, beside: Array, doubled: Point
) -> Restart:
    """The restarts for a point, given the `measured` noise in f, and f at two more points.

    Those are x plus the offset from `prepare`, and 2x.
    """
    here, eps, estimated = state.point, problem.eps, plan.rounding
    own, start, value = jnp.abs(plan.model.diagonal), state.memory.start, jnp.abs(here.value)
    # The nearest floats to a minimiser are higher by the last term.
    noise = rounding.ULPS * eps * value + float(jnp.finfo(here.x.dtype).tiny)
    noise = jnp.maximum(measured, noise + dot(own, (2 * eps * here.x) ** 2))
    # Next to a minimum of zero at zero, the derivatives may fail before the gradient is rounding.
    slight = value + dot(jnp.abs(plan.model.grad), estimated.size) * eps**0.5
    vanished = slight <= eps**2 * state.gain
    small = estimated.stationary | vanished if problem.gtol is None else problem.meets_gtol(here)
    stationary = small & (here.value <= state.best.value + noise)  # For `published`.
    # f is mostly rounding if x has run out until that rivals f, or if its terms do not explain it.
    ran_out = dot(own, here.x**2 - 4 * start**2) > 0
    swamped = ran_out & (LEVEL * (noise + estimated.value) > eps**0.5 * state.gain + value)
    explained = estimated.worst_value + eps * state.gain + rounding.underflow(noise, eps)
    swamped |= (noise > 4 * LEVEL * explained) & ~vanished
    # If the damping had to be raised, the curvature is negative beyond doubt. But from a bound,
    # that direction may lead out of the box.
    on_bound = jnp.any(plan.model.free & bounds.touches(problem.box, here.x, estimated.x))
    saddle = (plan.proposal.control > 1) & ~on_bound
    verdict = first_case(
        (noise == jnp.inf, Status.NONFINITE),
        (swamped | (~stationary & jnp.any(plan.soft)), Status.ILL_CONDITIONED),
        (saddle | ~stationary, Status.STALLED),
        otherwise=Status.CONVERGED,
    )
    count = jnp.where(swamped | (noise == jnp.inf), 0, integer(3 if problem.gtol is None else 2))
    # Where f has all but vanished it shows fine detail, so x restarts on the scale that it has now.
    size = lax.select(vanished, rounding.sizes(here.x, eps**0.5 * start), estimated.size)
    softest, doubt = plan.softest, state.restart.doubt
    if plan.hidden.softest is not None:
        # A scan needs the exact direction of straight ground. A curved valley cannot be scanned,
        # and may fall by much further on if f has lost half its digits.
        known, straight = jnp.any(state.restart.offset != 0), beside <= here.value + LEVEL * noise
        softest = lax.select(known & straight, state.restart.offset, softest)
        coarse = (estimated.value > eps**0.5 * value) & (LEVEL * estimated.value < value)
        doubt |= known & ~straight & coarse
    # Beside a kink each sideways restart would find a point that is only slightly lower.
    aside = jnp.where(stationary | saddle, _aside(softest, size), 0)
    outwards = jnp.any(jnp.abs(here.x) > 2 * jnp.abs(start)) & (doubled.value <= here.value + noise)
    onward = lax.select(outwards, doubled.x - here.x, plan.proposal.step)
    return Restart(count, aside, onward, noise, state.num_steps, verdict, doubt, NO)


def offset(restart: Restart) -> Array:
    """Where the present restart begins, from the best point."""
    sideways = lax.select(restart.remaining == 2, restart.offset, -restart.offset)
    chosen = lax.select(restart.remaining == 3, restart.heading, sideways)
    return jnp.where(restart.remaining > 0, chosen, 0)


def judge(problem: Problem, old: State, state: State, plan: Plan) -> State:
    """End the present restart if the trip from `old` to `state` has shown enough."""
    restart, point, best = state.restart, state.point, state.best
    rise, away = point.value - best.value, point.x - best.x
    onward = restart.remaining == 3
    # Onward x may have doubled, and the noise grown with it, unless f itself has all but vanished.
    grown = onward & (LEVEL * jnp.abs(point.value) >= jnp.abs(best.value))
    noise = lax.select(grown, LEVEL * restart.noise, restart.noise)
    if problem.gtol is not None:
        noise += problem.gtol * jnp.sum(jnp.abs(away))
    higher = rise > LEVEL * (noise + plan.rounding.value) + problem.eps**2 * state.gain
    back = jnp.all(jnp.abs(away) <= _RETURNED * jnp.abs(offset(restart)))
    back |= state.status == Status.CONVERGED  # Another regular minimum is as good.
    # Where it is level and stationary already, steps would only follow the rounding.
    idle = (old.stage == Stage.STEP) & plan.rounding.stationary
    idle &= jnp.abs(old.point.value - best.value) <= 2 * noise
    confirms = back | idle | ~lax.is_finite(point.value)
    stalled = (state.stage == Stage.RESTART) | ((state.stage == Stage.TEST) & ~higher)
    # So far on, f may be all rounding. A fall is believed if the slope accounts for it.
    wild = onward & (-rise > LEVEL * (noise + dot(jnp.abs(best.grad), jnp.abs(away))))
    ended = wild | confirms | stalled | (state.num_steps >= restart.began + _MAX_STEPS)

    def lower() -> State:
        ray = restart._replace(remaining=integer(0), heading=away, scans=NO)
        seemed = (restart.verdict == Status.CONVERGED) & (onward | (rise < -4 * noise))
        memory = state.memory._replace(descents=state.memory.descents + seemed.astype(jnp.int32))
        return state._replace(best=point, stage=integer(Stage.RAY), restart=ray, memory=memory)

    def following() -> State:
        left = restart.remaining - 1
        # One that is stuck higher up shows a valley whose slope the steps cannot follow.
        stuck = (higher | (~stalled & (rise > 2 * noise))) & ~confirms
        fails = (stuck | (restart.doubt & ~back)) & ~onward | wild
        verdict = first_case((fails, Status.ILL_CONDITIONED), otherwise=restart.verdict)
        # One that has come back, or never left, has found no level ground to scan.
        ray = ~back & (reach(away, plan.rounding.size) > problem.eps**0.5) & (problem.gtol is None)
        return state._replace(
            point=best,
            moved=(left == 0) | ray,
            stage=first_case((ray, Stage.RAY), otherwise=Stage.START),
            status=first_case(((left == 0) & ~ray, verdict), otherwise=Status.RUNNING),
            restart=restart._replace(
                remaining=left, heading=away, scans=ray, verdict=verdict, began=state.num_steps
            ),
        )

    index = first_case(
        ((rise < -noise) & ~idle & ~wild, 0),
        (ended & (state.status != Status.MAX_STEPS), 1),
        otherwise=2,
    )
    return lax.switch(index, [lower, following, lambda: state])
