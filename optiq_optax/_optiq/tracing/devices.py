"""Solves inside `jax.shard_map`, where each device may have a problem of its own.

There the type of an array names the mesh axes along which it varies. The branches of a `cond`,
and the two ends of a loop, must agree on them, and the solver's constants vary along none.
"""

import contextvars
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

_erased = contextvars.ContextVar("erased", default=False)


def varying(tree: Any) -> frozenset:
    """The mesh axes along which any array or type in `tree` varies."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()
    types = (getattr(leaf, "aval", None) for leaf in jax.tree.leaves(tree))
    return frozenset().union(*(aval.manual_axis_type.varying for aval in types if aval))


def vary(tree: Any, axes: frozenset) -> Any:
    """`tree` as a copy for each device along `axes`."""
    if not axes:
        return tree
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - varying(x)), to="varying"), tree)


def on_each(function: Callable[..., Any], axes: frozenset, *args: Any) -> Any:
    """`function(*args)` with these types erased. Its results vary along `axes`."""
    token = _erased.set(True)
    try:
        run = _region(lambda *args: function(*_erase(args)), checked=False)
        return vary(run(*lax.stop_gradient(args)), axes)
    finally:
        _erased.reset(token)


def typed(function: Callable[..., Any], axes: frozenset, data: Any, *vectors: Any) -> Any:
    """`function(data, *vectors)` with the types restored, which the derivatives of f rely on."""
    if not (axes and _erased.get()):
        return function(data, *vectors)
    run = _region(lambda data, *vectors: function(data, *vary(vectors, axes)), checked=True)
    return _erase(run(data, *vectors))


def _region(function: Callable[..., Any], checked: bool) -> Callable[..., Any]:
    """A `shard_map` along the axes that are mapped already, which changes only the check."""
    axes = set(jax.sharding.get_abstract_mesh().manual_axes)
    everything = jax.P()
    return jax.shard_map(
        function, in_specs=everything, out_specs=everything, axis_names=axes, check_vma=checked
    )


def _erase(tree: Any) -> Any:
    """With no check, the result of an operation varies along no axis."""
    return jax.tree.map(lambda x: lax.select(True, x, x), tree)
