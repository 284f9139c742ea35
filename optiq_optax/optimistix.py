"""OptiQ as an optimistix minimiser. Needs the `optimistix` extra."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import integer
from optiq_optax._optiq.core import loop
from optiq_optax._optiq.core.problem import Problem
from optiq_optax._optiq.core.state import State
from optiq_optax._optiq.core.status import Status
from optiq_optax._optiq.curvature.sparsity import read
from optiq_optax._optiq.extras import require
from optiq_optax._optiq.frontends import driver, implicit
from optiq_optax._optiq.frontends.minimize import MAX_HESSIAN_BYTES, Method, OptiQ, problem_for

optimistix: Any = require("optimistix", "optimistix")
eqx: Any = require("equinox", "optimistix")

__all__ = ["OptiQMinimiser"]

# How many steps may be rejected within one of optimistix's steps.
_TRIALS = 1000
_FAILURES = {
    Status.MAX_STEPS: optimistix.RESULTS.nonlinear_max_steps_reached,
    Status.NONFINITE: optimistix.RESULTS.nonfinite,
    Status.UNBOUNDED: optimistix.RESULTS.nonlinear_divergence,
    Status.ASYMPTOTE: optimistix.RESULTS.nonlinear_divergence,
    Status.STALLED: optimistix.RESULTS.stagnation,
    Status.ILL_CONDITIONED: optimistix.RESULTS.singular,
    Status.BAD_SPARSITY: optimistix.RESULTS.breakdown,
}


def _analysed(sparsity: Any) -> Any:
    """optimistix traces a solver's arrays and hashes the rest. Only a `Sparsity` survives that."""
    return sparsity if sparsity is None or isinstance(sparsity, str) else read(sparsity)


def _minimiser(problem: Problem, state: State) -> Array:
    """The best point, with the derivative that the implicit function theorem gives it."""
    final = loop.with_final_hessian(*lax.stop_gradient((problem, state)))
    return implicit.differentiable(problem, final)[0].x


@eqx.filter_custom_vjp
def _iterate(problem: Problem, state: State) -> Array:
    """The same for any iterate, since a wrapper such as `BestSoFarMinimiser` may return one."""
    return state.best.x


@_iterate.def_fwd
def _iterate_fwd(varies: Any, problem: Problem, state: State) -> tuple[Array, None]:
    return state.best.x, None


@_iterate.def_bwd
def _iterate_bwd(_: None, cotangent: Any, varies: Any, problem: Problem, state: State) -> Any:
    data, rest = eqx.partition(problem, varies)
    running = state.status == Status.RUNNING.value
    state = state._replace(status=jnp.where(running, Status.CONVERGED.value, state.status))

    def pull_back() -> Any:
        return jax.vjp(lambda data: _minimiser(eqx.combine(data, rest), state), data)[1](cotangent)

    def nothing() -> Any:
        return (jax.tree.map(jnp.zeros_like, data),)

    # An iterate that is not returned must cost no Hessian, and its derivative may be NaN.
    return (nothing() if cotangent is None else lax.cond(cotangent.any(), pull_back, nothing))[0]


class _State(NamedTuple):
    """`count` is the number of optimistix's steps."""

    solve: State
    count: Array  # type: ignore[assignment]


def _raised(value: Array, aux: Any, wanted: Array) -> Any:
    """`aux`, with any copy of `value` in it slightly raised if that is `wanted`."""

    def lift(leaf: Any) -> Any:
        if not eqx.is_inexact_array(leaf) or leaf.shape:
            return leaf
        limits = jnp.finfo(leaf.dtype)
        rise = lax.stop_gradient(limits.eps**0.5 * jnp.abs(leaf) + limits.tiny / limits.eps)
        return jnp.where(wanted & (leaf == value), leaf + rise, leaf)

    return jax.tree.map(lift, aux)


class OptiQMinimiser(optimistix.AbstractMinimiser):
    """OptiQ for `optimistix.minimise`. Each of its steps is one accepted step of `minimize`.

    It stops at a checked minimum once no entry of the Newton step exceeds `atol + rtol * |y|`, or
    where `minimize` would stop if that comes first. `solution.stats["status"]` holds the `Status`.
    Every adjoint gives the implicit derivative. The default one solves with a dense matrix of its
    own, so with `sparsity` pass `adjoint=optimistix.RecursiveCheckpointAdjoint()`, which uses the
    solver's sparse factor.

    Attributes:
        rtol, atol: The tolerances on the Newton step.
        method: As in `minimize`, like `hessian`, `sparsity` and `max_hessian_bytes`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optimistix
        >>> from optiq_optax.optimistix import OptiQMinimiser
        >>> fn = lambda y, args: jnp.sum(jnp.cosh(y - 2))
        >>> solution = optimistix.minimise(fn, OptiQMinimiser(1e-5, 1e-5), jnp.zeros(3))
        >>> print(solution.value.round(3))
        [2. 2. 2.]
    """

    rtol: float
    atol: float
    method: Method = "auto"
    sparsity: Any = eqx.field(default=None, converter=_analysed)
    max_hessian_bytes: float = MAX_HESSIAN_BYTES
    hessian: Literal["auto", "dense", "matrix_free"] = "auto"

    @property
    def norm(self) -> Callable[[Any], Array]:
        return optimistix.max_norm

    def _problem(self, fn: Callable[..., Any], y: Any, args: Any, steps_taken: Any = 0) -> Problem:
        solver = OptiQ(
            method=self.method,
            max_steps=steps_taken + _TRIALS,
            hessian=self.hessian,
            sparsity=self.sparsity,
            max_hessian_bytes=self.max_hessian_bytes,
        )
        problem = problem_for(solver, lambda y: fn(y, args)[0], y, ())
        return dataclasses.replace(problem, step_tolerance=(self.rtol, self.atol))

    def init(
        self, fn: Any, y: Any, args: Any, options: Any, f_struct: Any, aux_struct: Any, tags: Any
    ) -> _State:
        problem, y = lax.stop_gradient((self._problem(fn, y, args), y))
        return jax.tree.map(
            jnp.asarray, _State(State.at(problem, problem.layout.ravel(y)), integer(0))
        )

    def step(
        self, fn: Any, y: Any, args: Any, options: Any, state: _State, tags: Any
    ) -> tuple[Any, _State, Any]:
        problem = self._problem(fn, y, args, state.solve.num_steps)
        solve = driver.step(problem, state.solve)
        # `BestSoFarMinimiser` returns y0, which has no derivative, unless it sees a lower value. It
        # reads them from aux. So y0 seems a little higher than it is, and a second step follows.
        value, aux = fn(y, args)
        aux = _raised(value, aux, wanted=state.count == 0)
        return problem.layout.unravel(_iterate(problem, solve)), _State(solve, state.count + 1), aux

    def terminate(
        self, fn: Any, y: Any, args: Any, options: Any, state: _State, tags: Any
    ) -> tuple[Array, Any]:
        status, result = state.solve.status, optimistix.RESULTS.successful
        for code, failure in _FAILURES.items():
            result = optimistix.RESULTS.where(status == code, failure, result)
        return (status != Status.RUNNING) & (
            (status != Status.CONVERGED) | (state.count > 1)
        ), result

    def postprocess(
        self,
        fn: Any,
        y: Any,
        aux: Any,
        args: Any,
        options: Any,
        state: _State,
        tags: Any,
        result: Any,
    ) -> tuple[Any, Any, dict[str, Array]]:
        problem = self._problem(fn, y, args)
        y = problem.layout.unravel(_minimiser(problem, state.solve))
        stats = {
            name: getattr(state.solve, name) for name in ("status", "num_hessians", "num_grads")
        }
        return y, fn(y, args)[1], stats
