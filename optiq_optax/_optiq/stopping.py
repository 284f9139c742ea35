"""The stopping test: is this point a minimum, and if not, where next?

Every threshold is a rounding level of the model or a ratio, so scaling f, shifting it or
changing a variable's units does not change the verdict. Each loop has its own guard, because
`vmap` takes every branch.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq import bounds, degenerate
from optiq_optax._optiq import model as models
from optiq_optax._optiq.block import first_definite
from optiq_optax._optiq.dense import dot
from optiq_optax._optiq.model import Model, Point
from optiq_optax._optiq.problem import Problem
from optiq_optax._optiq.result import Status
from optiq_optax._optiq.state import Review, State, first_case, select
from optiq_optax._optiq.verdict import Newton, Verdict

# The model must hold this many Newton steps away for a minimum to be certain.
_MARGIN = 32.0
# A detour that has found nothing after this many steps is given up.
_DETOUR_STEPS = 50
# The most neighbouring points that are tried for a gtol below rounding.
_NEIGHBOURS = 4000


def review(problem: Problem, state: State, model: Model) -> Verdict:
    """Judge `state.point`."""
    due = state.review != Review.NOT_DUE
    # A routine review only looks for a short cut, unless f or its gradient has run out.
    in_full = due & (~state.still_falling(model.value_noise) | models.at_floor(model))
    newton = _newton(model, due)

    strict, suspect = _strict_minimum(problem, state, model, newton, in_full & newton.regular)
    newton, undecided = newton._replace(suspect=suspect), due & (strict.status == Status.STALLED)
    verdict = lax.cond(
        undecided,
        lambda: degenerate.judge(problem, state, model, newton, undecided, undecided & in_full),
        lambda: strict._replace(num_grads=jnp.int32(0)),
    )
    if problem.gtol is not None:
        verdict = _search_neighbours(problem, state.point, verdict, due & models.at_floor(model))

    too_long = state.num_steps >= state.memory.detour_step + _DETOUR_STEPS
    over = state.detour & ((verdict.status != Status.RUNNING) | verdict.detour | too_long)
    outcome = jnp.int32(Status.CONVERGED)
    if problem.gtol is None:
        outcome = degenerate.after_detour(state, verdict, strict.status == Status.CONVERGED)
    status = first_case((over, outcome), otherwise=verdict.status)
    return verdict._replace(status=status, num_grads=strict.num_grads + verdict.num_grads)


def _newton(model: Model, wanted: Array) -> Newton:
    shift, factor = first_definite(
        jnp.zeros_like(model.value_noise),
        lambda shift: model.hessian.factor(model.free, shift + model.ridge),
        wanted,
    )
    step = -factor.solve(model.grad)
    softest = models.softest_direction(factor, 2, models.generic_vector(step)[::-1])
    regular = (shift == 0) & ~models.is_singular(model, softest)
    return Newton(shift, factor, step, -dot(step, model.grad), regular, softest)


class _Check(NamedTuple):
    """How far the gradient at `there` is from the model's, and whether the model `holds` so far."""

    tried: Array
    holds: Array
    there: Point
    error: Array
    suspect: Array


def _strict_minimum(
    problem: Problem, state: State, model: Model, newton: Newton, wanted: Array
) -> tuple[Verdict, Array]:
    """The usual case, for three gradients at most.

    If the Hessian is positive definite, and still predicts the gradient many Newton steps away,
    a minimum lies within about one Newton step, as in Kantorovich's theorem.

    Returns:
        The verdict, in which `STALLED` stands for undecided, and the direction to suspect then.
    """
    point, eps = state.point, problem.eps

    def energy(vector: Array) -> Array:
        return dot(vector, model.hessian.multiply(vector))

    # The probe moves every variable, and the softest combination, well clear of rounding.
    curvature = model.hessian.diagonal()
    everyone = jnp.where(model.free, models.generic_vector(point.x) * lax.rsqrt(curvature), 0)
    rounding = dot(curvature, (model.resolution + eps * state.span * model.scale) ** 2) / eps**0.25
    size = _MARGIN * jnp.sqrt(
        newton.decrement + rounding + float(jnp.finfo(point.x.dtype).tiny) / eps
    )
    everyone, softest = (v * lax.rsqrt(energy(v)) for v in (everyone, newton.suspect))
    aligned = dot(everyone, model.hessian.multiply(softest)) > 0
    probe = jnp.where(model.free, size * (everyone + jnp.where(aligned, softest, -softest)), 0)

    def visit(last: _Check) -> _Check:
        on_step = last.tried == 2
        move = jnp.where(on_step, newton.step, jnp.where(last.tried == 0, probe, -probe))
        there = problem.evaluate(point.x + move / model.scale)
        change = model.hessian.multiply((there.x - point.x) * model.scale)
        miss = jnp.where(model.free, there.grad / model.scale - model.grad - change, 0)
        solved = newton.factor.solve(miss)
        error = jnp.where(jnp.isfinite(there.value), dot(miss, solved), jnp.inf)
        fails = ~on_step & ~(error <= size**2 / 32)
        suspect = jnp.where(fails & jnp.isfinite(error), solved, last.suspect)
        return _Check(last.tried + 1, last.holds & ~fails, there, error, suspect)

    near_enough = problem.meets_gtol(point) | model.hides(newton.step)
    near_enough |= problem.meets_step_tolerance(point.x, newton.step / model.scale)
    visits = jnp.where(wanted, jnp.where(near_enough, 2, 3), 0)
    first = _Check(jnp.int32(0), wanted, point, point.value, newton.suspect)
    count, holds, there, error, suspect = lax.while_loop(lambda c: c.tried < visits, visit, first)

    # Newton's method leaves at most 1/e² of the decrement, even at the flattest of minima.
    decrease = models.decrease_between(point, there, newton.decrement / 2, model, eps)
    improves = (count == 3) & (error < newton.decrement / 6) & (decrease > 0)
    # If the model holds at a distance but not for the Newton step, that step is rounding noise.
    # A kink looks the same, but leaves a decrease that f could show.
    is_noise = (newton.decrement <= model.worst_value_noise) | (there.value == point.value)
    done = near_enough | (is_noise & ~state.still_falling(model.value_noise))
    done = done if problem.gtol is None else problem.meets_gtol(point)
    status = first_case(
        (improves, Status.RUNNING), (holds & done, Status.CONVERGED), otherwise=Status.STALLED
    )
    onward = select(improves, there, point)
    return Verdict(status, onward, jnp.array(False), model.value_noise, count), suspect


def _search_neighbours(problem: Problem, point: Point, verdict: Verdict, wanted: Array) -> Verdict:
    """Meet a gtol just below the gradient's rounding, at a point that rounds more kindly.

    The points within a few units in the last place are all equally good minimisers.
    """
    wanted &= (verdict.status == Status.STALLED) & (problem.grad_norm(point) < 1e4 * problem.gtol)
    ulp = jnp.where(bounds.on_boundary(problem.box, point.x), 0, problem.eps / 2 * point.x)

    def visit(carry: tuple[Array, Point]) -> tuple[Array, Point]:
        count, best = carry[0] + 1, carry[1]
        move = (1 + count % 4).astype(ulp.dtype) * models.jitter(ulp, count)
        there = problem.evaluate(best.x + move)
        return count, select(problem.grad_norm(there) < problem.grad_norm(best), there, best)

    def searching(carry: tuple[Array, Point]) -> Array:
        return wanted & (carry[0] < _NEIGHBOURS) & ~problem.meets_gtol(carry[1])

    count, found = lax.while_loop(searching, visit, (jnp.int32(0), point))
    met = wanted & problem.meets_gtol(found) & jnp.isfinite(found.value)
    status = first_case((met, Status.RUNNING), otherwise=verdict.status)
    onward = select(met, found, verdict.point)
    return verdict._replace(status=status, point=onward, num_grads=verdict.num_grads + count)
