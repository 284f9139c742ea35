"""`block`: every variable that settles within the time step is quiescent at once."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import dot, generic_vector, integer
from optiq_optax._optiq.curvature.protocol import Factor
from optiq_optax._optiq.rules.rule import EXACT, GOOD, MANY, POOR, Model, Proposal, Rule

# A variable settles if the time step is more than this many of its time constants.
_SETTLES = 0.25
# The flow is in the user's own variables, which keeps a power grid away from its collapsed
# solutions. But a variable that is slower than the fastest by more than this is taken to be in
# other units, and is sped up.
_SLOWEST = 1e8
# The same for a sum of squares, whose steps are long. On a large grid they would throw the weakly
# tied buses to another root if those were sped up.
_SLOWEST_OF_SQUARES = 1e14
# The first time step is this many of the fastest time constant. From a warm start it is longer:
# this many times as long as the flow would take to cross the largest variable.
_FIRST_TIME_STEP = 1e3
_FIRST_CROSSINGS = 100.0
# Where H is indefinite, this share of the gradient is added in a generic direction. Symmetry
# could otherwise keep every step from leaving a ridge.
_ASYMMETRY = 1e-6


def settled(model: Model, rates: Array, damping: Array) -> Array:
    """The quiescent set for the time step 1 / damping."""
    return model.free & (rates > _SETTLES * damping)


def implicit_step(model: Model, inertia: Array, rates: Array, damping: Array) -> Proposal:
    """One step of inertia·dx/dt = -g over the time 1 / damping, implicit where `rates` are fast.

    The damping is raised until the block of those variables is positive definite.
    """
    eps = float(jnp.finfo(damping.dtype).eps)
    least = jnp.minimum(eps**1.5, eps**0.5 * jnp.min(model.weights / inertia))

    def retry(carry: tuple[Array, Array, Factor]) -> tuple[Array, Array, Factor]:
        count, damping, _ = carry
        # Growth speeds up, since damping at rounding level can be many decades short.
        raised = jnp.maximum(damping * jnp.where((count < 3) | (damping > 1e-3), 4, 32), least)
        damping = lax.select(count > 0, raised, damping)
        block = settled(model, rates, damping)
        return count + 1, damping, model.curvature.factor(block, damping * inertia)

    wanted = jnp.any(model.free)
    tries, damping, factor = lax.while_loop(
        lambda carry: wanted & ~carry[2].ok & (carry[1] < jnp.inf),
        retry,
        (integer(0), damping, model.curvature.empty_factor()),
    )
    share = jnp.where(tries > 1, _ASYMMETRY / model.grad.size**0.5, 0)
    size = share * lax.sqrt(dot(model.grad, model.grad / model.weights))
    grad = model.grad + size * generic_vector(model.grad) * lax.sqrt(model.weights)

    quiescent = settled(model, rates, damping)
    flow = jnp.where(quiescent | ~model.free, 0, -grad / (damping * inertia))
    step = flow - factor.solve(grad + model.curvature.multiply(flow))
    return Proposal(step, quiescent, factor, 1 / damping, damping)


def _fastest(model: Model) -> Array:
    return jnp.max(jnp.where(model.free, model.weights, 0))


def _inertia(model: Model, slowest: float) -> Array:
    """The same for all variables, up to `slowest`. Time is in the fastest one's time constants."""
    return jnp.clip(_fastest(model), model.weights, slowest * model.weights)


def least_damping(like: Array) -> float:
    """So little that no variable feels it."""
    return float(jnp.finfo(like.dtype).eps) ** 2 / _SLOWEST


def flow(slowest: float, model: Model, damping: Array) -> tuple[Array, Array, Array]:
    """The last three arguments of `implicit_step`."""
    inertia = _inertia(model, slowest)
    mobility = jnp.where(model.free, lax.rsqrt(inertia), 0)
    rates = model.curvature.magnitude(mobility) * mobility
    speed = lax.sqrt(dot(model.grad, model.grad / inertia))
    crossing_rate = speed / jnp.max(jnp.abs(model.x) * lax.sqrt(inertia))
    first = jnp.fmin(1 / _FIRST_TIME_STEP, crossing_rate / _FIRST_CROSSINGS)
    damping = lax.select(damping > 0, damping, first)
    return inertia, rates, jnp.maximum(damping, least_damping(damping))


def propose(slowest: float, model: Model, damping: Array, quiescent: Array) -> Proposal:
    """`damping` is 1 / time step."""
    del quiescent
    return implicit_step(model, *flow(slowest, model, damping))


def adapt(slowest: float, model: Model, proposal: Proposal, ratio: Array) -> Array:
    damping, step = proposal.control, proposal.step
    # Damping far below the curvature along the step would leave the next step just as long.
    felt = -dot(model.grad, step) / dot(step, _inertia(model, slowest) * step)
    raised = jnp.fmax(4 * damping, felt / 2)
    relief = 50 if step.size > MANY else 20
    relieved = damping / jnp.where(jnp.abs(ratio - 1) < EXACT, 100, relief)
    return jnp.where(ratio > GOOD, relieved, jnp.where(ratio >= POOR, damping, raised))


def _rule(slowest: float) -> Rule:
    bound = [functools.partial(function, slowest) for function in (propose, adapt, flow)]
    return Rule(bound[0], bound[1], flow=bound[2])  # type: ignore[arg-type]


BLOCK, BLOCK_FOR_SQUARES = _rule(_SLOWEST), _rule(_SLOWEST_OF_SQUARES)
