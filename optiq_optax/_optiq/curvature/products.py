"""Hessian-vector products, in batches that bound the memory."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.tracing import columns
from optiq_optax._optiq.tracing.modes import in_batches
from optiq_optax._optiq.tracing.objective import Objective
from optiq_optax._optiq.tracing.squares import Squares

# A batch of products holds one copy of each intermediate per product. A CPU needs some width to
# reuse the data it reads, so a batch may exceed its share of the cache, but never this.
_MEMORY_BYTES = 2**27


def batch_width(objective: Objective, useful: int, cache_bytes: int) -> int:
    """How many Hessian-vector products to take at once, for the largest intermediate to fit."""
    each = objective.tangent_bytes
    return max(1, min(max(cache_bytes // each, useful), _MEMORY_BYTES // each))


def products(
    objective: Objective,
    x: Array,
    seed: Callable[[Array], Array],
    count: int,
    width: int,
    units: Array | None = None,
) -> Array:
    """Row k is the Hessian times `seed(k)`, computed at most `width` rows at a time.

    `units` says whether the seeds are unit vectors.
    """

    def hessian(objective: Objective) -> Array:
        product = objective.hessian_product(x)
        if objective.program.mode.second == "differences" and objective.hessian_data is None:
            return lax.map(lambda k: product(seed(k)), jnp.arange(count))  # Each has its own loop.
        if units is not None and objective.program.is_plain:
            product = columns.reading(product, x, units)
        return _batched(product, seed, count, width)

    return exact_or(objective, hessian, lambda f: _batched(f.gram_product(x), seed, count, width))


def exact_or(
    objective: Objective, hessian: Callable[[Objective], Array], gram: Callable[[Squares], Array]
) -> Array:
    """`hessian(objective)`, unless it is a sum of squares that has been told to give JᵀJ."""
    if not isinstance(objective, Squares) or objective.exact is None:
        return hessian(objective)
    plain = dataclasses.replace(objective, exact=None)
    if objective.exact is False:
        return gram(plain)
    return lax.cond(objective.exact, lambda: hessian(plain), lambda: gram(plain))


def _batched(
    product: Callable[[Array], Array], seed: Callable[[Array], Array], count: int, width: int
) -> Array:
    # With the batch axis last, a gather or scatter in the objective moves whole cache lines.
    batched = jax.vmap(product, in_axes=1, out_axes=1)
    indices = in_batches(count, width)
    rows = lax.map(lambda batch: batched(jax.vmap(seed, out_axes=1)(batch)).T, indices)
    return rows.reshape(-1, rows.shape[-1])[:count]
