"""Conjugate gradients that stop where the curvature is not positive."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import NO, integer, long_dot

# A singular system may never converge, but negative curvature may still lie ahead. So the iteration
# goes on for this many times as long as it took to meet a flat direction.
_PATIENCE = 4


class Iterate(NamedTuple):
    """The state of the iteration for A s = b.

    Attributes:
        residual: b - A s, in the rows outside the block too.
        direction: The next move, or the one along which the curvature was not positive.
        square: The squared length of the residual, by the preconditioner.
        curvature: That of A along the last direction.
        count: The number of products.
        soft: The count at which a direction's curvature was first below the `floor`, or else 0.
    """

    solution: Array
    residual: Array
    direction: Array
    square: Array
    curvature: Array
    count: Array  # type: ignore[assignment]
    soft: Array


def solve(
    multiply: Callable[[Array], Array],
    inverse: Array,
    rhs: Array,
    tolerance: Any,
    limit: Any,
    outside: Array | None = None,
    floor: float = 0.0,
) -> tuple[Iterate, Array]:
    """The last iterate, and whether its residual is within `tolerance` times the first.

    Args:
        multiply: The product with a symmetric matrix A.
        inverse: The inverse of a diagonal preconditioner. It is 0 outside the block to solve for.
        limit: The most products to take.
        outside: The solution outside the block.
        floor: A curvature below this, relative to the preconditioner, could be rounding.
    """
    # In this unit no square overflows or vanishes.
    unit = jnp.max(jnp.abs(rhs) * lax.sqrt(inverse))
    unit = jnp.where(unit > 0, unit, 1)
    residual = rhs / unit
    direction = inverse * residual
    first, given = long_dot(direction, residual), NO
    if outside is not None:  # It goes in as the first move, to share the compiled product.
        given = jnp.any(outside != 0)
        direction = lax.select(given, outside / unit, direction)

    def open_(last: Iterate) -> Array:
        return (last.square > tolerance**2 * first) | (given & (last.count == 0))

    def going(carry: tuple[Iterate, Array]) -> Array:
        last = carry[0]
        patient = (last.soft == 0) | (last.count < _PATIENCE * last.soft)
        return open_(last) & (last.curvature > 0) & (last.count < limit) & patient

    def advance(carry: tuple[Iterate, Array]) -> tuple[Iterate, Array]:
        (solution, residual, direction, square, _, count, soft), span = carry
        product, forced = multiply(direction), given & (count == 0)
        curvature = jnp.where(forced, 1, long_dot(direction, product))
        length = jnp.where(forced, 1, jnp.where(curvature > 0, square / curvature, 0))
        residual -= length * product
        scaled = inverse * residual
        new = long_dot(scaled, residual)
        turned = (
            jnp.where(curvature > 0, scaled, 0) + jnp.where(forced, 0, new / square) * direction
        )
        soft = jnp.where((soft == 0) & (curvature < floor * span), count + 1, soft)
        solution += length * direction
        iterate = Iterate(solution, residual, turned, new, curvature, count + 1, soft)
        return iterate, new + (new / square) ** 2 * span  # The squared length of `turned`.

    zeros, none = jnp.zeros_like(rhs), integer(0)
    start = Iterate(zeros, residual, direction, first, jnp.ones_like(first), none, none)
    last = lax.while_loop(going, advance, (start, first))[0]
    solved = ~open_(last) & (last.curvature > 0)
    return last._replace(solution=unit * last.solution, residual=unit * last.residual), solved
