"""Trace a user's function of `(x, *args)` into a jaxpr that holds none of its data."""

import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from optiq_optax._optiq.tracing import constants, tables

_SORTED_BY_JAX = dict, collections.defaultdict


class Capture(NamedTuple):
    """A trace. The inputs of `jaxpr` are the constants, the arguments, then the leaves of x.

    Attributes:
        outputs: The structure of what the function returns.
        constants: The arrays that the function closed over.
        arguments: The arrays and floats in `args`.
    """

    jaxpr: core.Jaxpr
    outputs: Any
    constants: list[Any]
    arguments: list[Any]

    @classmethod
    def of(
        cls, closed: core.ClosedJaxpr, outputs: Any, constants: list[Any], arguments: list[Any]
    ) -> Capture:
        """For a trace that has `constants` among its inputs, and may have closed over more."""
        jaxpr = closed.jaxpr
        jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
        return cls(jaxpr, jax.tree.structure(outputs), [*closed.consts, *constants], arguments)


def real_arrays(tree: Any, name: str, hint: str = "") -> Any:
    """What a function returned, as arrays. `hint` is for a leaf that is not complex either."""

    def check(path: Any, leaf: Any) -> jax.Array:
        is_number = isinstance(leaf, jax.Array | np.ndarray | np.generic | float | int | complex)
        dtype = jnp.result_type(leaf) if is_number else type(leaf).__name__
        if is_number and jnp.issubdtype(dtype, jnp.floating):
            return jnp.asarray(leaf)
        is_complex = is_number and jnp.issubdtype(dtype, jnp.complexfloating)
        raise TypeError(
            f"The {name} must be real floating-point arrays, but {name}"
            f"{jax.tree_util.keystr(path)} has type {dtype}."
            + (
                " Return the real and the imaginary part, as (z.real, z.imag)."
                if is_complex
                else hint
            )
        )

    return jax.tree.map_with_path(check, tree)


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Accelerators round the inputs of a matrix product by default, too far for a Hessian."""
    chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    with jax.default_matmul_precision(chosen or "highest"):
        yield


def capture(
    fun: Callable[..., Any], x: chex.ArrayTree, args: tuple, finish: Callable[[Capture], Any]
) -> Any:
    """Trace `fun(x, *args)` with the first form of `args` that it and `finish` accept."""

    def eagerly(x: chex.ArrayTree, *args: Any) -> Any:
        with jax.ensure_compile_time_eval():
            return fun(x, *args)

    # Traced data can change without a new compilation. But a branch, a mask, a size, NumPy, or a
    # derivative rule that closes over `args` needs their values, or values computed from them.
    attempts = (fun, _is_data), (fun, lambda _: False), (eagerly, lambda _: False)
    errors = []
    for convert in _conversions(args):
        for function, is_data in attempts:
            try:
                return finish(_trace(function, x, args, is_data, convert))
            except Exception as error:
                errors.append(error)
    raise errors[1]  # What it raised on `args` as they were given.


def _conversions(args: tuple) -> Iterator[Callable[[Any], Any]]:
    """What to make of a table in `args`, from the least change to the most."""
    yield tables.as_operand
    if _select(tables.is_array_like, args):
        yield functools.partial(tables.as_operand, indices=True)
        yield tables.as_array


def _trace(
    fun: Callable[..., Any],
    x: chex.ArrayTree,
    args: tuple,
    is_data: Callable[[Any], bool],
    convert: Callable[[Any], Any],
) -> Capture:
    def call(arguments: list[Any], x: chex.ArrayTree) -> Any:
        traced = iter(arguments)
        return fun(x, *_map(lambda leaf: next(traced) if is_data(leaf) else convert(leaf), args))

    arguments = _select(is_data, args)
    closed, shapes = jax.make_jaxpr(call, return_shape=True)(arguments, x)
    jaxpr, closed_over = constants.as_inputs(closed)
    return Capture(jaxpr, jax.tree.structure(shapes), closed_over, arguments)


def _is_data(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | float)


def _select(wanted: Callable[[Any], bool], tree: Any) -> list[Any]:
    leaves: list[Any] = []
    _map(lambda leaf: leaves.append(leaf) or leaf, tree)  # type: ignore[func-returns-value]
    return list(filter(wanted, leaves))


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    """`jax.tree.map`, but a mapping keeps the order of its keys, which JAX would sort."""

    def visit(node: Any) -> Any:
        if type(node) in _SORTED_BY_JAX:
            mapped = copy.copy(node)
            for key, value in node.items():
                mapped[key] = _map(function, value)
            return mapped
        return function(node)

    def is_leaf(node: Any) -> bool:
        if isinstance(node, dict) or not isinstance(node, Mapping):
            return type(node) in _SORTED_BY_JAX
        return list(jax.tree.map(lambda leaf: leaf, node)) != list(node)

    return jax.tree.map(visit, tree, is_leaf=is_leaf)
