"""The augmented Lagrangian of Powell, Hestenes and Rockafellar, traced as an objective.

    φ = f + Σ c (ρ c / 2 - λ)

An inequality counts while λ - ρ c > 0, and beyond that its term stays at -λ² / 2ρ.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optiq_optax._optiq.tracing import devices
from optiq_optax._optiq.tracing.capture import Capture, capture, full_precision, real_arrays
from optiq_optax._optiq.tracing.objective import Layout, Objective, identify

_KINDS = "equalities", "inequalities"
_HINT = " For a == b or a >= b, return a - b."


def is_equality(rows: Layout) -> np.ndarray:
    """Which entries of c are equalities. `rows` is the layout of (equalities, inequalities)."""
    shapes = rows.shapes[: rows.treedef.children()[0].num_leaves]
    return np.arange(rows.size) < sum(map(np.prod, shapes))


def gap(rows: Layout, values: Array, multipliers: Array, penalties: Array) -> Array:
    """How far c is from feasible, or from the boundary on which its multiplier says that it is."""
    slack = ~is_equality(rows) & (multipliers <= penalties * values)
    return jnp.where(slack, multipliers / jnp.where(penalties > 0, penalties, 1), values)


def penalty(rows: Layout, values: Array, multipliers: Array, penalties: Array) -> Array:
    """φ - f."""
    left = gap(rows, values, multipliers, penalties)
    return jnp.sum(left * (penalties * left / 2 - multipliers))


def violation(rows: Layout, values: Array) -> Array:
    return jnp.where(is_equality(rows), jnp.abs(values), jnp.maximum(-values, 0))


def with_terms(augmented: Objective, multipliers: Array, penalties: Array) -> Objective:
    """φ for these λ and ρ."""
    arguments = [*augmented.arguments[:-2], multipliers, penalties]
    return dataclasses.replace(augmented, arguments=arguments)


@full_precision()
def trace(
    objective: Objective,
    functions: tuple[Callable[..., Any] | None, Callable[..., Any] | None],
    x: chex.ArrayTree,
    args: tuple,
) -> tuple[Objective, Layout]:
    """φ, whose aux is f and the flat c, and the layout of (equalities, inequalities)."""
    x, layout = devices.vary(x, objective.program.axes), objective.program.layout

    def checked(x: chex.ArrayTree, *args: Any) -> tuple[Any, ...]:
        pairs = zip(functions, _KINDS, strict=True)
        return tuple(
            None if f is None else real_arrays(f(x, *args), kind, _HINT) for f, kind in pairs
        )

    def augment(captured: Capture) -> tuple[Objective, Layout]:
        rows = Layout.of(captured.outputs.unflatten(var.aval for var in captured.jaxpr.outvars))

        def augmented(data: list[list[Any]], terms: list[Array], leaves: list[Array]) -> Any:
            own, others = data[0] + data[2], data[1] + data[3]
            value = jnp.asarray(jax.core.eval_jaxpr(objective.program.jaxpr, [], *own, *leaves)[0])
            parts = jax.core.eval_jaxpr(captured.jaxpr, [], *others, *leaves)
            values = jnp.concatenate([np.zeros(0, layout.dtype), *map(jnp.ravel, parts)])
            coarsest = min(value.dtype, *rows.dtypes, layout.dtype, key=lambda d: d.itemsize)
            value, values = value.astype(layout.dtype), values.astype(layout.dtype)
            return (value + penalty(rows, values, *terms)).astype(coarsest), (value, values)

        data = [objective.constants, captured.constants, objective.arguments, captured.arguments]
        terms = devices.vary([np.zeros(rows.size, layout.dtype)] * 2, objective.program.axes)
        with jax.numpy_dtype_promotion("standard"):
            closed = jax.make_jaxpr(augmented)(data, terms, jax.tree.leaves(x))
        whole = Capture.of(closed, (0, (0, 0)), data[0] + data[1], data[2] + data[3] + terms)
        return identify(whole, None, layout), rows

    return capture(checked, x, args, augment)
