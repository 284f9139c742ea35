"""What the loop does differently for a sum of squares, whose Hessian is JᵀJ + Σ r_i ∇²r_i.

JᵀJ alone is cheaper and never indefinite. But where the residuals stay large its steps converge
slowly, and it cannot tell a minimum from a saddle. `Memory.exact` says which of the two the state
holds, or is to take next if x has moved. The manual's page on least squares states these rules.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import NO, dot, first_case
from optiq_optax._optiq.core import restarts, rounding
from optiq_optax._optiq.core.plan import Plan
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.rounding import LEVEL
from optiq_optax._optiq.core.settling import Settling
from optiq_optax._optiq.core.state import Stage, State
from optiq_optax._optiq.core.status import Status
from optiq_optax._optiq.core.termination import PATIENCE
from optiq_optax._optiq.tracing.objective import Objective
from optiq_optax._optiq.tracing.squares import Squares

# A step has left a curved valley if it gains less than this share of what it promised.
_POOR = 0.5
# It was then about as long as the valley allows, so the damping falls only this many times.
_RELIEF = 4.0
# JᵀJ has failed if a settled step misses what it promised by this share.
_MISS = 0.1
# The Hessian has failed if a settled step gains this many times what it promised.
_TIMID = 3.0
# A root is located once the Newton step moves no variable by this share of its size.
_LOCATED = 1e-3
# The noise in f is taken to reach this many of its standard deviations.
_DEVIATIONS = 4.0


def objective(problem: Problem, state: State) -> Objective:
    """The objective, told which curvature to give."""
    if not problem.slow_fall:
        return problem.objective
    return dataclasses.replace(problem.objective, exact=state.memory.exact)  # type: ignore[call-arg]


def review(problem: Problem, state: State, plan: Plan) -> tuple[Plan, Array]:
    """The plan with the rounding of a sum of squares, and whether it must wait for the Hessian.

    An error δ in r changes f by r·δ + |δ|² / 2. It changes the gradient by Jᵀδ, and so cannot make
    a step promise more than |δ|² / 2, however soft its direction. With m residuals, about n / m of
    that lies in the range of J.
    """
    assert isinstance(problem.objective, Squares)
    value, eps, noise = state.point.value, problem.eps, plan.rounding
    square, count = eps**2 * _terms(plan), problem.objective.num_residuals
    floor = rounding.ULPS * eps * value + square + rounding.underflow(value, eps)
    cross = lax.sqrt(value) * lax.sqrt(square / count)
    promise = floor - square * max(1 - _DEVIATIONS * problem.layout.size / count, 0)
    stationary = noise.stationary & ((plan.predicted <= promise) | (state.stage > Stage.TEST))
    level = jnp.minimum(noise.value, floor + _DEVIATIONS * cross)
    plan = plan._replace(rounding=noise._replace(value=level, stationary=stationary))
    return plan, _lacks_hessian(problem, state, plan)


def pull(
    problem: Problem, state: State, plan: Plan, last: Settling, tried: Point
) -> tuple[Array, Point]:
    """Whether the step settles by the chord method, and `tried` with the gradient to settle on.

    Off the floor of a curved valley, J has turned and the gradient points along the valley too.
    The moves then keep the step's own J, and aim at the residuals r + Js that it promised. The
    first of them is what is known as geodesic acceleration.
    """
    here, objective = state.point, problem.objective
    assert isinstance(objective, Squares) and last.chord is not None
    poor = here.value - tried.value < _POOR * plan.predicted - _DEVIATIONS * plan.rounding.value
    poor &= state.stage == Stage.STEP
    if problem.slow_fall:
        poor &= ~state.memory.exact
    chord = lax.select(last.num_points == 0, poor, last.chord)
    grad = lax.cond(
        chord, lambda: objective.bend(here.x, plan.proposal.step, tried.x), lambda: tried.grad
    )
    return chord, tried._replace(grad=grad)


def credit(problem: Problem, state: State, plan: Plan, settled: Settling) -> Settling:
    """Where JᵀJ is the truer curvature, it is believed on a step that leaves f level.

    Along a curved valley, neither the values nor the slopes can show so small a gain.
    """
    noise = plan.rounding.value
    level = (plan.predicted <= noise) & (settled.point.value <= state.point.value + noise)
    level &= _is_slight(problem, state, plan) & (plan.hidden.flat == 0) & ~state.memory.exact
    level &= (state.stage == Stage.STEP) & ~plan.rounding.stationary
    return settled._replace(decrease=lax.select(level, plan.predicted, settled.decrease))


def update(problem: Problem, old: State, plan: Plan, settled: Settling, state: State) -> State:
    """Amend the `state` that a trip from `old` has led to."""
    if problem.rule.flow and not problem.matrix_free:
        state = _follow_valley(old, plan, settled, state)
    if problem.slow_fall:
        state = _choose_curvature(problem, old, plan, settled, state)
    # Residuals that vanish at a definite place are a global minimum, which needs no survey.
    root = (old.stage == Stage.TEST) & (state.stage == Stage.RESTART) & _is_located(plan)
    root &= _vanish(problem, old, plan) & (old.restart.remaining == 0)
    root &= ~(old.point.value > old.best.value)
    return state._replace(
        stage=first_case((root, Stage.STEP), otherwise=state.stage),
        status=first_case((root, Status.CONVERGED), otherwise=state.status),
    )


def _follow_valley(old: State, plan: Plan, settled: Settling, state: State) -> State:
    """After a step that needed the chord method, no ray is tried, and any real gain is progress."""
    assert settled.chord is not None
    curved, memory = settled.chord & state.moved & (old.restart.remaining == 0), state.memory
    gains = old.point.value - state.point.value > _POOR * plan.predicted
    control = jnp.maximum(memory.control, plan.proposal.control / _RELIEF)
    memory = memory._replace(
        control=lax.select(curved, control, memory.control),
        noisy=jnp.where(curved & gains & ~plan.rounding.stationary, 0, memory.noisy),
    )
    stage = first_case((curved & (state.stage == Stage.RAY), Stage.STEP), otherwise=state.stage)
    return state._replace(stage=stage, memory=memory)


def _choose_curvature(
    problem: Problem, old: State, plan: Plan, settled: Settling, state: State
) -> State:
    """While f falls fast it is JᵀJ, as in the hybrid of Fletcher and Xu.

    But f also falls slowly along a curved valley, where JᵀJ does better. So a slow step keeps its
    curvature unless that has mispredicted it.
    """
    exact, ratio = old.memory.exact, settled.decrease / plan.predicted
    fall, slight = (
        lax.select(state.moved, settled.decrease, plan.predicted),
        _is_slight(problem, old, plan),
    )
    missed = ~(jnp.abs(ratio - 1) < _MISS) & (plan.predicted > LEVEL * plan.rounding.value)
    wanted = (fall < problem.slow_fall * old.point.value) & ~_is_rounding(old, plan)
    wanted &= lax.select(exact, ~(ratio > _TIMID), missed & ~slight)
    # A restart may come back to the answer, whose Hessian is reported.
    wanted |= exact & (~state.moved | (old.restart.remaining > 0))
    stepped = (old.stage == Stage.STEP) & (state.num_steps > old.num_steps)
    lacks = _lacks_hessian(problem, old, plan) & (old.status == Status.RUNNING)
    # Only a better basis can show a narrow valley, so that comes first.
    lacks &= plan.model.curvature.resolves(plan.soft) | jnp.any(old.soft)
    # If damping was all that stalled the steps along one, they go on without it.
    resumes = lacks & slight & ~plan.rounding.stationary & (old.memory.noisy < PATIENCE)
    lacks &= ~resumes
    wanted = lax.select(stepped, wanted, exact) | lacks
    # JᵀJ still sees a slope along a narrow valley, so restarts that end level there prove nothing.
    creeps = lacks & slight & (plan.hidden.flat == 0)
    descents = jnp.where(creeps, restarts.CREEP, state.memory.descents)
    memory = state.memory._replace(
        exact=wanted,
        descents=descents,
        control=lax.select(resumes, plan.proposal.control, state.memory.control),
        noisy=state.memory.noisy + resumes.astype(jnp.int32),
    )
    stage = first_case((resumes, Stage.STEP), otherwise=state.stage)
    return state._replace(moved=state.moved | (wanted != exact), stage=stage, memory=memory)


def _terms(plan: Plan) -> Array:
    """The sum of the squared terms J_ij x_j that make up the residuals."""
    return dot(jnp.abs(plan.model.diagonal) * plan.model.x, plan.model.x)


def _is_rounding(state: State, plan: Plan) -> Array:
    """Whether f is no more than the rounding of x would leave."""
    return state.point.value <= LEVEL * plan.rounding.value


def _is_slight(problem: Problem, state: State, plan: Plan) -> Array:
    """Whether the residuals are so small, and a valley so narrow, that JᵀJ is the truer curvature.

    Rounding puts x off the floor of the valley, which swamps the Hessian's curvature along it.
    """
    return (plan.hidden.real > 0) & (state.point.value < problem.eps * _terms(plan))


def _is_located(plan: Plan) -> Array:
    short = rounding.reach(plan.proposal.step, plan.rounding.size) < _LOCATED
    return short & jnp.all((plan.model.diagonal > 0) | ~plan.model.free) & (plan.hidden.flat == 0)


def _vanish(problem: Problem, state: State, plan: Plan) -> Array:
    """Whether the residuals are rounding, or the Newton step would remove most of them."""
    vanish = (2 * plan.predicted > state.point.value) | _is_rounding(state, plan)
    if problem.slow_fall:
        vanish |= _is_slight(problem, state, plan) & _is_located(plan) & ~state.memory.exact
    return vanish


def _lacks_hessian(problem: Problem, state: State, plan: Plan) -> Array:
    """Whether a verdict is due on JᵀJ, though the residuals do not vanish."""
    if not problem.slow_fall:
        return NO
    return (state.stage == Stage.TEST) & ~state.memory.exact & ~_vanish(problem, state, plan)
