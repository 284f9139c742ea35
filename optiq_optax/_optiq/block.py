"""`block`: every variable that settles within the time step is quiescent at once."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.dense import dot, norm
from optiq_optax._optiq.hessian import Factor
from optiq_optax._optiq.model import Model
from optiq_optax._optiq.rule import EXACT, GOOD, MANY, POOR, Proposal, Rule

# A variable settles if the time step is more than this many of its time constants.
_SETTLES = 0.25
# The flow is in the user's own variables, which keeps a power grid away from its collapsed
# solutions. But a variable that is slower than the fastest by more than this is taken to be in
# other units, and is sped up.
_SLOWEST = 1e8
# The first time step is this many of the fastest time constant. From a warm start it is longer:
# this many times as long as the flow would take to cross the largest variable.
_FIRST_TIME_STEP = 1e3
_FIRST_CROSSINGS = 100.0


def first_definite(
    shift: Array, attempt: Callable[[Array], Factor], wanted: Array | bool = True
) -> tuple[Array, Factor]:
    """Raise `shift` until `attempt(shift)` is positive definite."""

    def retry(carry: tuple[Array, Array, Factor]) -> tuple[Array, Array, Factor]:
        count, shift, _ = carry
        # Growth speeds up, since a shift at rounding level can be many decades short.
        raised = shift * jnp.where((count < 3) | (shift > 1e-3), 4, 32)
        raised = jnp.where(shift > 0, raised, jnp.finfo(shift.dtype).eps)
        shift = jnp.where(count > 0, raised, shift)
        return count + 1, shift, attempt(shift)

    untried = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, shift))
    _, shift, factor = lax.while_loop(
        lambda carry: wanted & ~carry[2].ok & (carry[1] < jnp.inf),
        retry,
        (jnp.int32(0), shift, untried),
    )
    return shift, factor


def _inertia(model: Model) -> Array:
    """How much slower than the fastest each of the model's variables follows its gradient."""
    fastest = jnp.max(jnp.where(model.free, model.scale, 0))
    return jnp.clip(fastest / model.scale, 1, _SLOWEST**0.5) ** 2


def _least_damping(like: Array) -> float:
    """So little that no variable feels it."""
    return float(jnp.finfo(like.dtype).eps) ** 2 / _SLOWEST


def propose(model: Model, damping: Array, quiescent: Array) -> Proposal:
    """`damping` is 1 / time step."""
    del quiescent
    inertia = _inertia(model)
    rates = model.hessian.multiply_abs(lax.rsqrt(inertia)) * lax.rsqrt(inertia)

    def settled(damping: Array) -> Array:
        return model.free & (rates > _SETTLES * damping)

    crossing_rate = norm(model.grad * lax.rsqrt(inertia)) / jnp.max(model.size * jnp.sqrt(inertia))
    first = jnp.fmin(1 / _FIRST_TIME_STEP, crossing_rate / _FIRST_CROSSINGS)
    damping, factor = first_definite(
        jnp.where(damping > 0, damping, jnp.maximum(first, _least_damping(first))),
        lambda damping: model.hessian.factor(settled(damping), damping * inertia + model.ridge),
    )
    flow = jnp.where(settled(damping), 0, -model.grad / (damping * inertia))
    step = flow - factor.solve(model.grad + model.hessian.multiply(flow))
    return Proposal(step, settled(damping), factor, 1 / damping, damping)


def adapt(model: Model, proposal: Proposal, ratio: Array) -> Array:
    damping, step = proposal.control, proposal.step
    # Damping far below the curvature along the step would leave the next step just as long.
    felt = -dot(model.grad, step) / dot(step, _inertia(model) * step)
    raised = jnp.fmax(4 * damping, felt / 2)
    relief = 50 if step.size > MANY else 20
    relieved = damping / jnp.where(jnp.abs(ratio - 1) < EXACT, 100, relief)
    damping = jnp.where(ratio > GOOD, relieved, jnp.where(ratio >= POOR, damping, raised))
    return jnp.maximum(damping, _least_damping(damping))


BLOCK = Rule(propose, adapt)
