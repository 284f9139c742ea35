"""The interface that dense and sparse Hessians share, and the products they are built from."""

from collections.abc import Callable
from typing import Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.cpu import fits_one_kernel
from optiq_optax._optiq.dense import SMALL, DenseHessian
from optiq_optax._optiq.objective import Objective

# A batch of products holds one copy of each intermediate per product. The first figure keeps the
# largest of them in cache. A CPU needs some width to reuse the data it reads, so it may exceed
# that, but never the second figure.
_CACHE_BYTES = 2**22
_MEMORY_BYTES = 2**27
_USEFUL_WIDTH = 64


class Factor(Protocol):
    """A factored block of a Hessian."""

    @property
    def ok(self) -> Array:
        """Whether the block is positive definite. If not, `solve` means nothing."""

    def solve(self, rhs: Array) -> Array:
        """The block's inverse times `rhs`, and zero outside the block."""


class Hessian(Protocol):
    """A symmetric matrix H."""

    @property
    def entries(self) -> Array:
        """The stored numbers."""

    def diagonal(self) -> Array:
        """The diagonal of H."""

    def multiply(self, vector: Array) -> Array:
        """H times a vector."""

    def multiply_abs(self, vector: Array) -> Array:
        """|H|, entry by entry, times a vector."""

    def scaled(self, weights: Array) -> Self:
        """diag(weights) H diag(weights), with zero for entries that are not finite."""

    def factor(self, block: Array, shift: Array) -> Factor:
        """Factor the rows and columns in the mask `block`, with `shift` added to the diagonal."""


def batch_width(objective: Objective, useful: int) -> int:
    """How many Hessian-vector products to take at once."""
    each = objective.program.tangent_bytes
    return max(1, min(max(_CACHE_BYTES // each, useful), _MEMORY_BYTES // each))


def products(
    objective: Objective, x: Array, seed: Callable[[Array], Array], count: int, width: int
) -> Array:
    """Row k is the Hessian times `seed(k)`, computed at most `width` rows at a time."""
    batches = -(-count // width)
    indices = jnp.arange(batches * -(-count // batches)).reshape(batches, -1)
    _, product = jax.linearize(jax.grad(objective), x)
    # With the batch axis last, a gather or scatter in the objective moves whole cache lines.
    batched = jax.vmap(product, in_axes=1, out_axes=1)
    if width == 1:
        return lax.map(lambda index: product(seed(index)), indices.ravel())
    rows = lax.map(lambda batch: batched(jax.vmap(seed, out_axes=1)(batch)).T, indices)
    return rows.reshape(-1, x.size)[:count]


def dense_hessian(objective: Objective, x: Array) -> DenseHessian:
    """`jax.hessian`, in batches of columns if all at once would take too much memory."""
    width = batch_width(objective, _USEFUL_WIDTH)
    if x.size <= SMALL and not fits_one_kernel(jax.hessian(objective), x):
        # One column at a time needs no matrix product, and may keep the solve in one kernel.
        width = 1 if fits_one_kernel(jax.grad(objective), x) else width
    if width >= x.size:
        return DenseHessian(jax.hessian(objective)(x))
    unit = lambda k: (jnp.arange(x.size) == k).astype(x.dtype)  # noqa: E731
    return DenseHessian(products(objective, x, unit, x.size, width))
