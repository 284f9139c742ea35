"""The stopping test where the Hessian is singular, indefinite or changing fast: ask f itself."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq import model as models
from optiq_optax._optiq.dense import dot, norm
from optiq_optax._optiq.model import Model, Point, lengths
from optiq_optax._optiq.problem import Problem
from optiq_optax._optiq.rays import Ray, Shape, fades_gradually, walk
from optiq_optax._optiq.result import Status
from optiq_optax._optiq.state import Review, State, first_case, select
from optiq_optax._optiq.verdict import Newton, Verdict

# The lines that are walked, each forwards and then backwards: the Newton step or the last step,
# the suspect direction, and the flat parts of the drift from the start and of a generic direction.
_AHEAD, _SUSPECT, _DRIFT, _GENERIC = range(4)
_RAYS = 8
# A ray is flat if f has not risen this many times the variables' size away.
_FAR = 16.0
# A direction is flat if crossing it costs less than this many times what is left to gain.
_FLAT_COST = 1e6
# How far a detour starts from a flat point, as a share of the variables' size.
_DETOUR = 1 / 32
# A flat point after this many reviews of outward creep lies in a valley that has no bottom.
_CREEP = 3
# How many points within a few units in the last place show the rounding of f.
_JITTERS = 8


class Survey(NamedTuple):
    """What was seen along the lines. Ray 2k goes forwards along line k, and ray 2k + 1 back."""

    walked: Array
    shapes: Array
    ends: Array
    lowest: Point
    num_grads: Array


def judge(
    problem: Problem, state: State, model: Model, newton: Newton, wanted: Array, in_full: Array
) -> Verdict:
    """Leave along a ray on which f falls, or say what kind of point this is."""
    point, meets_gtol = state.point, problem.meets_gtol(state.point)
    indefinite = newton.shift > problem.eps**0.5
    lines = _lines(state, model, newton, in_full)
    # f can rise along every ray from a point that is no minimum, as at the origin of
    # (y - x²)(y - 2x²). Starting again nearby finds out.
    aside = _DETOUR * (lines[_DRIFT] + lines[_GENERIC])
    noise, nearby, glances = _look_around(problem, state, model, aside, in_full)
    # Towards a minimum of zero at zero, rounding alone would never end the solve.
    spanned = dot(jnp.abs(model.hessian.diagonal()), (state.span * model.scale) ** 2)
    negligible = jnp.where(in_full, problem.eps**2 * jnp.fmin(jnp.abs(state.gain), spanned), 0)
    model = model._replace(value_noise=jnp.minimum(noise + negligible, model.value_noise))
    noise = jnp.maximum(model.value_noise, negligible)

    # On a ridge, symmetry can keep every step from leaving along the negative curvature.
    sideways = lines[_SUSPECT] * model.scale
    on_ridge = indefinite & (
        jnp.abs(dot(model.grad, sideways)) < 1e-3 * norm(model.grad) * norm(sideways)
    )
    count = first_case(
        # Once gtol is met with a regular Hessian, only an inflection ahead is left to rule out.
        (in_full & ~(meets_gtol & newton.regular), _RAYS),
        (wanted & on_ridge, 2 * _SUSPECT + 2),
        (wanted, 1),
        otherwise=0,
    )
    survey = _survey(problem, state, model, lines, count, in_full, indefinite)
    falls = _found_fall(survey, in_full)

    at_floor = models.at_floor(model)
    level = in_full & ~falls & (at_floor if problem.gtol is None else meets_gtol)
    stationary, stuck = level & ~state.still_falling(noise), state.review == Review.STUCK
    # A gradient that meets gtol is what the user asked for, however it came to be small.
    suspicious = in_full & ~falls & ~meets_gtol
    levels_off, bisections = _levels_off(problem, state, model, lines, survey, suspicious)
    no_bottom = (levels_off & (level | stuck)) | (stationary & (state.memory.creep >= _CREEP))

    near = jnp.array([4, 0, problem.eps**0.5, problem.eps**0.5], survey.ends.dtype)
    walled = jnp.any((survey.shapes[:4] == Shape.WALL) & (survey.ends[:4] <= near))
    trapped = in_full & walled & (indefinite | ~stationary)
    at_pole = indefinite & (trapped | (level & suspicious))
    overflowed = trapped & jnp.any(_gone_further_than(problem.eps**-0.5, state, point.x))

    wander = indefinite | jnp.any(survey.shapes[2 * _DRIFT :] == Shape.RISES)
    wander |= jnp.abs(nearby.value - point.value) > noise
    wander &= stationary & at_floor
    wander &= jnp.isfinite(nearby.value) & jnp.any(nearby.x != point.x)

    status = first_case(
        (_swamped(problem, state, model, stationary) & ~meets_gtol, Status.UNBOUNDED),
        (falls, Status.RUNNING),
        ((at_pole | overflowed) & _still_steep(problem, state, model), Status.UNBOUNDED),
        (trapped, Status.NONFINITE),
        (no_bottom & suspicious, Status.ASYMPTOTE),
        # A detour vouches for the best point, which `published` may have left far behind.
        (wander & ~state.detour & (point.value > state.best.value + noise), Status.STALLED),
        (wander, Status.RUNNING),
        (stationary, Status.CONVERGED),
        (stuck, Status.STALLED),
        otherwise=Status.RUNNING,
    )
    detour = wander & (status == Status.RUNNING)
    onward = select(falls, survey.lowest, select(detour, nearby, point))
    return Verdict(status, onward, detour, noise, survey.num_grads + bisections + glances)


def after_detour(state: State, verdict: Verdict, at_minimum: Array) -> Array:
    """The status of the point that a detour left, when it has found no lower ground.

    A detour that came back, ended level or found another minimum confirms it. One that stuck
    higher up shows a valley with a slope that the steps cannot follow.
    """
    best, point = state.best, state.point
    higher = point.value - best.value > state.memory.detour_noise + verdict.value_noise
    distance = _reach(point.x - best.x, state)
    sloping = higher & (distance > _DETOUR / 32) & ~at_minimum
    far_out = (distance > _DETOUR / 2) & jnp.any(_gone_further_than(100, state, best.x))
    return first_case(
        (sloping & far_out, Status.ASYMPTOTE), (sloping, Status.STALLED), otherwise=Status.CONVERGED
    )


def _look_around(
    problem: Problem, state: State, model: Model, aside: Array, wanted: Array
) -> tuple[Array, Point, Array]:
    """The rounding of f, the point `aside` from here, and the gradients used.

    Over a few units in the last place the gradients give the true change in f, and the rest is
    rounding. The model's estimate can be thousands of times as much, and hide a valley's slope.
    One loop serves both ends, so that f is compiled once.
    """
    point, eps = state.point, problem.eps

    def visit(carry: tuple[Array, Array, Point]) -> tuple[Array, Array, Point]:
        count, worst, last = carry
        by_slope = models.along(point.grad + last.grad, last.x - point.x) / 2
        worst = jnp.fmax(worst, jnp.abs(last.value - point.value - by_slope))
        move = eps * (2 + count).astype(aside.dtype) * models.jitter(point.x, count + 1)
        move = jnp.where(count < _JITTERS, jnp.where(model.free, move, 0), aside)
        return count + 1, worst, problem.evaluate(point.x + move)

    first = jnp.int32(0), jnp.zeros_like(point.value), point
    count, worst, nearby = lax.while_loop(lambda c: wanted & (c[0] <= _JITTERS), visit, first)
    # The nearest floats to a minimiser are this much higher.
    unresolved = dot(jnp.abs(model.hessian.diagonal()), (2 * eps * model.size) ** 2)
    noise = 2 * worst + models.ROUNDING * eps * jnp.abs(point.value) + unresolved
    return noise, nearby, count


def _reach(direction: Array, state: State) -> Array:
    """The largest move of any variable, as a share of its size."""
    return jnp.max(jnp.abs(direction) / lengths(state.span))


def _lines(state: State, model: Model, newton: Newton, in_full: Array) -> Array:
    length = lengths(state.span)
    ahead = jnp.where(in_full, newton.step / model.scale, state.memory.heading)
    # Negative curvature takes more iterations to stand out from the flat directions.
    iterations = jnp.where(newton.shift > 0, 30, 0)
    suspect = models.softest_direction(newton.factor, iterations, newton.suspect) / model.scale

    # (H + shift)⁻¹ shift keeps the directions whose curvature is below the shift.
    left = jnp.abs(newton.decrement + dot(model.hessian.diagonal(), model.resolution**2))
    left += float(jnp.finfo(left.dtype).tiny) * _FLAT_COST  # The gradient may have underflowed.
    shift = 4 * newton.shift + 16 * model.ridge
    shift += _FLAT_COST * jnp.minimum(left / (length * model.scale) ** 2, 1)
    factor = model.hessian.factor(model.free, shift)

    def flat_part(vector: Array) -> Array:
        flat = lax.fori_loop(0, 3, lambda _, v: factor.solve(shift * v), vector * model.scale)
        flat /= model.scale * jnp.maximum(_reach(flat / model.scale, state) / 2, 1)
        # Any trace of a stiff variable would make f rise both ways.
        return jnp.where(jnp.abs(flat) > jnp.finfo(flat.dtype).eps * length, flat, 0)

    seeds = state.point.x - state.memory.origin, models.generic_vector(length) * length
    drift, generic = lax.map(flat_part, jnp.stack(seeds))
    generic = jnp.where(dot(drift / length, generic / length) < 0, -generic, generic)
    return jnp.nan_to_num(jnp.stack([ahead, suspect / _reach(suspect, state), drift, generic]))


def _direction(lines: Array, ray: Array) -> Array:
    return jnp.where(ray % 2 == 0, lines[ray // 2], -lines[ray // 2])


def _survey(
    problem: Problem,
    state: State,
    model: Model,
    lines: Array,
    count: Array,
    in_full: Array,
    indefinite: Array,
) -> Survey:
    """Walk the first `count` rays, or until f falls along one."""
    point, eps = state.point, problem.eps
    # A power of 4, so that the walk back along the drift passes through the start.
    finest = 4.0 ** round(math.log(eps, 4))
    nearest = jnp.where(jnp.all(state.span > 0), finest, finest**2).astype(point.x.dtype)

    def look(last: Survey) -> Survey:
        line = last.walked // 2
        is_newton = in_full & (line == _AHEAD)
        ray = Ray(
            direction=_direction(lines, last.walked),
            first=jnp.where(is_newton, 1 / 64, jnp.where(line == _AHEAD, 1, nearest)),
            last=_FAR / jnp.where(is_newton, jnp.clip(_reach(lines[_AHEAD], state), eps**2, 1), 1),
            descend=~problem.meets_gtol(point) | (indefinite & (line == _SUSPECT)),
        )
        uphill = last.walked == 2 * _AHEAD + 1
        seen = walk(problem, point, model, ray, (last.walked < count) & ~uphill)
        here = jnp.arange(_RAYS, dtype=jnp.int32) == last.walked
        shapes, ends = select(here, (seen.shape, seen.t), (last.shapes, last.ends))
        return Survey(last.walked + 1, shapes, ends, seen.lowest, last.num_grads + seen.num_grads)

    def looking(survey: Survey) -> Array:
        return (survey.walked < count) & ~_found_fall(survey, in_full)

    zero = jnp.int32(0)
    first = Survey(zero, jnp.zeros(_RAYS, jnp.int32), jnp.zeros(_RAYS, point.x.dtype), point, zero)
    return lax.while_loop(looking, look, first)


def _found_fall(survey: Survey, in_full: Array) -> Array:
    """A routine review jumps straight ahead only if that saves many steps."""
    falls = survey.shapes == Shape.FALLS
    return jnp.any(falls[1:]) | (falls[0] & (in_full | (survey.ends[0] > _FAR)))


def _levels_off(
    problem: Problem, state: State, model: Model, lines: Array, survey: Survey, wanted: Array
) -> tuple[Array, Array]:
    """Whether f is flat one way and fades into that from the other, and the gradients used."""
    shapes = survey.shapes.reshape(-1, 2)[_DRIFT:]
    # A rise at the very end of a ray may only just have shown, and only just not on the other.
    rises = (shapes == Shape.RISES) & (survey.ends.reshape(-1, 2)[_DRIFT:] < _FAR)
    one_sided = (rises & (shapes[:, ::-1] == Shape.FLAT)).ravel()
    ray = 2 * _DRIFT + jnp.argmax(one_sided)
    gradual, num_grads = fades_gradually(
        problem,
        state.point,
        model,
        _direction(lines, ray),
        survey.ends[ray],
        wanted & one_sided.any(),
    )
    # Far out on a power law, the way back is too long to find.
    faded = model.hessian.diagonal() * (lines[_DRIFT] * model.scale) ** 2 < 1e-6 * state.gain
    ran_off = jnp.any(faded & _gone_further_than(1e3, state, lines[_DRIFT]))
    return gradual | (ran_off & (shapes[0, 0] == Shape.FLAT) & ~one_sided.any()), num_grads


def _gone_further_than(factor: float, state: State, move: Array) -> Array:
    return jnp.abs(move) > factor * lengths(jnp.abs(state.memory.origin))


def _still_steep(problem: Problem, state: State, model: Model) -> Array:
    """Whether the slope, over the variables' own size, is still worth a share of the gain."""
    point = state.point
    pull = jnp.abs(models.along(point.grad, jnp.where(model.free, point.x, 0)))
    return (pull > 1e-3 * state.gain) & (state.gain > problem.eps**0.5 * jnp.abs(point.value))


def _swamped(problem: Problem, state: State, model: Model, stationary: Array) -> Array:
    """Whether x has run so far out that its rounding swamps the fall of f.

    Any gradient passes for noise there, and a linear fall goes on at one ridge-limited pace.
    """
    memory, size = state.memory, model.size
    rounding = models.ROUNDING * problem.eps * dot(size, model.hessian.multiply_abs(size))
    far_out = (state.gain > 0) & (norm(size) > 100 * norm(memory.origin * model.scale))
    recent_gain = memory.reviewed_value - state.point.value
    relentless = (memory.reviewed_step > 0) & (recent_gain > state.gain / 10)
    return far_out & (rounding > state.gain) & (stationary | relentless)
