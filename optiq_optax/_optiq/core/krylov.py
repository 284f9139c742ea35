"""What the loop does differently when H is only an operator, and each solve is an iteration.

A step is `block`'s, solved roughly by conjugate gradients, and `limited_memory` settles it. Only
the last digits and the verdict pay for close solves. The manual's page on large problems states
these rules.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import NO, dot
from optiq_optax._optiq.core import bounds
from optiq_optax._optiq.core.problem import Problem
from optiq_optax._optiq.core.rounding import Rounding
from optiq_optax._optiq.core.state import Stage, State
from optiq_optax._optiq.curvature import conjugate
from optiq_optax._optiq.curvature.matrix_free import MOST_PRODUCTS, MatrixFree
from optiq_optax._optiq.curvature.protocol import ridge
from optiq_optax._optiq.rules import block
from optiq_optax._optiq.rules.rule import Model, Proposal

# While f shows what settling gains, a step leaves this share of the gradient unsolved, or stops
# after so many products.
_ROUGH, _FEW = 0.3, 4
# After that, within this many times the rounding of f, the model is all but exact,
_HIDDEN = 256.0
# and a step leaves this share.
_CLOSE = 1e-3
# A solve for a verdict leaves this share of what a generic vector has along any one direction.
_FINE = 1e-3
# With `gtol`, the search for negative curvature takes one product for this many
# products and gradients so far,
_CHECK_SHARE = 8
# and at least so many.
_LEAST_CHECK = 16


def wants_scales(problem: Problem, state: State) -> Array:
    """Whether the scales must be up to date, since a verdict will rest on them."""
    return (state.stage == Stage.TEST) & ~problem.meets_gtol(state.point)


def implicit_step(
    problem: Problem,
    state: State,
    noise: Rounding,
    model: Model,
    inertia: Array,
    rates: Array,
    damping: Array,
) -> Proposal:
    """As in `block`. Its `factor` is the fall that the model predicts."""
    assert isinstance(model.curvature, MatrixFree)
    quiescent, shift = block.settled(model, rates, damping), damping * inertia
    flow = jnp.where(quiescent | ~model.free, 0, -model.grad / shift)
    shift += ridge(model.diagonal)
    system = model.curvature.system(quiescent, shift, model.weights)
    last = conjugate.solve(*system, -model.grad, *_effort(problem, state, model, noise), flow)[0]
    step, away = last.solution, last.direction
    pull = last.residual + shift * step  # Minus the gradient of the model after the step.

    # Along a direction of negative curvature it goes on, as if the curvature were positive.
    held, slope = dot(shift * away, away), dot(pull, away)
    bend = last.curvature - held
    length = jnp.where(last.curvature <= 0, slope / (held - bend), 0)
    fall = dot(step, pull - model.grad) / 2 + length * (slope - length * bend / 2)
    return Proposal(step + length * away, quiescent, fall, 1 / damping, damping, last.count)  # type: ignore[arg-type]


def _effort(problem: Problem, state: State, model: Model, noise: Rounding) -> tuple[Array, Array]:
    """The tolerance of a step, and the most products that it may take."""
    lost = jnp.where(model.free, noise.grad, 0) * lax.rsqrt(model.weights)
    needless = jnp.max(lost) / jnp.max(jnp.abs(model.grad) * lax.rsqrt(model.weights)) / 64
    if problem.gtol is not None:
        needless = jnp.maximum(needless, problem.gtol / jnp.max(jnp.abs(model.grad)) / 2)
    hidden = dot(model.grad / model.weights, model.grad) < _HIDDEN * noise.value
    tolerance = jnp.where(hidden, jnp.fmin(jnp.maximum(_CLOSE, needless), _ROUGH), _ROUGH)
    stepping = state.stage == Stage.STEP
    limit = jnp.where(stepping & ~hidden, _FEW, _most(model))
    return (
        jnp.where(stepping, tolerance, _FINE / model.x.size**0.5),
        jnp.where(problem.meets_gtol(state.point), 0, limit),
    )


def _most(model: Model) -> int:
    """Rounding makes a small, ill-conditioned system take several times its size."""
    return min(MOST_PRODUCTS, 16 * model.x.size)


class Estimate(NamedTuple):
    """In place of a `Factor`: an inverse that is right along the step, and in scale elsewhere."""

    weights: Array
    step: Array
    across: Array
    along: Array

    def solve(self, rhs: Array) -> Array:
        return self.across * rhs / self.weights + self.along * dot(self.step, rhs) * self.step


def with_estimate(model: Model, proposal: Proposal) -> Proposal:
    energy, square = -dot(model.grad, proposal.step), dot(model.grad / model.weights, model.grad)
    across, along = jnp.where(energy > 0, energy / square, 1), jnp.where(energy > 0, 1 / energy, 0)
    return proposal._replace(factor=Estimate(model.weights, proposal.step, across, along))  # type: ignore[arg-type]


def least_curvature(
    problem: Problem, state: State, model: Model, noise: Rounding, level: float
) -> tuple[Array, Array, Array, Array]:
    """Conjugate gradients from a generic vector, which meet any negative curvature on their way.

    Returns:
        The softest direction found, its curvature, whether H may not be positive definite beyond
        `level` times its scales, and the number of products. If the curvature is positive, that
        direction is H⁻¹ times a push of unit size.
    """
    assert isinstance(model.curvature, MatrixFree)
    push = jnp.where(model.free, bounds.inward(problem.box, model.x) * lax.sqrt(model.weights), 0)
    # Beside a curved line of minima, what is left of the gradient leaves some negative curvature.
    left = dot(model.grad / model.weights, model.grad) / dot(model.weights * noise.size, noise.size)
    shift: Any = level / 8
    limit: Any = jnp.where(state.stage > Stage.STEP, _most(model), 0)
    hurried = NO
    if problem.gtol is not None:
        shift += 4 * lax.sqrt(left)
        hurried = (state.stage == Stage.TEST) & (state.num_steps > 0)
        share = jnp.maximum((state.num_hessians + state.num_grads) // _CHECK_SHARE, _LEAST_CHECK)
        limit = jnp.where(hurried, jnp.minimum(limit, share), limit)
    system = model.curvature.system(model.free, shift * model.weights, model.weights)
    last, solved = conjugate.solve(*system, push, _FINE / push.size**0.5, limit, floor=level)
    concave = last.curvature <= 0
    softest = lax.select(concave, last.direction, last.solution)
    doubtful = concave if problem.gtol is not None else ~solved | (last.soft > 0)
    energy = lax.select(concave, last.curvature, dot(push, last.solution))
    return softest, energy, doubtful & (limit > 0), last.count
