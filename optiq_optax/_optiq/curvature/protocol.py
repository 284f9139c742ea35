"""What the solver asks of a Hessian. Each form is one file that provides it."""

from typing import Any, NamedTuple, Protocol, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from optiq_optax._optiq.tracing.objective import Objective


class Factor(Protocol):
    """A block of the Hessian with a shift on its diagonal, ready to solve with."""

    @property
    def ok(self) -> Array:
        """Whether it is positive definite. If not, `solve` means nothing."""

    def solve(self, rhs: Array) -> Array:
        """Its inverse times `rhs`, and zero outside the block."""


class Hidden(NamedTuple):
    """How many directions have been found to have real curvature below rounding, or none.

    `softest` is the one with the least curvature in a better basis. It is 0 if none was needed.
    """

    real: Any = np.int32(0)
    flat: Any = np.int32(0)
    softest: Any = None


class Curvature(Protocol):
    """A pytree that stands for the Hessian H at one point. Entries that are not finite are 0."""

    @property
    def complete(self) -> Array:
        """False if the form is known to miss part of H."""

    @property
    def entries(self) -> Array:
        """The numbers that `matrix` is made from."""

    def _replace(self, *, entries: Array) -> Self:
        """The same with other entries, as for a named tuple."""

    def evaluate(
        self, objective: Objective, x: Array, moved: Array, soft: Array
    ) -> tuple[Self, Array]:
        """H at `x`, and how many Hessians that took.

        Unless `x` has `moved`, what is known of H still holds. `soft` marks a block that is to
        be resolved beyond the rounding of its entries.
        """

    def entries_at(self, objective: Objective, x: Array) -> Array:
        """The `entries` that `evaluate` would give, by operations that have derivatives."""

    def diagonal(self) -> Array:
        """The diagonal of H, which gives each variable its scale."""

    def multiply(self, vector: Array) -> Array:
        """H times a vector."""

    def magnitude(self, vector: Array) -> Array:
        """The size of the terms in a product: about |H|, entry by entry, times `vector`."""

    def factor(self, block: Array, shift: Array) -> Factor:
        """Factor the rows and columns in the mask `block`, with `shift` and `ridge` added."""

    def empty_factor(self) -> Factor:
        """The factor of no variables, which costs nothing."""

    def resolves(self, block: Array) -> Array:
        """Whether `evaluate` would gain nothing from being told that `block` is soft."""

    def hidden(self) -> Hidden:
        """What is known of the directions whose curvature is below the rounding of the entries."""

    def matrix(self) -> Any:
        """H as users get it."""


class Form(Protocol):
    """A pytree that says which kind of `Curvature` a solve uses."""

    def blank(self, x: Array, xp: Any) -> Curvature:
        """Zeros of the right shapes, made with `xp`, which is NumPy or `jax.numpy`."""

    def spare_gradients(self, n: int) -> tuple[int, int]:
        """How many gradients a step may spend to save a Hessian, early in a solve and later."""


def ridge(diagonal: Array) -> Array:
    """The rounding of a diagonal. Added to it, it makes a singular block solvable."""
    return 2 * float(jnp.finfo(diagonal.dtype).eps) * jnp.abs(diagonal)
