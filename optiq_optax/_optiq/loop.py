"""The outer loop, shared by every step rule, Hessian form and front end."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq import model as models
from optiq_optax._optiq import progress, stopping, trial
from optiq_optax._optiq.dense import dot, norm
from optiq_optax._optiq.model import Model, Point
from optiq_optax._optiq.problem import Problem
from optiq_optax._optiq.rays import out_of_range
from optiq_optax._optiq.result import History, Status
from optiq_optax._optiq.rule import ACCEPTABLE, FRESH
from optiq_optax._optiq.state import Memory, Review, State, first_case, select

# Steps between routine reviews.
_REVIEW_PERIOD = 25
# Steps lost in rounding before a gtol that is not yet met is given up as too fine for them.
_GTOL_STRIKES = 3
# A variable that starts at zero, and may end there, takes its unit from a share of its first move.
_REMEMBERED_SIZE = 1e-2


def fresh_memory(x: Array, value: Array) -> Memory:
    zero = jnp.int32(0)
    return Memory(
        quiescent=jnp.zeros_like(x, bool),
        control=jnp.full_like(value, FRESH),
        heading=jnp.zeros_like(x),
        origin=x,
        origin_value=value,
        span=jnp.abs(x),
        reviewed_step=zero,
        reviewed_value=value,
        reviewed_size=jnp.ones_like(value),
        strikes=zero,
        detour_step=zero,
        detour_noise=jnp.zeros_like(value),
        creep=zero,
    )


def init(problem: Problem, x0: Array, history: History | None = None) -> State:
    """The state at the projection of `x0`. It has no Hessian yet."""
    point = problem.evaluate(x0)
    usable = jnp.isfinite(point.value) & ~jnp.any(jnp.isnan(x0))
    crossed = False if problem.box is None else ~jnp.all(problem.box.lower <= problem.box.upper)
    shape = (x0.size, x0.size) if problem.sparsity is None else problem.sparsity.rows.shape
    state = State(
        point=point,
        best=point,
        hessian=jnp.zeros(shape, x0.dtype),
        stale=jnp.array(True),
        detour=jnp.array(False),
        review=jnp.int32(Review.NOT_DUE),
        status=first_case(
            (jnp.asarray(crossed), Status.BAD_BOUNDS),
            (~usable, Status.NONFINITE),
            otherwise=Status.RUNNING,
        ),
        memory=fresh_memory(point.x, point.value),
        num_steps=jnp.int32(0),
        num_hessians=jnp.int32(0),
        num_grads=jnp.int32(1),
        history=history,
    )
    return _record(problem, state, jnp.zeros_like(point.value), jnp.array(True))


def unfinished(state: State) -> Array:
    """Whether there is a step left to take, or the Hessian at the answer left to evaluate."""
    return (state.status == Status.RUNNING) | state.stale


def run(problem: Problem, state: State, until_moved: bool = False) -> State:
    """Iterate to the end, or only until the answer so far has moved."""
    start = state.best.x

    def going(state: State) -> Array:
        if until_moved:
            return (state.status == Status.RUNNING) & jnp.all(state.best.x == start)
        return unfinished(state)

    # Reviews stand outside the inner loop, so that under `vmap` a step does not pay for one.
    def to_next_review(state: State) -> State:
        state = lax.while_loop(
            lambda state: going(state) & (state.review == Review.NOT_DUE),
            lambda state: _try_step(problem, _refresh(problem, state)),
            state,
        )
        if until_moved:
            return lax.cond(state.review != Review.NOT_DUE, _review, lambda _, s: s, problem, state)
        return _review(problem, state)

    return lax.while_loop(going, to_next_review, state)


def step(problem: Problem, state: State) -> State:
    """Iterate until the answer so far has moved, or the solve ends."""
    return run(problem, state, until_moved=True)


def _model(problem: Problem, state: State) -> Model:
    hessian, free = problem.hessian(state.hessian), problem.free(state.point)
    return models.build(state.point, hessian, free, state.span, problem.eps)


def _refresh(problem: Problem, state: State) -> State:
    """Evaluate the Hessian if the point has moved. A rejected step reuses it."""
    entries, complete = lax.cond(
        state.stale,
        lambda: problem.hessian_entries(state.point.x),
        lambda: (state.hessian, jnp.array(True)),
    )
    return state._replace(
        hessian=entries,
        stale=jnp.array(False),
        status=first_case((~complete, Status.BAD_SPARSITY), otherwise=state.status),
        num_hessians=state.num_hessians + state.stale,
    )


def _try_step(problem: Problem, state: State) -> State:
    """Propose, settle, and accept or reject; or take no step, and call for a review."""
    point, memory, rule = state.point, state.memory, problem.rule
    running = (state.status == Status.RUNNING) & (state.review == Review.NOT_DUE)
    model = _model(problem, state)
    proposal = trial.propose(problem, point.x, model, memory.control, memory.quiescent)
    predicted = model.decrease(proposal.step)

    strikes_allowed = 1 if problem.gtol is None else _GTOL_STRIKES
    stuck = model.hides(proposal.step)
    if not rule.controlled:  # A short time step is no sign of the end if it admits a variable.
        stuck &= jnp.all(proposal.quiescent <= memory.quiescent)
    struck_out = memory.strikes >= strikes_allowed
    short = problem.meets_step_tolerance(point.x, proposal.step / model.scale)
    # Noise in the gradient would drive x ever further along a line of minima.
    at_floor = models.at_floor(model)
    adrift = at_floor & (norm(proposal.step) > norm(model.size) / 10)
    review = first_case(
        (~running, state.review),
        (problem.meets_gtol(point) & ~state.detour, Review.CANDIDATE),
        (stuck | (struck_out & (problem.gtol is not None)), Review.STUCK),
        (
            struck_out | ((short | adrift) & (state.num_steps > memory.reviewed_step)),
            Review.CANDIDATE,
        ),
        (state.num_steps >= memory.reviewed_step + _REVIEW_PERIOD, Review.ROUTINE),
        otherwise=Review.NOT_DUE,
    )
    running &= review == Review.NOT_DUE
    stepping = running & (state.num_steps < problem.max_steps)

    settled = trial.settle(problem, point, model, proposal, predicted, stepping, state.num_steps)
    ratio = settled.decrease / jnp.abs(predicted)
    accepted = (ratio > ACCEPTABLE) if rule.controlled else jnp.isfinite(settled.point.value)
    accepted &= stepping
    ratio = jnp.where(jnp.isfinite(settled.point.value), jnp.nan_to_num(ratio), -jnp.inf)

    def lost_in_rounding() -> Array:
        expected = model.grad + model.hessian.multiply(proposal.step)
        error = jnp.where(model.free, settled.first_grad / model.scale - expected, 0)
        return ~accepted | (dot(error, proposal.factor.solve(error)) > predicted)

    near_floor = stepping & (predicted <= model.value_noise) & at_floor
    strike = near_floor & lax.cond(near_floor, lost_in_rounding, lambda: jnp.array(False))

    memory = memory._replace(
        quiescent=jnp.where(accepted, proposal.quiescent, memory.quiescent),
        control=jnp.where(stepping, rule.adapt(model, proposal, ratio), memory.control),
        heading=jnp.where(accepted, settled.point.x - point.x, memory.heading),
        strikes=memory.strikes + strike,
    )
    state = state._replace(
        review=review,
        status=first_case((running & ~stepping, Status.MAX_STEPS), otherwise=state.status),
        memory=memory,
        num_steps=state.num_steps + stepping,
        num_grads=state.num_grads + settled.num_grads,
    )
    state = _move(problem, state, settled.point, accepted)
    return _record(problem, state, jnp.where(accepted, proposal.time_step, 0), stepping)


def _review(problem: Problem, state: State) -> State:
    """Run the stopping test if it is due, and act on its verdict. A jump counts as a step."""
    due = state.review != Review.NOT_DUE
    model = _model(problem, state)
    verdict = stopping.review(problem, state, model)
    jumps = due & (verdict.status == Status.RUNNING) & jnp.any(verdict.point.x != state.point.x)
    # A review that can neither confirm a stuck point nor leave it would come round for ever.
    cornered = (state.review == Review.STUCK) | problem.meets_gtol(state.point)
    status = first_case(
        (~due, state.status),
        (jumps & (state.num_steps >= problem.max_steps), Status.MAX_STEPS),
        ((verdict.status == Status.RUNNING) & ~jumps & cornered, Status.STALLED),
        otherwise=verdict.status,
    )
    jumps &= status == Status.RUNNING
    best, memory = state.best, state.memory
    size = jnp.max(jnp.abs(best.x) / models.lengths(jnp.abs(memory.origin)))
    gained = memory.reviewed_value - best.value > 1e-2 * (memory.origin_value - best.value)
    creep = memory.creep + (size > 1.01 * memory.reviewed_size)
    turned_back = size < memory.reviewed_size / 1.1
    memory = memory._replace(
        control=jnp.where(jumps, FRESH, state.memory.control),
        reviewed_step=state.num_steps,
        reviewed_value=state.point.value,
        reviewed_size=size,
        creep=jnp.where((gained & ~state.detour) | turned_back, 0, creep),
        strikes=jnp.int32(0),
        detour_step=jnp.where(state.detour, state.memory.detour_step, state.num_steps),
        detour_noise=jnp.where(state.detour, state.memory.detour_noise, verdict.value_noise),
    )
    state = state._replace(
        # Only the point that was reviewed can be a success.
        best=select((status == Status.CONVERGED) & due & ~state.detour, state.point, state.best),
        detour=state.detour | (jumps & verdict.detour),
        review=jnp.int32(Review.NOT_DUE),
        status=status,
        memory=select(due, memory, state.memory),
        num_steps=state.num_steps + jumps,
        num_grads=state.num_grads + verdict.num_grads,
    )
    state = _move(problem, state, verdict.point, jumps)
    return _record(problem, state, jnp.zeros_like(state.point.value), jumps)


def _move(problem: Problem, state: State, point: Point, moves: Array) -> State:
    """Go to `point` if `moves`. A solve that has ended goes back to its best point."""
    memory = state.memory
    lower = point.value < state.best.value - jnp.where(state.detour, memory.detour_noise, 0)
    # An accepted step is an improvement even if rounding says otherwise.
    improves = moves & (lower | (~state.detour & problem.rule.controlled))
    best = select(improves, point, state.best)

    escaped = improves & out_of_range(point)
    escaped &= ~out_of_range(Point(1e3 * memory.origin, 1e3 * memory.origin_value, point.grad))
    pull = jnp.abs(models.along(point.grad, point.x - memory.origin))
    status = first_case(
        (escaped & (pull < 1e-6 * (memory.origin_value - point.value)), Status.ASYMPTOTE),
        (escaped, Status.UNBOUNDED),
        otherwise=state.status,
    )
    point = select(status == Status.RUNNING, select(moves, point, state.point), best)
    span = jnp.where(memory.span > 0, memory.span, _REMEMBERED_SIZE * jnp.abs(point.x))
    return state._replace(
        point=point,
        best=best,
        stale=state.stale | jnp.any((point.x != state.point.x) & ~jnp.isnan(point.x)),
        detour=state.detour & ~improves & (status == Status.RUNNING),
        status=status,
        memory=memory._replace(span=span),
    )


def _record(problem: Problem, state: State, time_step: Array, stepped: Array) -> State:
    """Report a step to the history and the progress bar."""
    if state.history is None and not problem.progress:
        return state
    point, quiescent = select(state.detour, state.best, state.point), state.memory.quiescent
    row = History(point.value, problem.grad_norm(point), time_step, quiescent.sum(dtype=jnp.int32))
    if problem.progress:
        progress.report(state.num_steps, problem.max_steps, row, stepped)
    if state.history is None:
        return state
    if state.history.x is not None:
        row = row._replace(x=point.x, quiescent=quiescent)

    def write(rows: Array, new: Array) -> Array:
        new = jnp.where(stepped, new, rows[state.num_steps])
        return lax.dynamic_update_index_in_dim(rows, new, state.num_steps, 0)

    return state._replace(history=jax.tree.map(write, state.history, row))


def with_final_hessian(problem: Problem, state: State) -> State:
    """The state at its best point, with the Hessian there."""
    stale = state.stale | jnp.any(state.point.x != state.best.x)
    return _refresh(problem, state._replace(point=state.best, stale=stale))
