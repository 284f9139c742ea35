"""`scipy_method`: the solver as a custom method of `scipy.optimize.minimize`."""

import dataclasses
import importlib.util
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
lazy from scipy.optimize import OptimizeResult, OptimizeWarning

from optiq_optax._optiq.core.state import State
from optiq_optax._optiq.core.status import Status
from optiq_optax._optiq.frontends import driver, forms, numpy_objective, scipy_constraints
from optiq_optax._optiq.frontends.box import as_box
from optiq_optax._optiq.frontends.minimize import OptiQ, problem_for
from optiq_optax._optiq.frontends.numpy_objective import Functions
from optiq_optax._optiq.frontends.result import Result
from optiq_optax._optiq.tracing.objective import Layout, trace

_SETTINGS = ("method", "hessian", "sparsity", "max_hessian_bytes")
_SCHEMES = (None, "2-point", "3-point", "cs")
_STOPPED = {"status": 99, "success": False, "message": "`callback` raised `StopIteration`."}


def scipy_method(
    fun: Callable[..., Any],
    x0: np.ndarray,
    args: tuple = (),
    *,
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    callback: Callable[..., Any] | None = None,
    tol: float | None = None,
    gtol: float | None = None,
    maxiter: float | None = None,
    disp: bool = False,
    **options: Any,
) -> OptimizeResult:
    """OptiQ for `scipy.optimize.minimize(fun, x0, method=scipy_method)`, always in float64.

    Derivatives that are not given come from JAX if it can trace `fun`, and otherwise from finite
    differences. A sparse `hess` is factored as such. `tol`, or the option `gtol`, is the `gtol` of
    `minimize`, and the option `maxiter` is its `max_steps`. `disp` shows progress. `method`,
    `hessian`, `sparsity` and `max_hessian_bytes` are options too.

    Returns:
        An `OptimizeResult`. Its `status` is a `Status` code, or 99 if `callback` stopped the
        solve. `hess_inv` inverts `hess` in the variables that no bound holds, and is 0 in the
        others. It is a `LinearOperator` if `hess` is sparse. Both are `None` if the solve was
        matrix-free or had constraints. With those, `maxcv` is the largest violation, and
        `multipliers` has the equalities' and then the inequalities', as from SLSQP.

    Examples:
        >>> import scipy.optimize as so
        >>> import optiq_optax as oq
        >>> result = so.minimize(
        ...     so.rosen, [-1.2, 1.0], jac=so.rosen_der, hess=so.rosen_hess, method=oq.scipy_method
        ... )
        >>> print(result.success, result.x.round(9))
        True [1. 1.]
    """
    if unknown := [name for name in options if name not in _SETTINGS]:
        message = f"Unknown solver options: {', '.join(unknown)}"
        warnings.warn(message, OptimizeWarning, stacklevel=3)
    if not (callable(hess) or hess in _SCHEMES or hasattr(hess, "update")):
        raise ValueError(f"hess must be a function or one of {_SCHEMES}, not {hess!r}.")
    x0, args = np.asarray(x0, float), tuple(args)
    lower, upper = box = _as_box(bounds, x0)
    solver = OptiQ(
        gtol=tol if gtol is None else gtol,
        max_steps=1000 if maxiter is None else min(maxiter, 2**30),
        bounds=None if bounds is None else box,
        progress=bool(disp),
        **{name: options[name] for name in _SETTINGS if name in options},
    )

    def report(x: np.ndarray, value: float) -> None:
        assert callback is not None
        if set(inspect.signature(callback).parameters) == {"intermediate_result"}:
            callback(intermediate_result=OptimizeResult(x=x, fun=value))
        else:
            callback(x)

    observer, x0 = None if callback is None else report, np.clip(x0, lower, upper)
    given = {"fun": fun, "jac": jac, "hess": hess, "hessp": hessp}
    functions = Functions(given, args, box, solver.sparsity is not None)
    with jax.enable_x64(), numpy_objective.opened(functions) as handle:
        limits = scipy_constraints.read(constraints, functions, x0)
        solver = dataclasses.replace(solver, **scipy_constraints.as_keywords(limits, handle))
        objective = _in_jax(functions, x0, solver)
        if objective is None:
            result, stopped = _solve_on_host(solver, functions, handle, x0, observer)
        else:
            result, stopped = _solve(solver, objective[0], x0, objective[1], observer)

    x, grad, matrix = np.array(result.x), np.array(result.grad), result.hessian
    if isinstance(matrix, np.ndarray):
        matrix = matrix.copy()
    elif matrix is not None:
        matrix = scipy.sparse.csr_array((matrix.data, tuple(matrix.indices.T)), matrix.shape)
    held = ((x == lower) & (grad > 0)) | ((x == upper) & (grad < 0)) | (lower == upper)
    calls = functions.calls if objective is None else {}
    outcome = {"status": int(result.status), "success": bool(result.success)}
    extras = {}
    if limits:
        multipliers = np.concatenate(jax.tree.leaves(result.multipliers))
        extras = {"multipliers": multipliers, "maxcv": float(result.violation)}
    return OptimizeResult(
        **extras,
        x=x,
        fun=float(result.value),
        jac=grad,
        hess=matrix,
        hess_inv=None if matrix is None else _inverse(matrix, ~held),
        nit=int(result.num_steps),
        nfev=calls.get("fun", int(result.num_grads)),
        njev=calls.get("jac", int(result.num_grads)),
        nhev=calls.get("hess", int(result.num_hessians)),
        **(_STOPPED if stopped else {**outcome, "message": result.message}),
    )


def _as_box(bounds: Any, x0: np.ndarray) -> tuple[Any, Any]:
    """To SciPy a sequence is always a (min, max) pair for each variable."""
    if bounds is not None and not hasattr(bounds, "lb"):
        pairs = list(bounds)
        if len(pairs) not in (1, x0.size) or any(np.size(pair) != 2 for pair in pairs):
            raise ValueError(f"bounds must be a Bounds object, or {x0.size} pairs (min, max).")
        lower, upper = zip(*(np.ravel(pair) for pair in pairs), strict=True)
        bounds = (
            np.array([-np.inf if end is None else end for end in lower], float),
            np.array([np.inf if end is None else end for end in upper], float),
        )
    box = as_box((None, None) if bounds is None else bounds, Layout.of(x0))
    assert box is not None
    return box.lower, box.upper


def _in_jax(functions: Functions, x0: np.ndarray, solver: OptiQ) -> tuple[Any, tuple] | None:
    """The objective and its data, unless the functions are better run as NumPy code.

    JAX code is better traced: in a callback it can deadlock.
    """
    given, args = dict(functions.given), functions.args
    if "jac" in given:
        functions.value(x0), functions.grad(x0)
        if "hess" in given or "hessp" in given:
            functions.product(x0, np.ones(x0.size))
        if not functions.uses_jax and not isinstance(solver.sparsity, str):
            return None
    if type(given["fun"]).__name__ == "MemoizeJac":
        # For jac=True SciPy wraps the function in a cache, which cannot hold traced values.
        pair = given["fun"].fun
        given |= {"fun": lambda *inputs: pair(*inputs)[0], "jac": lambda *inputs: pair(*inputs)[1]}

    def shaped(name: str, rank: int) -> Callable[..., jax.Array]:
        def call(x: jax.Array, _: Any, *others: jax.Array) -> jax.Array:
            return jnp.asarray(given[name](x, *others, *args), x.dtype).reshape(x.shape * rank)

        return call

    def product(x: jax.Array, data: Any, move: jax.Array) -> jax.Array:
        if "hess" in given:
            return shaped("hess", 2)(x, data) @ move
        return shaped("hessp", 1)(x, data, move)

    def value(x: jax.Array, *args: Any) -> jax.Array:
        return jnp.squeeze(given["fun"](x, *args))

    try:
        if "jac" in given and ("hess" in given or "hessp" in given):
            whole = numpy_objective.with_derivatives(shaped("fun", 0), shaped("jac", 1), product)
            jax.eval_shape(jax.hessian(whole), x0, 0.0)
            return whole, (0.0,)
        trace(value, x0, args, has_aux=False)
        return value, args
    except Exception:  # NumPy code fails on a tracer in many ways. A real fault will come again.
        return None


def _solve_on_host(
    solver: OptiQ,
    functions: Functions,
    handle: np.ndarray,
    x: np.ndarray,
    report: Callable[..., None] | None,
) -> tuple[Result, bool]:
    """A sparse `hess` gives the pattern. If entries appear later, the solve goes on with them."""
    if isinstance(solver.sparsity, str):
        raise ValueError("JAX cannot trace fun to detect its sparsity. Pass the pattern itself.")
    follows = (
        solver.sparsity is None
        and solver.equalities is None
        and solver.method != "sequential"
        and "hess" in functions.given
        and scipy.sparse.issparse(functions.hessian(x))
        and importlib.util.find_spec("qdldl") is not None
    )
    if follows:
        solver = dataclasses.replace(solver, sparsity=functions.pattern)
    elif solver.sparsity is None and solver.hessian == "auto" and x.size > forms.ALWAYS_DENSE:
        matrix = "hess" in functions.given and isinstance(functions.hessian(x), np.ndarray)
        if solver.method in ("auto", "block"):
            solver = dataclasses.replace(solver, hessian="dense" if matrix else "matrix_free")
    objective = numpy_objective.dense if solver.sparsity is None else numpy_objective.by_products
    if solver.hessian == "matrix_free":
        given = functions.given.keys() & {"hess", "hessp"}
        objective = numpy_objective.by_products if given else numpy_objective.by_differences
    steps: Any = 0
    while True:
        result, stopped = _solve(solver, objective, x, (handle,), report)
        x, steps = result.x, steps + result.num_steps
        if not follows or stopped or result.status != Status.BAD_SPARSITY:
            break
        if functions.pattern.nnz == solver.sparsity.nnz:
            break
        left = solver.max_steps - int(result.num_steps)
        solver = dataclasses.replace(solver, sparsity=functions.pattern, max_steps=left)
    return result._replace(num_steps=steps), stopped


def _solve(
    solver: OptiQ, fun: Any, x0: np.ndarray, args: tuple, report: Callable[..., None] | None
) -> tuple[Result, bool]:
    """The result in NumPy arrays, and whether `report` stopped the solve."""
    if report is None:
        return jax.device_get(solver.run(fun, x0, args)), False
    problem = problem_for(solver, fun, x0, args)
    state, last = State.at(problem, x0, np), x0
    try:
        while state.status == Status.RUNNING:
            state = driver.step(problem, state)
            if not np.array_equal(last, state.best.x, equal_nan=True):
                last = np.asarray(state.best.x)
                report(last.copy(), float(state.best.value))
    except StopIteration:
        return jax.device_get(driver.conclude(problem, state)), True
    return jax.device_get(driver.conclude(problem, state)), False


def _inverse(matrix: Any, free: np.ndarray) -> Any:
    """The inverse of the `free` block, with zeros around it. NaN if the block is singular."""
    if scipy.sparse.issparse(matrix):
        return _SparseInverse(matrix, free)
    inverse, block = np.zeros_like(matrix), np.ix_(free, free)
    try:
        inverse[block] = np.linalg.inv(matrix[block])
    except np.linalg.LinAlgError:
        inverse[block] = np.nan
    return inverse


class _SparseInverse(scipy.sparse.linalg.LinearOperator):
    """Like the `hess_inv` of L-BFGS-B, an operator with `todense`. Each product is a solve."""

    def __init__(self, matrix: Any, free: np.ndarray) -> None:
        super().__init__(float, matrix.shape)
        self.block, self.free = matrix[free][:, free].tocsc(), free

    def _matmat(self, columns: np.ndarray) -> np.ndarray:
        solved, rhs = np.zeros(columns.shape), columns[self.free]
        solved[self.free] = scipy.sparse.linalg.spsolve(self.block, rhs).reshape(rhs.shape)
        return solved

    def _adjoint(self) -> _SparseInverse:
        return self

    def todense(self) -> np.ndarray:
        return self._matmat(np.eye(self.shape[0]))
