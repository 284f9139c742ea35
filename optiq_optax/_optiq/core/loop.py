"""The loop, shared by every step rule, curvature form and front end.

A trip takes the Hessian if x has moved, plans a step, evaluates f as often as its stage asks, and
updates the state. So f is compiled at one place, and its Hessian at one.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import NO, first_case, select
from optiq_optax._optiq.core import (
    bounds,
    history,
    hybrid,
    krylov,
    limited_memory,
    plan,
    progress,
    rounding,
    search,
    update,
)
from optiq_optax._optiq.core.history import History
from optiq_optax._optiq.core.plan import Plan
from optiq_optax._optiq.core.problem import Problem
from optiq_optax._optiq.core.rounding import Rounding
from optiq_optax._optiq.core.search import Search
from optiq_optax._optiq.core.state import Stage, State
from optiq_optax._optiq.core.status import Status
from optiq_optax._optiq.curvature.matrix_free import MatrixFree
from optiq_optax._optiq.rules.rule import Model
from optiq_optax._optiq.tracing import cpu
from optiq_optax._optiq.tracing.squares import Squares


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


def step(problem: Problem, state: State, stop: Callable[[State], Any] = lambda _: NO) -> State:
    """Go on until the answer so far has moved, the solve ends, or `stop` says so."""
    x = bounds.project(problem.box, state.best.x)

    def going(state: State) -> Array:
        moved = jnp.any(jnp.abs(state.best.x - x) > 0)
        return (
            (state.status == Status.RUNNING) & (~moved | (state.stage == Stage.RAY)) & ~stop(state)
        )

    return lax.while_loop(going, lambda state: trip(problem, state), state)


def with_final_hessian(problem: Problem, state: State) -> State:
    """The state with the Hessian at its best point."""
    if problem.matrix_free:
        return state
    if problem.layer:
        problem = problem.layer.pose(problem, state.outer)
    moved = state.moved | jnp.any(jnp.abs(state.point.x - state.best.x) > 0)
    curvature, taken = state.curvature.evaluate(problem.objective, state.best.x, moved, state.soft)
    return state._replace(curvature=curvature, num_hessians=state.num_hessians + taken)


def trip(problem: Problem, state: State) -> State:
    if problem.layer:
        problem = problem.layer.pose(problem, state.outer)
    with cpu.kernels(not problem.matrix_free):  # Its product cannot be passed to one.
        return _trip(problem, state)


def _trip(problem: Problem, state: State) -> State:
    objective = hybrid.objective(problem, state)
    soft = krylov.wants_scales(problem, state) if problem.matrix_free else state.soft
    curvature, taken = state.curvature.evaluate(objective, state.point.x, state.moved, soft)
    model, noise = rounding.build(problem, state.point, curvature, state.memory.start)
    status = first_case((curvature.complete, state.status), otherwise=Status.BAD_SPARSITY)
    rows, num_hessians = state.history, state.num_hessians + taken
    # What follows leaves the large arrays alone, and is compiled without them.
    absent: Any = None
    state = state._replace(curvature=absent, history=None, status=status, num_hessians=num_hessians)
    planned, active = cpu.kernel(_plan, problem, state, model, noise, taken)
    searched = cpu.kernel(search.start, problem, state, planned, active)
    searched = search.run(problem, state, planned, searched)
    new = cpu.kernel(_update, problem, state, planned, searched, active)
    if isinstance(curvature, MatrixFree):
        new = limited_memory.settle(problem, state, planned, new)
        products = planned.proposal.products
        curvature = curvature.kept(products + new.num_grads - state.num_grads)
        new = new._replace(num_hessians=num_hessians + products)
    if problem.layer:
        new = problem.layer.update(problem, state, new)
    return _record(problem, state, planned, new._replace(curvature=curvature, history=rows))


def _plan(
    problem: Problem, state: State, model: Model, noise: Rounding, taken: Array
) -> tuple[Plan, Array]:
    """The plan, and whether to act on it."""
    running = state.status == Status.RUNNING
    factors = running & (state.stage != Stage.START) & (state.stage != Stage.RAY)
    planned = plan.make(problem, state, model._replace(free=model.free & factors), noise)
    if problem.layer:
        planned = problem.layer.shorten(problem, state, planned)
    if isinstance(problem.objective, Squares):
        planned, waits = hybrid.review(problem, state, planned)
        running &= ~waits
    # If the block turns out soft, the trip ends here and the next takes the Hessian in a better
    # basis. That cannot happen twice running.
    again = ~model.curvature.resolves(planned.soft) & (state.stage <= Stage.TEST)
    return planned, running & ~(again & (state.moved | (taken == 0)))


def _update(problem: Problem, old: State, planned: Plan, searched: Search, active: Array) -> State:
    if problem.slow_fall:
        searched = searched._replace(
            settling=hybrid.credit(problem, old, planned, searched.settling)
        )
    state = update.apply(problem, old, planned, searched, active)
    if isinstance(problem.objective, Squares):
        state = hybrid.update(problem, old, planned, searched.settling, state)
    return state


def _record(problem: Problem, old: State, planned: Plan, state: State) -> State:
    """Report a step to the history and the progress bar."""
    if state.history is None and not problem.progress:
        return state
    stepped = (state.num_steps > old.num_steps) | (old.num_grads == 0)
    point = select(state.restart.remaining > 0, state.best, state.point)
    quiescent = state.memory.quiescent
    time_step = jnp.where(state.moved & (old.stage == Stage.STEP), planned.proposal.time_step, 0)
    count = quiescent.sum(dtype=jnp.int32)
    row = History(point.value, problem.grad_norm(point), time_step, count, point.x, quiescent)
    if problem.progress:
        progress.report(problem.max_steps, state.num_steps, row, state.status, old.status, stepped)
    if state.history is None:
        return state
    return state._replace(history=history.write(state.history, state.num_steps, row, stepped))
