"""`scipy_method`: the solver as a custom method of `scipy.optimize.minimize`."""

import contextlib
import inspect
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from optiq_optax._optiq.core.state import State
from optiq_optax._optiq.core.status import Status
from optiq_optax._optiq.frontends import driver, numpy_objective
from optiq_optax._optiq.frontends.box import as_box
from optiq_optax._optiq.frontends.minimize import OptiQ, problem_for
from optiq_optax._optiq.frontends.result import Result
from optiq_optax._optiq.tracing.objective import Layout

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
    if getattr(jac, "__self__", None) is fun:
        # For jac=True SciPy wraps the function in a cache, which cannot hold traced values.
        pair: Any = fun.fun  # type: ignore[attr-defined]
        traced = (lambda *inputs: pair(*inputs)[0]), (lambda *inputs: pair(*inputs)[1])
    else:
        traced = fun, jac

    def hessian(x: Any, *args: Any) -> Any:
        return hess(x, *args) if callable(hess) else [hessp(x, e, *args) for e in np.eye(x.size)]

    supplied = callable(jac) and (callable(hess) or callable(hessp))
    in_jax = _supplied_in_jax(*traced, hessian, args)
    with jax.enable_x64(), contextlib.ExitStack() as stack:
        if not supplied:
            objective, data = _explained(traced[0]), args
        elif _uses_jax([fun, jac, hessian], solver, x0, args) and _traces(in_jax, x0):
            objective, data = in_jax, (0.0,)
        else:
            handle = numpy_objective.opened(args, fun=fun, jac=jac, hess=hessian)
            objective, data = numpy_objective.on_host, (stack.enter_context(handle),)
        result, stopped = _solve(solver, objective, x0, data, observer)

    outcome = {"status": int(result.status), "success": bool(result.success)}
    return scipy.optimize.OptimizeResult(
        x=np.array(result.x),
        fun=float(result.value),
        jac=np.array(result.grad),
        hess=np.array(result.hessian) if solver.sparsity is None else _as_scipy(result.hessian),
        nit=int(result.num_steps),
        nfev=int(result.num_grads) + supplied,
        njev=int(result.num_grads) + supplied,
        nhev=int(result.num_hessians) + supplied,
        **(_STOPPED if stopped else {**outcome, "message": result.message}),
    )


def _solve(
    solver: OptiQ, fun: Any, x0: np.ndarray, args: tuple, report: Callable[..., None] | None
) -> tuple[Result, bool]:
    """The result in NumPy arrays, and whether `report` stopped the solve."""
    if report is None:
        return jax.device_get(solver.run(fun, x0, args)), False
    problem = problem_for(solver, fun, x0, args)
    state, last = State.at(problem, x0, np), _projected(solver, x0)
    try:
        while state.status == Status.RUNNING:
            state = driver.step(problem, state)
            if not np.array_equal(last, state.best.x, equal_nan=True):
                last = np.asarray(state.best.x)
                report(last.copy(), float(state.best.value))
    except StopIteration:
        return jax.device_get(driver.conclude(problem, state)), True
    return jax.device_get(driver.conclude(problem, state)), False


def _projected(solver: OptiQ, x0: np.ndarray) -> np.ndarray:
    box = as_box(solver.bounds, Layout.of(x0))
    return x0 if box is None else np.clip(x0, *box)


def _uses_jax(functions: list[Any], solver: OptiQ, x0: np.ndarray, args: tuple) -> bool:
    """Call each function once. JAX code is better traced: in a callback it can deadlock."""
    outputs = [function(_projected(solver, x0).copy(), *args) for function in functions]
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(outputs))


def _traces(objective: Callable[..., jax.Array], x0: np.ndarray) -> bool:
    """It will not if the functions mix NumPy with JAX."""
    try:
        jax.eval_shape(jax.hessian(objective), x0, 0.0)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError):
        return False
    return True


def _supplied_in_jax(fun: Any, jac: Any, hess: Any, args: tuple) -> Callable[..., jax.Array]:
    def shaped(function: Any, rank: int) -> Callable[..., jax.Array]:
        return lambda x, _: jnp.asarray(function(x, *args), x.dtype).reshape(x.shape * rank)

    return numpy_objective.with_derivatives(shaped(fun, 0), shaped(jac, 1), shaped(hess, 2))


def _explained(fun: Any) -> Callable[..., jax.Array]:
    def value(x: jax.Array, *args: Any) -> jax.Array:
        try:
            return jnp.squeeze(fun(x, *args))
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
