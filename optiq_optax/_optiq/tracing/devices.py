"""Arrays whose types name mesh axes.

The branches of a `cond`, and the two ends of a loop, must agree on those, and the solver's
constants name none. They are the explicit axes that an array is split along, or inside
`jax.shard_map`, where each device may have a problem of its own, the axes along which it varies.
"""

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir

_erased = contextvars.ContextVar("erased", default=False)


def mesh_of(tree: Any) -> contextlib.AbstractContextManager:
    """A context in which new arrays are on the same mesh as the traced ones in `tree`."""
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree)]
    return jax.sharding.use_abstract_mesh(next((m for m in meshes if not m.empty), meshes[0]))


def explicit(leaf: Any) -> Any:
    """The sharding in the type of `leaf`, if that splits it."""
    sharding = jax.typeof(leaf).sharding if isinstance(leaf, jax.Array) else None
    return sharding if sharding and any(sharding.spec) else None


def whole(leaf: Any) -> Any:
    """`leaf` with no such sharding."""
    sharding = explicit(leaf)
    return leaf if sharding is None else jax.reshard(leaf, sharding.update(spec=jax.P()))


def split(leaf: Any, sharding: Any) -> Any:
    """`leaf` with the `explicit` sharding of its last axes."""
    if sharding is None:
        return leaf
    leading = [None] * (leaf.ndim - len(sharding.spec))
    return jax.reshard(leaf, sharding.update(spec=jax.P(*leading, *sharding.spec)))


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
        return vary(function(*_erase(lax.stop_gradient(args))), axes)
    finally:
        _erased.reset(token)


def typed(function: Callable[..., Any], axes: frozenset, data: Any, *vectors: Any) -> Any:
    """`function(data, *vectors)` with the types restored, which the derivatives of f rely on."""
    if not (axes and _erased.get()):
        return function(data, *vectors)
    return _erase(function(data, *vary(vectors, axes)))


def _erase(tree: Any) -> Any:
    """The same arrays, with types that vary along no axis."""
    return jax.tree.map(lambda x: _erase_p.bind(x) if varying(x) else x, tree)


_erase_p = core.Primitive("erase_varying")
_erase_p.def_impl(lambda x: x)
_erase_p.def_abstract_eval(lambda x: x.update(manual_axis_type=jax.sharding.ManualAxisType()))
mlir.register_lowering(_erase_p, lambda _, x: [x])
batching.fancy_primitive_batchers[_erase_p] = lambda _, xs, axes: (_erase(xs[0]), axes[0])
