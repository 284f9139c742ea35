"""What a trip round the loop sets out from: the model, a factor of its Hessian, and a step."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import dot, generic_vector, select
from optiq_optax._optiq.core import bounds, rounding
from optiq_optax._optiq.core.problem import Problem
from optiq_optax._optiq.core.rounding import Rounding
from optiq_optax._optiq.core.state import Stage, State
from optiq_optax._optiq.curvature.protocol import Factor, Hidden
from optiq_optax._optiq.rules import block
from optiq_optax._optiq.rules.rule import Model, Proposal

# A block is soft if its least curvature, relative to its diagonal, is below this many eps. Its
# entries then give that direction two digits at best.
_SOFT = 128.0
# A survey takes a direction for flat if crossing it changes f by less than this many times the
# level of its stage.
_FLAT = 32.0


class Plan(NamedTuple):
    """The rule's step in the `STEP` stage, Newton's in `TEST`, and a damped one in a survey.

    Attributes:
        reach: The part of the box that the step may use.
        inertia: Outside `STEP`, what the damping multiplies.
        predicted: How far the model says that f will fall.
        softest: The direction of least curvature, by one inverse iteration on `push`.
        everyone, pull: A generic move of every variable, and H times it.
        soft: The factored block if it is soft, and else no variables.
    """

    model: Model
    rounding: Rounding
    reach: bounds.Box | None
    inertia: Array
    proposal: Proposal
    predicted: Array
    push: Array
    softest: Array
    everyone: Array
    pull: Array
    soft: Array
    hidden: Hidden


def make(problem: Problem, state: State, model: Model, noise: Rounding) -> Plan:
    stepping, inertia = state.stage <= Stage.STEP, model.weights
    control = jnp.where(stepping, state.memory.control, block.least_damping(inertia))
    reach = limits = bounds.within_reach(problem.box, model.x, noise.size)
    if problem.surveys:
        surveying = state.stage > Stage.TEST
        inertia = lax.select(surveying, _flat_inertia(problem, state, model, noise), inertia)
        control = jnp.where(surveying, 1, control)
        if reach is not None:  # A survey wants the factor of every free variable.
            lower, upper = (
                jnp.where(surveying, end, side)
                for end, side in zip(bounds.OPEN, reach, strict=True)
            )
            limits = bounds.Box(lower, upper)

    def propose(model: Model, control: Array) -> Proposal:
        implicit = inertia, jnp.full_like(inertia, jnp.inf), control
        if problem.rule == block.BLOCK:  # One factorisation is compiled for every stage.
            flow = block.flow(model, control)
            return block.implicit_step(model, *select(stepping, flow, implicit))
        return lax.cond(
            state.stage == Stage.STEP,
            lambda: problem.rule.propose(model, control, state.memory.quiescent),
            lambda: block.implicit_step(model, *implicit),
        )

    proposal = bounds.propose(limits, model, control, propose)
    push, softest, soft = softest_direction(model, proposal.factor, problem.eps)
    hidden = model.curvature.hidden()
    soft |= hidden.flat > 0
    # The entries of a soft block lose its curvature. A Newton step gains half of its slope.
    step = proposal.step
    predicted = -dot(
        step, model.grad + 0.5 * lax.select(soft, -model.grad, model.curvature.multiply(step))
    )
    soft &= proposal.quiescent
    everyone = jnp.where(proposal.quiescent & (model.diagonal > 0), push / model.diagonal, 0)
    pull = model.curvature.multiply(everyone)
    return Plan(
        model,
        noise,
        reach,
        inertia,
        proposal,
        predicted,
        push,
        softest,
        everyone,
        pull,
        soft,
        hidden,
    )


def _flat_inertia(problem: Problem, state: State, model: Model, noise: Rounding) -> Array:
    """Added to the Hessian, it outweighs the curvature of the directions that count as flat."""
    eps, gain = problem.eps, jnp.abs(state.gain)
    slope = dot(jnp.abs(model.grad), noise.size)
    # In order of stage.
    levels = eps**0.5 * gain, noise.value / _FLAT**2, gain + noise.value, noise.worst_value + slope
    level = lax.select_n(jnp.maximum(state.stage - Stage.LOOK_AHEAD, 0), *levels)
    least = 4 * eps**2 * model.weights + rounding.underflow(level, eps)
    return _FLAT * level / noise.size**2 + least


def softest_direction(model: Model, factor: Factor, eps: float) -> tuple[Array, Array, Array]:
    """A generic push, the response to it, and whether that shows the block to be soft."""
    own = jnp.abs(model.diagonal)
    push = jnp.where(model.free, generic_vector(own) * lax.sqrt(own), 0)
    response = factor.solve(push)
    return push, response, dot(push - _SOFT * eps * own * response, response) < 0
