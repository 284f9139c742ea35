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


class Fold(NamedTuple):
    """An axis cut into bands, and each band into pleats, which are laid on top of each other."""

    axis: int
    band: int
    pleat: int

    def onto(self, index: Any) -> Any:
        """Where an index lands. A short last pleat is laid against the far end of the others."""
        in_band, short = index % self.band, self.band % self.pleat
        shift = (in_band >= self.band - short).astype(np.uint32) * (self.pleat - short)
        return index // self.band * self.pleat + (in_band + shift) % self.pleat


class Block(NamedTuple):
    """A box of entries of a leaf."""

    values: jax.Array
    shape: tuple[int, ...]  # Of the whole leaf.
    start: tuple[Any, ...]  # The index in the whole leaf of the first entry; may be traced.
    aligned: bool = True  # Whether `start` is a multiple of the shape of `values`.

    def extent(self, axes: Sequence[int]) -> int:
        """The number of indices that `axes` span in the whole leaf."""
        return math.prod(self.shape[axis] for axis in axes)

    def positions(self, axes: Sequence[int], fold: Fold | None = None, indices: Any = None) -> Any:
        """For each index along `axes`, its row-major rank in the whole leaf.

        Or in the folded leaf, for these `indices` along the fold's axis, which then varies fastest.
        """
        ranks, stride = np.zeros((1,) * len(axes), np.uint32), 1
        for axis in sorted(axes, key=lambda axis: (not fold or axis != fold.axis, -axis)):
            index, length = np.arange(self.values.shape[axis], dtype=np.uint32), self.shape[axis]
            if fold and axis == fold.axis:
                index, length = (
                    fold.onto(indices + self.start[axis]),
                    length // fold.band * fold.pleat,
                )
            else:
                index = index + self.start[axis]
            ranks = ranks + np.uint32(stride) * index.reshape(
                [-1 if a == axis else 1 for a in axes]
            )
            stride *= length
        return ranks

    def split_longest_axis(self) -> Block:
        """That axis as two, padded with zeros if need be."""
        values, shape, start, _ = self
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
            aligned=not is_part,
        )


def _rows_and_width(length: int) -> tuple[int, int]:
    """A near-square grid for `length` entries, in which every shard gets whole rows."""
    runs = math.gcd(length, _SHARD_COUNTS)
    run = length // runs
    fewest = math.ceil(run / math.isqrt(length))
    rows_in_run = next((n for n in range(fewest, 2 * fewest) if run % n == 0), fewest)
    return runs * rows_in_run, math.ceil(run / rows_in_run)


def shape_code(shape: Sequence[int]) -> int:
    """A 31-bit checksum of a shape, for a state to remember it by."""
    return zlib.crc32(np.array(shape, "<i8").tobytes()) >> 1


def on_shard(
    function: Callable[[Block], Any], mesh_axes: Sequence[Hashable], shard: jax.Array, code: Any
) -> Any:
    """`function(block)`, for a shard of the leaf whose shape has this `code`.

    JAX says which mesh axes split a leaf, but not along which of its axes. So each possibility is
    a branch. Among those that give the same shape, or if none fits, the first is taken: the one
    where earlier mesh axes split earlier axes of the leaf.
    """
    shard = jnp.atleast_1d(shard)
    if not mesh_axes:
        return function(Block(shard, shard.shape, (0,) * shard.ndim))
    blocks: dict[tuple[int, ...], Block] = {}
    for axes in itertools.product(range(shard.ndim), repeat=len(mesh_axes)):
        shape, start = list(shard.shape), list[Any]((0,) * shard.ndim)
        for name, axis in reversed(list(zip(mesh_axes, axes, strict=True))):
            start[axis] += lax.axis_index(name).astype(np.uint32) * shape[axis]
            shape[axis] *= lax.axis_size(name)
        blocks.setdefault(tuple(shape), Block(shard, tuple(shape), tuple(start)))
    fits = code == np.array([shape_code(shape) for shape in blocks], np.int32)
    branches = [functools.partial(function, block) for block in blocks.values()]
    return lax.switch(jnp.argmax(fits), branches)
