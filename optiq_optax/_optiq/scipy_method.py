"""`scipy_method`: the solver as a custom method of `scipy.optimize.minimize`."""

import inspect
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from optiq_optax._optiq import numpy_objective
from optiq_optax._optiq.result import Result
from optiq_optax._optiq.solver import OptiQ, conclude, problem_for, take_step

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

_SETTINGS = ("method", "sparsity", "max_hessian_bytes")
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
    maxiter: int | None = None,
    disp: bool = False,
    **options: Any,
) -> "OptimizeResult":
    """OptiQ for `scipy.optimize.minimize(fun, x0, method=scipy_method)`, always in float64.

    With `jac`, and `hess` or `hessp`, the functions may be plain NumPy. Otherwise JAX
    differentiates `fun`. `tol`, or the option `gtol`, is the `gtol` of `minimize`, and the option
    `maxiter` is its `max_steps`. `disp` shows progress. `method`, `sparsity` and
    `max_hessian_bytes` are options too. The result's `status` is a `Status` code, or 99 if
    `callback` stopped the solve.

    Examples:
        >>> import scipy.optimize as so
        >>> import optiq_optax as oq
        >>> result = so.minimize(
        ...     so.rosen, [-1.2, 1.0], jac=so.rosen_der, hess=so.rosen_hess, method=oq.scipy_method
        ... )
        >>> print(result.success, result.x.round(9))
        True [1. 1.]
    """
    import scipy.optimize  # Slow to import, and every caller has imported it already.

    if constraints:
        raise ValueError("OptiQ handles bounds but not constraints. Use SLSQP or trust-constr.")
    if unknown := [name for name in options if name not in _SETTINGS]:
        message = f"Unknown solver options: {', '.join(unknown)}"
        warnings.warn(message, scipy.optimize.OptimizeWarning, stacklevel=3)
    x0 = np.asarray(x0, float)
    solver = OptiQ(
        gtol=tol if gtol is None else gtol,
        max_steps=1000 if maxiter is None else maxiter,
        bounds=_as_pair(bounds, x0.size),
        progress=bool(disp),
        **{name: options[name] for name in _SETTINGS if name in options},
    )

    def report(x: np.ndarray, value: float) -> None:
        assert callback is not None
        if set(inspect.signature(callback).parameters) == {"intermediate_result"}:
            callback(intermediate_result=scipy.optimize.OptimizeResult(x=x, fun=value))
        else:
            callback(x)

    observer = None if callback is None else report
    if callable(jac) and (callable(hess) or callable(hessp)):

        def hessian(x: np.ndarray) -> Any:
            return (
                hess(x, *args) if callable(hess) else [hessp(x, e, *args) for e in np.eye(x.size)]
            )

        functions = {"fun": lambda x: fun(x, *args), "jac": lambda x: jac(x, *args)}
        with numpy_objective.opened(**functions, hess=hessian) as handle:
            result, stopped = _solve(solver, numpy_objective.value, x0, (handle,), observer)
    else:
        result, stopped = _solve(solver, _traceable(fun, jac), x0, args, observer)

    outcome = {"status": int(result.status), "success": bool(result.success)}
    return scipy.optimize.OptimizeResult(
        x=np.array(result.x),
        fun=float(result.value),
        jac=np.array(result.grad),
        hess=np.array(result.hessian) if solver.sparsity is None else _as_scipy(result.hessian),
        nit=int(result.num_steps),
        nfev=int(result.num_grads),
        njev=int(result.num_grads),
        nhev=int(result.num_hessians),
        **(_STOPPED if stopped else {**outcome, "message": result.message}),
    )


def _solve(
    solver: OptiQ, fun: Any, x0: np.ndarray, args: tuple, report: Callable[..., None] | None
) -> tuple[Result, bool]:
    """The result in NumPy arrays, and whether `report` stopped the solve."""
    with jax.enable_x64():
        if report is None:
            return jax.device_get(solver.run(fun, x0, args)), False
        problem, state = problem_for(solver, fun, x0, args), solver.init(fun, x0, args)
        try:
            while not state.done:
                last, state = np.asarray(state.x), take_step(problem, state)
                if not np.array_equal(last, state.x):
                    report(np.array(state.x), float(state.value))
        except StopIteration:
            return jax.device_get(conclude(problem, state)), True
        return jax.device_get(conclude(problem, state)), False


def _traceable(fun: Any, jac: Any) -> Callable[..., jax.Array]:
    # For jac=True SciPy wraps the function in a cache, which cannot hold traced values.
    returns_pair = getattr(jac, "__self__", None) is fun

    def value(x: jax.Array, *args: Any) -> jax.Array:
        try:
            return jnp.squeeze(fun.fun(x, *args)[0] if returns_pair else fun(x, *args))
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            error.add_note(
                "JAX cannot differentiate fun. Use jax.numpy, or pass both jac and hess."
            )
            raise

    return value


def _as_pair(bounds: Any, n: int) -> tuple[Any, Any] | None:
    """From a `Bounds` object or a (min, max) pair for each variable."""
    if bounds is None:
        return None
    if hasattr(bounds, "lb"):
        return bounds.lb, bounds.ub
    if np.shape(bounds) not in ((n, 2), (1, 2)):
        raise ValueError(f"bounds must be a Bounds object, or {n} pairs (min, max).")
    return [low for low, _ in bounds], [high for _, high in bounds]


def _as_scipy(matrix: Any) -> Any:
    import scipy.sparse

    return scipy.sparse.csr_array((matrix.data, tuple(matrix.indices.T)), matrix.shape)
