"""A NumPy function with its derivatives, dressed as a JAX function."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jax import Array

from optiq_optax._optiq.arrays import dot, matvec
from optiq_optax._optiq.frontends.numpy_differences import FromGradients, FromValues, FromVectors
from optiq_optax._optiq.tracing.host import host_call

_HANDLES = itertools.count()
# The functions go by a handle, which is data, so that all of one size share a compiled solver.
_OPEN: dict[int, Functions] = {}


class Functions:
    """SciPy's `fun`, `jac`, `hess` and `hessp`, with differences for those that are not given.

    Attributes:
        calls: How often each has been called.
        uses_jax: Whether any has returned a JAX array.
        pattern: Every entry that a sparse `hess` has stored so far.
        constraints: For each, its values, its Jacobian, and that matrix's change along a move.
        error: An exception cannot cross compiled code. It waits here while NaN ends the solve.
    """

    def __init__(self, given: dict[str, Any], args: tuple, box: Any, sparse: bool) -> None:
        self.given = {name: function for name, function in given.items() if callable(function)}
        self.args, self.calls = args, collections.Counter[str]()
        self.uses_jax = False
        self.pattern = scipy.sparse.csr_array(box[0].shape * 2, dtype=bool)
        self.error: BaseException | None = None
        self._from_values = FromValues(self.value, box)
        self._from_gradients = FromGradients(self.grad, box, sparse)
        self._box, self.constraints = box, list[dict[str, Callable[..., np.ndarray]]]()
        self._last: tuple[np.ndarray, Any] | None = None

    def _call(self, name: str, shape: tuple[int, ...], *inputs: np.ndarray) -> Any:
        self.calls[name] += 1
        output = self.given[name](*(array.copy() for array in inputs), *self.args)
        self.uses_jax |= isinstance(output, jax.Array)
        if name == "hess" and (scipy.sparse.issparse(output) or hasattr(output, "matvec")):
            if output.shape == shape:
                return output
        elif np.size(output) == np.prod(shape):
            return np.array(output, float).reshape(shape)
        raise ValueError(f"{name} returned shape {np.shape(output)}, but {shape} was expected.")

    def value(self, x: np.ndarray) -> np.ndarray:
        return self._call("fun", (), x)

    def grad(self, x: np.ndarray) -> np.ndarray:
        return self._call("jac", x.shape, x) if "jac" in self.given else self._from_values.grad(x)

    def hessian(self, x: np.ndarray) -> Any:
        """An array, a sparse matrix or a linear operator. The last one is kept."""
        if self._last is None or not np.array_equal(self._last[0], x):
            x = x.copy()
            self._last = x, self._hessian(x)
        return self._last[1]

    def _hessian(self, x: np.ndarray) -> Any:
        if "hess" in self.given:
            matrix = self._call("hess", x.shape * 2, x)
            if scipy.sparse.issparse(matrix):
                matrix = scipy.sparse.csr_array(matrix)
                stored = np.ones(matrix.nnz, bool), matrix.indices, matrix.indptr
                self.pattern = self.pattern + scipy.sparse.csr_array(stored, matrix.shape)
            return matrix
        if "hessp" in self.given:
            return scipy.sparse.linalg.LinearOperator(
                x.shape * 2, lambda v: self._call("hessp", x.shape, x, v.ravel()), dtype=float
            )
        return (self._from_gradients if "jac" in self.given else self._from_values).hessian(x)

    def dense_hessian(self, x: np.ndarray) -> np.ndarray:
        matrix = self.hessian(x)
        return matrix if isinstance(matrix, np.ndarray) else matrix @ np.eye(x.size)

    def product(self, x: np.ndarray, vector: np.ndarray) -> np.ndarray:
        return self.hessian(x) @ vector

    def difference(self, x: np.ndarray, vector: np.ndarray) -> np.ndarray:
        return self._from_gradients.product(x, vector)

    def add_constraint(self, fun: Any, jac: Any, args: Any, x0: np.ndarray) -> tuple[int, int]:
        """Its index in `constraints`, and its number of rows."""

        def values(x: np.ndarray) -> np.ndarray:
            return np.array(fun(x.copy(), *args), float).ravel()

        def given(x: np.ndarray) -> np.ndarray:
            matrix = jac(x.copy(), *args)
            matrix = matrix.toarray() if scipy.sparse.issparse(matrix) else matrix
            return np.array(matrix, float).reshape(count, x.size)

        count = values(x0).size
        jacobian = given if callable(jac) else FromVectors(values, self._box, x0).jacobian
        change = FromGradients(jacobian, self._box, sparse=False).product
        self.constraints.append({"values": values, "jacobian": jacobian, "change": change})
        return len(self.constraints) - 1, count


def _on_host(
    method: Callable[..., np.ndarray], rank: int, leading: tuple[int, ...] = ()
) -> Callable[..., Array]:
    """`method` as a JAX function of `(x, handle, *others)`. After `leading`, it has `rank` axes."""

    def call(x: np.ndarray, handle: np.ndarray, *others: np.ndarray) -> np.ndarray:
        functions = _OPEN[int(handle)]
        try:
            if functions.error is None:
                # The solver tries points where f overflows, and backs off by itself.
                with jax.enable_x64(), np.errstate(all="ignore"):
                    return method(functions, x, *others)
        except BaseException as error:
            functions.error = error
        return np.full(leading + x.shape * rank, np.nan)

    return lambda x, *rest: host_call(call, leading + x.shape * rank, x, *rest)


def with_derivatives(
    fun: Callable[..., Array], jac: Callable[..., Array], product: Callable[..., Array]
) -> Callable[..., Array]:
    """`fun(x, data)`, whose derivatives JAX will take from `jac` and `product(x, data, move)`."""
    value, grad = jax.custom_jvp(fun), jax.custom_jvp(jac)
    value.defjvps(lambda move, _, x, data: dot(grad(x, data), move), None)
    grad.defjvps(lambda move, _, x, data: product(x, data, move), None)
    return value


_value, _grad = _on_host(Functions.value, 0), _on_host(Functions.grad, 1)
_dense = _on_host(Functions.dense_hessian, 2)
dense = with_derivatives(_value, _grad, lambda x, handle, move: _dense(x, handle) @ move)
by_products = with_derivatives(_value, _grad, _on_host(Functions.product, 1))
by_differences = with_derivatives(_value, _grad, _on_host(Functions.difference, 1))


@functools.cache
def constraint(index: int, count: int) -> Callable[..., Array]:
    """The constraint with this index and number of rows, as a function of `(x, handle)`."""

    def part(name: str, rank: int) -> Callable[..., Array]:
        return _on_host(lambda own, *inputs: own.constraints[index][name](*inputs), rank, (count,))

    values, jacobian = jax.custom_jvp(part("values", 0)), jax.custom_jvp(part("jacobian", 1))
    change = part("change", 1)
    values.defjvps(lambda move, _, x, handle: matvec(jacobian(x, handle), move), None)
    jacobian.defjvps(lambda move, _, x, handle: change(x, handle, move), None)
    return values


@contextlib.contextmanager
def opened(functions: Functions) -> Iterator[np.ndarray]:
    """The handle for the functions above. Leaving raises whatever the functions raised."""
    handle = next(_HANDLES)
    _OPEN[handle] = functions
    try:
        yield np.array(handle, np.int32)
    finally:
        del _OPEN[handle]
    if functions.error is not None:
        raise functions.error
