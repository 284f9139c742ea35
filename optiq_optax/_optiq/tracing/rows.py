"""Loops over the rows of data, in chunks that bound the memory and stay on their devices."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Chunks(NamedTuple):
    """`count` rows as `shards` equal runs, from each of which a chunk takes `size` rows.

    Data that is sharded over its rows has whole runs on each device, so no chunk has to travel.
    """

    count: int  # type: ignore[assignment]
    shards: int
    size: int

    @classmethod
    def of(cls, count: int, most: int) -> Chunks:
        """With at most `most` rows from each run, and as little overlap as can be."""
        shards = 1 if count <= most else math.gcd(count, jax.device_count())
        length = count // shards
        return cls(count, shards, -(-length // -(-length // most)))

    @property
    def number(self) -> int:
        return -(-self.count // (self.shards * self.size))

    def _take(self, rows: list[Array], index: Array) -> tuple[list[Array], Array, Array]:
        """A chunk, its start, and which of its rows are new: the last overlaps the one before."""
        length = self.count // self.shards
        start = jnp.minimum(index * self.size, length - self.size)
        runs = (leaf.reshape(self.shards, length, *leaf.shape[1:]) for leaf in rows)
        chunk = [lax.dynamic_slice_in_dim(run, start, self.size, 1) for run in runs]
        return chunk, start, start + jnp.arange(self.size) >= index * self.size

    def sum(self, function: Callable[[list[Array], Array | None], Array], rows: list) -> Array:
        """The sum of `function(some rows, which of them count)`, where `None` is all of them."""
        if self.size == self.count:
            return function(rows, None)

        @jax.checkpoint  # Derivatives keep nothing from one chunk to the next.
        def term(index: Array) -> Array:
            chunk, _, new = self._take(rows, index)
            return jax.vmap(function, (0, None))(chunk, new)

        def add(carry: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], None]:
            # Kahan's summation, or thousands of chunks would cost float32 two digits.
            total, lost = carry
            addend = term(index) + lost
            new = total + addend
            return (new, lax.stop_gradient(addend - (new - total))), None

        zeros = jnp.zeros_like(jax.eval_shape(term, 0))
        return lax.scan(add, (zeros, zeros), jnp.arange(self.number))[0][0].sum(0)

    def map(self, function: Callable[[list[Array]], Any], rows: list) -> Any:
        """`function(one row)` for each row, stacked."""
        if self.size == self.count:
            return jax.vmap(function)(rows)

        @jax.checkpoint
        def write(stacked: Any, index: Array) -> tuple[Any, None]:
            chunk, start, _ = self._take(rows, index)
            parts = jax.vmap(jax.vmap(function))(chunk)
            put = lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, start, 1)  # noqa: E731
            return jax.tree.map(put, stacked, parts), None

        runs = [leaf.reshape(self.shards, -1, *leaf.shape[1:]) for leaf in rows]
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(jax.vmap(jax.vmap(function)), runs))
        stacked = lax.scan(write, blank, jnp.arange(self.number))[0]
        return jax.tree.map(lambda leaf: leaf.reshape(self.count, *leaf.shape[2:]), stacked)
