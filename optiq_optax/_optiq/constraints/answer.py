"""What a constrained solve returns."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import NO
from optiq_optax._optiq.constraints import lagrangian
from optiq_optax._optiq.core import bounds, rounding
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.state import State
from optiq_optax._optiq.core.status import Status


class Answer(NamedTuple):
    """`point` holds f and its gradient. `multipliers` is flat, and 0 where not `active`."""

    point: Point
    multipliers: Array
    active: Array
    violation: Array


def read(problem: Problem, state: State) -> Answer:
    layer, outer, x = problem.layer, state.outer, state.best.x
    value, values = problem.objective.aux(x)
    active = lagrangian.is_equality(layer.rows) | (outer.multipliers > outer.penalties * values)
    multipliers = jnp.where(active, outer.multipliers - outer.penalties * values, 0)

    def gradient(multipliers: Array) -> Array:
        return lagrangian.with_terms(problem.objective, multipliers, 0 * outer.penalties).grad(x)

    grad, residual = lax.map(gradient, jnp.stack([0 * multipliers, multipliers]))
    multipliers -= _excess(problem, state, values, residual)
    least = jnp.where(lagrangian.is_equality(layer.rows), -jnp.inf, 0)
    multipliers = jnp.where(active, jnp.maximum(multipliers, least), 0)
    violation = jnp.max(lagrangian.violation(layer.rows, values), initial=0)
    value = jnp.where(lax.is_finite(state.best.value), value, jnp.inf)
    return Answer(Point(x, value, grad), multipliers, active, violation)


def _excess(problem: Problem, state: State, values: Array, residual: Array) -> Array:
    """The rounding of c, times ρ, is in the multipliers. A Newton step on φ takes it out again."""
    x, curvature, posed = state.best.x, state.curvature, problem.layer.pose(problem, state.outer)
    if problem.matrix_free:
        curvature = curvature.evaluate(posed.objective, x, NO, NO)[0]
    free = ~bounds.touches(problem.box, x, 0)
    step = -curvature.factor(free, jnp.zeros_like(x)).solve(jnp.where(free, residual, 0))
    # The step is as short as the rounding of x, so c is differenced along a multiple of it.
    stretch = problem.eps**0.5 / rounding.reach(step, jnp.abs(x) + state.outer.start)
    usable = (stretch > 1) & (stretch < jnp.inf) & (state.status == Status.CONVERGED)
    ahead = bounds.project(problem.box, x + jnp.where(usable, stretch * step, 0))
    excess = state.outer.penalties * (problem.objective.aux(ahead)[1] - values) / stretch
    return jnp.where(usable & lax.is_finite(excess), excess, 0)
