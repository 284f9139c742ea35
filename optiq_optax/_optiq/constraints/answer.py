"""What a constrained solve returns, and its derivatives.

For fixed λ, the minimiser of φ has its derivatives from `implicit`. λ itself is a root of the gap at
that minimiser.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import NO, integer, norm
from optiq_optax._optiq.constraints import lagrangian
from optiq_optax._optiq.core import bounds, rounding
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.state import State
from optiq_optax._optiq.core.status import Status

# The multipliers' derivatives take at most so many solves.
_MOST_SWEEPS = 200


class Answer(NamedTuple):
    """`point` holds f and its gradient. `multipliers` is flat."""

    point: Point
    multipliers: Array
    violation: Array


def read(problem: Problem, state: State, x: Array, change: Any = 0) -> Answer:
    """The answer at `x`. `change` is zero, and carries the derivative of the multipliers."""
    layer, outer = problem.layer, state.outer
    value, values = problem.objective.aux(x)
    gap = lax.stop_gradient(lagrangian.gap(layer.rows, values, outer.multipliers, outer.penalties))
    active = lagrangian.is_equality(layer.rows) | (outer.multipliers > outer.penalties * values)
    multipliers = jnp.where(active, outer.multipliers - outer.penalties * gap, 0)

    def gradient(multipliers: Array) -> Array:
        return lagrangian.with_terms(problem.objective, multipliers, 0 * outer.penalties).grad(x)

    grad, residual = lax.map(gradient, jnp.stack([0 * multipliers, multipliers]))
    multipliers -= _excess(*lax.stop_gradient((problem, state, values, residual)))
    least = jnp.where(lagrangian.is_equality(layer.rows), -jnp.inf, 0)
    multipliers = jnp.where(active, jnp.maximum(multipliers, least) + change, 0)
    violation = jnp.max(lagrangian.violation(layer.rows, values), initial=0)
    value = jnp.where(lax.is_finite(state.best.value), value, jnp.inf)
    return Answer(Point(x, value, grad), multipliers, lax.stop_gradient(violation))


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


def differentiable(
    problem: Problem, state: State, minimiser: Callable[..., tuple[Point, Array]]
) -> Answer:
    """The answer as a function of the data and bounds. `minimiser` is `implicit.differentiable`."""
    layer, outer = problem.layer, state.outer
    root = jnp.where(outer.penalties > 0, lax.sqrt(outer.penalties), 1)

    def posed(scaled: Array) -> Problem:
        return layer.pose(problem, outer._replace(multipliers=root * scaled))

    def gap(scaled: Array) -> Array:
        """In these units its derivative is symmetric, with eigenvalues from 0 to 1."""
        values = problem.objective.aux(minimiser(posed(scaled), state)[0].x)[1]
        return root * lagrangian.gap(layer.rows, values, root * scaled, outer.penalties)

    scaled = lax.custom_root(gap, outer.multipliers / root, lambda _, root: root, _solve)
    x = minimiser(posed(scaled), state)[0].x
    answer = read(problem, state, x, root * (scaled - lax.stop_gradient(scaled)))
    # φ is stationary in λ, so its derivative holds even where x is not unique.
    least = minimiser(posed(scaled), state, 2)[0].value
    value = lax.stop_gradient(answer.point.value) + _only_derivative(least)
    return answer._replace(point=answer.point._replace(value=value))


@jax.custom_jvp
def _only_derivative(value: Array) -> Array:
    return jnp.zeros_like(value)


_only_derivative.defjvps(lambda change, *_: change)


def _solve(multiply: Callable[[Array], Array], rhs: Array) -> Array:
    """By the solve's own update of λ, which redundant constraints do not disturb."""

    def sweeps(multiply: Callable[[Array], Array], rhs: Array) -> Array:
        def sweep(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            count, solution, residual, _ = carry
            return count + 1, solution + residual, residual - multiply(residual), norm(residual)

        def going(carry: tuple[Array, ...]) -> Array:
            count, _, residual, before = carry
            size = norm(residual)
            return (size > eps * norm(rhs)) & (size < before) & (count < _MOST_SWEEPS)

        eps, first = float(jnp.finfo(rhs.dtype).eps), (jnp.zeros_like(rhs), rhs, norm(rhs) + jnp.inf)
        _, solution, residual, _ = lax.while_loop(going, sweep, (integer(0), *first))
        return jnp.where(norm(residual) <= eps ** (1 / 3) * norm(rhs), solution + residual, jnp.nan)

    return lax.custom_linear_solve(multiply, rhs, sweeps, symmetric=True)
