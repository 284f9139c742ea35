"""Small array operations, in the forms that XLA compiles quickest."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# XLA hands larger reductions, and all matrix products, to a library.
MAX_FUSED = 4095
# A larger array is computed, and not compiled in as a constant.
_MAX_CONSTANT = 2**14
# Scalars with a fixed dtype, for the carry of a loop. Unlike JAX's, they cost nothing to make.
NO: Any = np.False_
YES: Any = np.True_
integer: Any = np.int32


def dot(a: Array, b: Array) -> Array:
    """`a @ b` as a reduction, which fuses with its neighbours and is never in TF32."""
    return lax.reduce_sum(a * b, (0,))


def long_dot(a: Array, b: Array) -> Array:
    """The same for long vectors that are stored already, which a library reads in one pass."""
    return jnp.dot(a, b, precision="highest")


def norm(vector: Array) -> Array:
    """The Euclidean length."""
    return lax.sqrt(dot(vector, vector))


def matvec(matrix: Array, vector: Array) -> Array:
    """`matrix @ vector`. A small one is a reduction, as in `dot`."""
    if matrix.size > MAX_FUSED:
        return jnp.dot(matrix, vector, precision="highest")
    return lax.reduce_sum(matrix * lax.broadcast_in_dim(vector, matrix.shape, (1,)), (1,))


def vecmat(vector: Array, matrix: Array) -> Array:
    """`vector @ matrix`, likewise, with no transposed copy."""
    if matrix.size > MAX_FUSED:
        return jnp.dot(vector, matrix, precision="highest")
    return lax.reduce_sum(matrix * lax.broadcast_in_dim(vector, matrix.shape, (0,)), (0,))


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`, likewise."""
    if a.size * b.shape[1] > MAX_FUSED:
        return jnp.dot(a, b, precision="highest")
    return jnp.sum(a[:, :, None] * b[None, :, :], axis=1)


def diagonal(matrix: Array) -> Array:
    """A strided slice, which fuses where `jnp.diagonal` gathers."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` over two pytrees of the same shapes and dtypes."""
    return jax.tree.map(lambda a, b: lax.select(condition, a, b), if_true, if_false)


def first_case(*cases: tuple[Array, Any], otherwise: Any) -> Array:
    """The code of the first case whose condition holds."""

    def as_code(code: Any) -> Any:
        return np.int32(code) if isinstance(code, int) else code

    for condition, code in reversed(cases):
        otherwise = lax.select(condition, as_code(code), as_code(otherwise))
    return otherwise


def generic_vector(like: Array) -> Any:
    """Fixed signs and sizes with no pattern, so that no symmetry of f hides a direction."""
    if like.size > _MAX_CONSTANT:
        return scrambled(like, 0)
    uniform = np.random.default_rng(0).uniform(-0.5, 0.5, like.size)
    return (uniform + 0.5 * np.sign(uniform)).astype(like.dtype)


def scrambled(like: Array, salt: Any) -> Array:
    """The same from a hash of each index and `salt`. Unlike `jax.random`, it fuses."""
    bits = lax.iota(np.uint32, like.size) + jnp.asarray(salt, np.uint32) * np.uint32(0x9E3779B9)
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):  # The finaliser of MurmurHash3.
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    uniform = bits.astype(np.int32).astype(like.dtype) * 2.0**-32
    return uniform + jnp.where(uniform < 0, -0.5, 0.5).astype(like.dtype)
