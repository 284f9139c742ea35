"""Residuals, traced once into f = |r|² / 2, which also offers r, its Jacobian J and JᵀJ."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from optiq_optax._optiq.arrays import matmul
from optiq_optax._optiq.tracing import devices, modes
from optiq_optax._optiq.tracing.capture import Capture, capture, full_precision, real_arrays
from optiq_optax._optiq.tracing.fingerprint import fingerprint
from optiq_optax._optiq.tracing.objective import (
    Layout,
    Objective,
    capture_hessian,
    identify,
    largest_dependent,
    on_each_device,
)
from optiq_optax._optiq.tracing.rows import Chunks

# The work on a chunk of rows should stay in cache, which holds about this many numbers. But a
# matrix product needs some hundreds of rows to run at speed, and may use that many to have them.
_CACHE, _USEFUL_ROWS, _MEMORY = 2**15, 1024, 2**24


class Residuals(NamedTuple):
    """What the user passed: a function and its data for each group, and whether as tuples."""

    functions: tuple[Callable[..., Any], ...]
    data: tuple[Any, ...]
    grouped: bool


@dataclasses.dataclass(frozen=True)
class Group:
    """One function of residuals.

    Attributes:
        jaxpr: For one row, from the shared data, the row's leaves and x's, to the leaves of the
            residuals and then of aux.
        outputs: The structure of (residuals, aux).
        sizes: Those of the residuals' leaves, for one row.
        num_leaves: Of a row.
        chunks: `None` without data.
        work: About how many numbers the largest intermediate of one row holds.
    """

    jaxpr: core.Jaxpr = dataclasses.field(compare=False, repr=False)
    key: Hashable = dataclasses.field(repr=False)
    outputs: Any
    sizes: tuple[int, ...]
    num_leaves: int
    chunks: Chunks | None
    work: int

    @property
    def count(self) -> int:
        return sum(self.sizes) * (self.chunks.count if self.chunks else 1)


class _Bound(NamedTuple):
    """A group with its data."""

    group: Group
    shared: list[Any]
    rows: list[Any]

    def outputs(self, leaves: list[Array], row: list[Array]) -> list[Array]:
        inputs, jaxpr = [*self.shared, *row, *leaves], self.group.jaxpr
        inputs = list(map(devices.vary, inputs, map(devices.varying, jaxpr.invars), strict=True))
        return jax.core.eval_jaxpr(jaxpr, [], *inputs)

    def vector(self, leaves: list[Array], row: list[Array]) -> Array:
        parts = self.outputs(leaves, row)[: len(self.group.sizes)]
        dtype = np.result_type(*(leaf.dtype for leaf in leaves))
        return jnp.concatenate([jnp.ravel(part).astype(dtype) for part in parts])

    def sum(self, each: Callable[[list], Array], total: Callable[[Array], Array]) -> Array:
        """The sum over the chunks of `total`, which gets `each(row)` of all their rows, joined."""

        def chunk(rows: list[Array], new: Array | None) -> Array:
            stacked = jax.vmap(each)(rows)
            if new is not None:
                stacked = jnp.where(jnp.expand_dims(new, range(1, stacked.ndim)), stacked, 0)
            return total(stacked.reshape(-1, *stacked.shape[2:]))

        chunks = self.group.chunks
        return chunks.sum(chunk, self.rows) if chunks else total(each([]))

    def map(self, each: Callable[[list], Any]) -> Any:
        return self.group.chunks.map(each, self.rows) if self.group.chunks else each([])


def _bind(groups: tuple[Group, ...], data: list[Any]) -> Iterator[_Bound]:
    """`data` is what the groups share, and then the rows of each."""
    start = end = len(data) - sum(group.num_leaves for group in groups)
    for group in groups:
        end += group.num_leaves
        yield _Bound(group, data[:start], data[end - group.num_leaves : end])


def _total(terms: Iterator[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def _static() -> Any:
    return dataclasses.field(metadata={"static": True}, kw_only=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Squares(Objective):
    """Half a sum of squares.

    Attributes:
        grouped: Whether the user's residuals and aux come as a tuple over the groups.
        forward: Whether the residuals have derivatives in forward mode.
        exact: Whether a curvature form is to take the Hessian, and not JᵀJ. It may be traced.
    """

    groups: tuple[Group, ...] = _static()
    grouped: bool = _static()
    forward: bool = _static()
    exact: Any = None

    @property
    def num_residuals(self) -> int:
        return sum(group.count for group in self.groups)

    @property
    def tangent_bytes(self) -> int:
        """Derivatives work on one chunk at a time."""
        layout, chunked = self.program.layout, [group for group in self.groups if group.chunks]
        if all(group.chunks.number == 1 for group in chunked):  # type: ignore[union-attr]
            return self.program.tangent_bytes
        each = (group.work * (group.chunks.size if group.chunks else 1) for group in self.groups)
        return max(layout.size, *each) * layout.dtype.itemsize

    def _bound(self) -> Iterator[_Bound]:
        return _bind(self.groups, self.data)

    def _leaves(self, x: Array) -> list[Array]:
        return jax.tree.leaves(self.program.layout.unravel(x))

    def _typed(self, function: Callable[..., Any], *vectors: Any) -> Any:
        with full_precision():
            return devices.typed(function, self.program.axes, self, *vectors)

    def outputs(self, x: Array) -> tuple[Any, Any]:
        """The residuals and aux as the user's functions return them, stacked over the rows."""
        pairs = [
            each.group.outputs.unflatten(each.map(functools.partial(each.outputs, self._leaves(x))))
            for each in self._bound()
        ]
        residuals, aux = zip(*pairs, strict=True) if self.grouped else pairs[0]
        return residuals, aux if jax.tree.leaves(aux) else None

    def _row_jacobian(self, each: _Bound, x: Array, row: list[Array]) -> Array:
        """By whichever mode takes fewer passes."""
        size, work = sum(each.group.sizes), each.group.work

        def vector(x: Array) -> Array:
            return each.vector(self._leaves(x), row)

        def passes(linear: Callable[[Array], Array], count: int) -> Array:
            def batch(indices: Array) -> Array:
                return jax.vmap(linear)((indices[:, None] == jnp.arange(count)).astype(x.dtype))

            width = max(_MEMORY // work, 1)
            if count <= width:
                return batch(jnp.arange(count))
            return jnp.concatenate(lax.map(batch, modes.in_batches(count, width)))[:count]

        if self.forward and (x.size <= size or self.program.mode.first == "forward"):
            return passes(lambda seed: jax.jvp(vector, (x,), (seed,))[1], x.size).T
        value, pull_back = jax.vjp(vector, x)
        return passes(lambda seed: pull_back(devices.vary(seed, devices.varying(value)))[0], size)

    def jacobian(self, x: Array) -> Array:
        """J, a row at a time: the Jacobian of the whole would pass over all the data for each."""

        def take(self: Squares, x: Array) -> Array:
            parts = [e.map(functools.partial(self._row_jacobian, e, x)) for e in self._bound()]
            return jnp.concatenate([part.reshape(-1, x.size) for part in parts])

        return self._typed(take, x)

    def gram(self, x: Array, transform: Callable[[Array], Array] = lambda rows: rows) -> Array:
        """AᵀA, where `transform` turns rows of J into rows of A."""

        def total(rows: Array) -> Array:
            rows = transform(rows)
            if sharding := devices.explicit(rows):
                return jnp.dot(rows.T, rows, out_sharding=sharding.update(spec=jax.P()))
            return matmul(rows.T, rows)

        def take(self: Squares, x: Array) -> Array:
            rows = self._row_jacobian
            return _total(e.sum(functools.partial(rows, e, x), total) for e in self._bound())

        return self._typed(take, x)

    def gram_product(self, x: Array) -> Callable[[Array], Array]:
        """The function that multiplies a vector by JᵀJ."""
        return lambda move: self._pull_back(lambda r, x, move: self._jvp(r, x, move)[1], x, move)

    def bend(self, x: Array, step: Array, end: Array) -> Array:
        """Jᵀ(r(end) - r - J step), with J and r at `x`: how far `end` misses the linear model."""

        def miss(vector: Callable[[Array], Array], x: Array, step: Array, end: Array) -> Array:
            value, change = self._jvp(vector, x, step)
            return vector(end) - value - change

        return self._pull_back(miss, x, step, end)

    def _jvp(self, vector: Callable[[Array], Array], x: Array, move: Array) -> tuple[Array, Array]:
        if self.forward:
            return jax.jvp(vector, (x,), (move,))
        value, pull_back = jax.vjp(vector, x)
        return value, jax.vjp(pull_back, value)[1]((move,))[0]

    def _pull_back(self, weights: Callable[..., Array], x: Array, *others: Array) -> Array:
        """Jᵀw, where a row's part of w is `weights(its residuals as a function, x, *others)`."""

        def take(self: Squares, x: Array, *others: Array) -> Array:
            def terms(each: _Bound, near: Array, row: list[Array]) -> Array:
                def vector(x: Array) -> Array:
                    return each.vector(self._leaves(x), row)

                return weights(vector, x, *others) * vector(near)

            def weighted(near: Array) -> Array:
                return _total(
                    e.sum(functools.partial(terms, e, near), jnp.sum) for e in self._bound()
                )

            return self.program.mode.value_and_grad(weighted, x)[1]

        return self._typed(take, x, *others)


def _half_square(vector: Array) -> Array:
    return 0.5 * jnp.sum(vector * vector)


@full_precision()
def trace_squares(
    residuals: Residuals,
    x: chex.ArrayTree,
    args: tuple,
    has_aux: bool,
    hessian: Callable[..., Any] | None = None,
) -> Squares:
    """Trace each function on one row of its data, and f on all of them."""
    mapped = bool(jax.sharding.get_abstract_mesh().manual_axes)

    def one_row(leaf: Any) -> Any:
        return leaf[0] if mapped else jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype)

    def checked(inputs: tuple[tuple, chex.ArrayTree], *args: Any) -> list[tuple[Any, Any]]:
        rows, x = inputs
        return [
            _checked(function(x, *([] if row is None else [row]), *args), has_aux)
            for function, row in zip(residuals.functions, rows, strict=True)
        ]

    rows, layout = jax.tree.map(one_row, residuals.data), Layout.of(x)
    if mapped:

        def everything(x: chex.ArrayTree, *args: Any) -> Array:
            return _total(map(jnp.sum, jax.tree.leaves([r for r, _ in checked((rows, x), *args)])))

        x = on_each_device(everything, x, args)
    own = capture_hessian(hessian, x, args)
    # The rows go in with x, since `capture` may hand over `args` as they are, untraced.
    return capture(checked, (rows, x), args, lambda each: _sum(each, residuals, x, own, layout))


def _sum(
    captured: Capture, residuals: Residuals, x: chex.ArrayTree, own: Capture | None, layout: Layout
) -> Squares:
    """The objective for a trace of one row of each group."""
    groups = tuple(_groups(captured, residuals.data, layout))
    arguments = captured.arguments + jax.tree.leaves(residuals.data)
    rounded = [var.aval.dtype for g in groups for var in g.jaxpr.outvars[: len(g.sizes)]]  # type: ignore[attr-defined]

    def value(data: list[Any], leaves: list[Array]) -> tuple[Array, None]:
        terms = (
            e.sum(functools.partial(e.vector, leaves), _half_square) for e in _bind(groups, data)
        )
        return _total(terms).astype(min(rounded, key=lambda dtype: dtype.itemsize)), None

    inputs = captured.constants + arguments, jax.tree.leaves(x)
    whole = Capture.of(jax.make_jaxpr(value)(*inputs), (0, None), captured.constants, arguments)
    objective = identify(whole, own, layout)
    forward = objective.program.mode.first == "forward" or not fingerprint(captured.jaxpr, 1).opaque
    forward = forward or modes.has_forward(functools.partial(value, inputs[0]), inputs[1])
    fields = {field.name: getattr(objective, field.name) for field in dataclasses.fields(objective)}
    return Squares(**fields, groups=groups, grouped=residuals.grouped, forward=forward)


def _groups(captured: Capture, data: tuple[Any, ...], layout: Layout) -> Iterator[Group]:
    """Cut the trace of all the groups into one for each."""
    jaxpr, num_shared = captured.jaxpr, len(captured.constants) + len(captured.arguments)
    variables = jaxpr.invars[-len(layout.shapes) :]
    rows, results = iter(jaxpr.invars[num_shared:]), iter(jaxpr.outvars)
    for outputs, leaves in zip(
        captured.outputs.children(), map(jax.tree.leaves, data), strict=True
    ):
        row = [next(rows) for _ in leaves]
        outvars = [next(results) for _ in range(outputs.num_leaves)]
        own = _part(jaxpr, [*jaxpr.invars[:num_shared], *row, *variables], outvars)
        sizes = tuple(var.aval.size for var in outvars[: outputs.children()[0].num_leaves])  # type: ignore[attr-defined]
        work, chunks = max(largest_dependent(own, row or variables), sum(sizes)), None
        if leaves:
            numbers = max(layout.size * sum(sizes), work * min(layout.size, sum(sizes)))
            most = max(_CACHE // numbers, min(_USEFUL_ROWS, _MEMORY // numbers), 1)
            chunks = Chunks.of(len(leaves[0]), most)
        yield Group(own, fingerprint(own, 2).key, outputs, sizes, len(row), chunks, work)


def _part(jaxpr: core.Jaxpr, invars: list[Any], outvars: list[Any]) -> core.Jaxpr:
    """The equations that `outvars` need."""
    needed, equations = {var for var in outvars if isinstance(var, core.Var)}, []
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars):
            needed.update(var for var in equation.invars if isinstance(var, core.Var))
            equations.append(equation)
    effects = set().union(*(equation.effects for equation in equations))
    return jaxpr.replace(invars=invars, outvars=outvars, eqns=equations[::-1], effects=effects)


def _checked(output: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
        raise TypeError("With has_aux=True, the function must return a pair (residuals, aux).")
    residuals, aux = output if has_aux else (output, None)
    residuals = real_arrays(residuals, "residuals")
    if not sum(leaf.size for leaf in jax.tree.leaves(residuals)):
        raise ValueError(f"The residuals are empty: the function returned {residuals!r}.")
    return residuals, aux
