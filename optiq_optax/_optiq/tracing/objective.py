"""The user's function, traced once into a function of a flat vector."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from optiq_optax._optiq.tracing.fingerprint import constant_key, fingerprint


class Layout(NamedTuple):
    """How a pytree maps to a flat vector, in `ravel_pytree` order."""

    treedef: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def of(cls, tree: chex.ArrayTree) -> "Layout":
        leaves, treedef = jax.tree.flatten(tree)
        return cls(treedef, tuple(x.shape for x in leaves), tuple(x.dtype for x in leaves))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def dtype(self) -> np.dtype:
        return max(self.dtypes, key=lambda dtype: dtype.itemsize)

    def ravel(self, tree: chex.ArrayTree, xp: Any = jnp) -> Array:
        """With `xp=np`, on the host, where many leaves take no time to compile."""
        return xp.concatenate([xp.asarray(x, self.dtype).ravel() for x in jax.tree.leaves(tree)])

    def unravel(self, flat: Any) -> chex.ArrayTree:
        """Split the last axis. Floats take their leaf's dtype; masks stay masks."""
        sizes = [math.prod(shape) for shape in self.shapes]
        if isinstance(flat, np.ndarray):
            parts: Any = np.split(flat, np.cumsum(sizes[:-1], dtype=int), -1)
        else:
            parts = lax.split(flat, sizes, flat.ndim - 1)
        return self.treedef.unflatten(
            part.reshape(flat.shape[:-1] + shape).astype(bool if flat.dtype == bool else dtype)
            for part, shape, dtype in zip(parts, self.shapes, self.dtypes, strict=True)
        )


@dataclasses.dataclass(frozen=True)
class Program:
    """A trace without its data. Equal programs share compiled code."""

    jaxpr: core.Jaxpr = dataclasses.field(compare=False, repr=False)
    key: Hashable = dataclasses.field(repr=False)
    layout: Layout
    outputs: Any

    @functools.cached_property
    def eps(self) -> float:
        """The rounding unit of the coarsest type among the variables and the value."""
        value: Any = self.jaxpr.outvars[0].aval
        dtypes = (*self.layout.dtypes, value.dtype)
        return max(float(jnp.finfo(dtype).eps) for dtype in dtypes)

    @functools.cached_property
    def tangent_bytes(self) -> int:
        """About how much memory one Hessian-vector product works in."""
        variables = self.jaxpr.invars[-len(self.layout.shapes) :]
        largest = max(self.layout.size, _largest_dependent(self.jaxpr, variables))
        return largest * self.layout.dtype.itemsize


def _largest_dependent(jaxpr: core.Jaxpr, variables: Sequence[core.Var]) -> int:
    """The size of the largest intermediate that depends on `variables`."""
    dependent, largest = set(variables), 0
    for equation in jaxpr.eqns:
        live = [isinstance(var, core.Var) and var in dependent for var in equation.invars]
        if not any(live):
            continue
        dependent.update(equation.outvars)
        sizes = [getattr(var.aval, "size", 0) for var in equation.outvars]
        for inner in core.jaxprs_in_params(equation.params):
            # Operands line up with the inputs from the end: `cond` has its index in front.
            pairs = zip(inner.invars[::-1], live[::-1], strict=False)
            size = _largest_dependent(inner, [var for var, is_live in pairs if is_live])
            sizes.append(size * equation.params.get("length", 1))
        largest = max(largest, *sizes, 0)
    return largest


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    """A program with its data: the arrays in `args` and all that the function closed over."""

    program: Program = dataclasses.field(metadata={"static": True})
    constants: list[Any]
    arguments: list[Any]

    def value_and_aux(self, x: Array) -> tuple[Array, Any]:
        """What the user's function returns at `x`."""
        leaves = jax.tree.leaves(self.program.layout.unravel(x))
        outputs = jax.core.eval_jaxpr(self.program.jaxpr, self.constants, *self.arguments, *leaves)
        return self.program.outputs.unflatten(outputs)

    def aux(self, x: Array) -> Any:
        """The second output alone. With no arrays in it, the function is not traced again."""
        if self.program.outputs.num_leaves == 1:
            return self.program.outputs.unflatten([None])[1]
        return self.value_and_aux(x)[1]

    def __call__(self, x: Array) -> Array:
        return jnp.asarray(self.value_and_aux(x)[0], x.dtype)


def trace(fun: Callable[..., Any], x: chex.ArrayTree, args: tuple, has_aux: bool) -> Objective:
    """Trace `fun(x, *args)`. Arrays and floats in `args` become data; the rest stays as it is."""
    try:
        return _trace(fun, x, args, has_aux, (jax.Array, np.ndarray, np.generic, float))
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError):
        # The function branches on a float, or hands an array to NumPy. Both need their values.
        return _trace(fun, x, args, has_aux, ())


def _trace(
    fun: Callable[..., Any], x: chex.ArrayTree, args: tuple, has_aux: bool, data_types: tuple
) -> Objective:
    leaves, treedef = jax.tree.flatten(args)
    data = {
        index: leaf
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, data_types) and np.dtype(_kind(leaf)).kind not in "OSUMm"
    }

    def call(arguments: list[Any], x: chex.ArrayTree) -> tuple[Array, Any]:
        traced = dict(zip(data, arguments, strict=True))
        output = fun(
            x, *jax.tree.unflatten(treedef, [traced.get(*item) for item in enumerate(leaves)])
        )
        if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
            raise TypeError("With has_aux=True, fun must return a pair (value, aux).")
        value, aux = output if has_aux else (output, None)
        return _checked_scalar(value), aux

    arguments = list(data.values())
    closed, shapes = jax.make_jaxpr(call, return_shape=True)(arguments, x)
    key, has_user_rules = fingerprint(closed.jaxpr)
    program = Program(closed.jaxpr, key, Layout.of(x), jax.tree.structure(shapes))
    objective = Objective(program, list(closed.consts), arguments)
    if not has_user_rules:
        return objective
    key = key, _derivative_key(objective)
    return dataclasses.replace(objective, program=dataclasses.replace(program, key=key))


def _kind(leaf: Any) -> Any:
    return leaf.dtype if isinstance(leaf, np.ndarray | np.generic) else float


def _derivative_key(objective: Objective) -> Hashable:
    """A custom derivative rule can read a changed global too, which only its trace shows."""
    layout = objective.program.layout
    closed = jax.make_jaxpr(lambda f, x: jax.jvp(jax.grad(f), (x,), (x,)))(
        objective, jax.ShapeDtypeStruct((layout.size,), layout.dtype)
    )
    return fingerprint(closed.jaxpr).key, tuple(map(constant_key, closed.consts))


def _checked_scalar(value: Any) -> Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | float | int):
        hint = " Pass has_aux=True if it returns (value, aux)." if isinstance(value, tuple) else ""
        raise TypeError(f"fun must return a real scalar, not a {type(value).__name__}.{hint}")
    value = jnp.asarray(value)
    if value.shape != ():
        raise ValueError(f"fun must return a scalar, not an array of shape {value.shape}.")
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(f"fun must return a real floating-point scalar, not {value.dtype}.")
    return value
