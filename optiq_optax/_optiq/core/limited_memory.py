"""Settling without a factor: the variables' scales, corrected by BFGS for the last few moves.

Where f is far from quadratic, a gradient at a new point is worth more than a product at an old one.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import integer, long_dot, matvec, select, vecmat
from optiq_optax._optiq.core import bounds, update
from optiq_optax._optiq.core.plan import Plan
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.rounding import LEVEL
from optiq_optax._optiq.core.state import Stage, State
from optiq_optax._optiq.core.status import Status

_PAIRS = 4
# The first step settles with up to so many gradients, and each later one with three times as many
# as the one before, up to the second figure.
_FIRST_MOVES, _MOST_MOVES = 24, 2000


class _Inverse(NamedTuple):
    """The inverse Hessian in the compact form of Byrd, Nocedal and Schnabel (1994).

    Attributes:
        pairs: The moves S, and below them the changes Y of the gradient, each a ring buffer.
        triangle: The inverse of R, which holds s_i·y_j where move i is not later than move j.
        gram: YYᵀ.
        curvatures: s_i·y_i.
        scale: The multiple of the identity that the pairs correct.
    """

    pairs: Array
    triangle: Array
    gram: Array
    curvatures: Array
    scale: Array

    def learn(self, slot: Array, move: Array, change: Array) -> tuple[_Inverse, Array]:
        """Put a pair in place of the oldest. It counts only if its curvature is positive."""
        pairs = lax.dynamic_update_index_in_dim(self.pairs, move, slot, 0)
        pairs = lax.dynamic_update_index_in_dim(pairs, change, _PAIRS + slot, 0)
        moves, changes = matvec(pairs, change).reshape(2, -1)
        curvature, new = moves[slot], jnp.arange(_PAIRS) == slot
        counts = curvature > 0
        weight = jnp.where(counts, 1 / curvature, 0)
        older = jnp.where(new[:, None] | new[None, :], 0, self.triangle)
        column = weight * (new - matvec(older, moves))
        inverse = _Inverse(
            pairs,
            jnp.where(new[None, :], column[:, None], older),
            jnp.where(new[None, :], changes[:, None], jnp.where(new[:, None], changes, self.gram)),
            jnp.where(new, curvature, self.curvatures),
            jnp.where(counts, curvature / changes[slot], self.scale),
        )
        return inverse, counts

    def times(self, grad: Array) -> Array:
        moves, changes = matvec(self.pairs, grad).reshape(2, -1)
        b = matvec(self.triangle, moves)
        a = vecmat(
            self.curvatures * b + self.scale * (matvec(self.gram, b) - changes), self.triangle
        )
        return self.scale * grad + vecmat(jnp.concatenate([a, -self.scale * b]), self.pairs)


class _Moves(NamedTuple):
    """`slope` is the gradient in scaled variables, and `length` the share of a move to try."""

    point: Point
    slope: Array
    target: Array
    length: Array
    inverse: _Inverse
    count: Array  # type: ignore[assignment]
    go_on: Array


def settle(problem: Problem, old: State, plan: Plan, state: State) -> State:
    """Go on from `state`, if the trip from `old` has taken a step to it.

    It stops where rounding would hide the next move's gain, and leaves the rest to Newton steps.
    """
    stepped = (old.stage == Stage.STEP) & (state.stage == Stage.STEP) & state.moved
    stepped &= (state.status == Status.RUNNING) & (state.num_steps > old.num_steps)
    limit = jnp.minimum(_FIRST_MOVES * 3 ** jnp.minimum(old.num_steps, 8), _MOST_MOVES)

    def settled() -> State:
        point, count = _descend(problem, plan, state.point, limit)
        return update.move(problem, state._replace(num_grads=state.num_grads + count), point)

    return lax.cond(stepped, settled, lambda: state)


def _descend(problem: Problem, plan: Plan, point: Point, limit: Array) -> tuple[Point, Array]:
    """A point that is no higher, after at most `limit` gradients, and their number."""
    # A variable that the step has left on a bound may come off it.
    moving = plan.proposal.quiescent | bounds.touches(plan.reach, point.x, plan.rounding.x)
    unit, noise = jnp.where(moving, lax.rsqrt(plan.model.weights), 0), LEVEL * plan.rounding.value

    def slope_at(point: Point) -> Array:
        return jnp.where(bounds.held(plan.reach, point.x, point.grad), 0, unit * point.grad)

    def aim(point: Point, slope: Array, length: Array, inverse: _Inverse, count: Array) -> _Moves:
        move = -length * inverse.times(slope)
        go_on = (-long_dot(slope, move) > noise) & ~problem.meets_gtol(point) & (count < limit)
        if plan.reach is not None:
            move = jnp.where(slope == 0, 0, move)
        target = bounds.project(plan.reach, point.x + unit * move)
        return _Moves(point, slope, target, length, inverse, count, go_on)

    def advance(last: _Moves) -> _Moves:
        tried = Point(last.target, *problem.objective.value_and_grad(last.target))
        slope = slope_at(tried)
        finite = lax.is_finite(tried.value) & lax.is_finite(long_dot(slope, slope))
        move = jnp.where(finite & (unit > 0), (tried.x - last.point.x) / unit, 0)
        change = jnp.where(finite, slope - last.slope, 0)
        inverse, convex = last.inverse.learn(last.count % _PAIRS, move, change)
        # A move that overshoots is taken back, but what it showed of the curvature is kept.
        lower = finite & (tried.value < last.point.value)
        point, slope = select(lower, (tried, slope), (last.point, last.slope))
        length = jnp.where(
            lower, jnp.where(convex, 1, 4 * last.length), jnp.minimum(last.length, 1) / 2
        )
        return aim(point, slope, length, inverse, last.count + 1)

    one = jnp.ones_like(point.value)
    square: Any = jnp.zeros((_PAIRS, _PAIRS), one.dtype)
    inverse = _Inverse(
        jnp.zeros((2 * _PAIRS, unit.size), one.dtype), square, square, square[0], one / 2
    )
    first = aim(point, slope_at(point), one, inverse, integer(0))
    last = lax.while_loop(lambda moves: moves.go_on, advance, first)
    return last.point, last.count
