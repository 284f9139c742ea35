"""A fixed random linear map from a list of leaves to one short vector.

It is a count sketch: each coordinate is added, with a random sign, to one bucket. That keeps norms
and inner products in expectation. There are two stages:

1. Each large leaf, seen as a matrix G, shrinks to the 32 by 64 matrix `R @ fold(S * G) @ C`. S has
   a random sign for each entry, which spreads a G of low rank over the whole result. The fold adds
   up to 8 rows into one, R adds rows that are equal modulo 32, and C columns modulo 64.
   The few leaves that make no such matrix, however reshaped, are signed and wrapped as in stage 2.
2. The small leaves and then these matrices are laid end to end, given random signs, and wrapped
   around 2,048 buckets. A tree with no more coordinates than that loses nothing.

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
from optiq_optax._momentum.arithmetic import contract, one_hot
from optiq_optax._momentum.blocks import Block, Fold
from optiq_optax._momentum.sums import AxisName, split_axes, tree_size

# A gradient that lies in one column of a leaf is measured by `_ROWS` numbers, and one that lies in
# one row by `_COLUMNS`.
_ROWS, _COLUMNS = 32, 64
_BUCKETS = _ROWS * _COLUMNS
# A fold adds up to this many entries, so the product with R costs only 4 multiplications for each.
_PLEATS = 8
_SHORTEST_PLEAT = 8
# Of a matrix that reaches enough of the buckets.
_SHORTEST_SIDE = 16
_ROW_SEED, _COLUMN_SEED, _LINE_SEED = 0x243F6A88, 0x13198A2E, 0xA4093822


def length(coordinates: int | None) -> int:
    """How many buckets a tree of this size, or of any size, can reach."""
    return _BUCKETS if coordinates is None else min(_BUCKETS, max(1, coordinates))


def sketch(
    leaves: Sequence[jax.Array], shape_codes: jax.Array, like: jax.Array, axis_name: AxisName
) -> jax.Array:
    """The sums in the buckets, with the length and dtype of `like` and the same on every device."""

    def piece(index: int, leaf: jax.Array) -> jax.Array:
        axes = split_axes([leaf], axis_name)
        return _piece(axes, leaf, shape_codes[index] if axes else None).astype(like.dtype)

    is_small = [tree_size([leaf], axis_name) <= _BUCKETS for leaf in leaves]
    small = [piece(index, leaf) for index, leaf in enumerate(leaves) if is_small[index]]
    large = xla.in_turns(piece, [item for item in enumerate(leaves) if not is_small[item[0]]])
    padding = jnp.zeros(-sum(piece.size for piece in small) % like.size, like.dtype)
    line = lax.concatenate([*small, padding, *large], 0).reshape(-1, like.size)
    positions = np.arange(line.size, dtype=np.uint32).reshape(line.shape)
    return (_signs(positions, _LINE_SEED, like.dtype) * line).sum(0)


@functools.partial(jax.jit, static_argnums=0)  # Traced once for each shape.
def _piece(mesh_axes: tuple[Hashable, ...], leaf: jax.Array, code: jax.Array | None) -> jax.Array:
    """A leaf's stretch of the line. Each device takes products over its own entries only."""
    part = xla.replicated(lambda x: blocks.on_shard(_reduce, mesh_axes, x, code), leaf)
    return lax.psum(part, mesh_axes)


def _reduce(block: Block) -> jax.Array:
    """Stage 1. Small leaves pass through."""
    axes = range(len(block.shape))
    if block.extent(axes) <= _BUCKETS:
        return xla.wrapped(block, _BUCKETS)
    # R or C would be nearly as large as a thin leaf, and most buckets would stay empty.
    short, long = sorted(map(block.extent, _sides(block)))
    matrix = block.split_longest_axis() if long > 4 * short**2 else block
    if min(map(matrix.extent, _sides(matrix))) >= _SHORTEST_SIDE:
        return _project(matrix)
    signs = _signs(block.positions(axes), _ROW_SEED, block.values.dtype)
    return xla.wrapped(block._replace(values=signs * block.values), _BUCKETS)


def _project(block: Block) -> jax.Array:
    """`R @ fold(S * G) @ C`."""
    (rows, columns), fold, dtype = _sides(block), _fold(block), block.values.dtype
    # The top bit of a product of two hashes is as good a sign as a hash of its own, and cheaper.
    row_bits = _hash(block.positions(rows), _ROW_SEED).astype(np.int32)
    column_bits = _hash(block.positions(columns), _COLUMN_SEED).astype(np.int32)
    is_positive = jnp.expand_dims(row_bits, columns) * jnp.expand_dims(column_bits, rows) >= 0
    signed = block._replace(values=jnp.where(is_positive, block.values, -block.values))

    values, indices = xla.folded(signed, fold)
    r = one_hot(block.positions(rows, fold, indices) % _ROWS, _ROWS, dtype)
    c = one_hot(block.positions(columns, fold, indices) % _COLUMNS, _COLUMNS, dtype)
    projected = contract(r.transpose(-1, *rows), range(1, r.ndim), values, rows)
    return contract(projected, range(1, projected.ndim), c, range(len(columns))).ravel()


def _sides(block: Block) -> tuple[range, range]:
    """The axes that count as rows, and the fewest last axes that give enough columns."""
    rank = len(block.shape)
    cuts = [cut for cut in range(1, rank) if block.extent(range(cut, rank)) >= _SHORTEST_SIDE]
    cut = max(cuts, default=1)
    return range(cut), range(cut, rank)


def _fold(block: Block) -> Fold:
    """The fold that makes R cheap to apply, or for a flat matrix C."""
    rows, columns = _sides(block)
    height = block.extent(rows)
    is_flat = height < _ROWS * _PLEATS and block.extent(columns) > _PLEATS * height
    side, to_leave = (columns, _COLUMNS) if is_flat else (rows, _ROWS)
    pleats = min(_PLEATS, max(1, block.extent(side) // to_leave))
    axis = max(side, key=block.shape.__getitem__)
    # Short bands of rows lie on one device each, and long pleats keep neighbouring rows apart.
    band = block.shape[axis]
    while not is_flat and band % 2 == 0 and band // 2 >= pleats * _SHORTEST_PLEAT:
        band //= 2
    return Fold(axis, band, math.ceil(band / pleats))


def _hash(positions: Any, seed: int) -> Any:
    """32 random bits from MurmurHash3's finaliser; a constant for NumPy `positions`."""
    bits = positions * np.uint32(0x9E3779B1) + np.uint32(seed)
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _signs(positions: Any, seed: int, dtype: Any) -> Any:
    return 1 - 2 * (_hash(positions, seed) >> 31).astype(dtype)
