"""When the steps have stalled, and whether the point is then a regular minimum.

The manual's page on termination states these rules. `restarts` takes the points that fail them.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import NO, dot, first_case, select
from optiq_optax._optiq.core import bounds, rounding, settling
from optiq_optax._optiq.core.krylov import Estimate
from optiq_optax._optiq.core.plan import Plan
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.settling import Settling
from optiq_optax._optiq.core.state import State
from optiq_optax._optiq.core.status import Status
from optiq_optax._optiq.rules import block

# After so many steps on a gradient that could be rounding, only a fall in f itself is progress.
PATIENCE = 16
# No problem is posed on this scale, so float64 need not follow a fall any further.
_HUGE = 1e50
# A Newton step leaves at most 1/e² of the decrement, even at the flattest of minima. One that
# leaves more than this share has gained nothing.
_CONTRACTION = 0.25
# The model must hold this many Newton steps away, as in Kantorovich's theorem,
_PROBE_DISTANCE = 16.0
# where it may miss the change in the gradient by this share, and one variable's by twice that.
_PROBE_ERROR = 0.25


def worth_trying(problem: Problem, state: State, plan: Plan) -> Array:
    """Whether the step would move x, further than the user cares about, for more than eps³ f."""
    step, point = plan.proposal.step, state.point
    needless = problem.meets_gtol(point) | problem.meets_step_tolerance(point.x, step)
    needless |= jnp.abs(plan.predicted) < problem.eps**3 * jnp.abs(point.value)
    return ~(needless | plan.rounding.hides(step))


def progress(state: State, plan: Plan, settled: Settling, accepted: Array) -> tuple[Array, Array]:
    """Whether a step has shown that only rounding is left, and `Memory.noisy` after it."""
    noise, stationary = plan.rounding.value, plan.rounding.stationary
    unseen = plan.predicted <= noise
    shown = accepted & ~unseen & (state.point.value - settled.point.value > noise)
    # Too small for f to show, it may still reduce the gradient, and gain about what it promised.
    reduces = accepted & (settled.left < -dot(plan.model.grad, plan.proposal.step))
    honest = accepted & unseen & ~stationary & (settled.decrease < rounding.LEVEL * plan.predicted)
    suspect = (accepted | unseen) & ~honest
    noisy = jnp.where(shown & ~stationary, 0, state.memory.noisy + suspect.astype(jnp.int32))
    return (unseen & stationary & ~reduces) | (suspect & ~shown & (noisy > PATIENCE)), noisy


def overflow(state: State) -> Array:
    """The status once x or -f has grown so large that the next step could overflow."""
    point, memory = state.point, state.memory
    largest = float(jnp.finfo(point.x.dtype).max)
    overflows = jnp.any(
        jnp.abs(point.x) > jnp.maximum(min(largest**0.48, _HUGE), 1e3 * jnp.abs(memory.start))
    )
    overflows |= point.value < jnp.minimum(-min(largest**0.75, _HUGE**2), 1e3 * memory.start_value)
    faded = jnp.abs(rounding.along(point.grad, point.x)) < 1e-6 * state.gain
    cause = first_case((faded, Status.ASYMPTOTE), otherwise=Status.UNBOUNDED)
    return lax.select(overflows, cause, state.status)


def singularity(problem: Problem, state: State, plan: Plan, settled: Settling) -> Array:
    """The status if f is concave and ever steeper towards the edge of its domain."""
    concave, slope = -plan.model.diagonal, jnp.abs(plan.model.grad)
    near = slope < concave * (problem.eps**1.5 * plan.rounding.size + 16 * plan.rounding.x)
    near &= (slope > 0) & (settled.retreats > 1)
    return first_case(
        (jnp.any(near & (1e3 * slope * (slope / concave) > state.gain)), Status.UNBOUNDED),
        (jnp.any(near), Status.NONFINITE),
        otherwise=Status.RUNNING,
    )


def gains(state: State, plan: Plan, settled: Settling) -> Array:
    """Whether a Newton step did more than rounding could."""
    contracted = (settled.left < 2 * _CONTRACTION * plan.predicted) & (settled.retreats == 0)
    fall = state.point.value - settled.point.value
    patient = settled.decrease > jnp.where(contracted, 0, plan.rounding.value)
    return patient & ((state.memory.noisy < PATIENCE) | (fall > plan.rounding.value))


class Probe(NamedTuple):
    """The model says that moving x by ± `offset` changes the gradient by ± `force`.

    `alone` says that `offset` is along the Newton step, with nothing added.
    """

    offset: Array
    force: Array
    holds: Array
    side: Array
    scale: Array
    alone: Array = NO


def start_probe(problem: Problem, state: State, plan: Plan) -> Probe:
    """The probe is some Newton steps long, or some roundings if that is more."""
    model, own, moving = plan.model, plan.model.diagonal, plan.proposal.quiescent
    floor = dot(own * plan.rounding.x, plan.rounding.x) / 64 + rounding.underflow(own, problem.eps)
    # Along a soft direction, the gradient of a tail that f cannot show may have rounded to 0.
    shares = (own.dtype.type(share) for share in (problem.eps / 16, problem.eps**2))
    floor += lax.select(jnp.any(plan.soft), *shares) * jnp.abs(state.point.value)
    length = _PROBE_DISTANCE * lax.sqrt(2 * jnp.abs(plan.predicted) + floor)
    offset, force = (jnp.where(moving, length * part, 0) for part in (plan.probe, plan.force))
    if problem.box is not None:  # Variables so near a bound stay out of it.
        cut = jnp.where(bounds.touches(problem.box, model.x, jnp.abs(offset)), offset, 0)
        offset, force = offset - cut, force - jnp.where(moving, model.curvature.multiply(cut), 0)
    if problem.matrix_free and problem.gtol is not None:  # Only negative curvature counts.
        return Probe(offset, force, plan.hidden.flat == 0, own.dtype.type(-1), own.dtype.type(0))
    holds = (plan.proposal.control <= block.least_damping(own)) & (plan.hidden.flat == 0)
    # A variable that the step leaves on a bound was in the block that was first found definite.
    resting = bounds.touches(problem.box, model.x + plan.proposal.step, plan.rounding.x)
    holds &= jnp.all(((moving | resting) & (own > 0)) | ~model.free)
    return Probe(offset, force, holds, *[own.dtype.type(1)] * 2)


def advance_probe(plan: Plan, last: Probe, tried: Point, solved: Array) -> tuple[Probe, Array]:
    """Take in the point `tried`, whose gradient solves to `solved`. Say whether to go on."""
    offset, force = last.side * last.scale * last.offset, last.side * last.scale * last.force
    miss = settling.residual(plan, tried) - plan.model.grad - force
    factor = plan.proposal.factor
    response = (
        factor.solve(miss) if isinstance(factor, Estimate) else solved + plan.proposal.step - offset
    )
    error = dot(miss, response)
    holds = (jnp.abs(error) <= _PROBE_ERROR**2 * dot(force, offset)) & lax.is_finite(tried.value)
    holds &= last.alone | jnp.all(
        (jnp.abs(miss) <= 2 * _PROBE_ERROR * plan.model.diagonal * jnp.abs(offset)) | (offset == 0)
    )
    # The gradient at x may by chance have been far below its rounding. So try once more, further.
    again = ~holds & (last.scale == 1)
    side, scale = jnp.where(again, 1, -last.side), jnp.where(again, _PROBE_DISTANCE / 2, last.scale)
    probe = last._replace(holds=holds | again, side=side, scale=scale)
    # Among several soft directions, the step's part along one may have cancelled in the sum.
    alone = holds & (side > 0) & jnp.any(plan.soft) & ~last.alone & (plan.predicted > 0)
    length = lax.sqrt(dot(last.offset, last.force) / (2 * plan.predicted))
    step = -length * plan.proposal.step, length * plan.model.grad
    probe = select(alone, Probe(*step, holds, last.side, last.scale, alone), probe)
    return probe, again | alone | (holds & (side < 0))


def is_regular(
    problem: Problem, state: State, plan: Plan, settled: Settling, probe: Probe
) -> Array:
    """Whether the model holds at a distance, so that what spoils the Newton step is rounding.

    A kink spoils it too, but leaves a decrease that f could show.
    """
    if problem.gtol is not None:
        return probe.holds & problem.meets_gtol(state.point)
    unchanged = settled.point.value == state.point.value
    return probe.holds & (unchanged | (plan.predicted <= plan.rounding.worst_value))
