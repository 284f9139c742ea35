"""Everything that stays fixed during a solve, on flat arrays."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from optiq_optax._optiq import bounds
from optiq_optax._optiq.dense import DenseHessian
from optiq_optax._optiq.hessian import Hessian, dense_hessian
from optiq_optax._optiq.model import Point
from optiq_optax._optiq.objective import Objective
from optiq_optax._optiq.rule import Rule
from optiq_optax._optiq.sparse import SparseHessian, sparse_hessian
from optiq_optax._optiq.sparsity import Sparsity


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """A pytree: new data, bounds, tolerance or step limit reuse the compiled solver."""

    objective: Objective
    box: bounds.Box | None
    sparsity: Sparsity | None
    gtol: Any
    max_steps: Any
    rule: Rule = _static()
    progress: bool = _static()
    step_tolerance: tuple[Any, Any] | None = None  # Relative and absolute, for optimistix.

    @property
    def eps(self) -> float:
        return self.objective.program.eps

    def evaluate(self, x: Array) -> Point:
        """The only way the solver calls f, so it is never called outside the bounds."""
        x = bounds.project(self.box, x if self.box is None else jnp.nan_to_num(x))
        return self.point(x, *jax.value_and_grad(self.objective)(x))

    def point(self, x: Array, value: Array, grad: Array) -> Point:
        """Mark an unusable point with an infinite value, so that it loses every comparison."""
        finite = jnp.isfinite(x) & (jnp.isfinite(grad) | bounds.held(self.box, x, grad))
        return Point(x, jnp.where(jnp.isfinite(value) & jnp.all(finite), value, jnp.inf), grad)

    def free(self, point: Point) -> Array:
        return ~bounds.held(self.box, point.x, point.grad)

    def grad_norm(self, point: Point) -> Array:
        """The largest entry of the projected gradient."""
        return jnp.max(jnp.where(self.free(point), jnp.abs(point.grad), 0))

    def meets_gtol(self, point: Point) -> Array:
        return jnp.array(False) if self.gtol is None else self.grad_norm(point) <= self.gtol

    def meets_step_tolerance(self, x: Array, move: Array) -> Array:
        if self.step_tolerance is None:
            return jnp.array(False)
        relative, absolute = self.step_tolerance
        return jnp.all(jnp.abs(move) <= absolute + relative * jnp.abs(x))

    def hessian_entries(self, x: Array) -> tuple[Array, Array]:
        """The Hessian's stored numbers, and whether they are all of it."""
        if self.sparsity is None:
            return dense_hessian(self.objective, x).entries, jnp.array(True)
        return sparse_hessian(self.objective, self.sparsity, x)

    def hessian(self, entries: Array) -> Hessian:
        if self.sparsity is None:
            return DenseHessian(entries)
        return SparseHessian(entries, self.sparsity)
