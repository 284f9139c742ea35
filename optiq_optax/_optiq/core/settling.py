"""Take a step, then return the quiescent variables to their quasi-steady state.

Each move solves with the step's own factor, corrected by BFGS for the gradients seen since, so a
curved valley is followed for the price of gradients. The early steps choose the basin, and settle
with caution. A solve that outlasts them is in a long valley, and persists.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import NO, YES, dot, integer, matvec, select, vecmat
from optiq_optax._optiq.core import bounds, rounding
from optiq_optax._optiq.core.plan import Plan
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.state import Stage, State
from optiq_optax._optiq.curvature.protocol import Factor
from optiq_optax._optiq.rules.rule import MANY
from optiq_optax._optiq.tracing.squares import Squares

# A settling move is cut to the length of the step. Early on, one this many times too long is
# not tried.
_WILD = 10.0
# Most solves have chosen their basin within this many steps.
_EARLY_STEPS = 4
# Every early step may settle with this many moves, and every later one with that many.
_FEW_MOVES, _MORE_MOVES = 5, 12
# A step to where f is not finite retreats so many times. It is halved each time but the first,
# which stops just short, since x log x fails only on its bound.
_RETREATS = 4
_SHORT = 0.99


class Settling(NamedTuple):
    """The moves so far.

    Attributes:
        point: The best point so far.
        decrease: How far f has fallen from the start of the step.
        expected: How far f should fall on the way to the next target.
        correction: The inverse block times the gradient at `point`.
        pair: The last move and its update. The inverse block gains `move update' + update move'`.
        left: The Newton decrement g·H⁻¹g at the end of the step itself.
        num_points: Points taken in.
        retreats: How often the step was shortened because f was not finite.
        chord: For a sum of squares, whether the moves are those of `hybrid.pull`.
    """

    point: Point
    decrease: Array
    expected: Array
    correction: Array
    pair: Array
    left: Array
    num_points: Array
    retreats: Array
    chord: Array | None


def blank_pairs(problem: Problem, state: State) -> Array:
    """Room for the `pair` of every move."""
    x, limit = state.point.x, _MORE_MOVES + problem.spare_gradients[1]
    return jnp.zeros((2 * limit, x.size), x.dtype)


def start(problem: Problem, state: State, plan: Plan) -> Settling:
    step, zero = plan.proposal.step, jnp.zeros_like(plan.predicted)
    none: Any = None
    correction, pair = (
        (none, none) if problem.matrix_free else (-step, jnp.zeros((2, step.size), step.dtype))
    )
    chord = NO if isinstance(problem.objective, Squares) and not problem.matrix_free else None
    return Settling(
        state.point, zero, plan.predicted, correction, pair, zero, integer(0), integer(0), chord
    )


def solve(factor: Factor, pairs: Array, last: Settling, grad: Array) -> tuple[Array, Array, Array]:
    """`pairs` with the last one, and the inverse block times `grad`: without them and with."""
    if last.pair is None:
        return pairs, *[factor.solve(grad)] * 2
    row = 2 * jnp.maximum(last.num_points - 1, 0)
    pairs = lax.dynamic_update_slice_in_dim(pairs, last.pair, row, 0, allow_negative_indices=False)
    solved, weights = factor.solve(grad), matvec(pairs, grad).reshape(-1, 2)[:, ::-1].ravel()
    return pairs, solved, solved + vecmat(weights, pairs)


def residual(plan: Plan, point: Point) -> Array:
    """The gradient of the quiescent variables."""
    counts = plan.proposal.quiescent & lax.is_finite(point.grad)
    return lax.select(counts, point.grad, jnp.zeros_like(point.grad))


def advance(
    problem: Problem,
    state: State,
    plan: Plan,
    last: Settling,
    tried: Point,
    solved: Array,
    correction: Array,
) -> tuple[Settling, Array, Array]:
    """Take in the point `tried`, whose residual `solve` turns into `solved` and `correction`.

    Returns:
        The new state, the next target, and whether to try it.
    """
    x, noise = state.point.x, plan.rounding
    decrease = rounding.decrease(
        last.point,
        tried,
        last.expected,
        plan.model,
        noise,
        problem.eps,
        plan.hidden,
    )
    fails = ~lax.is_finite(tried.value) & (last.retreats < _RETREATS)
    # The last resort before a verdict is a line search along the Newton step.
    # A matrix-free step has no moves to mend it, and costs too much to throw away.
    searches = state.stage >= (Stage.STEP if problem.matrix_free else Stage.TEST)
    fails |= searches & ~(decrease > 0) & (last.expected > noise.value)
    fails &= (last.num_points == 0) & lax.is_finite(state.point.value) & ~noise.hides(tried.x - x)

    def retreat() -> tuple[Settling, Array, Array]:
        slight = last.retreats == 0
        if problem.matrix_free:
            slight &= ~lax.is_finite(tried.value)
        share = jnp.where(slight, _SHORT, 1 / 3).astype(x.dtype)
        again = last._replace(expected=share * last.expected, retreats=last.retreats + 1)
        return again, x + share * (tried.x - x), YES

    def take() -> tuple[Settling, Array, Array]:
        if not problem.matrix_free:
            return _move(problem, state, plan, last, tried, solved, correction, decrease)
        left = dot(residual(plan, tried), solved)
        return (
            last._replace(point=tried, decrease=decrease, left=left, num_points=integer(1)),
            x,
            NO,
        )

    return lax.cond(fails, retreat, take)


def _move(
    problem: Problem,
    state: State,
    plan: Plan,
    last: Settling,
    tried: Point,
    solved: Array,
    correction: Array,
    decrease: Array,
) -> tuple[Settling, Array, Array]:
    model, proposal, noise = plan.model, plan.proposal, plan.rounding
    is_step = last.num_points == 0
    keep = is_step | (decrease > 0)

    grad = residual(plan, tried)
    moved = jnp.where(proposal.quiescent, tried.x - last.point.x, 0)
    change, solved_change = grad - residual(plan, last.point), correction - last.correction
    curvature = dot(moved, change)
    # If the step moved other variables too, its change of gradient is not the block's.
    informative = (curvature > 0) & (~is_step | jnp.all(proposal.quiescent == model.free))
    if last.chord is not None:
        informative &= ~last.chord
    update = (0.5 + 0.5 * dot(change, solved_change) / curvature) * moved - solved_change
    update = jnp.where(informative, update / curvature, 0)
    left = lax.select(is_step, dot(grad, solved), last.left)

    # A move that overshoots is taken back, but what it showed of the curvature is kept.
    point, correction = select(keep, (tried, correction), (last.point, last.correction))
    grad, total = residual(plan, point), last.decrease + jnp.where(keep, decrease, 0)
    # After a step far uphill, the sum of the moves' decreases has lost its digits.
    direct = state.point.value - point.value
    total = jnp.where(jnp.abs(total - direct) > noise.worst_value, direct, total)
    correction += update * dot(moved, grad) + moved * dot(update, grad)
    early = state.num_steps < _EARLY_STEPS
    covered = lax.select(early, proposal.step, point.x - model.x)
    reach = dot(covered * model.weights, covered)
    stretch = lax.sqrt(dot(correction * model.weights, correction) / reach)
    shrink = jnp.minimum(1, 1 / stretch)
    expected = shrink * (1 - 0.5 * shrink) * dot(grad, correction)

    early_spare, spare = problem.spare_gradients
    cautious = keep & (last.num_points < _FEW_MOVES + early_spare) & (stretch < _WILD)
    persistent = (keep | informative) & (last.num_points < _MORE_MOVES + spare)
    persistent &= ~early & (expected > noise.value)
    if moved.size > MANY:
        # Among many variables the net fall may hide a few that were thrown into another basin,
        # by a step that went far uphill or by a drift that is slow to converge.
        halving = expected < plan.predicted * 0.5 ** last.num_points.astype(expected.dtype)
        cautious &= (total > -3 * plan.predicted) & ((last.num_points < _FEW_MOVES) | halving)
    go_on = (cautious | persistent) & lax.is_finite(tried.value) & (expected > 0) & (decrease != 0)
    go_on &= ~noise.hides(correction) & ~problem.meets_gtol(point) & (state.stage != Stage.START)

    go_on &= problem.rule.controlled
    pair = jnp.stack([moved, update])
    new = Settling(
        point,
        total,
        expected,
        correction,
        pair,
        left,
        last.num_points + 1,
        last.retreats,
        last.chord,
    )
    return new, bounds.project(plan.reach, point.x - shrink * correction), go_on
