"""Calls from compiled code to NumPy."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def host_call(function: Callable[..., Any], shape: tuple[int, ...], *arrays: Array) -> Array:
    """`function(*arrays)` on the host. The result has `shape` and the dtype of the first array.

    Callbacks may run on a thread that does not see `with jax.enable_x64()`, where JAX would round
    float64 to float32. So everything travels as 32-bit words.
    """
    dtypes = [array.dtype for array in arrays]
    words = [lax.bitcast_convert_type(array, jnp.uint32) for array in arrays]
    result = jax.eval_shape(
        lambda: lax.bitcast_convert_type(jnp.zeros(shape, dtypes[0]), jnp.uint32)
    )
    call = _Call(function, tuple(dtypes), tuple(array.shape for array in arrays), result.shape)
    output = jax.pure_callback(call, result, *words, vmap_method="sequential")
    return lax.bitcast_convert_type(output, dtypes[0])


@dataclasses.dataclass(frozen=True)
class _Call:
    """Equal calls compare equal, so that a new trace can reuse compiled code."""

    function: Callable[..., Any]
    dtypes: tuple[np.dtype, ...]
    shapes: tuple[tuple[int, ...], ...]
    result_shape: tuple[int, ...]

    def __call__(self, *words: Array) -> np.ndarray:
        described = zip(words, self.dtypes, self.shapes, strict=True)
        arrays = [
            np.ravel(np.asarray(w)).view(dtype).reshape(shape) for w, dtype, shape in described
        ]
        output = np.asarray(self.function(*arrays), self.dtypes[0])
        return output.ravel().view(np.uint32).reshape(self.result_shape)
