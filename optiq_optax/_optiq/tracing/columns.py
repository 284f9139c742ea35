"""A data matrix times a unit vector is a column, which halves the cost of a fit's Hessian."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

# These leave an array with no more nonzero entries than it had.
_MOVES = frozenset(["convert_element_type", "reshape", "slice", "split", "squeeze", "transpose"])


def reading(linear: Callable[[Array], Array], like: Array, units: Array) -> Callable[..., Array]:
    """`linear`, for vectors that have one nonzero entry at most if `units`, and else for any."""
    closed = jax.make_jaxpr(linear)(like)
    return lambda vector: _evaluate(closed, [True], units, vector)[0]


def _evaluate(
    closed: core.ClosedJaxpr, marks: Sequence[bool], units: Array, *inputs: Array
) -> list[Array]:
    """`marks` says which of the inputs are parts of the vector."""
    parts = {var for var, mark in zip(closed.jaxpr.invars, marks, strict=True) if mark}
    flag, equations = core.Var(jax.typeof(units)), []
    for eqn in closed.jaxpr.eqns:
        marks = [isinstance(var, core.Var) and var in parts for var in eqn.invars]
        name = eqn.primitive.name if any(marks) else None
        if name in _MOVES:
            parts.update(eqn.outvars)
        elif name in ("jit", "dot_general"):
            inner: Callable[..., Any] = functools.partial(_column, eqn, marks.index(True))
            if name == "jit":
                inner = functools.partial(_evaluate, eqn.params["jaxpr"], marks)
            operands = [flag, *eqn.invars]
            call = jax.make_jaxpr(jax.jit(inner))(*(var.aval for var in operands)).eqns[0]
            eqn = call.replace(invars=operands, outvars=eqn.outvars)
        equations.append(eqn)
    jaxpr = closed.jaxpr.replace(constvars=[flag, *closed.jaxpr.constvars], eqns=equations)
    return jax.core.eval_jaxpr(jaxpr, [units, *closed.consts], *inputs)


def _column(eqn: core.JaxprEqn, side: int, units: Array, *operands: Array) -> Array:
    """The product `eqn`, whose operand on this `side` is a part of the vector."""
    summed, product = eqn.params["dimension_numbers"][0], lax.dot_general_p.bind
    if len(summed[side]) != 1:
        return product(*operands, **eqn.params)

    def one_term() -> Array:
        part = jnp.moveaxis(operands[side], summed[side][0], 0)
        index = jnp.argmax(jnp.any(part != 0, axis=range(1, part.ndim)))
        pairs = zip(operands, summed, strict=True)
        terms = (lax.dynamic_slice_in_dim(array, index, 1, axis) for array, (axis,) in pairs)
        return product(*terms, **eqn.params)

    return lax.cond(units, one_term, lambda: product(*operands, **eqn.params))
