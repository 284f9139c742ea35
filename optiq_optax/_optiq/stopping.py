"""The stopping test: is this point a minimum, and if not, where next?

Every threshold is a rounding level of the model or a ratio, so scaling f, shifting it or
changing a variable's units does not change the verdict.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq import bounds
from optiq_optax._optiq.block import first_definite
from optiq_optax._optiq.dense import dot, norm
from optiq_optax._optiq.hessian import Factor
from optiq_optax._optiq.model import (
    ROUNDING,
    Model,
    Point,
    along,
    at_floor,
    decrease_between,
    generic_vector,
    is_singular,
    lengths,
    softest_direction,
)
from optiq_optax._optiq.problem import Problem
from optiq_optax._optiq.rays import Ray, Shape, fades_gradually, walk
from optiq_optax._optiq.result import Status
from optiq_optax._optiq.state import Review, State, first_case, select

# The model must hold this many Newton steps away for a minimum to be certain.
_MARGIN = 32.0
# How far a detour starts from a flat point, as a share of the variables' size.
_DETOUR = 1 / 32
_DETOUR_STEPS = 50
# A routine review jumps ahead only if that saves this many steps.
_WORTHWHILE = 16.0
# A flat point at the end of this much outward creep lies in a valley that has no bottom.
_CREEP = 3
# The most neighbouring points that are tried for a gtol below rounding.
_NEIGHBOURS = 4000


class Verdict(NamedTuple):
    """A status. If it is `RUNNING`, go on from `point`, which may be the start of a detour."""

    status: Array
    point: Point
    detour: Array
    num_grads: Array


class Newton(NamedTuple):
    """The Newton step, with the least shift of the Hessian that makes it exist."""

    shift: Array
    factor: Factor
    step: Array
    decrement: Array
    softest: Array


class _Check(NamedTuple):
    count: Array
    holds: Array
    there: Point
    error: Array
    suspect: Array


def review(problem: Problem, state: State, model: Model) -> Verdict:
    """Judge `state.point`. Each loop inside has its own guard, since `vmap` takes every branch."""
    point = state.point
    due = state.review != Review.NOT_DUE
    # A routine review only looks ahead, unless f or its gradient has run out.
    in_full = due & (~_still_falling(state, model) | at_floor(model))

    shift, factor = first_definite(
        jnp.zeros_like(point.value),
        lambda shift: model.hessian.factor(model.free, shift + model.ridge),
        in_full,
    )
    step = -factor.solve(model.grad)
    newton = Newton(
        shift,
        factor,
        step,
        -dot(step, model.grad),
        softest_direction(factor, 2, generic_vector(step)[::-1]),
    )

    strict, suspect = _strict_minimum(problem, state, model, newton, in_full)
    newton = newton._replace(softest=suspect)
    undecided = due & (strict.status == Status.STALLED)
    probed = lax.cond(
        undecided,
        lambda: _probe(problem, state, model, newton, undecided, undecided & in_full),
        lambda: strict._replace(num_grads=jnp.int32(0)),
    )
    if problem.gtol is not None:
        probed = _search_neighbours(problem, point, probed, due & at_floor(model))
    # A detour that ends without having found lower ground confirms the point it left.
    too_long = state.num_steps >= state.memory.detour_step + _DETOUR_STEPS
    over = state.detour & ((probed.status != Status.RUNNING) | probed.detour | too_long)
    status = first_case((over, Status.CONVERGED), otherwise=probed.status)
    return probed._replace(status=status, num_grads=strict.num_grads + probed.num_grads)


def _still_falling(state: State, model: Model) -> Array:
    fallen = state.memory.reviewed_value - state.point.value
    return (state.review == Review.ROUTINE) & (fallen > model.value_noise)


def _strict_minimum(
    problem: Problem, state: State, model: Model, newton: Newton, wanted: Array
) -> tuple[Verdict, Array]:
    """The usual case, for three gradients at most. `STALLED` stands for undecided.

    If the Hessian is positive definite, and still predicts the gradient many Newton steps away,
    a minimum lies within about one Newton step, as in Kantorovich's theorem.
    """
    point, factor = state.point, newton.factor
    wanted &= (newton.shift == 0) & ~is_singular(model, newton.softest)

    def energy(vector: Array) -> Array:
        return dot(vector, model.hessian.multiply(vector))

    curvature = model.hessian.diagonal()
    everyone = jnp.where(model.free, generic_vector(point.x) * lax.rsqrt(curvature), 0)
    probe = sum(v * lax.rsqrt(energy(v)) for v in (everyone, newton.softest))
    rounding = dot(curvature, (model.resolution + problem.eps * state.span * model.scale) ** 2)
    rounding /= problem.eps**0.25
    rounding += float(jnp.finfo(rounding.dtype).tiny) / problem.eps
    probe = jnp.where(model.free, _MARGIN * jnp.sqrt(newton.decrement + rounding) * probe, 0)
    small = problem.meets_gtol(point) | jnp.all(jnp.abs(newton.step) <= model.resolution)
    small |= problem.meets_step_tolerance(point.x, newton.step / model.scale)

    def visit(last: _Check) -> _Check:
        on_step = last.count == 2
        move = jnp.where(on_step, newton.step, jnp.where(last.count == 0, probe, -probe))
        there = problem.evaluate(point.x + move / model.scale)
        change = model.hessian.multiply((there.x - point.x) * model.scale)
        miss = jnp.where(model.free, there.grad / model.scale - model.grad - change, 0)
        solved = factor.solve(miss)
        error = jnp.where(jnp.isfinite(there.value), dot(miss, solved), jnp.inf)
        fails = ~on_step & ~(error <= energy(probe) / 64)
        suspect = jnp.where(fails & jnp.isfinite(error), solved, last.suspect)
        return _Check(last.count + 1, last.holds & ~fails, there, error, suspect)

    visits = jnp.where(wanted, jnp.where(small, 2, 3), 0)
    first = _Check(jnp.int32(0), wanted, point, point.value, newton.softest)
    count, holds, there, error, suspect = lax.while_loop(lambda c: c.count < visits, visit, first)
    decrease = decrease_between(point, there, newton.decrement / 2, model, problem.eps)
    improves = (count == 3) & (error < newton.decrement / 6) & (decrease > 0)
    # The model holds at a distance but not for the Newton step, so that step is rounding noise.
    # A kink looks the same, but leaves a decrease that f could show.
    is_noise = small | (newton.decrement <= model.worst_value_noise) | (there.value == point.value)
    done = (
        is_noise & ~_still_falling(state, model)
        if problem.gtol is None
        else problem.meets_gtol(point)
    )
    status = first_case(
        (improves, Status.RUNNING), (holds & done, Status.CONVERGED), otherwise=Status.STALLED
    )
    return Verdict(status, select(improves, there, point), jnp.array(False), count), suspect


def _search_neighbours(problem: Problem, point: Point, verdict: Verdict, wanted: Array) -> Verdict:
    """Meet a gtol just below the gradient's rounding, at a point that rounds more kindly.

    The points within a few units in the last place are all equally good minimisers.
    """
    excess = problem.grad_norm(point) / problem.gtol
    wanted &= (verdict.status == Status.STALLED) & (excess < _NEIGHBOURS)
    tries = jnp.where(wanted, jnp.minimum(100 * excess, _NEIGHBOURS), 0)
    phases = 1e3 * generic_vector(point.x)
    reach = jnp.where(bounds.on_boundary(problem.box, point.x), 0, 4 * problem.eps * point.x)

    def visit(carry: tuple[Array, Point]) -> tuple[Array, Point]:
        count = carry[0] + 1
        return count, problem.evaluate(
            point.x + reach * jnp.sin(count.astype(reach.dtype) * phases)
        )

    count, found = lax.while_loop(
        lambda carry: (carry[0] < tries) & ~problem.meets_gtol(carry[1]),
        visit,
        (jnp.int32(0), point),
    )
    met = wanted & problem.meets_gtol(found) & jnp.isfinite(found.value)
    status = first_case((met, Status.RUNNING), otherwise=verdict.status)
    onward = select(met, found, verdict.point)
    return Verdict(status, onward, verdict.detour, verdict.num_grads + count)


def _flat_parts(model: Model, newton: Newton, length: Array, vectors: Array) -> Array:
    """Keep of each row the directions in which a move of `length` is all but free."""
    negligible = _MARGIN**4 * (
        newton.decrement + dot(model.hessian.diagonal(), model.resolution**2)
    )
    shift = 4 * newton.shift + 16 * model.ridge
    shift += jnp.minimum(jnp.abs(negligible) / (length * model.scale) ** 2, 1e6)
    factor = model.hessian.factor(model.free, shift)

    def damp_stiff(vector: Array) -> Array:
        return lax.fori_loop(0, 3, lambda _, v: factor.solve(shift * v), vector)

    flat = lax.map(damp_stiff, vectors * model.scale) / model.scale
    flat /= jnp.maximum(jnp.max(jnp.abs(flat) / length, axis=1, keepdims=True) / 2, 1)
    # Any trace of a stiff variable would make f rise both ways.
    return jnp.where(jnp.abs(flat) > jnp.finfo(flat.dtype).eps * length, flat, 0)


def _probe(
    problem: Problem, state: State, model: Model, newton: Newton, wanted: Array, in_full: Array
) -> Verdict:
    """The Hessian is singular, indefinite or changing fast, so ask f itself."""
    point, memory, eps = state.point, state.memory, problem.eps
    length = lengths(state.span)
    indefinite = newton.shift > eps**0.5
    small = problem.meets_gtol(point)

    def reach(direction: Array) -> Array:
        return jnp.max(jnp.abs(direction) / length)

    # Negative curvature takes more iterations to stand out from the flat directions.
    iterations = jnp.where(in_full & (newton.shift > 0), 30, 0)
    softest = softest_direction(newton.factor, iterations, newton.softest) / model.scale
    ahead = jnp.where(in_full, newton.step / model.scale, memory.heading)
    # A solve that runs off to infinity does so along its drift.
    seeds = jnp.stack([point.x - memory.origin, generic_vector(point.x) * length])
    drift, generic = _flat_parts(model, newton, length, seeds)
    generic *= jnp.where(dot(drift / length, generic / length) < 0, -1, 1)
    directions = jnp.nan_to_num(jnp.stack([ahead, softest / reach(softest), drift, generic]))
    # A power of 4, so that the walk back along the drift passes through the start.
    finest = 4.0 ** round(math.log(eps, 4))
    nearest = jnp.where(jnp.all(state.span > 0), finest, finest**2).astype(length.dtype)

    def look(carry: tuple[Array, Array, Array, Point, Array]) -> tuple[Array, ...]:
        index, shapes, ends, _, num_grads = carry
        leads = index < 2
        ray = Ray(
            direction=directions[index // 2] * jnp.where(index % 2 == 0, 1, -1),
            first=jnp.where(leads, jnp.where(in_full, 1 / 64, 1), nearest),
            last=jnp.where(leads & in_full, 16 / jnp.clip(reach(ahead), eps**2, 1), 16),
            descend=~small | (indefinite & (index // 2 == 1)),
        )
        sighting = walk(problem, point, model, ray, wanted & (index != 1))
        shapes, ends = select(jnp.arange(8) == index, (sighting.shape, sighting.t), (shapes, ends))
        return index + 1, shapes, ends, sighting.lowest, num_grads + sighting.num_grads

    count = jnp.where(in_full, 8, jnp.where(wanted, 1, 0))
    _, shapes, ends, lowest, num_grads = lax.while_loop(
        lambda carry: (carry[0] < count) & ~jnp.any(carry[1] == Shape.FALLS),
        look,
        (jnp.int32(0), jnp.zeros(8, jnp.int32), jnp.zeros(8, length.dtype), point, jnp.int32(0)),
    )
    falls = jnp.any(shapes == Shape.FALLS) & (in_full | (ends[0] > _WORTHWHILE))

    level = in_full & ~falls & (at_floor(model) if problem.gtol is None else small)
    stationary = level & ~_still_falling(state, model)
    flat_rays = shapes[4:]
    one_sided = (flat_rays == Shape.RISES) & (
        flat_rays.reshape(2, 2)[:, ::-1].ravel() == Shape.FLAT
    )
    side = 4 + jnp.argmax(one_sided)
    rising = directions[side // 2] * jnp.where(side % 2 == 0, 1, -1)
    levels_off, bisections = fades_gradually(
        problem, point, model, rising, ends[side], in_full & ~falls & jnp.any(one_sided)
    )

    # f can rise along every ray from a point that is no minimum, as at the origin of
    # (y - x²)(y - 2x²). Starting again nearby finds out.
    wander = stationary & at_floor(model) & jnp.any((flat_rays == Shape.RISES) | indefinite)
    nearby = problem.evaluate(point.x + _DETOUR * (directions[2] + directions[3]))
    wander &= jnp.isfinite(nearby.value) & jnp.any(nearby.x != point.x)
    # Far enough out, rounding swamps all that f has fallen, and any gradient passes for noise.
    gain = memory.origin_value - point.value
    size = jnp.abs(point.x) * model.scale
    cancellation = ROUNDING * eps * dot(size, model.hessian.multiply_abs(size))
    swamped = (gain > 0) & (cancellation > 1e-3 * gain)
    swamped &= norm(point.x * model.scale) > 100 * norm(memory.origin * model.scale)
    relentless = (memory.reviewed_step > 0) & (memory.reviewed_value - point.value > gain / 10)
    relentless &= cancellation > gain
    walled = jnp.any(
        (shapes[:4] == Shape.WALL) & (ends[:4] <= jnp.array([4, 0, eps**0.5, eps**0.5]))
    )
    trapped = in_full & walled & (indefinite | ~stationary)
    still_steep = jnp.abs(along(point.grad, jnp.where(model.free, point.x, 0))) > 1e-3 * gain
    pole = (
        indefinite
        & still_steep
        & (gain > eps**0.5 * jnp.abs(point.value))
        & (trapped | (level & ~small))
    )
    # So far out on a power law, the way back is too long to find.
    faded = model.hessian.diagonal() * (drift * model.scale) ** 2 < 1e-6 * gain
    ran_off = jnp.any(faded & (jnp.abs(drift) > 1e3 * lengths(jnp.abs(memory.origin))))
    levels_off |= ran_off & (shapes[4] == Shape.FLAT) & ~jnp.any(one_sided)
    # A gradient that meets gtol is what the user asked for, however it came to be small.
    status = first_case(
        (swamped & (stationary | relentless) & ~small, Status.UNBOUNDED),
        (falls, Status.RUNNING),
        (pole, Status.UNBOUNDED),
        (trapped, Status.NONFINITE),
        (levels_off & (level | (state.review == Review.STUCK)) & ~small, Status.ASYMPTOTE),
        (stationary & (memory.creep >= _CREEP) & ~small, Status.ASYMPTOTE),
        (wander, Status.RUNNING),
        (stationary, Status.CONVERGED),
        (state.review == Review.STUCK, Status.STALLED),
        otherwise=Status.RUNNING,
    )
    detour = wander & (status == Status.RUNNING)
    onward = select(falls, lowest, select(detour, nearby, point))
    return Verdict(status, onward, detour, num_grads + bisections + 1)
