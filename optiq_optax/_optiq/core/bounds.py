"""Box bounds, and a rule's step within them. `None` stands for no bounds, and costs nothing."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optiq_optax._optiq.arrays import YES, generic_vector, integer, select
from optiq_optax._optiq.rules.rule import Model, Proposal

# How often a step is solved again after it has run into bounds.
_ROUNDS = 6
# A variable that is further from a bound than this share of its size takes two steps to reach it,
# and the first covers at most `_APPROACH` of the way. The model is seldom right about so long a
# move, and the corners of a box are full of plateaus and spurious minima.
_FAR = 0.3
_APPROACH = 0.75


class Box(NamedTuple):
    lower: Array
    upper: Array


OPEN = -np.inf, np.inf


def project(box: Box | None, x: Array) -> Array:
    """The nearest point inside the box."""
    return x if box is None else jnp.clip(x, box.lower, box.upper)


def touches(box: Box | None, x: Array, near: Array | float) -> Array:
    """The variables that are so `near` to a bound."""
    return (
        jnp.zeros(x.shape, bool)
        if box is None
        else jnp.minimum(x - box.lower, box.upper - x) <= near
    )


def inward(box: Box | None, x: Array) -> Array:
    """A generic direction that leaves every bound on which x lies."""
    generic = jnp.asarray(generic_vector(x))
    if box is None:
        return generic
    return jnp.where(x <= box.lower, 1, jnp.where(x >= box.upper, -1, generic))


def held(
    box: Box | None, x: Array, grad: Array, near: Array | float = 0, noise: Array | float = 0
) -> Array:
    """The variables that are fixed, or that a slope above `noise` presses to a bound so `near`."""
    if box is None:
        return jnp.zeros(x.shape, bool)
    pressed = ((x - box.lower <= near) & (grad > noise)) | (
        (box.upper - x <= near) & (grad < -noise)
    )
    return pressed | (box.lower == box.upper)


def within_reach(box: Box | None, x: Array, size: Array) -> Box | None:
    """The part of the box that one step from `x` may use."""
    if box is None:
        return None

    def limit(bound: Array) -> Array:
        return jnp.where(jnp.abs(bound - x) > _FAR * size, x + _APPROACH * (bound - x), bound)

    return Box(limit(box.lower), limit(box.upper))


class _Round(NamedTuple):
    tried: Array
    free: Array
    stopped: Array
    again: Array
    best: Proposal
    best_decrease: Array


def propose(
    box: Box | None,
    model: Model,
    control: Array,
    rule: Callable[[Model, Array], Proposal],
) -> Proposal:
    """The rule's step. Variables that it takes past a bound stop there, and the rest adjust."""
    if box is None:
        return rule(model, control)
    x, eps = model.x, float(jnp.finfo(model.x.dtype).eps)

    def solve(last: _Round) -> _Round:
        grad = jnp.where(last.free, model.grad + model.curvature.multiply(last.stopped), 0)
        first = last.tried == 0
        proposal = rule(
            model._replace(grad=grad, free=last.free), lax.select(first, control, last.best.control)
        )
        target = x + last.stopped + proposal.step
        reached = project(box, target)
        blocked = last.free & (reached != target)
        free = last.free & ~blocked
        # A stopped variable aims just past its bound, so that rounding cannot leave it short.
        step = jnp.where(blocked, (reached - x) * (1 + 4 * eps), last.stopped + proposal.step)
        proposal = proposal._replace(step=step, quiescent=proposal.quiescent & free)
        decrease = model.decrease(step)
        better = first | (decrease > last.best_decrease)
        best = select(better, (proposal, decrease), (last.best, last.best_decrease))
        products = last.best.products + proposal.products + 2
        best = best[0]._replace(products=products), best[1]
        return _Round(last.tried + 1, free, jnp.where(free, 0, step), blocked.any(), *best)

    zero = jnp.zeros_like(x)
    blank = Proposal(zero, model.free, model.curvature.empty_factor(), control, control)
    first = _Round(integer(0), model.free, zero, YES, blank, control)
    return lax.while_loop(lambda r: r.again & (r.tried < _ROUNDS), solve, first).best
