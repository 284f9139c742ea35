"""The loop that evaluates f: to settle a step, probe a minimum, measure noise or follow a ray."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import YES, integer
from optiq_optax._optiq.core import bounds, hybrid, rays, restarts, settling, termination
from optiq_optax._optiq.core.plan import Plan
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.rays import Ray
from optiq_optax._optiq.core.settling import Settling
from optiq_optax._optiq.core.state import Stage, State
from optiq_optax._optiq.core.termination import Probe
from optiq_optax._optiq.tracing import cpu


class Search(NamedTuple):
    """f is evaluated at `target` for as long as the search should `go_on`.

    Attributes:
        probing: Whether the `TEST` stage has passed from its Newton step to its probe.
        noise: The most that the `RESTART` stage has measured.
        beside: f at that stage's last point but one. The last is in `settling`.
    """

    target: Array
    go_on: Array
    num_grads: Array
    probing: Array
    settling: Settling
    probe: Probe
    noise: Array
    beside: Array
    ray: Ray | None


def start(problem: Problem, state: State, plan: Plan, wanted: Array) -> Search:
    x, stage = state.point.x, state.stage
    steps = termination.worth_trying(problem, state, plan)
    if not problem.rule.controlled:  # A short time step is worth it if it admits a variable.
        steps |= (stage == Stage.STEP) & jnp.any(plan.proposal.quiescent > state.memory.quiescent)
    probe = termination.start_probe(problem, state, plan)
    probing = (stage == Stage.TEST) & ~steps & probe.holds & (probe.scale > 0)

    def step() -> tuple[Array, Array]:
        target = bounds.project(plan.reach, x + plan.proposal.step)
        return lax.select(probing, x + probe.offset, target), steps | probing

    targets, ray = [lambda: (x, YES), step], None
    if problem.surveys:
        ray = rays.start(state, plan)
        targets[0] = lambda: (x + restarts.offset(state.restart), YES)
        targets += [
            lambda: (restarts.jitter(state, plan, integer(0)), YES),
            lambda: (rays.target(state, ray), YES),
        ]
    target, go_on = lax.switch(stage - (stage >= Stage.TEST).astype(stage.dtype), targets)
    settled, noise = settling.start(problem, state, plan), x.dtype.type(0)
    return Search(target, wanted & go_on, integer(0), probing, settled, probe, noise, noise, ray)


def run(problem: Problem, state: State, plan: Plan, search: Search) -> Search:
    def evaluate(carry: tuple[Search, Array]) -> tuple[Search, Array]:
        search, pairs = carry
        x = search.target  # Every evaluation is here, so none is outside the bounds.
        x = x if problem.box is None else bounds.project(problem.box, jnp.nan_to_num(x))
        point = Point(x, *problem.objective.value_and_grad(x))
        pulled = point
        if search.settling.chord is not None:
            chord, pulled = hybrid.pull(problem, state, plan, search.settling, point)
            search = search._replace(settling=search.settling._replace(chord=chord))
        pairs, *solved = cpu.kernel(solve, plan, pairs, search.settling, pulled)
        return cpu.kernel(_advance, problem, state, plan, search, point, *solved), pairs

    def solve(plan: Plan, pairs: Array, last: Settling, point: Point) -> tuple[Array, ...]:
        return settling.solve(plan.proposal.factor, pairs, last, settling.residual(plan, point))

    pairs = settling.blank_pairs(problem, state)
    return lax.while_loop(lambda carry: carry[0].go_on, evaluate, (search, pairs))[0]


def _advance(
    problem: Problem,
    state: State,
    plan: Plan,
    search: Search,
    point: Point,
    solved: Array,
    corrected: Array,
) -> Search:
    tried, here, testing = problem.point(*point), state.point.x, state.stage == Stage.TEST
    search = search._replace(num_grads=search.num_grads + 1)

    def settle() -> Search:
        settled, target, go_on = settling.advance(
            problem, state, plan, search.settling, tried, solved, corrected
        )
        probing = testing & ~go_on & search.probe.holds & ~termination.gains(state, plan, settled)
        probing &= search.probe.scale > 0
        target = lax.select(probing, here + search.probe.offset, target)
        return search._replace(
            target=target, go_on=go_on | probing, probing=probing, settling=settled
        )

    def probe() -> Search:
        probe, go_on = termination.advance_probe(plan, search.probe, tried, solved)
        target = here + probe.side * probe.scale * probe.offset
        return search._replace(target=target, go_on=go_on, probe=probe)

    def measure() -> Search:
        left = restarts.JITTERS - search.num_grads
        noise = jnp.where(left >= 0, restarts.noise_at(state, search.target, tried), 0)
        far = bounds.project(plan.reach, here + lax.select(left == 0, state.restart.offset, here))
        return search._replace(
            target=lax.select(left > 0, restarts.jitter(state, plan, search.num_grads), far),
            go_on=left > -2,
            noise=jnp.maximum(search.noise, noise),
            beside=search.settling.point.value,
            settling=search.settling._replace(point=tried),
        )

    def follow() -> Search:
        assert search.ray is not None
        ray = rays.advance(problem, state, plan, search.ray, tried)
        return search._replace(
            target=rays.target(state, ray), go_on=ray.phase != rays.Phase.DONE, ray=ray
        )

    if not problem.surveys:
        return lax.cond(search.probing, probe, settle)
    kind = jnp.where(state.stage > Stage.TEST, state.stage - 1, search.probing.astype(jnp.int32))
    return lax.switch(kind, [settle, probe, measure, follow])
