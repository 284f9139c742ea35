"""Derivatives through a constrained solve.

For fixed λ, the minimiser of φ has its derivatives from `implicit`. λ itself is a root of the gap
at that minimiser. It is taken as λ / √ρ, in which the gap times √ρ has a symmetric derivative with
eigenvalues from 0 to 1.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import integer, norm
from optiq_optax._optiq.constraints import answer, lagrangian
from optiq_optax._optiq.constraints.answer import Answer
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.state import State
from optiq_optax._optiq.frontends import implicit
from optiq_optax._optiq.tracing.cache import compiled

# The multipliers' derivatives take at most so many solves.
_MOST_SWEEPS = 200

_read = compiled(answer.read)


@jax.custom_jvp
def differentiable(problem: Problem, state: State) -> Answer:
    """The answer in `state`, as a function of the data and bounds."""
    return _read(*lax.stop_gradient((problem, state)))


@functools.partial(differentiable.defjvp, symbolic_zeros=True)
def _answer_jvp(primals: tuple[Problem, State], tangents: tuple[Problem, Any]) -> Any:
    problem, state = primals
    found = differentiable(problem, state)

    def changing(problem: Problem) -> tuple[Point, Array]:
        scaled = _scaled(problem, state)
        posed = _posed(problem, state, scaled)
        x = implicit.differentiable(posed, state)[0].x
        # φ is stationary in λ, so its derivative holds even where x is not unique.
        value = implicit.differentiable(posed, state, 2)[0].value
        grad = jnp.nan * x
        if problem.objective.program.mode.second == "forward":
            grad = problem.layer.objective.grad(x)
        return Point(x, value, grad), jnp.where(found.active, _root(state) * scaled, 0)

    point, multipliers = _change(changing, problem, tangents[0])
    zeros = jax.tree.map(jax.custom_derivatives.zero_from_primal, found)
    return found, zeros._replace(point=point, multipliers=multipliers)


@jax.custom_jvp
def _scaled(problem: Problem, state: State) -> Array:
    del problem
    return state.outer.multipliers / _root(state)


@functools.partial(_scaled.defjvp, symbolic_zeros=True)
def _scaled_jvp(primals: tuple[Problem, State], tangents: tuple[Problem, Any]) -> Any:
    problem, state = primals
    scaled, root = _scaled(problem, state), _root(state)

    def gap(problem: Problem, scaled: Array) -> Array:
        x = implicit.differentiable(_posed(problem, state, scaled), state)[0].x
        values = problem.objective.aux(x)[1]
        return root * lagrangian.gap(problem.layer.rows, values, root * scaled, root**2)

    forcing = _change(lambda problem: gap(problem, scaled), problem, tangents[0])
    multiply = jax.linearize(functools.partial(gap, problem), scaled)[1]
    return scaled, lax.custom_linear_solve(multiply, -forcing, _sweeps, symmetric=True)


def _root(state: State) -> Array:
    return jnp.where(state.outer.penalties > 0, lax.sqrt(state.outer.penalties), 1)


def _posed(problem: Problem, state: State, scaled: Array) -> Problem:
    return problem.layer.pose(problem, state.outer._replace(multipliers=_root(state) * scaled))


def _change(function: Callable[[Problem], Any], problem: Problem, tangent: Problem) -> Any:
    """The derivative of `function`. Data that does not change is not differentiated."""
    (leaves, treedef), changes = jax.tree.flatten(problem), implicit.nonzero(tangent)

    def of_some(some: dict[int, Array]) -> Any:
        return function(
            jax.tree.unflatten(treedef, [some.get(*item) for item in enumerate(leaves)])
        )

    return jax.linearize(of_some, {index: leaves[index] for index in changes})[1](changes)


def _sweeps(multiply: Callable[[Array], Array], rhs: Array) -> Array:
    """Solve by the loop's own update of λ, which redundant constraints do not disturb."""
    eps = float(jnp.finfo(rhs.dtype).eps)

    def sweep(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, solution, residual, _ = carry
        return count + 1, solution + residual, residual - multiply(residual), norm(residual)

    def going(carry: tuple[Array, ...]) -> Array:
        count, _, residual, before = carry
        size = norm(residual)
        return (size > eps * norm(rhs)) & (size < before) & (count < _MOST_SWEEPS)

    first: tuple[Array, ...] = integer(0), jnp.zeros_like(rhs), rhs, norm(rhs) + jnp.inf
    _, solution, residual, _ = lax.while_loop(going, sweep, first)
    return jnp.where(norm(residual) <= eps ** (1 / 3) * norm(rhs), solution + residual, jnp.nan)
