"""`least_squares`: `minimize` for half a sum of squares."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from jax import Array

from optiq_optax._optiq.frontends.minimize import MAX_HESSIAN_BYTES, Hessian, Method, OptiQ
from optiq_optax._optiq.frontends.residuals import as_residuals
from optiq_optax._optiq.frontends.result import Result


def least_squares(
    residuals: Callable[..., Any] | Sequence[Callable[..., Any]],
    x0: Any,
    args: Any = (),
    *,
    data: Any = None,
    method: Method = "auto",
    gtol: float | Array | None = None,
    max_steps: int | Array = 1000,
    bounds: Any = None,
    equalities: Callable[..., Any] | None = None,
    inequalities: Callable[..., Any] | None = None,
    hessian: Hessian = "auto",
    sparsity: Any = None,
    has_aux: bool = False,
    history: bool | Literal["full"] = False,
    progress: bool = False,
    max_hessian_bytes: float = MAX_HESSIAN_BYTES,
) -> Result:
    """Find a local minimum of f = |r|² / 2, half the sum of the squared residuals.

    This is `minimize` with JᵀJ for the curvature, where J is the Jacobian of r. The exact Hessian
    takes over if the residuals stay large, and gives the verdict unless they vanish. With many
    variables and fewer residuals, the steps are solved in the residuals' space.

    Args:
        residuals: `residuals(x, *args)`, or with `data`, `residuals(x, row, *args)`. It returns
            any pytree of real arrays. A tuple of functions gives several groups of residuals.
        x0: As in `minimize`, like `args` and every keyword that is not listed here.
        data: A pytree of arrays with a common leading axis, whose rows are taken in chunks. For a
            tuple of functions, a tuple with the data of each, or `None` for one that has none.
        hessian: As in `minimize`: a function gives the exact Hessian of f. `"dense"` also rules
            out the residuals' space.
        sparsity: As in `minimize`. It is the n by n pattern of JᵀJ, and not that of J.
        has_aux: Whether each function returns `(residuals, aux)`.

    Returns:
        A `Result`, with `residuals`. They and `aux` are stacked over the rows, and come as a tuple
        if there are groups.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optiq_optax as oq
        >>> t = jnp.linspace(0, 2, 20)
        >>> y = 3 * jnp.exp(-1.5 * t)
        >>> def residual(p, row):
        ...     t, y = row
        ...     return p[0] * jnp.exp(-p[1] * t) - y
        >>> result = oq.least_squares(residual, [1.0, 0.0], data=(t, y))
        >>> print(result.success, f"{result.x[0]:.3f} {result.x[1]:.3f}")
        True 3.000 1.500
    """
    solver = OptiQ(
        method=method,
        gtol=gtol,
        max_steps=max_steps,
        bounds=bounds,
        equalities=equalities,
        inequalities=inequalities,
        hessian=hessian,
        sparsity=sparsity,
        has_aux=has_aux,
        history=history,
        progress=progress,
        max_hessian_bytes=max_hessian_bytes,
    )
    return solver.run(as_residuals(residuals, data), x0, args)  # type: ignore[arg-type]
