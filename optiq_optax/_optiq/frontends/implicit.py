"""Derivatives through a solve, by the implicit function theorem.

Where the gradient g(x, θ) is zero, a change dθ in the data moves x by -H⁻¹ (∂g/∂θ) dθ.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from optiq_optax._optiq.arrays import NO, YES, dot, generic_vector, matvec
from optiq_optax._optiq.core import bounds, rounding
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.state import State
from optiq_optax._optiq.core.status import Status
from optiq_optax._optiq.curvature.protocol import Factor
from optiq_optax._optiq.curvature.wide import Wide
from optiq_optax._optiq.tracing import devices, modes
from optiq_optax._optiq.tracing.cache import compiled, compiled_to_order
from optiq_optax._optiq.tracing.capture import full_precision
from optiq_optax._optiq.tracing.objective import Objective


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def differentiable(problem: Problem, state: State, fixed: int = 0) -> tuple[Point, Array]:
    """The answer in `state` and its Hessian's entries, as functions of the data and bounds.

    To first order, the last so many `fixed` arguments of the objective are taken not to change.
    """
    del problem, fixed
    return state.best, state.curvature.entries


@functools.partial(differentiable.defjvp, symbolic_zeros=True)
def _jvp(fixed: int, primals: tuple[Problem, State], tangents: tuple[Problem, Any]) -> Any:
    problem, state = primals
    answer = differentiable(problem, state)
    data, end = nonzero(tangents[0].objective), len(problem.objective.data)
    data = {index: change for index, change in data.items() if not end - fixed <= index < end}

    changes = data, nonzero(tangents[0].box)
    # With values for its inputs this derivative is the last, and goes no further than H's.
    last = not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(primals))
    tangent = compiled_to_order(3, _tangent, problem.objective.program) if last else _tangent
    return answer, tangent(problem, state, answer[0].x, *changes)


@full_precision()
def _tangent(
    problem: Problem, state: State, x: Array, changes: dict[int, Array], sides: dict[int, Array]
) -> tuple[Point, Array]:
    """`changes` and `sides` hold the tangents of the objective's leaves and the box's, by index."""
    leaves, treedef = jax.tree.flatten(problem.objective)
    data, data_change = [leaves[index] for index in changes], list(changes.values())

    def objective_of(data: list[Array]) -> Objective:
        new = dict(zip(changes, data, strict=True))
        return jax.tree.unflatten(treedef, [new.get(*item) for item in enumerate(leaves)])

    carried = jnp.zeros_like(x)
    if sides:  # A variable on an active bound follows the bound.
        lower, upper = sides.get(0, carried), sides.get(1, carried)
        carried = jnp.where(_held(problem, state), jnp.where(state.best.grad > 0, lower, upper), 0)

    # The free variables do not change f to first order, whatever they do.
    (value, forcing), multiply = _linearise(objective_of, data, x, data_change, carried)
    # A matrix-free factor holds traced values, so it cannot leave a compiled function.
    invert = _inverse_hessian if problem.matrix_free else _compiled_inverse_hessian
    free, factor, unique = invert(*lax.stop_gradient((problem, state)))
    response = lax.custom_linear_solve(
        lambda move: jnp.where(free, multiply(jnp.where(free, move, 0)), move),
        jnp.where(free, -forcing, 0),
        lambda _, rhs: jnp.where(free, factor.solve(rhs), rhs),
        symmetric=True,
    )
    if copies := devices.varying(response) - devices.varying(x):  # Sharded data gives equal ones.
        response = lax.pmean(response, tuple(copies))

    # NaN is the only derivative of a failed solve that cannot be mistaken for a true one.
    solved = jnp.where(state.status == Status.CONVERGED, 1, jnp.nan).astype(x.dtype)
    move = (carried + response) * solved * jnp.where(unique, 1, jnp.nan).astype(x.dtype)

    @jax.checkpoint  # Nothing is spent on this unless the Hessian's derivative is used.
    def entries(data: list[Array], x: Array) -> Array:
        return state.curvature.entries_at(objective_of(data), x)

    objective = problem.objective
    exact = objective.program.mode.second != "differences" or objective.hessian_data is not None
    if exact and modes.has_forward(entries, data, x):
        hessian = jax.jvp(entries, (data, x), (data_change, move))[1]
    else:
        hessian = jnp.full_like(state.curvature.entries, jnp.nan) * jnp.sum(move)
    point = Point(move, value * solved, (forcing + multiply(response)) * solved)
    return point, hessian


def nonzero(tangents: Any) -> dict[int, Array]:
    """By index. Data that does not change is not differentiated: f may have no derivative in it."""
    return {i: leaf for i, leaf in enumerate(jax.tree.leaves(tangents)) if not _is_zero(leaf)}


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero) or tangent.dtype == jax.dtypes.float0


def _linearise(
    objective_of: Callable[[list[Array]], Objective],
    data: list[Array],
    x: Array,
    data_change: list[Array],
    move: Array,
) -> tuple[tuple[Array, Array], Callable[[Array], Array]]:
    """The change in f and its gradient, and the product with H. Both can be transposed."""

    @jax.jit  # So that it is traced once.
    def value_and_grad(data: list[Array], x: Array) -> tuple[Array, Array]:
        return objective_of(data).value_and_grad(x)

    if modes.has_forward(value_and_grad, data, x) and modes.has_reverse(value_and_grad, data, x):

        def multiply(move: Array) -> Array:
            return jax.jvp(lambda x: value_and_grad(data, x)[1], (x,), (move,))[1]

        return jax.jvp(value_and_grad, (data, x), (data_change, move))[1], multiply

    # Otherwise take the rows for x of the Hessian in x and the data together, in its own mode.
    n, objective = x.size, objective_of(data)
    flat, unravel = ravel_pytree([jnp.asarray(leaf, x.dtype) for leaf in data])
    both = jnp.concatenate([x, flat.astype(x.dtype)])

    def joint(both: Array) -> Array:
        leaves = zip(unravel(both[n:]), data, strict=True)
        return objective_of([leaf.astype(jnp.result_type(like)) for leaf, like in leaves])(both[:n])

    mode = modes.choose(joint, both)[0]
    box = objective.box and [
        jnp.pad(side, (0, flat.size), constant_values=end)
        for side, end in zip(objective.box, (-jnp.inf, jnp.inf), strict=True)
    ]
    product = mode.product(
        lambda both: mode.value_and_grad(joint, both)[1], both, box, objective.program.eps
    )
    rows = lax.map(lambda k: product((jnp.arange(both.size) == k).astype(x.dtype)), jnp.arange(n))
    change = jnp.concatenate([move, *(jnp.asarray(leaf, x.dtype).ravel() for leaf in data_change)])
    value = dot(mode.value_and_grad(joint, both)[1], change)
    return (value, matvec(rows, change)), functools.partial(matvec, rows[:, :n])


def _held(problem: Problem, state: State) -> Array:
    return bounds.held(problem.box, state.best.x, state.best.grad)


def _inverse_hessian(problem: Problem, state: State) -> tuple[Array, Factor, Array]:
    """The variables that respond, the factor of their block, and whether that block is regular."""
    point, curvature, objective = state.best, state.curvature, problem.objective
    if objective.hessian_data is not None:  # A solve can do with an approximation, but this cannot.
        objective = dataclasses.replace(objective, hessian_data=None)
        curvature = curvature.evaluate(objective, point.x, YES, state.soft)[0]
    elif problem.slow_fall:  # Nor can it do with JᵀJ.
        curvature = curvature.evaluate(objective, point.x, ~state.memory.exact, state.soft)[0]
    elif problem.matrix_free:
        curvature = curvature.evaluate(objective, point.x, NO, NO)[0]
    model, noise = rounding.build(problem, point, curvature, state.memory.start)
    # A variable that f does not use has no gradient elsewhere either. It stays where it is.
    idle = curvature.magnitude(jnp.ones_like(point.x)) == 0
    offset = jnp.where(idle, generic_vector(point.x) * noise.size, 0)
    away = bounds.project(problem.box, point.x + offset)
    free = ~_held(problem, state) & (~idle | (objective.grad(away) != 0))

    # The factor serves in any basis, so long as it is the Hessian's and not the ridge's.
    factor = curvature.factor(free, jnp.zeros_like(point.x))
    push = generic_vector(point.x) * lax.sqrt(jnp.abs(model.diagonal))
    direction = factor.solve(jnp.where(free, push, 0))
    miss = factor.solve(objective.hessian_product(point.x)(direction)) - direction
    size = dot(model.weights * direction, direction)
    unique = factor.ok & (dot(model.weights * miss, miss) <= size / 16)
    if isinstance(curvature, Wide):  # JᵀJ is the Hessian only where the residuals vanish.
        unique &= point.value <= rounding.LEVEL * noise.value
    return free, factor, unique


_compiled_inverse_hessian = compiled(_inverse_hessian)
