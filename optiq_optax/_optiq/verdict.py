"""What the parts of the stopping test hand to each other."""

from typing import NamedTuple

from jax import Array

from optiq_optax._optiq.hessian import Factor
from optiq_optax._optiq.model import Point


class Verdict(NamedTuple):
    """A status. If it is `RUNNING`, go on from `point`, which may be the start of a detour.

    `value_noise` is the rounding of f at the point that was judged.
    """

    status: Array
    point: Point
    detour: Array
    value_noise: Array
    num_grads: Array


class Newton(NamedTuple):
    """What the Hessian says of a point, in the model's variables.

    Attributes:
        shift: The least shift that makes it positive definite, to a factor of 32.
        factor: The factor with that shift.
        step: The Newton step.
        decrement: Twice the decrease that the step promises.
        regular: Whether it is positive definite beyond rounding, with no shift.
        suspect: The direction in which it is least to be trusted.
    """

    shift: Array
    factor: Factor
    step: Array
    decrement: Array
    regular: Array
    suspect: Array
