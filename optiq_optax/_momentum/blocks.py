"""Where the entries at hand lie in their leaf, which inside `shard_map` is larger than they are."""

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# An axis is split without gathering it if the number of its shards divides this.
_SHARD_COUNTS = 2**8 * 3 * 5 * 7


class Block(NamedTuple):
    """A box of entries of a leaf."""

    values: jax.Array
    shape: tuple[int, ...]  # Of the whole leaf.
    start: tuple[Any, ...]  # The index in the whole leaf of the first entry; may be traced.

    def extent(self, axes: Sequence[int]) -> int:
        """The number of indices that `axes` span in the whole leaf."""
        return math.prod(self.shape[axis] for axis in axes)

    def positions(self, axes: Sequence[int]) -> Any:
        """For each index along `axes`, its row-major rank in the whole leaf."""
        ranks = np.zeros((), np.uint32)
        for axis in axes:
            index = np.arange(self.values.shape[axis], dtype=np.uint32) + self.start[axis]
            ranks = ranks[..., None] * np.uint32(self.shape[axis]) + index[(None,) * ranks.ndim]
        return ranks

    def split_longest_axis(self) -> "Block":
        """That axis as two, padded with zeros if need be."""
        values, shape, start = self
        axis = int(np.argmax(shape))
        all_rows, width = _rows_and_width(shape[axis])

        def replace(items: tuple[Any, ...], *new: Any) -> tuple[Any, ...]:
            return (*items[:axis], *new, *items[axis + 1 :])

        is_part = values.shape[axis] < shape[axis]  # Then it may start anywhere in a row.
        rows = math.ceil(values.shape[axis] / width) + 1 if is_part else all_rows
        padding = replace(((0, 0),) * values.ndim, (0, rows * width - values.shape[axis]))
        padded = jnp.pad(values, padding)
        if is_part:
            padded = jnp.roll(padded, start[axis] % width, axis)
        return Block(
            padded.reshape(replace(values.shape, rows, width)),
            replace(shape, all_rows, width),
            replace(start, start[axis] // width, 0),
        )


def _rows_and_width(length: int) -> tuple[int, int]:
    """A near-square grid for `length` entries, in which every shard gets whole rows."""
    runs = math.gcd(length, _SHARD_COUNTS)
    run = length // runs
    fewest = math.ceil(run / math.isqrt(length))
    rows_in_run = next((n for n in range(fewest, 2 * fewest) if run % n == 0), fewest)
    return runs * rows_in_run, math.ceil(run / rows_in_run)


def whole(leaf: jax.Array) -> Block:
    """All of a leaf."""
    return Block(leaf, leaf.shape, (0,) * leaf.ndim)


def shape_code(shape: Sequence[int]) -> int:
    """A 31-bit checksum of a shape, for a state to remember it by."""
    return zlib.crc32(np.array(shape, "<i8").tobytes()) >> 1


def on_shard(
    function: Callable[..., Any],
    mesh_axes: Sequence[Hashable],
    shard: jax.Array,
    code: jax.Array,
    *args: Any,
) -> Any:
    """`function(block, *args)`, for a shard of the leaf whose shape has this `code`.

    JAX says which mesh axes split a leaf, but not along which of its axes. So each possibility is
    a branch. Among those that give the same shape, or if none fits, the first is taken: the one
    where earlier mesh axes split earlier axes of the leaf.
    """
    shard = jnp.atleast_1d(shard)
    blocks: dict[tuple[int, ...], Block] = {}
    for axes in itertools.product(range(shard.ndim), repeat=len(mesh_axes)):
        shape, start = list(shard.shape), list[Any]((0,) * shard.ndim)
        for name, axis in reversed(list(zip(mesh_axes, axes, strict=True))):
            start[axis] += lax.axis_index(name).astype(np.uint32) * shape[axis]
            shape[axis] *= lax.axis_size(name)
        blocks.setdefault(tuple(shape), Block(shard, tuple(shape), tuple(start)))
    fits = code == np.array([shape_code(shape) for shape in blocks], np.int32)
    branches = [functools.partial(function, block) for block in blocks.values()]
    return lax.switch(jnp.argmax(fits), branches, *args)
