"""SLSQP and Ipopt on a constrained JAX problem, with exact jitted derivatives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import casadi
import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

TOLERANCE = 1e-10
MAX_STEPS = 1000


class Problem(NamedTuple):
    """`equalities` and `inequalities` return vectors, which may be empty."""

    fun: Callable[[jax.Array], jax.Array]
    equalities: Callable[[jax.Array], jax.Array]
    inequalities: Callable[[jax.Array], jax.Array]
    x0: np.ndarray
    bounds: tuple[np.ndarray, np.ndarray] | None


# From a start to the answer, and whether the solver says that it has succeeded.
Solver = Callable[[np.ndarray], tuple[Any, Any]]


def slsqp(problem: Problem) -> Solver:
    def on_host(function: Callable[..., Any]) -> Callable[..., Any]:
        jitted = jax.jit(function)
        return lambda x: np.array(jitted(x))

    kinds = {"eq": problem.equalities, "ineq": problem.inequalities}
    settings = {
        "jac": on_host(jax.grad(problem.fun)),
        "bounds": problem.bounds and scipy.optimize.Bounds(*problem.bounds),
        "constraints": [
            {"type": kind, "fun": on_host(function), "jac": on_host(jax.jacfwd(function))}
            for kind, function in kinds.items()
            if jax.eval_shape(function, problem.x0).size
        ],
        "options": {"ftol": TOLERANCE, "maxiter": MAX_STEPS},
    }
    value = on_host(problem.fun)

    def solve(x0: np.ndarray) -> tuple[np.ndarray, bool]:
        result = scipy.optimize.minimize(value, np.asarray(x0), method="SLSQP", **settings)
        return result.x, result.success

    return solve


class _Jitted(casadi.Callback):
    """A JAX function of vectors as a CasADi function, through raw buffers."""

    def __init__(self, function: Callable[..., Any], sizes: list[int], outputs: list[Any]) -> None:
        super().__init__()
        self.function, self.sizes, self.outputs = jax.jit(function), sizes, outputs
        self.construct("jitted")

    def get_n_in(self) -> int:
        return len(self.sizes)

    def get_n_out(self) -> int:
        return len(self.outputs)

    def get_sparsity_in(self, index: int) -> casadi.Sparsity:
        return casadi.Sparsity.dense(self.sizes[index])

    def get_sparsity_out(self, index: int) -> casadi.Sparsity:
        return self.outputs[index]

    def has_eval_buffer(self) -> bool:
        return True

    def eval_buffer(self, inputs: list[Any], outputs: list[Any]) -> int:
        vectors = [np.frombuffer(buffer or b"").copy() for buffer in inputs]
        for buffer, result in zip(outputs, self.function(*vectors), strict=True):
            if buffer:
                np.frombuffer(buffer)[:] = np.ravel(result, "F")
        return 0


def ipopt(problem: Problem) -> Solver:
    def constraints(x: jax.Array) -> jax.Array:
        return jnp.concatenate([problem.equalities(x), problem.inequalities(x)])

    def hessian(x: jax.Array, _: Any, weight: jax.Array, multipliers: jax.Array) -> list[jax.Array]:
        matrix = jax.hessian(lambda x: weight[0] * problem.fun(x) + multipliers @ constraints(x))(x)
        return [matrix[np.tril_indices(n)]]

    n, m, dense = problem.x0.size, constraints(problem.x0).size, casadi.Sparsity.dense
    fun = _Jitted(lambda x: [problem.fun(x)], [n], [dense(1)])
    values = _Jitted(lambda x: [constraints(x)], [n], [dense(m)])
    options = {
        "grad_f": _Jitted(
            lambda x, _: jax.value_and_grad(problem.fun)(x), [n, 0], [dense(1), dense(n)]
        ),
        "jac_g": _Jitted(
            lambda x, _: (constraints(x), jax.jacfwd(constraints)(x)),
            [n, 0],
            [dense(m), dense(m, n)],
        ),
        "hess_lag": _Jitted(hessian, [n, 0, 1, m], [casadi.Sparsity.upper(n)]),
        "ipopt": {"max_iter": MAX_STEPS, "print_level": 0, "sb": "yes"},
        "print_time": False,
        "no_nlp_grad": True,
        "calc_lam_p": False,
        "show_eval_warnings": False,
    }
    x = casadi.MX.sym("x", n)
    solver = casadi.nlpsol("peer", "ipopt", {"x": x, "f": fun(x), "g": values(x)}, options)
    limits = dict(zip(("lbx", "ubx"), problem.bounds or (-np.inf, np.inf), strict=True))
    upper = np.where(np.arange(m) < problem.equalities(problem.x0).size, 0, np.inf)

    def solve(x0: np.ndarray) -> tuple[np.ndarray, bool]:
        answer = solver(x0=np.asarray(x0), lbg=0, ubg=upper, **limits)
        return answer["x"].full().ravel(), solver.stats()["success"]

    solve.callbacks = fun, values, options  # CasADi does not keep them alive.
    return solve
