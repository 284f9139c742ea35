"""Calls from compiled code to NumPy."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.buffer_callback import buffer_callback


def host_call(function: Callable[..., Any], shape: tuple[int, ...], *arrays: Array) -> Array:
    """`function(*arrays)` on the host. It must not keep or change its arguments.

    The result has `shape`, and the dtype of the first array.
    """
    result = jax.ShapeDtypeStruct(shape, arrays[0].dtype)

    def from_accelerator(*arrays: Array) -> Array:
        # The callback's thread does not see `with jax.enable_x64()`, and would round float64 to
        # float32. So everything travels as 32-bit words.
        words = [lax.bitcast_convert_type(array, jnp.uint32) for array in arrays]
        packed = jax.eval_shape(lambda x: lax.bitcast_convert_type(x, jnp.uint32), result)
        call = _OnWords(function, tuple((x.dtype, x.shape) for x in arrays), packed.shape)
        output = jax.pure_callback(call, packed, *words, vmap_method="sequential")
        return lax.bitcast_convert_type(output, result.dtype)

    # On a CPU `pure_callback` copies its arguments on the thread pool that it is itself holding
    # up, which deadlocks a machine with few cores.
    in_place = buffer_callback(_OnBuffers(function), result, vmap_method="sequential")
    return lax.platform_dependent(*arrays, cpu=in_place, default=from_accelerator)


# These are dataclasses so that equal calls compare equal, and a new trace reuses compiled code.
@dataclasses.dataclass(frozen=True)
class _OnBuffers:
    function: Callable[..., Any]

    def __call__(self, context: Any, output: Any, *buffers: Any) -> None:
        np.asarray(output)[...] = self.function(*map(np.asarray, buffers))


@dataclasses.dataclass(frozen=True)
class _OnWords:
    function: Callable[..., Any]
    types: tuple[tuple[np.dtype, tuple[int, ...]], ...]
    packed_shape: tuple[int, ...]

    def __call__(self, *words: Array) -> np.ndarray:
        arrays = [
            np.asarray(packed).ravel().view(dtype).reshape(shape)
            for packed, (dtype, shape) in zip(words, self.types, strict=True)
        ]
        output = np.asarray(self.function(*arrays), arrays[0].dtype)
        return output.ravel().view(np.uint32).reshape(self.packed_shape)
