"""The last test of a flat point: start again on each side of it, and take ordinary steps."""

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import first_case, integer
from optiq_optax._optiq.core.plan import Plan
from optiq_optax._optiq.core.problem import Problem
from optiq_optax._optiq.core.rounding import LEVEL
from optiq_optax._optiq.core.state import Restart, Stage, State
from optiq_optax._optiq.core.status import Status

# A restart begins this share of the variables' size away,
DISTANCE = 1 / 16
# and at least this many roundings away in each variable.
LEAST = 64.0
# It has come back once each variable is this share as far.
_RETURNED = 1 / 8
# It is given up after so many steps, so that both fit in one update of `optiq`.
_MAX_STEPS = 45
# Leaving a saddle takes fewer restarts than this.
_CREEP = 2


def doubt(problem: Problem, state: State, plan: Plan) -> Array:
    """Whether the point may only seem flat.

    It may if earlier restarts have crept down a slope that sinks below rounding. Or if the terms
    of f cancel, and rounding hides a second direction beside one that is known to be real.
    """
    (real, flat), root = plan.hidden, problem.eps**0.5
    floor = root * jnp.abs(state.point.value) + problem.eps**1.25 * state.gain
    hidden = (plan.rounding.value > floor) & (real > 0) & (real + flat > 1)
    return (state.memory.descents >= _CREEP) | hidden


def origin(state: State) -> Array:
    """Where the `START` stage evaluates f."""
    remaining, offset = state.restart.remaining, state.restart.offset
    return state.point.x + jnp.where(remaining == 2, offset, jnp.where(remaining == 1, -offset, 0))


def follow(
    problem: Problem, old: State, state: State, planned: Restart, stationary: Array, active: Array
) -> State:
    """Begin the `planned` restarts if the last survey asks for them, or judge the present one."""

    def begin() -> State:
        return state._replace(
            best=state.point, restart=planned, memory=state.memory._replace(noisy=integer(0))
        )

    def judge() -> State:
        restart, point, best = state.restart, state.point, state.best
        rise, away, noise = point.value - best.value, point.x - best.x, restart.noise
        if problem.gtol is not None:
            noise += problem.gtol * jnp.sum(jnp.abs(away))
        higher = rise > LEVEL * noise + problem.eps**2 * state.gain
        returned = jnp.all(jnp.abs(away) <= _RETURNED * jnp.abs(restart.offset))
        other_minimum = state.status == Status.CONVERGED
        late = state.num_steps >= restart.began + _MAX_STEPS
        confirms = returned | other_minimum | ~lax.is_finite(point.value)
        stalled = (state.stage > Stage.TEST) | ((state.stage == Stage.TEST) & ~higher)
        # Where it is level and stationary already, steps would only follow the rounding.
        idle = (old.stage == Stage.STEP) & stationary
        idle &= jnp.abs(old.point.value - best.value) <= 2 * noise
        confirms |= idle
        ended = confirms | stalled | late

        # One that is stuck higher up shows a valley whose slope the steps cannot follow.
        fails = (higher & ~confirms) | (restart.doubt & ~returned & ~other_minimum)
        verdict = first_case((fails, Status.ILL_CONDITIONED), otherwise=restart.verdict)
        left = restart.remaining - 1
        following = state._replace(
            point=best,
            moved=left == 0,
            stage=integer(Stage.START),
            status=first_case((left == 0, verdict), otherwise=Status.RUNNING),
            memory=state.memory._replace(noisy=integer(0)),
            restart=restart._replace(remaining=left, verdict=verdict, began=state.num_steps),
        )
        memory = state.memory._replace(descents=state.memory.descents + 1)
        lower = state._replace(
            best=point, restart=restart._replace(remaining=integer(0)), memory=memory
        )
        index = first_case(
            ((rise < -noise) & ~idle, 0),
            (ended & (state.status != Status.MAX_STEPS), 1),
            otherwise=2,
        )
        return lax.switch(index, [lambda: lower, lambda: following, lambda: state])

    begins = (old.stage == Stage.RESTART) & (state.stage == Stage.START)
    begins &= state.status == Status.RUNNING
    index = first_case((~active, 0), (old.restart.remaining > 0, 1), (begins, 2), otherwise=0)
    return lax.switch(index, [lambda: state, judge, begin])
