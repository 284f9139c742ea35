"""Run the loop on a traced problem, inside or outside `jit`, and build the `Result`."""

import dataclasses
import functools
import time
from typing import Any, NamedTuple

import chex
import jax
import numpy as np
from jax import Array, lax

from optiq_optax._optiq.arrays import integer
from optiq_optax._optiq.constraints import answer
from optiq_optax._optiq.core import loop
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.state import State
from optiq_optax._optiq.frontends import implicit, implicit_multipliers, uncertainty
from optiq_optax._optiq.frontends.result import Result
from optiq_optax._optiq.tracing import cpu
from optiq_optax._optiq.tracing.cache import compiled, compiled_with_derivatives
from optiq_optax._optiq.tracing.squares import Squares

# Outside `jit` a solve returns to Python about this often, in seconds, to let Ctrl-C through.
_RETURN_PERIOD = 0.2
_UNLIMITED = integer(2**31 - 1)


def solve(problem: Problem, x0: chex.ArrayTree) -> Result:
    """Solve to the end."""
    whole = _is_traced(problem, x0) or any(map(_is_split, jax.tree.leaves(x0)))
    return (_solve_traced if whole else _solve_in_parts)(problem, x0)


def _is_split(leaf: Any) -> bool:
    """Whether it is sharded over devices, and so must not pass through the host."""
    return isinstance(leaf, jax.Array) and not leaf.is_fully_replicated


def _is_traced(*inputs: Any) -> bool:
    leaves = *jax.tree.leaves(inputs), jax.device_put(0)  # Under `jit` that is traced too.
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


@compiled_with_derivatives
def _solve_traced(problem: Problem, x0: chex.ArrayTree) -> Result:
    return _result(problem, _run(problem, x0))


@compiled
def _run(problem: Problem, x0: chex.ArrayTree) -> State:
    def whole(problem: Problem, x: Array) -> State:
        return loop.run(problem, State.at(problem, x), _UNLIMITED)

    x = problem.layout.ravel(x0)
    return cpu.arrange(whole, problem.objective.program, *lax.stop_gradient((problem, x)))


def _solve_in_parts(problem: Problem, x0: chex.ArrayTree) -> Result:
    """Most solves end at a regular minimum, so the surveys are compiled only if one is reached."""
    problem = jax.device_put(dataclasses.replace(problem, surveys=False))
    state, trips = State.at(problem, problem.layout.ravel(x0, np), np), 2
    while True:
        began = time.perf_counter()
        state, outputs, (unfinished, paused) = _part(problem, state, integer(trips))
        if not np.asarray(unfinished):
            break
        if np.asarray(paused):
            problem = dataclasses.replace(problem, surveys=True)
        pace = trips / (time.perf_counter() - began)
        trips = int(np.clip(pace * _RETURN_PERIOD, 1, 64 * trips))

    def unravel(flat: Array) -> chex.ArrayTree:
        if problem.layout.shapes == (flat.shape[-1:],):
            return problem.layout.treedef.unflatten([flat])
        return jax.device_put(problem.layout.unravel(np.asarray(flat)))

    best, outputs = (state.best, outputs) if outputs else _final_outputs(problem, state)
    sides = jax.device_put(uncertainty.at_bound(problem.box, state.best.x, np))
    return _pack(problem, state, best, outputs, sides, unravel)


@functools.partial(compiled, donate_argnums=1)
def _part(problem: Problem, state: State, trips: Array) -> tuple[State, Any, Any]:
    state = loop.run(problem, state, trips)
    flags = loop.unfinished(state), loop.needs_survey(state)
    if problem.layer or isinstance(problem.objective, Squares):  # Outputs cost as much as a step.
        return state, None, flags
    return state, _outputs(problem, state, state.best.x, state.curvature.entries), flags


@compiled
def _final_outputs(problem: Problem, state: State) -> tuple[Point, _Outputs]:
    if problem.layer:
        return _with_multipliers(problem, answer.read(problem, state))
    return state.best, _outputs(problem, state, state.best.x, state.curvature.entries)


@compiled
def start(problem: Problem, x0: chex.ArrayTree) -> State:
    """The state once f has been evaluated at `x0`."""
    problem, x = lax.stop_gradient((problem, problem.layout.ravel(x0)))
    return loop.trip(problem, State.at(problem, x))


def step(problem: Problem, state: State) -> State:
    """Go on until the answer so far has moved, or the solve ends."""
    return (_step_traced if _is_traced(problem, state) else _step)(problem, state)


@compiled
def _step_traced(problem: Problem, state: State) -> State:
    return cpu.arrange(loop.step, problem.objective.program, *lax.stop_gradient((problem, state)))


_step = compiled(loop.step)  # In several kernels, which compile side by side.


@compiled_with_derivatives
def conclude(problem: Problem, state: State) -> Result:
    """The `Result` for a state, finished or not."""
    return _result(problem, _with_final_hessian(problem, state))


@compiled
def _with_final_hessian(problem: Problem, state: State) -> State:
    return loop.with_final_hessian(*lax.stop_gradient((problem, state)))


def _result(problem: Problem, state: State) -> Result:
    if problem.layer:
        found = implicit_multipliers.differentiable(problem, state)
        best, outputs = _with_multipliers(problem, found)
    else:
        best, entries = implicit.differentiable(problem, state)
        outputs = _outputs(problem, state, best.x, entries)
    sides = uncertainty.at_bound(problem.box, best.x)
    return _pack(problem, state, best, outputs, sides, problem.layout.unravel)


class _Outputs(NamedTuple):
    hessian: Any
    aux: Any
    residuals: Any = None
    gram: Any = None
    multipliers: Any = None
    violation: Any = None


def _with_multipliers(problem: Problem, found: answer.Answer) -> tuple[Point, _Outputs]:
    objective, x = problem.layer.objective, found.point.x
    residuals, aux = (
        objective.outputs(x) if isinstance(objective, Squares) else (None, objective.aux(x))
    )
    multipliers = problem.layer.rows.unravel(found.multipliers)
    return found.point, _Outputs(None, aux, residuals, None, multipliers, found.violation)


def _outputs(problem: Problem, state: State, x: Array, entries: Array) -> _Outputs:
    objective, hessian = problem.objective, state.curvature._replace(entries=entries).matrix()
    if not isinstance(objective, Squares):
        return _Outputs(hessian, objective.aux(x))
    residuals, aux = objective.outputs(x)
    gram = None if hessian is None else uncertainty.gram(problem, state, x)
    return _Outputs(hessian, aux, residuals, gram)


def _pack(
    problem: Problem, state: State, best: Point, outputs: _Outputs, sides: Array, unravel: Any
) -> Result:
    history = state.history
    if history is not None and history.x is not None:
        history = history._replace(x=unravel(history.x), quiescent=unravel(history.quiescent))
    return Result(
        x=unravel(best.x),
        value=best.value,
        grad=unravel(best.grad),
        aux=outputs.aux,
        status=state.status,
        num_steps=state.num_steps,
        num_hessians=state.num_hessians,
        num_grads=state.num_grads,
        quiescent=unravel(state.memory.quiescent),
        hessian=outputs.hessian,
        history=history,
        at_bound=unravel(sides),
        residuals=outputs.residuals,
        multipliers=outputs.multipliers,
        violation=outputs.violation,
        information=uncertainty.Information.of(problem, state, outputs.gram),
    )
