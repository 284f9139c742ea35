"""The loop, shared by every step rule, curvature form and front end.

A trip takes the Hessian if x has moved, plans a step, evaluates f as often as its stage asks, and
updates the state. So f is compiled at one place, and its Hessian at one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optiq_optax._optiq.arrays import first_case, select
from optiq_optax._optiq.core import bounds, history, progress, settling, survey, termination
from optiq_optax._optiq.core import plan as plans
from optiq_optax._optiq.core.history import History
from optiq_optax._optiq.core.plan import Plan
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.rounding import along
from optiq_optax._optiq.core.state import Stage, State
from optiq_optax._optiq.core.status import Status
from optiq_optax._optiq.rules.rule import ACCEPTABLE, FRESH

# A variable that starts at zero, and may end there, takes its size from a share of its first move.
_REMEMBERED_SIZE = 1e-2


def unfinished(state: State) -> Array:
    """Whether there is a trip left to make, if only for the Hessian at the answer."""
    return (state.status == Status.RUNNING) | state.moved


def needs_survey(state: State) -> Array:
    return (state.status == Status.RUNNING) & (state.stage > Stage.TEST)


def run(problem: Problem, state: State, trips: Array) -> State:
    """Go on to the end, or for so many trips."""

    def going(carry: tuple[Array, State]) -> Array:
        left, state = carry
        going = (left > 0) & unfinished(state)
        return going if problem.surveys else going & ~needs_survey(state)

    return lax.while_loop(going, lambda c: (c[0] - 1, trip(problem, c[1])), (trips, state))[1]


def step(problem: Problem, state: State, stop: Callable[[State], Any] = lambda _: np.False_) -> State:
    """Go on until the answer so far has moved, the solve ends, or `stop` says so."""
    x = bounds.project(problem.box, state.best.x)

    def going(state: State) -> Array:
        moved = jnp.any(jnp.abs(state.best.x - x) > 0)
        return (state.status == Status.RUNNING) & ~moved & ~stop(state)

    return lax.while_loop(going, lambda state: trip(problem, state), state)


def with_final_hessian(problem: Problem, state: State) -> State:
    """The state at its best point, with the Hessian there."""
    moved = state.moved | jnp.any(jnp.abs(state.point.x - state.best.x) > 0)
    curvature, taken = state.curvature.evaluate(problem.objective, state.best.x, moved, state.soft)
    return state._replace(curvature=curvature, num_hessians=state.num_hessians + taken)


class Search(NamedTuple):
    """The carry of the loop that evaluates f at `target`, for as long as it should `go_on`."""

    target: Array
    go_on: Array
    count: Array
    probing: Array
    settling: settling.Settling
    probe: termination.Probe
    survey: survey.Survey | None


def trip(problem: Problem, state: State) -> State:
    objective = problem.objective
    curvature, taken = state.curvature.evaluate(objective, state.point.x, state.moved, state.soft)
    state = state._replace(curvature=curvature, num_hessians=state.num_hessians + taken)
    plan, search = _prepare(problem, state, taken)

    def evaluate(search: Search) -> Search:
        x = search.target  # Every evaluation is here, so none is outside the bounds.
        x = x if problem.box is None else bounds.project(problem.box, jnp.nan_to_num(x))
        return _advance(problem, state, plan, search, x, *jax.value_and_grad(objective)(x))

    search = lax.while_loop(lambda search: search.go_on, evaluate, search)
    new = _update(problem, state, plan, search, taken)
    return _record(problem, state, plan, new)


def _deferred(state: State, plan: Plan, taken: Array) -> Array:
    """Whether to take the Hessian again, in a better basis, before anything else."""
    return ~state.curvature.resolves(plan.soft) & (state.moved | (taken == 0)) & (state.stage <= Stage.TEST)


def _prepare(problem: Problem, state: State, taken: Array) -> tuple[Plan, Search]:
    running = (state.status == Status.RUNNING) & state.curvature.complete
    plan = plans.make(problem, state)
    active = running & ~_deferred(state, plan, taken)
    x, starting, testing = state.point.x, state.stage == Stage.START, state.stage == Stage.TEST
    steps = termination.worth_trying(problem, state, plan)
    if not problem.rule.controlled:  # A short time step is worth it if it admits a variable.
        steps |= ~testing & jnp.any(plan.proposal.quiescent > state.memory.quiescent)
    steps = starting | (steps & (state.stage <= Stage.TEST))
    probe = termination.start_probe(problem, state, plan)
    probing = testing & ~steps & probe.holds
    target = bounds.project(plan.reach, x + plan.proposal.step)
    begin = x
    if problem.surveys:
        side = jnp.asarray([0, -1, 1], x.dtype)[state.restart.remaining]
        begin = x + side * state.restart.offset
    target = lax.select(starting, begin, lax.select(probing, x + probe.offset, target))
    go_on, surveyed = steps | probing, None
    if problem.surveys:
        surveying = state.stage > Stage.TEST
        surveyed = survey.start(problem, state, plan, surveying)
        target = lax.select(surveying, survey.target(state, plan, surveyed), target)
        go_on |= surveying
    settled = settling.start(problem, state, plan)
    return plan, Search(target, active & go_on, np.int32(0), probing, settled, probe, surveyed)


def _advance(
    problem: Problem, state: State, plan: Plan, search: Search, x: Array, value: Array, grad: Array
) -> Search:
    tried, here = problem.point(x, value, grad), state.point.x
    search = search._replace(count=search.count + 1)
    solved = plan.proposal.factor.solve(settling.residual(plan, tried))

    def settle() -> Search:
        settled, target, go_on = settling.advance(
            problem, state, plan, search.settling, tried, solved
        )
        probing = (state.stage == Stage.TEST) & ~go_on & search.probe.holds
        probing &= ~termination.gains(plan, settled)
        target = lax.select(probing, here + search.probe.offset, target)
        return search._replace(
            target=target, go_on=go_on | probing, probing=probing, settling=settled
        )

    def probe() -> Search:
        probe = termination.advance_probe(state, plan, search.probe, tried, solved)
        go_on = probe.holds & (probe.count < 2)
        return search._replace(target=here - probe.offset, go_on=go_on, probe=probe)

    def look() -> Search:
        surveyed = survey.advance(problem, state, plan, search.survey, search.target, tried)
        target = survey.target(state, plan, surveyed)
        return search._replace(target=target, go_on=survey.unfinished(surveyed), survey=surveyed)

    if not problem.surveys:
        return lax.cond(search.probing, probe, settle)
    index = jnp.where(state.stage > Stage.TEST, 2, search.probing.astype(jnp.int32))
    return lax.switch(index, [settle, probe, look])


def _update(problem: Problem, state: State, plan: Plan, search: Search, taken: Array) -> State:
    rule, memory, settled, stage = problem.rule, state.memory, search.settling, state.stage
    running = state.status == Status.RUNNING
    active = running & state.curvature.complete & ~_deferred(state, plan, taken)
    starting, stepping, testing = (active & (stage == s) for s in (0, 1, 2))
    restarting = state.restart.remaining > 0
    point, finite = settled.point, lax.is_finite(settled.point.value)

    tried = stepping & (settled.count > 0)
    ratio = settled.decrease / jnp.abs(plan.predicted)
    accepted = tried & finite & ((ratio > ACCEPTABLE) if rule.controlled else True)
    ratio = jnp.where(finite, jnp.where(ratio == ratio, ratio, 0), -jnp.inf)
    overdamped = stepping & ~tried & (taken > 0) & ~plan.rounding.stationary & ~problem.meets_gtol(point)
    stalled = stepping & ~overdamped & (~tried | termination.lost(plan, settled, accepted))
    accepted &= ~stalled
    gained = testing & termination.gains(plan, settled)
    regular = testing & ~gained & termination.is_regular(problem, state, plan, settled, search.probe)
    irregular = testing & ~gained & ~regular
    long = plan.rounding.is_long(point.x - state.point.x)
    unseen = problem.eps * (64 * jnp.abs(point.value) + problem.eps * (memory.start_value - point.value))
    fading = jnp.where(long & (plan.predicted < unseen), memory.fading + 1, 0)
    fading = jnp.where(accepted, fading, jnp.where(stage == Stage.LOOK_AHEAD, 0, memory.fading))

    status, restart, jumps = state.status, state.restart, np.False_
    surveying = active & (stage > Stage.TEST)
    if search.survey is not None:
        cause, planned = survey.conclude(problem, state, plan, search.survey)
        status, restart = select(surveying, (cause, planned), (status, restart))
        jumps = surveying & (search.survey.lowest.value < state.point.value)
        point = select(surveying, search.survey.lowest, point)

    counts = tried | gained | jumps | (starting & restarting)
    exhausted = counts & (state.num_steps >= problem.max_steps)
    moves = (starting | accepted | gained | jumps) & ~exhausted
    point = select(moves, point, state.point)
    # An accepted step is an improvement even if rounding says otherwise.
    improves = moves if rule.controlled else starting | (point.value < state.best.value)
    improves = (improves | regular | (restart.remaining > state.restart.remaining)) & ~restarting
    first = starting & ~restarting
    start_value = lax.select(first & (memory.control == FRESH), point.value, memory.start_value)
    size = jnp.abs(point.x) * jnp.where(first & (memory.control == FRESH), 1, _REMEMBERED_SIZE).astype(point.x.dtype)
    size = jnp.where(memory.start_size > 0, memory.start_size, size)

    largest = float(jnp.finfo(point.x.dtype).max)
    overflows = jnp.any(jnp.abs(point.x) > jnp.maximum(largest**0.48, 1e3 * size))
    overflows |= point.value < jnp.minimum(-(largest**0.75), 1e3 * start_value)
    faded = jnp.abs(along(point.grad, point.x)) < 1e-6 * (start_value - point.value)
    singular = termination.singularity(problem, state, plan, settled)
    crossed = np.False_ if problem.box is None else ~jnp.all(problem.box.lower <= problem.box.upper)
    status = first_case(
        (~state.curvature.complete, Status.BAD_SPARSITY),
        (first & crossed, Status.BAD_BOUNDS),
        (first & (~finite | jnp.any(jnp.isnan(state.point.x))), Status.NONFINITE),
        (exhausted, Status.MAX_STEPS),
        (tried & (singular != Status.RUNNING), singular),
        (regular & ~restarting, Status.CONVERGED),
        (moves & overflows & faded, Status.ASYMPTOTE),
        (moves & overflows, Status.UNBOUNDED),
        otherwise=status,
    )
    stage = first_case(
        (~active, stage),
        (moves & problem.meets_gtol(point), Stage.TEST),
        (stalled, Stage.TEST),
        (irregular & problem.meets_gtol(point), Stage.RESTART),
        (irregular, Stage.NARROW_RAY),
        (accepted & ~restarting & plan.rounding.stationary & (state.num_steps % 32 == 31), Stage.LOOK_AHEAD),
        ((fading >= 2) & ~restarting & (problem.gtol is None), Stage.LOOK_AHEAD),
        ((stage >= Stage.NARROW_RAY) & ~jumps, stage + 1),
        otherwise=Stage.STEP,
    )
    control = lax.select(tried, rule.adapt(plan.model, plan.proposal, ratio), memory.control)
    control = jnp.where(overdamped | gained | jumps | (starting & restarting), FRESH, control)
    quiescent = lax.select(accepted | regular, plan.proposal.quiescent, memory.quiescent)
    new = state._replace(
        point=point,
        best=select(improves, point, state.best),
        moved=moves,
        soft=lax.select(running, plan.soft & (stage <= Stage.TEST), state.soft),
        stage=stage,
        status=status,
        memory=memory._replace(
            quiescent=quiescent, control=control, start_size=size, start_value=start_value, fading=fading
        ),
        restart=restart,
        num_steps=state.num_steps + (counts & ~exhausted),
        num_grads=state.num_grads + search.count,
    )
    if problem.surveys:
        begins = restart.remaining > state.restart.remaining
        followed, again = survey.follow_restart(problem, new, plan, irregular, regular)
        watch = restarting & active & (status == Status.RUNNING)
        best, restart, status = select(
            watch, (followed.best, followed.restart, followed.status), (new.best, restart, status)
        )
        begins |= watch & again
        new = new._replace(
            best=best,
            status=status,
            point=select(begins, best, point),
            stage=first_case((begins, Stage.START), otherwise=stage),
            moved=moves & ~begins,
            restart=restart._replace(deadline=lax.select(begins, new.num_steps, restart.deadline)),
        )
    if problem.surveys or not rule.controlled:
        # A solve that has ended goes back to its best point.
        returns = (new.status != Status.RUNNING) & jnp.any(jnp.abs(new.point.x - new.best.x) > 0)
        new = new._replace(point=select(returns, new.best, new.point), moved=new.moved | returns)
    return new._replace(stage=jnp.minimum(new.stage, Stage.RESTART))


def _record(problem: Problem, old: State, plan: Plan, state: State) -> State:
    """Report a step to the history and the progress bar."""
    if state.history is None and not problem.progress:
        return state
    stepped = (state.num_steps > old.num_steps) | (old.num_grads == 0)
    point = select(state.restart.remaining > 0, state.best, state.point)
    quiescent = state.memory.quiescent
    time_step = jnp.where(state.moved & (old.stage == Stage.STEP), plan.proposal.time_step, 0)
    count = quiescent.sum(dtype=jnp.int32)
    row = History(point.value, problem.grad_norm(point), time_step, count, point.x, quiescent)
    if problem.progress:
        progress.report(problem.max_steps, state.num_steps, row, state.status, old.status, stepped)
    if state.history is None:
        return state
    return state._replace(history=history.write(state.history, state.num_steps, row, stepped))
