"""Sums over every coordinate of a pytree: all that devices have to exchange in an update."""

import collections
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

AxisName = Hashable | tuple[Hashable, ...] | None
Terms = dict[str, jax.Array]

# LLVM unrolls a sum of up to this many values, and then vectorises across such sums.
_UNROLLED = 8
# Up to this many values are added one by one: quick to compile, and accurate to about 1e-6.
_SEQUENTIAL = 4096


def leaf_sums(terms: Terms) -> Terms:
    """The sum of each array; all have one shape."""
    if jax.default_backend() == "cpu" and jax.device_count() == 1:
        return _sums_in_one_pass(terms)
    return jax.tree.map(jnp.sum, terms)


@jax.custom_jvp
def _sums_in_one_pass(terms: Terms) -> Terms:
    """XLA's CPU backend gives each `jnp.sum` its own pass, and stores what two of them share.

    This form avoids both, but its partial sums would have to travel if the leaf were sharded.
    """
    size = jax.tree.leaves(terms)[0].size
    if size > _SEQUENTIAL:
        terms = _reduce(jax.tree.map(_in_groups, terms), (1,))
    partial = jax.tree.leaves(terms)[0]
    if partial.size > _SEQUENTIAL:
        return jax.tree.map(jnp.sum, terms)
    return _reduce(terms, tuple(range(partial.ndim)))


@_sums_in_one_pass.defjvp
def _sums_jvp(primals: tuple[Terms], tangents: tuple[Terms]) -> tuple[Terms, Terms]:
    return _sums_in_one_pass(*primals), jax.tree.map(jnp.sum, tangents[0])


def _in_groups(term: jax.Array) -> jax.Array:
    group = next(k for k in range(_UNROLLED, 0, -1) if term.size % k == 0)
    return term.reshape(-1, group, math.gcd(term.size // group, 16))


def _reduce(terms: Terms, axes: tuple[int, ...]) -> Terms:
    zeros = jax.tree.map(lambda term: np.zeros((), term.dtype), terms)
    return lax.reduce(terms, zeros, lambda a, b: jax.tree.map(lax.add, a, b), axes)


def tree_sums(per_leaf: Sequence[Terms], dtype: Any, axis_name: AxisName) -> Terms:
    """Adds up the leaves' sums, and inside `shard_map` the shards' too."""
    groups = collections.defaultdict(list)
    for sums in per_leaf:
        groups[_split_axes(list(sums.values()), axis_name)].append(sums)
    return _add([lax.psum(_add(group, dtype), axes) for axes, group in groups.items()], dtype)


def tree_size(leaves: Sequence[jax.Array], axis_name: AxisName) -> int:
    """The number of coordinates on all shards together."""
    return sum(leaf.size * lax.axis_size(_split_axes([leaf], axis_name)) for leaf in leaves)


def _add(parts: Sequence[Terms], dtype: Any) -> Terms:
    return jax.tree.map(lambda *values: sum(value.astype(dtype) for value in values), *parts)


def _split_axes(arrays: Sequence[jax.Array], axis_name: AxisName) -> tuple[Hashable, ...]:
    """The named axes along which `arrays` differ, so that a replicated leaf is counted once."""
    if axis_name is None:
        return ()
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)

    def varies(x: jax.Array, name: Hashable) -> bool:
        return name in jax.typeof(x).manual_axis_type.varying

    # Under `check_vma=False` nothing is marked as varying, not even the axis index.
    return tuple(
        name
        for name in names
        if any(varies(x, name) for x in arrays) or not varies(lax.axis_index(name), name)
    )
