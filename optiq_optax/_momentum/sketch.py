"""A fixed random linear map from a list of leaves to one short vector.

It keeps norms and inner products in expectation, and has two stages:

1. Each large leaf, seen as a tall matrix G, shrinks to `G.T @ R / 4`, where R has 16 columns of
   random signs. The few that are too thin for that, however they are reshaped, stay whole.
2. The small leaves and then the large ones are laid end to end, given random signs, and wrapped
   around 1,024 buckets: a count sketch. A tree with no more coordinates than that loses nothing.

Every sign is a hash of a position in the unsharded leaf or in the line, so shapes alone fix the
map. Changing the hash or any constant here changes the meaning of saved states.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optiq_optax._momentum import blocks, xla
from optiq_optax._momentum.blocks import Block
from optiq_optax._momentum.sums import AxisName, split_axes, tree_size

_BUCKETS = 1024
# A gradient of rank one is measured by only this many numbers, but each costs a multiplication
# for every parameter.
_PROJECTIONS = 16
# The line is kept as a matrix with a row for each projection, and read column by column.
_BUCKET_COLUMNS = _BUCKETS // _PROJECTIONS
# Up to this size, a leaf is cheaper to put in the line as it is.
_SMALL = 2048
_PROJECTION_SEED, _LINE_SEED = 0x243F6A88, 0xA4093822


def length(coordinates: int | None) -> int:
    """How many buckets a tree of this size, or of any size, can reach."""
    if coordinates is None or coordinates >= _BUCKETS:
        return _BUCKETS
    return _PROJECTIONS * max(1, math.ceil(coordinates / _PROJECTIONS))


def sketch(
    leaves: Sequence[jax.Array], shape_codes: jax.Array, like: jax.Array, axis_name: AxisName
) -> jax.Array:
    """The sums in the buckets, with the length and dtype of `like` and the same on every device."""
    if axis_name is None and xla.on_one_device():
        buckets = _of_whole_leaves(leaves, like.dtype)
    else:
        buckets = _leaf_by_leaf(leaves, shape_codes, like.dtype, axis_name)
    return buckets[:, : like.size // _PROJECTIONS].ravel()


def _of_whole_leaves(leaves: Sequence[jax.Array], dtype: Any) -> jax.Array:
    """The definition, with the line written out. That would gather sharded leaves."""
    small = [leaf.ravel().astype(dtype) for leaf in leaves if leaf.size <= _SMALL]
    pieces = [_in_columns(lax.concatenate(small, 0))] if small else []
    pieces += [_piece(leaf).astype(dtype) for leaf in leaves if leaf.size > _SMALL]
    padding = -sum(piece.shape[1] for piece in pieces) % _BUCKET_COLUMNS
    line = lax.concatenate([*pieces, jnp.zeros((_PROJECTIONS, padding), dtype)], 1)
    signs = _column_signs(np.arange(line.shape[1], dtype=np.uint32), _LINE_SEED, dtype)
    return (signs * line).reshape(_PROJECTIONS, -1, _BUCKET_COLUMNS).sum(1)


@jax.jit
def _piece(leaf: jax.Array) -> jax.Array:
    projected = _project(blocks.whole(leaf))
    return _in_columns(leaf) if projected is None else projected.values.reshape(_PROJECTIONS, -1)


def _in_columns(values: jax.Array) -> jax.Array:
    return jnp.pad(values.ravel(), (0, -values.size % _PROJECTIONS)).reshape(-1, _PROJECTIONS).T


def _leaf_by_leaf(
    leaves: Sequence[jax.Array], shape_codes: jax.Array, dtype: Any, axis_name: AxisName
) -> jax.Array:
    """The same sums, from products that each device can take over its own entries."""
    is_large = [tree_size([leaf], axis_name) > _SMALL for leaf in leaves]
    parts, offset = [], jnp.uint32(0)
    for index in sorted(range(len(leaves)), key=is_large.__getitem__):
        axes = split_axes([leaves[index]], axis_name)
        part, offset = _place_shard(axes, leaves[index], shape_codes[index], offset)
        parts.append(lax.psum(part.astype(dtype), axes))
    return jnp.stack(parts).sum(0)


@functools.partial(jax.jit, static_argnums=0)
def _place_shard(
    mesh_axes: tuple[Hashable, ...], *arrays: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return xla.replicated(functools.partial(blocks.on_shard, _place, mesh_axes), *arrays)


def _place(block: Block, offset: jax.Array) -> tuple[jax.Array, jax.Array]:
    """What a block adds to the buckets if the line so far ends at `offset`, and the new end."""
    axes, dtype = range(block.values.ndim), block.values.dtype
    # Products with one-hot factors: unlike scatters, they add in a fixed order on accelerators.
    one_hot = functools.partial(jax.nn.one_hot, dtype=dtype)
    projected = None
    if block.extent(axes) > _SMALL:
        projected, offset = _project(block), offset + -offset % _PROJECTIONS
    if projected is None:
        positions = offset + block.positions(axes)
        signed = _signs(positions, _LINE_SEED, dtype) * block.values
        rows = signed[..., None] * one_hot(positions % _PROJECTIONS, _PROJECTIONS)
        columns = one_hot(positions // _PROJECTIONS % _BUCKET_COLUMNS, _BUCKET_COLUMNS)
        return _contract(rows, axes, columns, axes), offset + block.extent(axes)
    axes = range(1, projected.values.ndim)
    positions = offset // _PROJECTIONS + projected.positions(axes)
    signed = _column_signs(positions, _LINE_SEED, dtype) * projected.values
    columns = one_hot(positions % _BUCKET_COLUMNS, _BUCKET_COLUMNS)
    return _contract(signed, axes, columns, range(len(axes))), offset + math.prod(projected.shape)


def _project(block: Block) -> Block | None:
    """Stage 1, with the projections on the first axis. None if the leaf makes no useful matrix."""
    long, short = _sides(block)
    # R would be nearly as large as a thin leaf, and leave too little of it.
    if block.extent(long) > 4 * block.extent(short) ** 2:
        block = block.split_longest_axis()
        long, short = _sides(block)
    if block.extent(short) < _PROJECTIONS:
        return None
    signs = _column_signs(block.positions(long), _PROJECTION_SEED, block.values.dtype)
    return Block(
        _contract(signs / math.sqrt(_PROJECTIONS), range(1, signs.ndim), block.values, long),
        (_PROJECTIONS, *(block.shape[axis] for axis in short)),
        (0, *(block.start[axis] for axis in short)),
    )


def _sides(block: Block) -> list[range]:
    """The leading and trailing axes that make the squarest matrix, longer side first."""
    rank = len(block.shape)
    cuts = [(range(cut), range(cut, rank)) for cut in range(1, rank + 1)]
    squarest = min(cuts, key=lambda sides: max(map(block.extent, sides)))
    return sorted(squarest, key=block.extent, reverse=True)


def _column_signs(columns: Any, seed: int, dtype: Any) -> Any:
    """A sign for each projection, on a new first axis, in each of these columns."""
    rows = np.arange(_PROJECTIONS, dtype=np.uint32).reshape(-1, *[1] * columns.ndim)
    return _signs(columns[None] * np.uint32(_PROJECTIONS) + rows, seed, dtype)


def _signs(positions: Any, seed: int, dtype: Any) -> Any:
    """1 or -1, from the top bit of MurmurHash3's finaliser; a constant for NumPy `positions`."""
    bits = positions * np.uint32(0x9E3779B1) + np.uint32(seed)
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return 1 - 2 * (bits >> 31).astype(dtype)


def _contract(x: Any, x_axes: Sequence[int], y: Any, y_axes: Sequence[int]) -> jax.Array:
    # At full precision, because the rules subtract consecutive sketches.
    axes = (tuple(x_axes), tuple(y_axes))
    return lax.dot_general(x, y, (axes, ((), ())), precision=lax.Precision.HIGHEST)
