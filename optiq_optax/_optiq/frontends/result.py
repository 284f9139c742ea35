"""What a solve returns."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from optiq_optax._optiq.core.history import History
from optiq_optax._optiq.core.status import Status
from optiq_optax._optiq.frontends import uncertainty
from optiq_optax._optiq.frontends.uncertainty import Information
from optiq_optax._optiq.tracing.objective import Layout


class Result(NamedTuple):
    """The outcome of a solve: a pytree of arrays, so it passes through `jit` and `vmap`.

    Attributes:
        x: The best finite point found, with the structure of `x0`.
        value: The objective at `x`.
        grad: Its gradient, with the structure of `x0`.
        aux: The objective's second output at `x`, with `has_aux=True`.
        status: A `Status` code.
        num_steps: Steps tried, rejected ones included.
        num_hessians: Hessians evaluated, or Hessian-vector products if the solve was matrix-free.
        num_grads: Evaluations of the value and gradient, the stopping test's included.
        quiescent: The final quiescent set, with the structure of `x0`.
        hessian: The Hessian at `x`, in `ravel_pytree` order. A `BCOO` matrix with `sparsity`.
            From `least_squares` it is JᵀJ if the residuals vanish, may be so if the solve failed,
            and is `None` if the solve was in the residuals' space. It is `None` if matrix-free,
            and with constraints.
        history: A `History`, if one was asked for.
        at_bound: -1 on the lower bound, 1 on the upper, and else 0, with the structure of `x0`.
        residuals: Those of `least_squares` at `x`.
        multipliers: With constraints, `(λ, μ)` for L = f - λ·equalities - μ·inequalities, each
            with the structure of its constraints.
        violation: With constraints, the largest violation of any.
        information: Private, for `covariance`.
    """

    x: chex.ArrayTree
    value: jax.Array
    grad: chex.ArrayTree
    aux: Any
    status: jax.Array
    num_steps: jax.Array
    num_hessians: jax.Array
    num_grads: jax.Array
    quiescent: chex.ArrayTree
    hessian: Any
    history: History | None
    at_bound: chex.ArrayTree
    residuals: Any
    multipliers: Any
    violation: Any
    information: Information

    @property
    def success(self) -> jax.Array:
        """Whether `status` is `CONVERGED`."""
        return self.status == Status.CONVERGED.value

    @property
    def message(self) -> str:
        """The cause and what to try; for a batch, a line for each status. Not under `jit`."""
        codes = np.asarray(self.status)
        if codes.ndim == 0:
            return Status(int(codes)).message
        return "\n".join(
            f"{count} of {codes.size} {Status(code).name}: {Status(code).message}"
            for code, count in zip(*np.unique(codes, return_counts=True), strict=True)
        )

    def raise_if_failed(self) -> Result:
        """Return the result, or raise `RuntimeError` if any solve failed. Not under `jit`."""
        if not np.all(self.success):
            raise RuntimeError(f"OptiQ failed ({self._status_names()}). {self.message}")
        return self

    def covariance(self, *, absolute_sigma: bool = False) -> jax.Array:
        """The covariance of the variables, in `ravel_pytree` order.

        For `minimize` it is H⁻¹, which takes f to be a negative log-likelihood. For
        `least_squares` it is s²(JᵀJ)⁻¹, where s² is |r|² over the degrees of freedom. A variable
        that the fit does not determine has an infinite variance, and NaN for its covariances. One
        on a bound has NaN throughout, and counts as fixed there. If the solve failed, all is NaN.

        Args:
            absolute_sigma: Whether the residuals have been divided by their known errors, so that
                s is 1. It makes no difference to `minimize`.
        """
        if self.multipliers is not None:
            raise ValueError(
                "A solve with constraints has no covariance. Use the active ones to eliminate "
                "variables, or state them as bounds."
            )
        if self.hessian is None:
            raise ValueError(
                "A covariance needs an n by n matrix, and this solve formed none. Solve with "
                "hessian='dense' to get one."
            )

        def one(result: Result) -> jax.Array:
            flat = Layout.of(result.x).ravel
            point = flat(result.x), result.value, flat(result.grad)
            free = flat(result.at_bound) == 0
            matrix = uncertainty.covariance(
                result.information, result.hessian, point, free, absolute_sigma
            )
            return jnp.where(result.success, matrix, jnp.nan)

        for _ in range(jnp.ndim(self.status)):
            one = jax.vmap(one)
        return one(self._replace(aux=None, history=None, residuals=None))

    def standard_errors(self, *, absolute_sigma: bool = False) -> chex.ArrayTree:
        """The roots of the variances in `covariance`, with the structure of `x0`."""
        matrix, layout = self.covariance(absolute_sigma=absolute_sigma), Layout.of(self.x)
        shapes = tuple(shape[jnp.ndim(self.status) :] for shape in layout.shapes)
        return layout._replace(shapes=shapes).unravel(jnp.sqrt(jnp.diagonal(matrix, 0, -2, -1)))

    def _status_names(self) -> str:
        return "|".join(Status(code).name for code in np.unique(self.status))

    def __repr__(self) -> str:
        concrete = isinstance(self.status, np.ndarray | jax.Array)
        if not concrete or isinstance(self.status, jax.core.Tracer):
            return f"Result(status={self.status}, value={self.value})"
        with np.printoptions(threshold=6, edgeitems=2, precision=6):
            return (
                f"Result(status={self._status_names()}, value={np.asarray(self.value)!s}, "
                f"num_steps={np.asarray(self.num_steps)})"
            )
