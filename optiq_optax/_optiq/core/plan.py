"""What a trip round the loop sets out from: the model, a factor of its Hessian, and a step."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import dot, generic_vector, select
from optiq_optax._optiq.core import bounds, krylov, rounding
from optiq_optax._optiq.core.problem import Problem
from optiq_optax._optiq.core.rounding import Rounding
from optiq_optax._optiq.core.state import Stage, State
from optiq_optax._optiq.curvature.protocol import Hidden
from optiq_optax._optiq.rules import block
from optiq_optax._optiq.rules.rule import Model, Proposal
from optiq_optax._optiq.tracing import differences

# A block is soft if its least curvature, relative to its diagonal, is below this many eps. Its
# entries then give that direction two digits at best.
_SOFT = 128.0
# A direction is flat if crossing it changes f by less than this many times its rounding.
_FLAT = 32.0


class Plan(NamedTuple):
    """The rule's step in `STEP`, Newton's in `TEST`, and the way's flat part in `RESTART`.

    Attributes:
        reach: The part of the box that the step may use.
        predicted: How far the model says that f will fall.
        softest: The direction of least curvature, by one inverse iteration.
        probe, force: A move that puts the model to the test, and H times it.
        soft: The factored block if it is soft, and else no variables.
    """

    model: Model
    rounding: Rounding
    reach: bounds.Box | None
    proposal: Proposal
    predicted: Array
    softest: Array
    probe: Array
    force: Array
    soft: Array
    hidden: Hidden


def make(problem: Problem, state: State, model: Model, noise: Rounding) -> Plan:
    stepping, inertia = state.stage <= Stage.STEP, model.weights
    control = jnp.where(stepping, state.memory.control, block.least_damping(inertia))
    reach = bounds.within_reach(problem.box, model.x, noise.size)
    if problem.objective.program.iterates:  # Far away, an ODE solve may raise or never end.
        reach = bounds.Box(*differences.near(model.x, reach, noise.size))
    limits = reach
    push = generic_vector(model.x) * lax.sqrt(jnp.abs(model.diagonal))
    forced = model
    if problem.surveys:
        # With this inertia, the response to a force of inertia times v is the flat part of v.
        flat = state.stage == Stage.RESTART
        inertia = lax.select(flat, _flat_inertia(problem, state, model, noise), inertia)
        control = jnp.where(flat, 1, control)
        way = jnp.where(model.free, model.x - rounding.origin(model.x, state.memory.start), 0)
        forced = model._replace(grad=lax.select(flat, -inertia * way, model.grad))
        push = lax.select(flat, inertia * bounds.inward(problem.box, model.x) * noise.size, push)
        if reach is not None:
            limits = bounds.Box(
                *(jnp.where(flat, *ends) for ends in zip(bounds.OPEN, reach, strict=True))
            )

    def propose(model: Model, control: Array) -> Proposal:
        implicit = inertia, jnp.full_like(inertia, jnp.inf), control
        if problem.rule.flow:  # One factorisation is compiled for every stage.
            flow = problem.rule.flow(model, control)
            if problem.matrix_free:
                return krylov.implicit_step(
                    problem, state, noise, model, *select(stepping, flow, implicit)
                )
            return block.implicit_step(model, *select(stepping, flow, implicit))
        return lax.cond(
            state.stage == Stage.STEP,
            lambda: problem.rule.propose(model, control, state.memory.quiescent),
            lambda: block.implicit_step(model, *implicit),
        )

    proposal = bounds.propose(limits, forced, control, propose)
    level = _SOFT * problem.objective.program.hessian_eps
    if problem.matrix_free:
        rest = _by_products(problem, state, model, noise, proposal, inertia, level)
        return Plan(model, noise, reach, *rest)
    push = jnp.where(model.free, push, 0)
    softest = proposal.factor.solve(push)
    soft = dot(push - level * jnp.abs(model.diagonal) * softest, softest) < 0
    hidden = model.curvature.hidden()
    soft |= hidden.flat > 0
    # The entries of a soft block lose its curvature. A Newton step gains half of its slope.
    step = proposal.step
    predicted = -dot(
        step, model.grad + 0.5 * lax.select(soft, -model.grad, model.curvature.multiply(step))
    )
    soft &= proposal.quiescent
    probe = _probe(model, proposal, push, softest)
    return Plan(model, noise, reach, proposal, predicted, softest, *probe, soft, hidden)


def _by_products(
    problem: Problem,
    state: State,
    model: Model,
    noise: Rounding,
    proposal: Proposal,
    inertia: Array,
    level: float,
) -> tuple[Any, ...]:
    """The rest of a matrix-free plan, from `proposal` on. A step needs only its prediction."""
    predicted = proposal.factor if problem.box is None else model.decrease(proposal.step)
    softest, energy, doubtful, products = krylov.least_curvature(
        problem, state, model, noise, level
    )
    probe = force = jnp.zeros_like(softest)
    if problem.gtol is None:

        def probed() -> tuple[Array, Array]:
            """As in `_probe`, but the solves are not close enough to give the force."""
            step, own = proposal.step, model.diagonal
            move = _unit(-dot(step, model.grad)) * step
            move += jnp.where(dot(softest, model.grad) > 0, -1, 1) * _unit(energy) * softest
            everyone = jnp.where(move < 0, -1, 1) * lax.rsqrt(own * own.size)
            move += jnp.where(proposal.quiescent & (own > 0), everyone, 0)
            return move, model.curvature.multiply(move)

        probe, force = lax.cond(state.stage == Stage.TEST, probed, lambda: (probe, force))
    # As with a factor, the damping is what it takes to make H positive definite.
    damping = jnp.fmax(proposal.control, -energy / dot(inertia * softest, softest))
    proposal = proposal._replace(control=damping, products=proposal.products + products)
    proposal = krylov.with_estimate(model, proposal)
    hidden = Hidden(flat=doubtful.astype(jnp.int32))
    return proposal, predicted, softest, probe, force, doubtful & proposal.quiescent, hidden


def _unit(energy: Array) -> Array:
    return jnp.where(energy > 0, lax.rsqrt(energy), 0)


def _probe(model: Model, proposal: Proposal, push: Array, softest: Array) -> tuple[Array, Array]:
    """The step, the softest direction and a move of every variable, joined so that none cancels.

    Each is of unit length by H. Returns their sum, and H times it.
    """

    def unit(move: Array, force: Array) -> Array:
        return _unit(dot(move, force))

    step, own = proposal.step, model.diagonal
    a, b = unit(step, -model.grad), jnp.where(dot(push, step) < 0, -1, 1) * unit(softest, push)
    move, force = a * step + b * softest, b * push - a * model.grad
    everyone = jnp.where(move < 0, -1, 1) * jnp.abs(push) / own
    everyone = jnp.where(proposal.quiescent & (own > 0), everyone, 0)
    pull = model.curvature.multiply(everyone)
    return move + unit(everyone, pull) * everyone, force + unit(everyone, pull) * pull


def _flat_inertia(problem: Problem, state: State, model: Model, noise: Rounding) -> Array:
    """Added to the Hessian, it outweighs the curvature of the directions that count as flat."""
    level = noise.worst_value + dot(jnp.abs(model.grad), noise.size) + problem.eps * state.gain
    least = 4 * problem.eps**2 * model.weights + rounding.underflow(level, problem.eps)
    return _FLAT * level / noise.size**2 + least
