"""Between the loop's trips: when φ is low enough, update its multipliers and penalties.

The manual's page on constraints states these rules.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optiq_optax._optiq.arrays import NO, dot, first_case, integer, norm, select
from optiq_optax._optiq.constraints import interior, lagrangian, scales, walls
from optiq_optax._optiq.core.plan import Plan
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.state import Stage, State
from optiq_optax._optiq.core.status import Status
from optiq_optax._optiq.rules.rule import FRESH
from optiq_optax._optiq.tracing import cpu
from optiq_optax._optiq.tracing.objective import Layout, Objective

_FIRST_STIFFNESS = 1.0
# φ is low enough once a step gains less than this share of the penalty that is left.
_ROUGH = 0.03
# The stiffness stays if the gap shrinks to the first share, and rises tenfold if to the second.
_FAST, _STUCK = 0.01, 0.9
# Above this stiffness, times eps, the rounding of the penalty's gradient rivals the gradient of f.
_BLINDING = 1e-3
# The stiffness is eps to minus these powers: during interior steps, and after them.
_INTERIOR, _AFTER = 0.5, 0.3


class Outer(NamedTuple):
    """What changes between one minimisation of φ and the next.

    Attributes:
        multipliers, penalties: λ and ρ.
        values: c at the point that the next step starts from.
        stiffness: ρ, relative to the scales of f and c. It is 0 before the first update.
        softened: Whether the stiffness has been lowered for a second try at the verdict.
        gap: That at the last update.
        start: The size of each variable at the start.
        anchor: The x of the least violation so far, its λ, and that violation.
    """

    multipliers: Array
    penalties: Array
    values: Array
    stiffness: Array
    softened: Array
    gap: Array
    start: Array
    anchor: tuple[Array, Array, Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Constraints:
    """The `layer` of a `Problem` whose objective is φ.

    Attributes:
        objective: f alone.
        tolerance: A violation that may be left.
        rows: The layout of (equalities, inequalities).
    """

    objective: Objective
    tolerance: Any
    rows: Layout = dataclasses.field(metadata={"static": True})

    def blank(self, x: Any, xp: Any) -> Outer:
        zeros, far = xp.zeros(self.rows.size, x.dtype), xp.full(self.rows.size, np.inf, x.dtype)
        return Outer(
            zeros, zeros, zeros, x.dtype.type(0), xp.asarray(False), far, x, (x, zeros, far)
        )

    def pose(self, problem: Problem, outer: Outer) -> Problem:
        objective = lagrangian.with_terms(problem.objective, outer.multipliers, outer.penalties)
        return dataclasses.replace(problem, objective=objective)

    def shorten(self, problem: Problem, state: State, plan: Plan) -> Plan:
        return walls.shorten(problem, state, plan)

    def update(self, problem: Problem, old: State, state: State) -> State:
        state = cpu.kernel(_update, problem, old, state)
        if not interior.serves(problem):
            return state
        first = (old.outer.stiffness == 0) & (state.outer.stiffness > 0) & (problem.max_steps > 0)
        return lax.cond(first, lambda: _skip_ahead(problem, state), lambda: state)


def _skip_ahead(problem: Problem, state: State) -> State:
    """Start where interior steps end, and so near the answer that a stiff penalty does no harm."""
    outer, x = state.outer, state.point.x
    stiffness = x.dtype.type(problem.eps**-_AFTER)
    size = jnp.maximum(outer.start, jnp.mean(outer.start))
    scale = scales.measure(problem, x, size)
    natural = x.size**0.5 * scale.penalties
    found, x, multipliers, count = interior.start(
        problem, x, size, scale.worth, scale.units, natural * problem.eps**-_INTERIOR
    )
    near = outer._replace(
        multipliers=multipliers, penalties=stiffness * natural, stiffness=stiffness
    )
    state = state._replace(num_hessians=state.num_hessians + count)
    return select(found, _begin(state._replace(outer=near), x, jnp.inf, NO), state)


def _update(problem: Problem, old: State, state: State) -> State:
    values, rows = problem.objective.aux(state.point.x)[1], problem.layer.rows
    outer = state.outer._replace(values=values)
    state = state._replace(outer=outer)
    gap = lagrangian.gap(rows, values, outer.multipliers, outer.penalties)
    left, running = dot(outer.penalties * gap, gap), state.status == Status.RUNNING
    low = state.moved & (old.best.value - state.best.value < _ROUGH * left)
    low &= not problem.matrix_free  # Its rough steps may gain little far from a minimum.
    low |= (old.stage == Stage.STEP) & (state.stage == Stage.TEST)
    due = lax.select(running, low & (state.restart.remaining == 0), old.status == Status.RUNNING)
    due |= outer.stiffness == 0
    due &= lax.is_finite(state.best.value) & (state.status != Status.MAX_STEPS)
    due &= (state.status != Status.BAD_SPARSITY) & (state.status != Status.BAD_BOUNDS)
    return lax.cond(due, lambda: _review(problem, state, values, gap), lambda: state)


def _review(problem: Problem, state: State, values: Array, gap: Array) -> State:
    """Let the solve go on or end as it is, give it a new φ, or declare it infeasible."""
    outer, rows, eps, x = state.outer, problem.layer.rows, problem.eps, state.point.x
    first, ended = outer.stiffness == 0, state.status != Status.RUNNING
    start = lax.select(first, scales.first_sizes(x), outer.start)
    # With too soft a penalty, φ may have no minimum though f has one where c holds.
    lost = (state.status == Status.UNBOUNDED) | (state.status == Status.ASYMPTOTE)
    lost |= state.status == Status.NONFINITE
    scale = scales.measure(problem, x, lax.select(first, start, scales.sizes(x, start, eps)))

    error, units = scale.error(gap), scale.units
    ratio = norm(gap / units) / norm(outer.gap / units)
    close = scale.error(jnp.where(jnp.abs(gap) <= scale.noise, 0, gap)) <= 4 * eps**0.75
    met = (close & ~(ratio < 0.25)) | (error <= eps / 2)
    met |= jnp.all(jnp.abs(gap) <= problem.layer.tolerance)
    stuck = ~(ratio < _STUCK) | lost
    hopeless = stuck & ended & (outer.stiffness * eps >= 1) & ~met
    violation = lagrangian.violation(rows, values)
    # A stiff penalty makes a valley too narrow to follow, or for the verdict to see along.
    blind = (state.status == Status.CONVERGED) & (outer.stiffness * eps > _BLINDING)
    soften = blind | (state.status == Status.STALLED) | (state.status == Status.ILL_CONDITIONED)
    soften &= met & ~outer.softened & (outer.stiffness > _FIRST_STIFFNESS)

    def anew() -> State:
        level = lost | (stuck & ~(ratio > 1 / _STUCK) & ~met)
        growth = jnp.where((ratio > _FAST) & ~close, 10, 1)
        growth = jnp.where(level, jnp.maximum(100, lax.sqrt(outer.stiffness)), growth)
        growth = jnp.where(soften, outer.stiffness**-0.75, growth)
        stiffness = jnp.clip(growth * outer.stiffness, _FIRST_STIFFNESS, 1 / eps)
        multipliers = outer.multipliers - outer.penalties * gap
        multipliers = jnp.where(
            lagrangian.is_equality(rows), multipliers, jnp.maximum(multipliers, 0)
        )
        here = x, multipliers, violation
        share = norm(violation / units) / norm(outer.anchor[2] / units)
        back = lost | (level & (share > 2))
        anchor = select(first | ((share <= 1) & ~lost), here, outer.anchor)
        point, multipliers, _ = select(back, anchor, here)
        refit = first | (scale.felt & ~back)
        penalties = stiffness * jnp.where(refit, scale.penalties, outer.penalties / outer.stiffness)
        last = jnp.where(first | back | soften, jnp.inf, gap)
        new = Outer(
            multipliers, penalties, values, stiffness, outer.softened | soften, last, start, anchor
        )
        rise = lagrangian.penalty(rows, values, multipliers, penalties)
        rise -= lagrangian.penalty(rows, values, outer.multipliers, outer.penalties)
        return _begin(state._replace(outer=new), point, jnp.where(back, jnp.inf, rise), back)

    def as_it_is() -> State:
        earlier = norm(outer.anchor[2] / units) < norm(violation / units)
        least_violation = lax.select(earlier, outer.anchor[2], violation)
        infeasible = scale.error(least_violation) > eps**0.5
        status = first_case(
            (hopeless & infeasible, Status.INFEASIBLE),
            ((hopeless & ~lost) | blind, Status.ILL_CONDITIONED),
            otherwise=state.status,
        )
        return state._replace(status=status)

    # A point that seems stuck may be a saddle of φ, so it waits for the verdict.
    return lax.cond(first | soften | ~(met | hopeless | (stuck & ~ended)), anew, as_it_is)


def _begin(state: State, x: Array, rise: Array | float, afresh: Array) -> State:
    """The state that starts on a new φ, which at `x` is higher than the last by `rise`."""
    point, memory = Point(x, x.dtype.type(np.inf), state.best.grad), state.memory
    memory = memory._replace(
        control=jnp.where(afresh, FRESH, memory.control),
        start_value=memory.start_value + rise,
        noisy=integer(0),
        descents=integer(0),
    )
    return state._replace(
        point=point,
        best=point,
        moved=NO,
        stage=integer(Stage.START),
        status=integer(Status.RUNNING),
        memory=memory,
        restart=state.restart._replace(remaining=integer(0), scans=NO),
    )
