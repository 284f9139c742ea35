"""What each stage makes of its search, and the state that follows."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import NO, YES, first_case, integer, select
from optiq_optax._optiq.core import rays, restarts, termination
from optiq_optax._optiq.core.plan import Plan
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.search import Search
from optiq_optax._optiq.core.state import Memory, Restart, Stage, State
from optiq_optax._optiq.core.status import Status
from optiq_optax._optiq.rules.rule import ACCEPTABLE, FRESH

# A variable that starts at zero, and may end there, takes its size from a share of its first move.
_FIRST_MOVE = 1e-2


class Outcome(NamedTuple):
    """Whether the trip `counts` as a step, and whether it `moves` to the point that it found."""

    counts: Array
    moves: Array
    stage: Array
    status: Array
    memory: Memory
    restart: Restart


def apply(problem: Problem, state: State, plan: Plan, search: Search, active: Array) -> State:
    """Unless the trip was `active`, it has only taken a Hessian."""

    def idle() -> Outcome:
        return Outcome(NO, NO, state.stage, state.status, state.memory, state.restart)

    stages = [_after_start, _after_step, _after_test, *[_after_noise, _after_ray] * problem.surveys]
    branches = [lambda after=after: after(problem, state, plan, search) for after in stages]
    index = jnp.where(active, jnp.minimum(state.stage, len(stages) - 1) + 1, 0)
    outcome = lax.switch(index, [idle, *branches])

    point = search.settling.point
    if search.ray is not None:
        point = select(state.stage == Stage.RAY, search.ray.lowest, point)
    exhausted = outcome.counts & (state.num_steps >= problem.max_steps)
    moves = outcome.moves & ~exhausted
    # Only a step needs the better basis. A restart needs the directions that rounding leaves flat.
    soft = plan.soft & (outcome.stage <= Stage.TEST)
    new = state._replace(
        moved=moves,
        soft=lax.select(state.status == Status.RUNNING, soft, state.soft),
        stage=outcome.stage,
        status=first_case((exhausted, Status.MAX_STEPS), otherwise=outcome.status),
        memory=outcome.memory,
        restart=outcome.restart,
        num_steps=state.num_steps + (outcome.counts & ~exhausted).astype(jnp.int32),
        num_grads=state.num_grads + search.num_grads,
    )
    new = lax.cond(moves, lambda: move(problem, new, point), lambda: new)
    if not problem.rule.controlled:  # Only the point that was tested can be a success.
        tested = (new.status == Status.CONVERGED) & (new.restart.remaining == 0)
        tested |= (state.stage == Stage.RESTART) & (new.restart.verdict == Status.CONVERGED)
        new = new._replace(best=select(tested, new.point, new.best))
    if problem.surveys:
        restarting = active & (state.restart.remaining > 0) & (state.stage != Stage.RAY)
        new = lax.cond(restarting, lambda: restarts.judge(problem, state, new, plan), lambda: new)
    if problem.surveys or not problem.rule.controlled:
        returns = (new.status != Status.RUNNING) & jnp.any(jnp.abs(new.point.x - new.best.x) > 0)
        new = new._replace(point=select(returns, new.best, new.point), moved=new.moved | returns)
    return new


def move(problem: Problem, state: State, point: Point) -> State:
    """The state at a new point."""
    # An accepted step is an improvement even if rounding says otherwise.
    improves = state.restart.remaining == 0
    if not problem.rule.controlled:
        improves &= ~(point.value > state.best.value)
    memory = state.memory
    start = jnp.where(memory.start != 0, memory.start, _FIRST_MOVE * point.x)
    state = state._replace(
        point=point,
        best=select(improves, point, state.best),
        memory=memory._replace(start=start),
    )
    return state._replace(
        stage=first_case((problem.meets_gtol(point), Stage.TEST), otherwise=state.stage),
        status=termination.overflow(state),
    )


def _after_start(problem: Problem, state: State, plan: Plan, search: Search) -> Outcome:
    point, memory, restarting = search.settling.point, state.memory, state.restart.remaining > 0
    usable = lax.is_finite(point.value) & ~jnp.any(jnp.isnan(state.point.x))
    crossed = NO if problem.box is None else ~jnp.all(problem.box.lower <= problem.box.upper)
    status = first_case(
        (crossed, Status.BAD_BOUNDS),
        (usable | restarting, Status.RUNNING),
        otherwise=Status.NONFINITE,
    )
    first = memory._replace(start=point.x, start_value=point.value)
    memory = select(lax.is_finite(memory.start_value), memory, first)
    fresh = memory._replace(control=jnp.full_like(memory.control, FRESH), noisy=integer(0))
    memory = select(restarting, fresh, memory)
    return Outcome(restarting, YES, integer(Stage.STEP), status, memory, state.restart)


def _after_step(problem: Problem, state: State, plan: Plan, search: Search) -> Outcome:
    rule, memory, settled = problem.rule, state.memory, search.settling
    tried, finite = settled.num_points > 0, lax.is_finite(settled.point.value)
    ratio = settled.decrease / jnp.abs(plan.predicted)
    ratio = jnp.where(finite, jnp.where(jnp.isnan(ratio), 0, ratio), -jnp.inf)
    accepted = tried & ((ratio > ACCEPTABLE) if rule.controlled else finite)
    # The control that suited the last Hessian may be all that makes this step too short to try.
    retry = ~tried & state.moved & ~plan.rounding.stationary
    lost, noisy = termination.progress(state, plan, settled, accepted)
    stalled = ~retry & (~tried | lost)
    accepted &= ~stalled

    control = lax.select(tried, rule.adapt(plan.model, plan.proposal, ratio), memory.control)
    quiescent = lax.select(accepted, plan.proposal.quiescent, memory.quiescent)
    memory = memory._replace(quiescent=quiescent, noisy=lax.select(tried, noisy, memory.noisy))
    memory = memory._replace(control=jnp.where(retry, FRESH, control))
    crawls, heading = rays.shortcut(problem, state, plan, settled.point)
    onward = accepted & crawls & (state.restart.remaining == 0)
    stage = first_case((stalled, Stage.TEST), (onward, Stage.RAY), otherwise=Stage.STEP)
    ray = state.restart._replace(heading=heading, noise=plan.rounding.value)
    status = termination.singularity(problem, state, plan, settled)
    return Outcome(tried, accepted, stage, status, memory, select(onward, ray, state.restart))


def _after_test(problem: Problem, state: State, plan: Plan, search: Search) -> Outcome:
    gains, memory = termination.gains(state, plan, search.settling), state.memory
    regular = ~gains & termination.is_regular(problem, state, plan, search.settling, search.probe)
    stage = first_case((gains | regular, Stage.STEP), otherwise=Stage.RESTART)
    status = first_case((regular, Status.CONVERGED), otherwise=Status.RUNNING)
    memory = memory._replace(
        quiescent=lax.select(regular, plan.proposal.quiescent, memory.quiescent),
        control=jnp.where(gains, FRESH, memory.control),
        noisy=memory.noisy + 1,
        start=restarts.widened(problem, state, plan),
    )
    return Outcome(gains, gains, stage, status, memory, restarts.prepare(problem, state, plan))


def _after_noise(problem: Problem, state: State, plan: Plan, search: Search) -> Outcome:
    restart = restarts.begin(
        problem, state, plan, search.noise, search.beside, search.settling.point
    )
    status = first_case((restart.remaining > 0, Status.RUNNING), otherwise=restart.verdict)
    return Outcome(NO, NO, integer(Stage.START), status, state.memory, restart)


def _after_ray(problem: Problem, state: State, plan: Plan, search: Search) -> Outcome:
    assert search.ray is not None
    lower = search.ray.lowest.value < state.point.value
    memory = state.memory._replace(control=jnp.where(lower, FRESH, state.memory.control))
    restart, found = state.restart, search.ray.status
    resumes, ends = lower | ~restart.scans, restart.remaining == 0
    stage = first_case((resumes, Stage.STEP), otherwise=Stage.START)
    status = first_case(
        ((found == Status.RUNNING) & ends & ~resumes, restart.verdict), otherwise=found
    )
    restart = restart._replace(remaining=jnp.where(resumes, 0, restart.remaining), scans=NO)
    return Outcome(lower, lower, stage, status, memory, restart)
