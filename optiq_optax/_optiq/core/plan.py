"""What a trip round the loop sets out from: the model, a factor of its Hessian, and a step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import dot, generic_vector, select
from optiq_optax._optiq.core import bounds, rounding
from optiq_optax._optiq.core.problem import Problem
from optiq_optax._optiq.core.rounding import Rounding
from optiq_optax._optiq.core.state import Stage, State
from optiq_optax._optiq.curvature.protocol import Factor
from optiq_optax._optiq.rules import block
from optiq_optax._optiq.rules.rule import Model, Proposal

# A block is soft if its least curvature, relative to its diagonal, is below this many eps. Its
# entries then give that direction two digits at best.
_SOFT = 128.0
# A direction is flat if crossing it would change f by less than this many times its rounding.
_FLAT = 32.0


class Plan(NamedTuple):
    """The rule's step in the `STEP` stage, Newton's in `TEST`, and a damped one in a survey.

    Attributes:
        reach: The part of the box that the step may use.
        damping: What a survey adds to the diagonal. It outweighs the curvature of flat directions.
        predicted: How far the model says that f will fall.
        softest: The direction of least curvature, by one inverse iteration on `push`.
        soft: The factored block if it is soft, and else no variables.
    """

    model: Model
    rounding: Rounding
    reach: bounds.Box | None
    damping: Array
    proposal: Proposal
    predicted: Array
    push: Array
    softest: Array
    soft: Array


def make(problem: Problem, state: State) -> Plan:
    model, noise = rounding.build(problem, state.point, state.curvature, state.memory.start_size)
    model = model._replace(free=model.free & (state.stage != Stage.START))
    stepping, testing = state.stage <= Stage.STEP, state.stage == Stage.TEST
    gain = jnp.abs(state.memory.start_value - state.point.value)
    levels = problem.eps * gain, noise.value, gain + noise.value, noise.worst_value
    flat = _FLAT * lax.select_n(jnp.maximum(state.stage - Stage.LOOK_AHEAD, 0), *levels)
    tiny = float(jnp.finfo(flat.dtype).tiny) / problem.eps
    damping = jnp.maximum(flat / noise.size**2, tiny) + 4 * problem.eps**2 * model.weights
    inertia = lax.select(testing, model.weights, damping) if problem.surveys else model.weights
    control = jnp.where(testing, block.least_damping(flat), 1).astype(flat.dtype)
    control = lax.select(stepping, state.memory.control, control)

    def rule(model: Model, control: Array) -> Proposal:
        implicit = inertia, jnp.full_like(inertia, jnp.inf), control
        if problem.rule == block.BLOCK:  # One factorisation serves every stage.
            return block.implicit_step(model, *select(stepping, block.flow(model, control), implicit))
        return lax.cond(
            stepping,
            lambda: _with(problem.rule.propose(model, control, state.memory.quiescent)),
            lambda: _with(block.implicit_step(model, *implicit)),
        )

    def blank() -> Proposal:
        factor = model.curvature.empty_factor()
        proposal = Proposal(model.grad, model.free, factor, control, control)
        return proposal if problem.rule == block.BLOCK else _with(proposal)

    def _with(proposal: Proposal) -> Proposal:
        factor = proposal.factor
        if problem.rule.controlled and hasattr(factor, "inverse_root"):
            return proposal._replace(factor=factor.inverse_root())
        return proposal

    reach = bounds.within_reach(problem.box, model.x, noise.size)
    used = None
    if reach is not None:
        open_box = jnp.full_like(model.x, -jnp.inf), jnp.full_like(model.x, jnp.inf)
        used = select(state.stage <= Stage.TEST, reach, bounds.Box(*open_box))
    proposal = bounds.propose(used, model, control, rule, blank)
    push, softest, soft = softest_direction(model, proposal.factor, problem.eps)
    # The entries of a soft block lose its curvature. A Newton step gains half of its slope.
    predicted = lax.select(
        soft, -0.5 * dot(model.grad, proposal.step), model.decrease(proposal.step)
    )
    soft &= proposal.quiescent
    return Plan(model, noise, reach, damping, proposal, predicted, push, softest, soft)


def softest_direction(model: Model, factor: Factor, eps: float) -> tuple[Array, Array, Array]:
    """A generic push, the response to it, and whether that shows the block to be soft."""
    own = jnp.abs(model.curvature.diagonal())
    push = jnp.where(model.free, generic_vector(own) * lax.sqrt(own), 0)
    response = factor.solve(push)
    return push, response, dot(push, response) < _SOFT * eps * dot(own * response, response)
