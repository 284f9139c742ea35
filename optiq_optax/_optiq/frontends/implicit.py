"""Derivatives through a solve, by the implicit function theorem."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import dot, generic_vector
from optiq_optax._optiq.core import bounds, rounding
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.state import State
from optiq_optax._optiq.core.status import Status
from optiq_optax._optiq.tracing.objective import Objective


@jax.custom_jvp
def differentiable(problem: Problem, state: State) -> tuple[Point, Array]:
    """The answer in `state` and its Hessian's entries, as functions of the data and bounds."""
    del problem
    return state.best, state.curvature.entries


@differentiable.defjvp
def _jvp(primals: tuple[Problem, State], tangents: tuple[Problem, Any]) -> tuple[Any, Any]:
    problem, state = primals
    objective, box, change = problem.objective, problem.box, tangents[0]
    answer = differentiable(problem, state)
    x, grad = answer[0].x, state.best.grad
    free, solve, unique = _inverse_hessian(lax.stop_gradient(problem), state)

    def value_and_grad(objective: Objective, x: Array) -> tuple[Array, Array]:
        return jax.value_and_grad(objective)(x)

    def grad_change(move: Array) -> Array:
        return jax.jvp(jax.grad(objective), (x,), (move,))[1]

    # The free variables do not change f to first order, whatever they do.
    carried = jnp.zeros_like(x)
    if box is None or change.box is None:
        _, forced = jax.jvp(lambda f: value_and_grad(f, x), (objective,), (change.objective,))
    else:  # A variable on an active bound follows the bound.
        followed = jnp.where(grad > 0, change.box.lower, change.box.upper)
        carried = jnp.where(_held(problem, state), followed, 0)
        _, forced = jax.jvp(value_and_grad, (objective, x), (change.objective, carried))
    value, forcing = forced
    response = lax.custom_linear_solve(
        lambda move: jnp.where(free, grad_change(jnp.where(free, move, 0)), move),
        jnp.where(free, -forcing, 0),
        lambda _, rhs: jnp.where(free, solve(rhs), rhs),
        symmetric=True,
    )

    # NaN is the only derivative of a failed solve that cannot be mistaken for a true one.
    solved = jnp.where(state.status == Status.CONVERGED, 1, jnp.nan).astype(x.dtype)
    move = (carried + response) * solved * jnp.where(unique, 1, jnp.nan).astype(x.dtype)

    @jax.checkpoint  # Nothing is spent on this unless the Hessian's derivative is used.
    def entries(objective: Objective, x: Array) -> Array:
        return state.curvature.entries_at(objective, x)

    hessian = jax.jvp(entries, (objective, x), (change.objective, move))[1]
    point = Point(move, value * solved, (forcing + grad_change(response)) * solved)
    return answer, (point, hessian)


def _held(problem: Problem, state: State) -> Array:
    return bounds.held(problem.box, state.best.x, state.best.grad)


def _inverse_hessian(problem: Problem, state: State) -> tuple[Array, Any, Array]:
    """The variables that respond, a solver for their block, and whether that block is regular."""
    point, curvature = state.best, state.curvature
    model, noise = rounding.build(problem, point, curvature, state.memory.start)
    # A variable that f does not use has no gradient elsewhere either. It stays where it is.
    idle = curvature.magnitude(jnp.ones_like(point.x)) == 0
    away = bounds.project(problem.box, point.x + idle * generic_vector(point.x) * noise.size)
    free = ~_held(problem, state) & (~idle | (jax.grad(problem.objective)(away) != 0))

    # The factor serves in any basis, so long as it is the Hessian's and not the ridge's.
    factor = curvature.factor(free, jnp.zeros_like(point.x))
    direction = factor.solve(generic_vector(point.x) * lax.sqrt(jnp.abs(model.diagonal)) * free)
    product = jax.jvp(jax.grad(problem.objective), (point.x,), (direction,))[1]
    miss = factor.solve(product) - direction
    size = dot(model.weights * direction, direction)
    unique = factor.ok & (dot(model.weights * miss, miss) <= size / 16)
    return free, factor.solve, unique
