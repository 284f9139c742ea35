"""What a constrained solve returns."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import NO
from optiq_optax._optiq.constraints import lagrangian
from optiq_optax._optiq.core import bounds
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.state import State
from optiq_optax._optiq.core.status import Status
from optiq_optax._optiq.tracing.capture import full_precision


class Answer(NamedTuple):
    """`point` holds f and its gradient. `multipliers` is flat, and 0 where not `active`."""

    point: Point
    multipliers: Array
    active: Array
    violation: Array


@full_precision()
def read(problem: Problem, state: State) -> Answer:
    layer, outer, x = problem.layer, state.outer, state.best.x
    value, values = problem.objective.aux(x)
    active = lagrangian.is_equality(layer.rows) | (outer.multipliers > outer.penalties * values)
    multipliers = jnp.where(active, outer.multipliers - outer.penalties * values, 0)

    def gradient(multipliers: Array) -> Array:
        return lagrangian.with_terms(problem.objective, multipliers, 0 * outer.penalties).grad(x)

    grad, residual = lax.map(gradient, jnp.stack([0 * multipliers, multipliers]))
    if problem.objective.program.mode.second == "forward":
        multipliers -= _excess(problem, state, residual)
    least = jnp.where(lagrangian.is_equality(layer.rows), -jnp.inf, 0)
    multipliers = jnp.where(active, jnp.maximum(multipliers, least), 0)
    violation = jnp.max(lagrangian.violation(layer.rows, values), initial=0)
    value = jnp.where(lax.is_finite(state.best.value), value, jnp.inf)
    return Answer(Point(x, value, grad), multipliers, active, violation)


def _excess(problem: Problem, state: State, residual: Array) -> Array:
    """The rounding of c, times ρ, is in the multipliers. A Newton step on φ takes it out again."""
    x, curvature, posed = state.best.x, state.curvature, problem.layer.pose(problem, state.outer)
    mode = problem.objective.program.mode
    if problem.matrix_free:
        curvature = curvature.evaluate(posed.objective, x, NO, NO)[0]
    free = ~bounds.touches(problem.box, x, 0)
    step = -curvature.factor(free, jnp.zeros_like(x)).solve(jnp.where(free, residual, 0))

    def values(x: Array) -> Array:
        def plain(x: Array) -> Array:
            return problem.objective.aux(x)[1]

        return jax.vjp(plain, x)[0] if mode.first == "reverse" else plain(x)  # As a Hessian does.

    excess = state.outer.penalties * jax.jvp(values, (x,), (step,))[1]
    return jnp.where((state.status == Status.CONVERGED) & lax.is_finite(excess), excess, 0)
