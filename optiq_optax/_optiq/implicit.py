"""Derivatives through a solve, by the implicit function theorem."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq import bounds
from optiq_optax._optiq import model as models
from optiq_optax._optiq.objective import Objective
from optiq_optax._optiq.problem import Problem
from optiq_optax._optiq.result import Status
from optiq_optax._optiq.state import State


class Answer(NamedTuple):
    """The outputs of a solve that have derivatives."""

    x: Array
    value: Array
    grad: Array
    hessian: Array


@jax.custom_jvp
def differentiable(problem: Problem, state: State) -> Answer:
    """The answer in `state`, as a function of the problem's data and bounds."""
    del problem
    return Answer(*state.best, state.hessian)


@differentiable.defjvp
def _jvp(primals: tuple[Problem, State], tangents: tuple[Problem, Any]) -> tuple[Answer, Answer]:
    problem, state = primals
    objective, box, change = problem.objective, problem.box, tangents[0]
    answer = differentiable(problem, state)
    x, grad = answer.x, state.best.grad

    # A variable on an active bound follows the bound.
    free, carried = problem.free(state.best), jnp.zeros_like(x)
    if box is not None and change.box is not None:
        carried = jnp.where(free, 0, jnp.where(grad > 0, change.box.lower, change.box.upper))

    def value_and_grad(objective: Objective, x: Array) -> tuple[Array, Array]:
        return jax.value_and_grad(objective)(x)

    def grad_change(move: Array) -> Array:
        return jax.jvp(jax.grad(objective), (x,), (move,))[1]

    # The free variables do not change f to first order, whatever they do.
    if box is None:
        value, forcing = jax.jvp(lambda f: value_and_grad(f, x), (objective,), (change.objective,))[
            1
        ]
    else:
        value, forcing = jax.jvp(value_and_grad, (objective, x), (change.objective, carried))[1]
    free, solve, unique = _inverse_hessian(lax.stop_gradient(problem), state, free)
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
        changed = dataclasses.replace(problem, objective=objective)
        return changed.hessian_entries(x)[0]

    hessian = jax.jvp(entries, (objective, x), (change.objective, move))[1]
    return answer, Answer(move, value * solved, (forcing + grad_change(response)) * solved, hessian)


def _inverse_hessian(problem: Problem, state: State, free: Array) -> tuple[Array, Any, Array]:
    """The variables that respond, a solver for their block, and whether that block is regular."""
    point, hessian = state.best, problem.hessian(state.hessian)
    # A variable that f does not use has no gradient elsewhere either. It stays where it is.
    idle = hessian.multiply_abs(jnp.ones_like(point.x)) == 0
    away = jnp.where(idle, models.generic_vector(point.x) * models.lengths(state.span), 0)
    free &= ~idle | (jax.grad(problem.objective)(bounds.project(problem.box, point.x + away)) != 0)

    model = models.build(point, hessian, free, state.span, problem.eps)
    factor = model.hessian.factor(free, jnp.zeros_like(point.x))
    unique = factor.ok & ~models.is_singular(
        model, models.softest_direction(factor, 2, models.generic_vector(point.x))
    )
    return free, lambda rhs: factor.solve(rhs / model.scale) / model.scale, unique
