"""What a rule is: it names sums over all coordinates, and chooses beta from them."""

from typing import Any, ClassVar, NamedTuple, Protocol

import jax

from optiq_optax._momentum.arithmetic import Terms, ratio, weighted


class Hyperparameters(NamedTuple):
    """The numbers that may be traced or scheduled."""

    b1: Any
    b2: Any
    one_minus_b2: Any  # Subtracted before rounding to float32, as in `optax.adam`.
    eps: Any
    eps_root: Any
    curvature_sensitivity: Any
    variance_sensitivity: Any
    restart_threshold: Any
    restart_factor: Any


class Leaf(NamedTuple):
    """What a rule may measure in one leaf, or in the sketch that stands for all of them."""

    grad: jax.Array
    previous_grad: jax.Array
    mu: jax.Array
    step: Any  # The change in the parameter since the last call, if the rule needs parameters.


class Signals(NamedTuple):
    """What a step measured over all coordinates."""

    t: jax.Array  # The step, from 1, as a float.
    size: float  # The number of coordinates.
    sums: Terms
    variance: jax.Array  # In the window, averaged over coordinates.


class Decision(NamedTuple):
    """A rule's choice: `mu = beta * retained * mu + (1 - beta) * grad`, used as `mu / mass`."""

    beta: jax.Array
    retained: jax.Array
    mass: jax.Array
    next_mass: jax.Array  # One step on, for Nesterov's look ahead.
    restarted: jax.Array
    curvature: jax.Array
    variance: jax.Array
    memory: Any


class Rule(Protocol):
    """How a variant turns sums over all coordinates into a momentum coefficient."""

    needs_params: ClassVar[bool]

    def init(self, dtype: Any) -> Any:
        """The rule's scalars before the first step."""

    def terms(self, leaf: Leaf) -> Terms:
        """The arrays whose sums `decide` receives."""

    def decide(self, signals: Signals, memory: Any, hyper: Hyperparameters) -> Decision:
        """This step's choice."""


def damped(curvature: jax.Array, variance: jax.Array, hyper: Hyperparameters) -> jax.Array:
    """The momentum coefficient; 0 if a signal in use has overflowed."""
    damping = weighted(hyper.curvature_sensitivity, curvature)
    damping += weighted(hyper.variance_sensitivity, variance)
    return ratio(hyper.b1, 1 + damping, otherwise=0)
