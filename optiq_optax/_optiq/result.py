"""What a solve returns."""

import enum
from typing import Any, NamedTuple

import chex
import jax
import numpy as np


class Status(enum.IntEnum):
    """Why a solve ended. Only `CONVERGED` is a success."""

    CONVERGED = 0
    MAX_STEPS = 1
    NONFINITE = 2
    UNBOUNDED = 3
    STALLED = 4
    ASYMPTOTE = 5
    BAD_SPARSITY = 6
    BAD_BOUNDS = 7
    RUNNING = 8

    @property
    def message(self) -> str:
        """The cause, and what to try."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "Found a local minimum.",
    Status.MAX_STEPS: (
        "Reached max_steps before a minimum. Raise max_steps, or start again from the returned x."
    ),
    Status.NONFINITE: (
        "The objective or its gradient is NaN or infinite at the start, or wherever the solver "
        "could go next. Start inside the domain, or keep to it with bounds."
    ),
    Status.UNBOUNDED: (
        "The objective is unbounded below: it kept falling as far as the solver could follow. "
        "Check its sign, or add bounds or a penalty."
    ),
    Status.STALLED: (
        "No step lowers the objective, but the point does not pass as a minimum. Look for a kink "
        "or a wrong custom derivative, loosen gtol if it is below rounding, or use float64."
    ),
    Status.ASYMPTOTE: (
        "The objective levels off towards an asymptote, with no minimiser on the way, as in a "
        "logistic fit to separable data. Add bounds or a penalty, or try another start."
    ),
    Status.BAD_SPARSITY: (
        "The sparsity pattern misses entries of the Hessian. Add them, or detect the pattern "
        "with hessian_sparsity."
    ),
    Status.BAD_BOUNDS: "A lower bound is above its upper bound, or a bound is NaN. Check bounds.",
    Status.RUNNING: "The solve has not finished. Take more steps.",
}


class History(NamedTuple):
    """Row k describes the solve after k steps; rows past `num_steps` hold NaN, 0 or False.

    Attributes:
        value: The objective.
        grad_norm: The largest entry of the projected gradient.
        time_step: How long the step followed the gradient flow.
        num_quiescent: The size of the quiescent set.
        x: The iterates, like `x0` with a leading axis. Only with `history="full"`.
        quiescent: The quiescent sets, in the same form.
    """

    value: jax.Array
    grad_norm: jax.Array
    time_step: jax.Array
    num_quiescent: jax.Array
    x: Any = None
    quiescent: Any = None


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
