"""What a solve returns."""

from typing import Any, NamedTuple

import chex
import jax
import numpy as np

from optiq_optax._optiq.core.history import History
from optiq_optax._optiq.core.status import Status


class Result(NamedTuple):
    """The outcome of a solve: a pytree of arrays, so it passes through `jit` and `vmap`.

    Attributes:
        x: The best finite point found, with the structure of `x0`.
        value: The objective at `x`.
        grad: Its gradient, with the structure of `x0`.
        aux: The objective's second output at `x`, with `has_aux=True`.
        status: A `Status` code.
        num_steps: Steps tried, rejected ones included.
        num_hessians: Hessians evaluated.
        num_grads: Evaluations of the value and gradient, the stopping test's included.
        quiescent: The final quiescent set, with the structure of `x0`.
        hessian: The Hessian at `x`, in `ravel_pytree` order. A `BCOO` matrix with `sparsity`.
        history: A `History`, if one was asked for.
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

    def raise_if_failed(self) -> "Result":
        """Return the result, or raise `RuntimeError` if any solve failed. Not under `jit`."""
        if not np.all(self.success):
            raise RuntimeError(f"OptiQ failed ({self._status_names()}). {self.message}")
        return self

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
