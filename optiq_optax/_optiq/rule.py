"""What the outer loop asks of a step rule."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from optiq_optax._optiq.hessian import Factor
from optiq_optax._optiq.model import Model

# The control before the first step, and after a jump: the rule picks its own start.
FRESH = -1.0
# Thresholds on the ratio of actual to predicted decrease.
ACCEPTABLE, POOR, GOOD = 1e-4, 0.25, 0.75
# A ratio this close to 1 shows a model that holds far beyond the step.
EXACT = 1e-2
# Above this many variables a Hessian costs far more than a rejected step.
MANY = 256


class Proposal(NamedTuple):
    """A step on the model.

    Attributes:
        step: In the model's variables.
        quiescent: The variables that the step leaves on their quasi-steady state.
        factor: Their block of the Hessian, for settling.
        time_step: How long the step follows the gradient flow.
        control: The step control that was used.
    """

    step: Array
    quiescent: Array
    factor: Factor
    time_step: Array
    control: Array


class Rule(NamedTuple):
    """A step rule.

    Attributes:
        propose: `(model, control, last quiescent set) -> Proposal`.
        adapt: `(model, proposal, ratio) -> next control`.
        controlled: Whether steps are settled and must lower f. If not, any finite step stands.
    """

    propose: Callable[[Model, Array, Array], Proposal]
    adapt: Callable[[Model, Proposal, Array], Array]
    controlled: bool = True
