"""`sequential`: admit one variable at a time, on a frozen Hessian, inside a trust region."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import diagonal, dot, matvec, norm
from optiq_optax._optiq.curvature.dense import Dense
from optiq_optax._optiq.curvature.factors import Elimination
from optiq_optax._optiq.rules.rule import ACCEPTABLE, EXACT, GOOD, POOR, Model, Proposal, Rule

# A quiescent variable is released when its gradient passes this share of the largest.
RELEASE = 0.1


class Path(NamedTuple):
    """The gradient flow of the model, part way, in variables scaled by the root of their weights.

    Attributes:
        step: The move so far.
        residual: The model's gradient there, which is zero for quiescent variables.
        blocks: The Hessian with the quiescent variables eliminated.
        returning: Variables carried over from the last step that are not yet quiescent again.
        elapsed: The sum of the time steps.
        done: Whether the path has ended.
    """

    step: Array
    residual: Array
    blocks: Elimination
    returning: Array
    elapsed: Array
    done: Array


def release(grad: Array, quiescent: Array) -> Array:
    """The variables that stay quiescent: those still close to their quasi-steady state."""
    return quiescent & (jnp.abs(grad) < RELEASE * jnp.max(jnp.abs(grad)))


def _ridge(model: Model) -> Array:
    """The rounding of the scaled diagonal."""
    eps = float(jnp.finfo(model.grad.dtype).eps)
    return 2 * eps * jnp.maximum(jnp.abs(model.diagonal) / model.weights, eps)


def start_path(model: Model, carried: Array) -> Path:
    assert isinstance(model.curvature, Dense)
    unit = jnp.where(model.free, lax.rsqrt(model.weights), 0)
    matrix = model.curvature.entries * unit[:, None] * unit[None, :] + jnp.diag(_ridge(model))
    zero = jnp.zeros_like(unit)
    blocks = Elimination(matrix, jnp.eye(len(unit), dtype=unit.dtype), zero > 0)
    return Path(zero, model.grad * unit, blocks, carried & model.free, zero[0], jnp.array(False))


def segment(model: Model, radius: Array, path: Path) -> Path:
    """Follow the flow for the smallest time constant, and admit the variable that has it."""
    blocks = path.blocks
    loose = model.free & ~blocks.eliminated
    admissible = loose & (diagonal(blocks.schur) > 0.5 * _ridge(model))
    # Carried variables return to their steady state before the others move.
    returning = path.returning & admissible
    moving = jnp.where(jnp.any(returning), returning, loose)

    drive = jnp.where(moving, -path.residual, 0)
    velocity = matvec(blocks.motion, drive)
    acceleration = jnp.where(loose, matvec(blocks.schur, drive), 0)
    time_constants = jnp.where(drive == 0, 0, drive / acceleration)
    time_constants = jnp.where(moving & admissible & (time_constants >= 0), time_constants, jnp.inf)
    fastest = jnp.argmin(time_constants)
    time_step = jnp.min(time_constants)

    # The model rises again past twice the Cauchy time, which matters if pivots ruled out the
    # fastest variables. With no upward curvature the flow runs to the boundary.
    curvature = dot(drive, acceleration)
    cauchy_time = jnp.where(curvature > 0, dot(drive, drive) / curvature, jnp.inf)
    boundary_time = _time_to_boundary(path.step, velocity, radius)
    admit = (time_step <= 2 * cauchy_time) & (time_step <= boundary_time) & (time_step < jnp.inf)
    time_step = jnp.where(admit, time_step, jnp.minimum(cauchy_time, boundary_time))
    time_step = jnp.where(time_step < jnp.inf, time_step, 0)

    blocks = blocks.eliminate(fastest, admit)
    return Path(
        step=path.step + time_step * velocity,
        residual=jnp.where(blocks.eliminated, 0, path.residual + time_step * acceleration),
        blocks=blocks,
        returning=returning,
        elapsed=path.elapsed + time_step,
        done=~admit | jnp.all(blocks.eliminated == model.free),
    )


def _time_to_boundary(step: Array, velocity: Array, radius: Array) -> Array:
    """The positive t with |step + t velocity| = radius, worked in units that cannot overflow."""
    speed = norm(velocity)
    inside = step / radius
    ahead = dot(inside, velocity) / speed
    room = jnp.maximum(1 - dot(inside, inside), 0)
    return jnp.where(speed > 0, (jnp.sqrt(ahead**2 + room) - ahead) * radius / speed, jnp.inf)


def propose(model: Model, radius: Array, quiescent: Array) -> Proposal:
    scale, eps = lax.sqrt(model.weights), float(jnp.finfo(radius.dtype).eps)
    flat = jnp.where(model.diagonal == 0, 2 * eps**2 * model.weights, 0)
    factor = model.curvature.factor(model.free, flat)
    newton = -factor.solve(model.grad)
    length, slope = norm(newton * scale), norm(model.grad / scale)
    # A convex model gets to try its Newton step first, unless that is absurdly long.
    radius = jnp.where(radius > 0, radius, jnp.where(factor.ok, 1e3, 1) * slope)

    def all_quiescent() -> Proposal:
        time_step = jnp.where(length > 0, length / slope, 0)
        return Proposal(newton, model.free, factor, time_step, radius)

    def follow_flow() -> Proposal:
        path = lax.while_loop(
            lambda path: ~path.done,
            lambda path: segment(model, radius, path),
            start_path(model, release(model.grad / scale, quiescent))._replace(done=fits),
        )
        admitted = path.blocks.eliminated
        block = model.curvature.factor(admitted, flat)
        return Proposal(path.step / scale, admitted, block, path.elapsed, radius)

    fits = factor.ok & (length <= radius)
    return lax.cond(fits, all_quiescent, follow_flow)


def adapt(model: Model, proposal: Proposal, ratio: Array) -> Array:
    length, radius = norm(proposal.step * lax.sqrt(model.weights)), proposal.control
    growth = jnp.where(ratio > 1 - EXACT, 10, 3)
    radius = jnp.where(ratio > GOOD, jnp.maximum(radius, growth * length), radius)
    radius = jnp.where(ratio < POOR, length / 2, radius)
    return jnp.where(ratio > ACCEPTABLE, radius, length / 4)


SEQUENTIAL = Rule(propose, adapt)
