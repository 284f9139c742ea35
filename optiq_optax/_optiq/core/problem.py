"""Everything that stays fixed during a solve, on flat arrays."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import NO
from optiq_optax._optiq.core import bounds
from optiq_optax._optiq.curvature.matrix_free import MatrixFreeForm
from optiq_optax._optiq.curvature.protocol import Form
from optiq_optax._optiq.rules.rule import Rule
from optiq_optax._optiq.tracing.objective import Layout, Objective


class Point(NamedTuple):
    """A point with its value and gradient. The value is infinite where the point is unusable."""

    x: Array
    value: Array
    grad: Array


def _static(**default: Any) -> Any:
    return dataclasses.field(metadata={"static": True}, **default)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """A pytree: new data, bounds, tolerance or step limit reuse the compiled solver.

    Attributes:
        history: The number of rows to record, whether they hold the iterates, and whether unused
            ones hold NaN.
        step_tolerance: Relative and absolute. A Newton step within them is short enough.
        surveys: Whether the stages for points that are not regular minima are compiled. Without
            them a solve pauses where it needs one.
        slow_fall: For a sum of squares, the share of f that a step must remove for the next to do
            with JᵀJ. It is 0 if the solve has only one kind of curvature.
        layer: With constraints, what changes the objective between trips. It has `blank(x, xp)` for
            `State.outer`, `pose(problem, outer)`, `shorten(problem, state, plan)` and
            `update(problem, old state, state)`.
    """

    objective: Objective
    box: bounds.Box | None
    form: Form
    gtol: Any
    max_steps: Any
    rule: Rule = _static()
    history: tuple[int, bool, bool] | None = _static()
    progress: bool = _static()
    step_tolerance: tuple[Any, Any] | None = None
    surveys: bool = _static(default=True)
    slow_fall: float = _static(default=0.0)
    layer: Any = None

    @property
    def eps(self) -> float:
        return self.objective.program.eps

    @property
    def layout(self) -> Layout:
        return self.objective.program.layout

    @property
    def matrix_free(self) -> bool:
        return isinstance(self.form, MatrixFreeForm)

    @property
    def spare_gradients(self) -> tuple[int, int]:
        return self.form.spare_gradients(self.layout.size)

    def point(self, x: Array, value: Array, grad: Array) -> Point:
        """Mark an unusable point with an infinite value, so that it loses every comparison."""
        finite = lax.is_finite(grad)
        if self.box is not None:
            finite |= bounds.held(self.box, x, grad)
        usable = lax.is_finite(value) & jnp.all(finite & lax.is_finite(x))
        return Point(x, jnp.where(usable, value, jnp.inf), grad)

    def grad_norm(self, point: Point) -> Array:
        """The largest entry of the projected gradient."""
        held = bounds.held(self.box, point.x, point.grad)
        return jnp.max(jnp.where(held, 0, jnp.abs(point.grad)))

    def meets_gtol(self, point: Point) -> Any:
        return NO if self.gtol is None else self.grad_norm(point) <= self.gtol

    def meets_step_tolerance(self, x: Array, step: Array) -> Any:
        if self.step_tolerance is None:
            return NO
        relative, absolute = self.step_tolerance
        return jnp.all(jnp.abs(step) <= absolute + relative * jnp.abs(x))
