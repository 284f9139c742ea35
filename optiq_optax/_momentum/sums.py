"""Sums over every coordinate of a pytree: all that devices have to exchange in an update."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import lax

from optiq_optax._momentum import xla
from optiq_optax._momentum.arithmetic import Terms

AxisName = Hashable | tuple[Hashable, ...] | None


def tree_sums(per_leaf: Sequence[Terms], dtype: Any, axis_name: AxisName) -> Terms:
    """The total of each term over all leaves, and inside `shard_map` over all shards."""
    groups = collections.defaultdict(list)
    for terms in per_leaf:
        groups[split_axes(list(terms.values()), axis_name)].append(terms)
    totals = [lax.psum(xla.leaf_sums(group, dtype), axes) for axes, group in groups.items()]
    return jax.tree.map(lambda *parts: sum(parts), *totals)


def tree_size(leaves: Sequence[jax.Array], axis_name: AxisName) -> int:
    """The number of coordinates on all shards together."""
    return sum(leaf.size * lax.axis_size(split_axes([leaf], axis_name)) for leaf in leaves)


def split_axes(arrays: Sequence[jax.Array], axis_name: AxisName) -> tuple[Hashable, ...]:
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
