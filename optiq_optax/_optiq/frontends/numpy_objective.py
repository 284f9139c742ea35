"""A NumPy function with its derivatives, dressed as a JAX function."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import scipy.sparse
from jax import Array

from optiq_optax._optiq.arrays import dot
from optiq_optax._optiq.tracing.host import host_call

_HANDLES = itertools.count()
# The functions go by a handle, which is data, so that all of one size share a compiled solver.
_OPEN: dict[int, "_Functions"] = {}


class _Functions:
    """An exception cannot cross compiled code. It waits here while NaN ends the solve."""

    def __init__(self, args: tuple, functions: dict[str, Callable[..., Any]]) -> None:
        self.args, self.functions = args, functions
        self.error: BaseException | None = None

    def call(self, name: str, x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        try:
            if self.error is None:
                # The solver tries points where f overflows, and backs off by itself.
                with jax.enable_x64(), np.errstate(all="ignore"):
                    return _checked(name, self.functions[name](x.copy(), *self.args), shape)
        except BaseException as error:
            self.error = error
        return np.full(shape, np.nan)


def _checked(name: str, output: Any, shape: tuple[int, ...]) -> np.ndarray:
    if scipy.sparse.issparse(output) or hasattr(output, "matvec"):
        output = output @ np.eye(shape[0])
    array = np.asarray(output, float)
    if array.size != np.prod(shape):
        raise ValueError(f"{name} returned shape {array.shape}, but {shape} was expected.")
    return array.reshape(shape)


def _host_value(x: np.ndarray, handle: np.ndarray) -> np.ndarray:
    return _OPEN[int(handle)].call("fun", x, ())


def _host_grad(x: np.ndarray, handle: np.ndarray) -> np.ndarray:
    return _OPEN[int(handle)].call("jac", x, x.shape)


def _host_hessian(x: np.ndarray, handle: np.ndarray) -> np.ndarray:
    return _OPEN[int(handle)].call("hess", x, x.shape * 2)


def with_derivatives(
    fun: Callable[..., Array], jac: Callable[..., Array], hess: Callable[..., Array]
) -> Callable[..., Array]:
    """`fun(x, data)`, whose derivatives in x JAX will take from `jac` and `hess`."""
    value, grad = jax.custom_jvp(fun), jax.custom_jvp(jac)
    value.defjvps(lambda move, _, x, data: dot(grad(x, data), move), None)
    grad.defjvps(lambda move, _, x, data: hess(x, data) @ move, None)
    return value


on_host = with_derivatives(
    lambda x, handle: host_call(_host_value, (), x, handle),
    lambda x, handle: host_call(_host_grad, x.shape, x, handle),
    lambda x, handle: host_call(_host_hessian, x.shape * 2, x, handle),
)


@contextlib.contextmanager
def opened(args: tuple, **functions: Callable[..., Any]) -> Iterator[np.ndarray]:
    """A handle for `fun`, `jac` and `hess`. Leaving raises whatever they raised."""
    handle = next(_HANDLES)
    _OPEN[handle] = wrapped = _Functions(args, functions)
    try:
        yield np.array(handle, np.int32)
    finally:
        del _OPEN[handle]
    if wrapped.error is not None:
        raise wrapped.error
