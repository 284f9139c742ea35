"""The model of φ cannot see a slack inequality, so a step is cut just past those in its way."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import dot, integer
from optiq_optax._optiq.constraints import lagrangian
from optiq_optax._optiq.core import bounds
from optiq_optax._optiq.core.plan import Plan
from optiq_optax._optiq.core.problem import Problem
from optiq_optax._optiq.core.state import Stage, State

# c is taken to be linear down to this share of the way to where it was evaluated.
_LINEAR = 1 / 8
# The most evaluations of c, and the number of Newton's iterations on the model after each.
_EVALUATIONS, _ITERATIONS = 40, 8


class _Cut(NamedTuple):
    share: Array
    fall: Array
    again: Array
    count: Array  # type: ignore[assignment]


def shorten(problem: Problem, state: State, plan: Plan) -> Plan:
    """The plan whose step is the best share of this one, for the model with their penalties."""
    outer, step, equal = state.outer, plan.proposal.step, lagrangian.is_equality(problem.layer.rows)
    if equal.all():
        return plan
    margins, slope = outer.values - outer.multipliers / outer.penalties, -dot(plan.model.grad, step)
    bend = jnp.maximum(2 * (slope - plan.predicted), 0)

    def cut(last: _Cut) -> _Cut:
        tried = last.share
        ahead = problem.objective.aux(bounds.project(plan.reach, state.point.x + tried * step))[1]
        speed = (outer.values - ahead) / tried
        walls = ~equal & (margins >= 0) & (tried * speed > margins)
        margin, speed = jnp.where(walls, margins, 0), jnp.where(walls, speed, 0)

        def newton(_: Any, share: Array) -> Array:
            force = jnp.where(share * speed > margin, outer.penalties * speed, 0)
            best = (slope + dot(force, margin)) / (bend + dot(force, speed))
            return jnp.minimum(jnp.nan_to_num(best, nan=0), share)

        def fall(share: Array) -> Array:
            depth = jnp.where(share * speed > margin, share * speed - margin, 0)
            return share * (slope - share * bend / 2) - dot(outer.penalties * depth, depth) / 2

        share = lax.fori_loop(0, jnp.where(jnp.any(walls), _ITERATIONS, 0), newton, tried)
        again = ~(fall(tried) > fall(share) / 2) & (last.count < _EVALUATIONS)
        return _Cut(jnp.maximum(share, _LINEAR * tried), fall(share), again, last.count + 1)

    wanted = (slope > 0) & (plan.predicted > 0) & (state.stage <= Stage.TEST)
    first = _Cut(jnp.ones_like(slope), plan.predicted, wanted, integer(0))
    share, fall = lax.while_loop(lambda last: last.again, cut, first)[:2]
    predicted = lax.select(share < 1, fall, plan.predicted)
    return plan._replace(proposal=plan.proposal._replace(step=share * step), predicted=predicted)
