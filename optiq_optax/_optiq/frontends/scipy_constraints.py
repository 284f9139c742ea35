"""SciPy's three spellings of a constraint, as `equalities` and `inequalities`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.experimental.sparse import BCOO

from optiq_optax._optiq.frontends import numpy_objective
from optiq_optax._optiq.frontends.numpy_objective import Functions


class Constraint(NamedTuple):
    """`lower <= function(x, handle) <= upper`. The handle serves NumPy code."""

    function: Callable[[Array, Any], Array]
    lower: np.ndarray
    upper: np.ndarray


def read(constraints: Any, functions: Functions, x0: np.ndarray) -> list[Constraint]:
    """Those that JAX cannot trace are added to `functions`."""
    if constraints is None:
        return []
    single = isinstance(constraints, Mapping) or hasattr(constraints, "lb")
    return [_read(each, functions, x0) for each in ([constraints] if single else constraints)]


def _read(given: Any, functions: Functions, x0: np.ndarray) -> Constraint:
    if isinstance(given, Mapping):
        kind = str(given.get("type")).lower()
        if kind not in ("eq", "ineq") or not callable(given.get("fun")):
            raise ValueError(
                f"A constraint needs a 'fun', and a 'type' of 'eq' or 'ineq': {given}."
            )
        ends: Any = 0, 0 if kind == "eq" else np.inf
        function = _function(given["fun"], given.get("jac"), given.get("args", ()), functions, x0)
    elif hasattr(given, "A"):
        if given.A.shape[1] != x0.size:
            raise ValueError(
                f"A LinearConstraint has shape {given.A.shape} for {x0.size} variables."
            )
        sparse = scipy.sparse.issparse(given.A)
        matrix = BCOO.from_scipy_sparse(given.A.astype(float)) if sparse else jnp.asarray(given.A)
        ends, function = (given.lb, given.ub), lambda x, _: matrix @ x
    elif hasattr(given, "fun"):
        ends, function = (given.lb, given.ub), _function(given.fun, given.jac, (), functions, x0)
    else:
        raise TypeError(
            f"A constraint must be a dict, a LinearConstraint or a NonlinearConstraint: {given!r}."
        )
    if np.any(getattr(given, "keep_feasible", False)):
        raise ValueError("keep_feasible is not supported: only bounds hold at every evaluation.")
    shape = jax.eval_shape(function, x0, np.int32(0)).shape
    lower, upper = (np.broadcast_to(np.asarray(end, float), shape) for end in ends)
    if not np.all(lower <= upper):
        raise ValueError("A constraint's lb is above its ub, or one of them is NaN.")
    return Constraint(function, lower, upper)


def _function(
    fun: Callable[..., Any], jac: Any, args: Any, functions: Functions, x0: np.ndarray
) -> Callable[[Array, Any], Array]:
    def traced(x: Array, _: Any) -> Array:
        return jnp.asarray(fun(x, *args), x.dtype).ravel()

    try:
        jax.eval_shape(traced, x0, 0)
    except Exception:  # NumPy code fails on a tracer in many ways. A real fault will come again.
        return numpy_objective.constraint(*functions.add_constraint(fun, jac, args, x0))
    return traced


def as_keywords(constraints: list[Constraint], handle: Any) -> dict[str, Any]:
    """The keywords of `minimize`. A constraint's lower limits come before its upper ones."""

    def equalities(x: Array, *_: Any) -> list[Array]:
        return [(f(x, handle) - low)[low == high] for f, low, high in constraints]

    def inequalities(x: Array, *_: Any) -> list[Array]:
        sides = []
        for function, low, high in constraints:
            values = function(x, handle)
            for end, sign in (low, 1), (high, -1):
                rows = np.isfinite(end) & (low < high)
                sides.append(sign * (values[rows] - end[rows]))
        return sides

    return {"equalities": equalities, "inequalities": inequalities} if constraints else {}
