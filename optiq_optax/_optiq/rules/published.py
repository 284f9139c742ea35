"""`published`: the source's iteration with its sign corrected, one admission a Hessian."""

import jax.numpy as jnp
from jax import Array

from optiq_optax._optiq.rules.rule import Model, Proposal, Rule
from optiq_optax._optiq.rules.sequential import RELEASE


def propose(model: Model, fraction: Array, quiescent: Array) -> Proposal:
    """`fraction` is 1 unless the last step landed where f is not finite."""
    grad, hessian = model.grad, model.curvature

    # With nothing left to drive the flow, or a block that cannot be solved, all are released.
    quiescent &= model.free
    factor = hessian.factor(quiescent, jnp.zeros_like(grad))
    quiescent &= factor.ok & jnp.any(~quiescent & (grad != 0))
    drive = jnp.where(quiescent, 0, -grad)
    pull = hessian.multiply(drive)
    velocity = jnp.where(quiescent, -factor.solve(pull), drive)

    time_constants = drive / pull
    time_constants = jnp.where(~quiescent & (time_constants > 0), time_constants, jnp.inf)
    admit = jnp.min(time_constants) < jnp.inf
    # With no positive time constant, take the time scale of the stiffest variable.
    time_step = jnp.where(admit, jnp.min(time_constants), 1 / jnp.max(model.weights))
    fraction = jnp.where(fraction > 0, fraction, 1)
    time_step *= fraction

    stays = jnp.abs(velocity + grad) <= RELEASE * jnp.max(jnp.abs(grad))
    admitted = admit & (jnp.arange(grad.size) == jnp.argmin(time_constants))
    step = time_step * velocity
    return Proposal(step, (quiescent & stays) | admitted, factor, time_step, fraction)


def adapt(model: Model, proposal: Proposal, ratio: Array) -> Array:
    del model
    return jnp.where(jnp.isfinite(ratio), 1, proposal.control / 4)


PUBLISHED = Rule(propose, adapt, controlled=False)
