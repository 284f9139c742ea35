"""Sums over every coordinate of a pytree: all that devices have to exchange in an update."""

import collections
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

AxisName = Hashable | tuple[Hashable, ...] | None
Terms = dict[str, jax.Array]

# Up to this many values are added one by one, which is accurate to about 1e-6 in float32.
_MAX_RUN = 4096
# LLVM unrolls a sum of up to this many values, and then vectorises across such sums.
_UNROLLED = 8
# Vectorising leaves partial sums of an eighth of the tree. Beyond this many coordinates they no
# longer come from memory that the allocator keeps, and page faults cost more than was gained.
_MAX_VECTORISED = 2**22


def tree_sums(per_leaf: Sequence[Terms], dtype: Any, axis_name: AxisName) -> Terms:
    """The total of each term over all leaves, and inside `shard_map` over all shards."""
    groups = collections.defaultdict(list)
    for terms in per_leaf:
        groups[_split_axes(list(terms.values()), axis_name)].append(terms)
    totals = [lax.psum(_local_sums(group, dtype), axes) for axes, group in groups.items()]
    return jax.tree.map(lambda *parts: sum(parts), *totals)


def tree_size(leaves: Sequence[jax.Array], axis_name: AxisName) -> int:
    """The number of coordinates on all shards together."""
    return sum(leaf.size * lax.axis_size(_split_axes([leaf], axis_name)) for leaf in leaves)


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


def _local_sums(per_leaf: Sequence[Terms], dtype: Any) -> Terms:
    # XLA's CPU backend gives each `jnp.sum` its own pass, and stores what two of them share. One
    # variadic reduction avoids both, but its partial sums would travel if the leaf were sharded.
    if jax.default_backend() == "cpu" and jax.device_count() == 1:
        vectorise = sum(map(_size, per_leaf)) <= _MAX_VECTORISED
        partial = [_partial_sums(terms, vectorise) for terms in per_leaf]
    else:
        partial = [jax.tree.map(jnp.sum, terms) for terms in per_leaf]
    # A chain of additions would be copied into every leaf's kernels: quadratic time to compile.
    return jax.tree.map(lambda *parts: jnp.hstack(parts, dtype=dtype).sum(), *partial)


def _size(terms: Terms) -> int:
    return next(iter(terms.values())).size


def _partial_sums(terms: Terms, vectorise: bool) -> Terms:
    """For each term of one leaf, a scalar or short vector with the same sum, from one pass."""
    shape, size = next(iter(terms.values())).shape, _size(terms)
    if size <= _MAX_RUN:
        return _reduce(terms, shape, tuple(range(len(shape))))
    if vectorise and size % _UNROLLED == 0:
        lanes = math.gcd(size // _UNROLLED, 16)
        partial = _reduce(terms, (-1, _UNROLLED, lanes), (1,))
        is_short = _size(partial) <= _MAX_RUN
        return _partial_sums(partial, False) if is_short else jax.tree.map(jnp.sum, partial)
    runs = (shape[-1], *range(_MAX_RUN, 0, -1))
    run = next((n for n in runs if 64 <= n <= _MAX_RUN and size % n == 0), None)
    return _reduce(terms, (-1, run), (1,)) if run else jax.tree.map(jnp.sum, terms)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _reduce(terms: Terms, shape: tuple[int, ...], axes: tuple[int, ...]) -> Terms:
    if len(terms) == 1:
        # With a single operand, XLA would treat it as a plain sum again.
        ((name, term),) = terms.items()
        parts = _reduce({"quarter": term / 4, "rest": term * 0.75}, shape, axes)
        return {name: parts["quarter"] + parts["rest"]}
    zeros = jax.tree.map(lambda term: np.zeros((), term.dtype), terms)
    shaped = jax.tree.map(lambda term: term.reshape(shape), terms)
    return lax.reduce(shaped, zeros, lambda a, b: jax.tree.map(lax.add, a, b), axes)


@_reduce.defjvp
def _reduce_jvp(shape: Any, axes: Any, primals: Any, tangents: Any) -> tuple[Terms, Terms]:
    # JAX would differentiate a general reduction as a tree of slices.
    summed = jax.tree.map(lambda tangent: tangent.reshape(shape).sum(axes), tangents[0])
    return _reduce(primals[0], shape, axes), summed
