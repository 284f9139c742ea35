"""Every solver behind one call: exact jitted derivatives, and the stopping test max|g| <= gtol.

`build` gives, for each name, a function from a start to an `Outcome`.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg
import scipy.optimize
from jax import lax

import optiq_optax as oq

Function = Callable[[jax.Array], jax.Array]
MAX_HESSIANS = 1000
MAX_GRADIENT_STEPS = 10_000


class Outcome(NamedTuple):
    x: Any
    num_steps: Any
    num_hessians: Any = 0
    status: Any = None


Solver = Callable[[Any], Outcome]


def optiq(fun: Function, gtol: float, **options: Any) -> Solver:
    @jax.jit
    def solve(x0: jax.Array) -> Outcome:
        result = oq.minimize(fun, x0, gtol=gtol, **options)
        return Outcome(result.x, result.num_steps, result.num_hessians, result.status)

    return solve


def least_squares(residuals: Callable[[jax.Array], Any], gtol: float) -> Solver:
    @jax.jit
    def solve(x0: jax.Array) -> Outcome:
        result = oq.least_squares(residuals, x0, gtol=gtol)
        return Outcome(result.x, result.num_steps, result.num_hessians, result.status)

    return solve


def optax_lbfgs(fun: Function, gtol: float, max_steps: int = MAX_GRADIENT_STEPS) -> Solver:
    optimiser, evaluate = optax.lbfgs(), optax.value_and_grad_from_state(fun)

    def step(carry: tuple) -> tuple:
        x, state = carry
        value, grad = evaluate(x, state=state)
        updates, state = optimiser.update(grad, state, x, value=value, grad=grad, value_fn=fun)
        return x + updates, state

    def going(carry: tuple) -> jax.Array:
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < max_steps) & (jnp.max(jnp.abs(grad)) > gtol))

    @jax.jit
    def solve(x0: jax.Array) -> Outcome:
        x, state = lax.while_loop(going, step, (x0, optimiser.init(x0)))
        return Outcome(x, optax.tree.get(state, "count"))

    return solve


def optimistix_bfgs(fun: Function, gtol: float, max_steps: int = MAX_GRADIENT_STEPS) -> Solver:
    import optimistix

    class BFGS(optimistix.BFGS):
        def terminate(self, fn: Any, y: Any, args: Any, options: Any, state: Any, tags: Any) -> Any:
            done = ~state.first_step & ~(jnp.max(jnp.abs(state.f_info.grad)) > gtol)
            return done, optimistix.RESULTS.successful

    @jax.jit
    def solve(x0: jax.Array) -> Outcome:
        solution = optimistix.minimise(
            lambda x, _: fun(x), BFGS(0.0, 0.0), x0, max_steps=max_steps, throw=False
        )
        return Outcome(solution.value, solution.stats["num_steps"])

    return solve


def scipy_peer(
    method: str, fun: Function, gtol: float, bounds: Any = None, seconds: float = np.inf
) -> Solver:
    """SciPy's own tests are off: a callback stops it on the shared test, or after `seconds`."""
    value_and_grad, hessian = jax.jit(jax.value_and_grad(fun)), jax.jit(jax.hessian(fun))
    product = jax.jit(lambda x, v: jax.jvp(jax.grad(fun), (x,), (v,))[1])
    settings: dict[str, Any] = {
        "trust-exact": {"hess": lambda x: np.asarray(hessian(x))},
        "trust-krylov": {"hessp": lambda x, v: np.asarray(product(x, v))},
        "L-BFGS-B": {"bounds": bounds and scipy.optimize.Bounds(*bounds)},
    }.get(method, {})
    options = {"gtol": 0, "maxiter": MAX_HESSIANS if "hess" in settings else MAX_GRADIENT_STEPS}
    options |= {"L-BFGS-B": {"ftol": 0, "maxfun": 10**7}, "SR1": {"xtol": 1e-16}}.get(method, {})
    if seconds < np.inf:
        options["maxiter"] = 10**7

    def solve(x0: np.ndarray) -> Outcome:
        deadline, seen, reached = time.perf_counter() + seconds, [], [np.asarray(x0)]

        def evaluate(x: np.ndarray) -> tuple[float, np.ndarray]:
            value, grad = value_and_grad(x)
            seen[:] = x.copy(), np.array(grad)
            return float(value) if np.isfinite(value) else np.inf, seen[1]

        def stop(intermediate_result: Any) -> None:
            reached[0] = x = intermediate_result.x
            small = np.array_equal(x, seen[0]) and gradient_norm(x, seen[1], bounds) <= gtol
            if small or time.perf_counter() > deadline:
                raise StopIteration

        how = {"method": method, **settings}
        if method == "SR1":
            how = {"method": "trust-constr", "hess": scipy.optimize.SR1()}
        try:
            result = scipy.optimize.minimize(
                evaluate, np.asarray(x0), jac=True, callback=stop, options=options, **how
            )
        except ValueError, UnboundLocalError, np.linalg.LinAlgError:  # It met a NaN.
            return Outcome(reached[0], options["maxiter"], MAX_HESSIANS)
        return Outcome(result.x, result.nit, result.get("nhev", 0))

    return solve


def damped_newton(fun: Function, gtol: float) -> Solver:
    """Newton's method with backtracking, and the Hessian shifted until it is positive definite."""
    value_and_grad, hessian = jax.jit(jax.value_and_grad(fun)), jax.jit(jax.hessian(fun))

    def solve(x: np.ndarray) -> Outcome:
        x = np.asarray(x)
        value, grad = map(np.asarray, value_and_grad(x))
        for count in range(MAX_HESSIANS):
            if not np.abs(grad).max() > gtol:
                break
            matrix = np.asarray(hessian(x))
            for shift in [0, *np.abs(matrix).max() * 10.0 ** np.arange(-10, 4)]:
                factor, failed = scipy.linalg.lapack.dpotrf(matrix + shift * np.eye(x.size))
                if not failed:
                    break
            step = -scipy.linalg.lapack.dpotrs(factor, grad)[0]
            for length in 0.5 ** np.arange(50):
                trial = [np.asarray(part) for part in value_and_grad(x + length * step)]
                if trial[0] <= value + 1e-4 * length * grad @ step + 1e-15 * abs(value):
                    break
            else:
                return Outcome(x, count + 1, count + 1)
            x, (value, grad) = x + length * step, trial
        return Outcome(x, count, count)

    return solve


def gradient_norm(x: np.ndarray, grad: np.ndarray, bounds: Any = None) -> float:
    """The largest entry of the projected gradient, as L-BFGS-B defines it."""
    x, grad = np.asarray(x), np.asarray(grad)
    return float(
        np.abs(grad if bounds is None else np.clip(grad, x - bounds[1], x - bounds[0])).max()
    )


_PEERS: dict[str, Callable[..., Solver]] = {
    "OptiQ": optiq,
    **{m: functools.partial(optiq, method=m) for m in ("sequential", "block", "published")},
    "optimistix.BFGS": optimistix_bfgs,
    "optax.lbfgs": optax_lbfgs,
    **{
        method: functools.partial(scipy_peer, method)
        for method in ("trust-exact", "trust-krylov", "BFGS", "L-BFGS-B", "SR1")
    },
    "damped Newton": damped_newton,
}


def build(names: list[str], fun: Function, gtol: float, **options: Any) -> dict[str, Solver]:
    return {name: _PEERS[name](fun, gtol, **options) for name in names}
