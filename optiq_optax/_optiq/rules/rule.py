"""What the loop asks of a step rule."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from optiq_optax._optiq.arrays import dot, integer
from optiq_optax._optiq.curvature.protocol import Curvature, Factor

# The control before the first step, and after a restart: the rule picks its own.
FRESH = -1.0
# Thresholds on the ratio of actual to predicted decrease.
ACCEPTABLE, POOR, GOOD = 1e-4, 0.25, 0.75
# A ratio this close to 1 shows a model that holds far beyond the step.
EXACT = 1e-2
# Above this many variables a Hessian costs far more than a rejected step.
MANY = 256


class Model(NamedTuple):
    """m(s) = grad·s + s·H·s / 2, over the variables that are free.

    Attributes:
        grad: Zero for variables that are not free.
        curvature: H.
        diagonal: That of H.
        free: The variables that no bound holds.
        weights: Each variable's curvature, or a positive stand-in where it has next to none.
            Σ weights·s² measures a step in a way that ignores the variables' units.
        x: The point.
    """

    grad: Array
    curvature: Curvature
    diagonal: Array
    free: Array
    weights: Array
    x: Array

    def decrease(self, step: Array) -> Array:
        """-m(step)."""
        return -dot(step, self.grad + 0.5 * self.curvature.multiply(step))


class Proposal(NamedTuple):
    """A step on the model.

    Attributes:
        quiescent: The variables that the step leaves on their quasi-steady state.
        factor: Their block of the Hessian, for settling.
        time_step: How long the step follows the gradient flow.
        control: The trust radius or damping that was used.
        products: How many Hessian-vector products it took, if H is matrix-free.
    """

    step: Array
    quiescent: Array
    factor: Factor
    time_step: Array
    control: Array
    products: Array = integer(0)


class Rule(NamedTuple):
    """A step rule.

    Attributes:
        propose: `(model, control, last quiescent set) -> Proposal`.
        adapt: `(model, proposal, ratio) -> next control`.
        controlled: Whether steps are settled and must lower f. If not, any finite step stands.
        flow: `(model, control) ->` the rest of the arguments, if it is `block.implicit_step`.
    """

    propose: Callable[[Model, Array, Array], Proposal]
    adapt: Callable[[Model, Proposal, Array], Array]
    controlled: bool = True
    flow: Callable[[Model, Array], tuple[Array, Array, Array]] | None = None
