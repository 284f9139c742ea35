"""A start for a large problem: primal-dual interior steps, which find the active set all at once.

Minimising φ would meet hundreds of inequalities and bounds a few at a time. The matrix of an
interior step is the Hessian of φ for other λ and ρ, so any curvature form factors it. There is
no line search: if the steps do not converge, the solve starts from x0 without them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optiq_optax._optiq.arrays import YES, integer
from optiq_optax._optiq.constraints import lagrangian
from optiq_optax._optiq.core import bounds
from optiq_optax._optiq.core.problem import Problem
from optiq_optax._optiq.tracing import modes
from optiq_optax._optiq.tracing.capture import full_precision

# With fewer variables, compiling these steps would take longer than they save.
_FEWEST_VARIABLES = 32
_MOST_STEPS = 100
# They start this share of a variable's size inside its bounds, and of a constraint's scale.
_INSIDE = 0.05
# A step covers at most this share of the way to a boundary.
_TO_BOUNDARY = 0.9995
# They have failed once the share of a step that can be taken is this small.
_BLOCKED = 1e-6
# Mehrotra's rule aims at between these shares of the mean product of slack and multiplier.
_CENTRING = 0.01, 0.5
# They have converged once that product, the violation and the squared step are this many √eps.
_TOLERANCE = 0.01


class Start(NamedTuple):
    """`found` says whether the steps have converged, to `x` and `multipliers`."""

    found: Array
    x: Array
    multipliers: Array
    num_hessians: Array


class _Iterate(NamedTuple):
    """`slacks` and `duals` are for c, then the lower bounds, then the upper ones."""

    x: Array
    slacks: Array
    duals: Array
    shift: Array
    error: Array
    count: Array  # type: ignore[assignment]


def serves(problem: Problem) -> bool:
    """Whether the problem is large, has a matrix, and has derivatives in both modes."""
    x = jax.ShapeDtypeStruct((problem.layout.size,), problem.layout.dtype)
    large = x.size > _FEWEST_VARIABLES and not problem.matrix_free
    plain = large and problem.objective.program.is_plain
    return plain and modes.has_forward(problem.objective.aux, x)


@full_precision()
def start(
    problem: Problem, x: Array, size: Array, worth: Array, units: Array, penalties: Array
) -> Start:
    """`worth` and `units` are the scales of f and c. `penalties` regularise the constraints."""
    n, m, eps, objective = x.size, units.size, problem.eps, problem.objective
    lower, upper = (
        jnp.broadcast_to(side, n).astype(x.dtype) for side in problem.box or bounds.OPEN
    )
    free, equal = lower < upper, lagrangian.is_equality(problem.layer.rows)
    ends = free & (lower > -np.inf), free & (upper < np.inf)
    counts, sided = (jnp.concatenate([own, *ends]) for own in (np.ones(m, bool), ~equal))
    softness = jnp.concatenate([1 / penalties, jnp.zeros(2 * n, x.dtype)])
    scales = jnp.concatenate([units, size, size])

    def rows(x: Array, values: Array) -> Array:
        return jnp.where(counts, jnp.concatenate([values, x - lower, upper - x]), 0)

    def mean(products: Array) -> Array:
        return jnp.sum(jnp.where(sided, products, 0)) / jnp.maximum(jnp.sum(sided), 1)

    def reach(positive: Array, change: Array) -> Array:
        falls = sided & (change < 0)
        return jnp.min(jnp.where(falls, -_TO_BOUNDARY * positive / change, 1), initial=1)

    def advance(last: _Iterate) -> _Iterate:
        x, slacks, duals = last[:3]
        (_, values), linear = jax.linearize(objective.aux, x)
        pull_back, values = jax.linear_transpose(linear, x), rows(x, values)
        weights = jnp.where(counts, 1 / (jnp.where(sided, slacks / duals, 0) + softness), 0)
        shaped = lagrangian.with_terms(objective, (duals + weights * values)[:m], weights[:m])
        blank = problem.form.blank(x, jnp)
        curvature = blank.evaluate(shaped, x, YES, jnp.zeros(n, bool))[0]

        def factor(carry: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            added = weights[m:].reshape(2, n).sum(0) + carry[0] * worth / size**2
            raised = jnp.where(carry[0] > 0, 8 * carry[0], jnp.maximum(last.shift / 4, eps**0.5))
            return raised, carry[0], curvature.factor(free, added)

        _, shift, factored = lax.while_loop(
            lambda carry: ~carry[2].ok & (carry[0] < 1 / eps),
            factor,
            (0 * worth, 0 * worth, curvature.empty_factor()),
        )

        def direction(aim: Array) -> tuple[Array, Array, Array]:
            """Newton's, towards products of slack and multiplier that equal `aim`."""
            wanted = jnp.where(sided, aim / duals, 0)
            pull = duals + weights * (wanted - values)
            grad = pull_back((jnp.ones_like(worth), -pull[:m]))[0] - pull[m:-n] + pull[-n:]
            move = -factored.solve(grad)
            change = pull - duals - weights * jnp.concatenate([linear(move)[1], move, -move])
            return move, jnp.where(sided, wanted - slacks - slacks / duals * change, 0), change

        level = mean(slacks * duals)
        _, slip, change = direction(jnp.zeros_like(slacks))
        primal, dual = reach(slacks, slip), reach(duals, change)
        share = (mean((slacks + primal * slip) * (duals + dual * change)) / level) ** 2
        aim = jnp.clip(jnp.nan_to_num(share), *_CENTRING) * level - primal * dual * slip * change
        move, slip, change = direction(aim)
        primal, dual = reach(slacks, slip), reach(duals, change)
        error = jnp.maximum(jnp.max(jnp.abs(values - slacks) / (scales + slacks)), level / worth)
        error = jnp.maximum(error, jnp.max(jnp.abs(move) / size) ** 2 * _TOLERANCE)
        return _Iterate(
            jnp.clip(x + primal * move, lower, upper),
            slacks + primal * slip,
            duals + dual * change,
            jnp.where(shift > 0, shift, last.shift),
            jnp.where(primal > _BLOCKED, error, jnp.nan),
            last.count + 1,
        )

    margin = _INSIDE * jnp.minimum(size, upper - lower)
    x = jnp.clip(x, lower + margin, upper - margin)
    slacks = jnp.abs(rows(x, objective.aux(x)[1]))
    slacks = jnp.where(sided, slacks.at[:m].max(_INSIDE * units), 0)
    begun = _Iterate(
        x, slacks, jnp.where(sided, worth / slacks, 0), 0 * worth, 1 + 0 * worth, integer(0)
    )
    tolerance = _TOLERANCE * eps**0.5
    last = lax.while_loop(lambda i: (i.error > tolerance) & (i.count < _MOST_STEPS), advance, begun)

    active = sided & (last.slacks / scales < last.duals * scales / worth)
    x = jnp.where(active[m:-n], lower, jnp.where(active[-n:], upper, last.x))
    multipliers = jnp.where(equal | active[:m], last.duals[:m], 0)
    return Start(last.error <= tolerance, x, multipliers, last.count)
