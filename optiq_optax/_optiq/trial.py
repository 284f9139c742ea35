"""Try one step: keep it inside the bounds, then settle the quiescent variables."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq import bounds
from optiq_optax._optiq.dense import dot, matvec, norm, vecmat
from optiq_optax._optiq.model import Model, Point, decrease_between
from optiq_optax._optiq.problem import Problem
from optiq_optax._optiq.rule import MANY, Proposal
from optiq_optax._optiq.state import select

# How often a step is solved again after it has run into bounds.
_BOUND_ROUNDS = 6
# A settling move is cut to the length of the step. Early on, one this many times too long is
# not tried.
_WILD = 10.0
# Every step may settle with this many moves.
_FEW_MOVES = 5
# Most solves end within this many steps.
_EARLY_STEPS = 8


def propose(problem: Problem, x: Array, model: Model, control: Array, quiescent: Array) -> Proposal:
    """The rule's step. Variables that it takes past a bound stop there, and the rest adjust."""
    box, rule = problem.box, problem.rule
    if box is None:
        return rule.propose(model, control, quiescent)

    class Round(NamedTuple):
        tried: Array
        free: Array
        best: Proposal
        best_decrease: Array
        stopped: Array
        again: Array

    def solve(last: Round) -> Round:
        grad = jnp.where(last.free, model.grad + model.hessian.multiply(last.stopped), 0)
        hessian = model.hessian.scaled(last.free.astype(x.dtype))
        reduced = model._replace(grad=grad, hessian=hessian, free=last.free)
        used = jnp.where(last.tried == 0, control, last.best.control)
        proposal = rule.propose(reduced, used, quiescent)
        target = x + (last.stopped + proposal.step) / model.scale
        reached = bounds.project(box, target)
        blocked = last.free & (reached != target)
        # A stopped variable aims just past its bound, so that rounding cannot leave it short.
        free = last.free & ~blocked
        step = jnp.where(free, proposal.step, (reached - x) * model.scale * (1 + 4 * problem.eps))
        proposal = proposal._replace(step=step, quiescent=proposal.quiescent & free)
        decrease = model.decrease(step)
        better = (last.tried == 0) | (decrease > last.best_decrease)
        best, decrease = select(better, (proposal, decrease), (last.best, last.best_decrease))
        return Round(last.tried + 1, free, best, decrease, jnp.where(free, 0, step), blocked.any())

    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(rule.propose, model, control, quiescent))
    zero = jnp.zeros_like(x)
    first = Round(jnp.int32(0), model.free, nothing, zero[0], zero, jnp.array(True))
    return lax.while_loop(lambda r: r.again & (r.tried < _BOUND_ROUNDS), solve, first).best


class Settling(NamedTuple):
    """The carry of `settle`.

    Attributes:
        point: The best point so far.
        decrease: How far f has fallen from the start of the step.
        target: The next point to try.
        expected: How far f should fall on the way there.
        correction: The inverse block times the gradient at `point`.
        moves, updates: The inverse block has gained `move update' + update move'` for each row.
        first_grad: The gradient at the end of the step itself.
        num_grads: Points tried.
        go_on: Whether to try `target`.
    """

    point: Point
    decrease: Array
    target: Array
    expected: Array
    correction: Array
    moves: Array
    updates: Array
    first_grad: Array
    num_grads: Array
    go_on: Array


def _settling_limits(problem: Problem) -> tuple[int, int]:
    """The most moves after an early step, and after a later one.

    The more products a Hessian takes, the more gradients are worth spending to save one.
    """
    if not problem.rule.controlled:
        return 0, 0
    if problem.sparsity is not None:  # Each move also takes a solve on the host.
        limit = min(_FEW_MOVES + problem.sparsity.num_colours // 50, 10)
        return limit, limit
    n = problem.objective.program.layout.size
    return min(_FEW_MOVES + n // 15, 40), min(_FEW_MOVES + n // 3, 150)


def settle(
    problem: Problem,
    start: Point,
    model: Model,
    proposal: Proposal,
    predicted: Array,
    wanted: Array,
    num_steps: Array,
) -> Settling:
    """Take the step, then return the quiescent variables to their quasi-steady state.

    Each move solves with the step's own factor, corrected by BFGS for the gradients seen since,
    so a curved valley is followed for the price of gradients. The early steps choose the basin,
    and settle with caution. A solve that outlasts them is in a long valley, and persists.
    """
    early_limit, limit = _settling_limits(problem)
    early = num_steps < _EARLY_STEPS
    scale, quiescent = model.scale, proposal.quiescent
    reach = norm(proposal.step)
    all_quiescent = jnp.all(quiescent == model.free)

    def residual(point: Point) -> Array:
        return jnp.where(quiescent & jnp.isfinite(point.grad), point.grad / scale, 0)

    def move(last: Settling) -> Settling:
        tried = problem.evaluate(last.target)
        decrease = decrease_between(last.point, tried, last.expected, model, problem.eps)
        is_step = last.num_grads == 0
        keep = is_step | (decrease > 0)

        grad = residual(tried)
        correction = proposal.factor.solve(grad)
        correction += vecmat(matvec(last.updates, grad), last.moves)
        correction += vecmat(matvec(last.moves, grad), last.updates)
        moved = jnp.where(quiescent, (tried.x - last.point.x) * scale, 0)
        change, solved_change = grad - residual(last.point), correction - last.correction
        curvature = dot(moved, change)
        # If the step moved other variables too, its change of gradient is not the block's.
        informative = (curvature > 0) & (~is_step | all_quiescent)
        update = (0.5 + 0.5 * dot(change, solved_change) / curvature) * moved - solved_change
        update = jnp.where(informative, update / curvature, 0)

        # A move that overshoots is taken back, but what it showed of the curvature is kept.
        point, correction = select(keep, (tried, correction), (last.point, last.correction))
        grad, total = residual(point), last.decrease + jnp.where(keep, decrease, 0)
        correction += update * dot(moved, grad) + moved * dot(update, grad)
        length = norm(correction)
        shrink = jnp.minimum(1, reach / length)
        expected = shrink * (1 - 0.5 * shrink) * dot(grad, correction)

        cautious = keep & (last.num_grads < early_limit) & (length < _WILD * reach)
        persistent = (keep | informative) & (last.num_grads < limit)
        persistent &= ~early & (expected > model.value_noise)
        if start.x.size > MANY:
            # Among many variables the net fall may hide a few that were thrown into another
            # basin, by a step that went far uphill or by a drift that is slow to converge.
            halving = expected < predicted * 0.5 ** last.num_grads.astype(expected.dtype)
            cautious &= (total > -3 * predicted) & ((last.num_grads < _FEW_MOVES) | halving)
        go_on = (cautious | persistent) & jnp.isfinite(tried.value) & (expected > 0)
        go_on &= ~model.hides(correction) & ~problem.meets_gtol(point)
        return Settling(
            point=point,
            decrease=total,
            target=point.x - shrink * correction / scale,
            expected=expected,
            correction=correction,
            moves=lax.dynamic_update_index_in_dim(last.moves, moved, last.num_grads, 0),
            updates=lax.dynamic_update_index_in_dim(last.updates, update, last.num_grads, 0),
            first_grad=jnp.where(is_step, tried.grad, last.first_grad),
            num_grads=last.num_grads + 1,
            go_on=go_on,
        )

    memory = jnp.zeros((max(limit, 1), start.x.size), start.x.dtype)
    first = Settling(
        point=start,
        decrease=jnp.zeros_like(start.value),
        target=start.x + proposal.step / scale,
        expected=predicted,
        correction=proposal.factor.solve(residual(start)),
        moves=memory,
        updates=memory,
        first_grad=start.grad,
        num_grads=jnp.int32(0),
        go_on=wanted,
    )
    return lax.while_loop(lambda settling: settling.go_on, move, first)
