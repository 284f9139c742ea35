"""Everything that only steers XLA: each function returns what its first line says, but faster.

Each is here because it saves over a fifth of the time of some update or compilation on a CPU, or
because sharding needs it. `tests/momentum/test_xla.py` and `sharded.py` pin the effects.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from optiq_optax._momentum.arithmetic import Terms, contract, one_hot, times
from optiq_optax._momentum.blocks import Block, Fold

# Up to this many values are added one by one, which is accurate to about 1e-6 in float32.
_MAX_RUN = 4096
# LLVM unrolls a sum of up to this many values, and then vectorises across such sums.
_UNROLLED = 8
# Vectorising leaves partial sums of an eighth of the tree. Beyond this many coordinates they no
# longer come from memory that the allocator keeps, and page faults cost more than was gained.
_MAX_VECTORISED = 2**22
# Folding this many coordinates takes 8 MB, and glibc keeps freed blocks of up to 32 MB.
_TURN = 2**24


def on_one_device() -> bool:
    """Whether no leaf can be sharded. On an automatic mesh, a traced leaf does not tell."""
    return jax.device_count() == 1


def split_like(parameter: jax.Array, zeros: jax.Array) -> jax.Array:
    """`zeros`. Under `jit`, an automatic mesh splits only what depends on a split value."""
    if isinstance(parameter, jax.core.Tracer):
        return zeros * jnp.isnan(parameter).astype(zeros.dtype)
    return zeros


def replicated[Tree](function: Callable[..., Tree], *arrays: jax.Array) -> Tree:
    """`function(*arrays)` on every device. On an explicit mesh, the compiler splits the work."""
    for mesh in (jax.typeof(x).sharding.mesh for x in arrays):
        if mesh.explicit_axes:
            everywhere = NamedSharding(mesh, PartitionSpec())
            automatic = jax.sharding.auto_axes(axes=mesh.explicit_axes, out_sharding=everywhere)
            return automatic(function)(*arrays)
    return function(*arrays)


def wrapped(block: Block, period: int) -> jax.Array:
    """For each row-major position modulo `period`, the sum of the entries there."""
    values, axes, width = block.values, range(len(block.shape)), 64
    length = min(period, block.extent(axes))
    if values.shape == block.shape and on_one_device():
        return jnp.pad(values.ravel(), (0, -values.size % length)).reshape(-1, length).sum(0)
    # The same sums as products, since reshaping a sharded leaf would gather it.
    if len(axes) > 1 and length == block.extent(axes) and max(block.shape) <= width:
        for axis in axes:  # Each side in turn, which is far less work.
            side = one_hot(block.positions([axis]), block.shape[axis], values.dtype)
            values = contract(values, [0], side, [0])
        return values.ravel()
    positions = block.positions(axes) % length
    rows = one_hot(positions // width, math.ceil(length / width), values.dtype)
    columns = one_hot(positions % width, width, values.dtype)
    return contract(values[..., None] * rows, axes, columns, axes).ravel()[:length]


def folded(block: Block, fold: Fold) -> tuple[jax.Array, np.ndarray]:
    """The values and their indices along the fold's axis, ready for a product over that axis.

    Those that the fold joins are added first, unless they may lie on different devices.
    """
    values, (axis, band, pleat) = block.values, fold
    length = values.shape[axis]
    indices = np.arange(length, dtype=np.uint32)
    is_part = length < block.shape[axis]
    devices = math.lcm(jax.device_count(), jax.typeof(values).sharding.mesh.size or 1)
    shards = 1 if is_part else math.gcd(length, devices)
    if length // shards % band or (is_part and not block.aligned):
        return values, indices
    before, after = values.shape[:axis], values.shape[axis + 1 :]
    bands, pleats = values.reshape(*before, -1, band, *after), []
    # XLA would store the operand of a reduction, but fuses whatever feeds a sum of slices.
    for start in range(0, band, pleat):
        overlap = max(0, start + pleat - band)
        part = lax.slice_in_dim(bands, start - overlap, start - overlap + pleat, axis=axis + 1)
        is_new = (np.arange(pleat) >= overlap).reshape(1, *[1] * axis, -1, *[1] * len(after))
        pleats.append(part * is_new.astype(part.dtype) if overlap else part)  # Padding is slower.
    sums = functools.reduce(lax.add, pleats).reshape(*before, -1, *after)
    return sums, indices[indices % band < pleat]


def in_turns(
    function: Callable[[int, jax.Array], jax.Array], items: Iterable[tuple[int, jax.Array]]
) -> list[jax.Array]:
    """`function(index, leaf)` for each item, a few leaves at a time so that they share temporaries.

    XLA would start them all at once, in more memory than the allocator keeps between calls.
    """
    results: list[jax.Array] = []
    one, first, size = None, 0, 0
    for index, leaf in items:
        if size >= _TURN:
            last_turn = jnp.stack(results[first:])[:, 0].sum()
            # Always 1. The division keeps XLA from copying the sum into each leaf's kernel.
            one = jnp.int32(~(1 / jnp.abs(last_turn) < 0))
            first, size = len(results), 0
        results.append(function(index, leaf if one is None else times(one, leaf)))
        size += leaf.size
    return results


def row_sums(terms: Terms, rows: jax.Array) -> tuple[Terms, jax.Array]:
    """The sum of each term and of each row. One reduction compiles faster than several."""
    sums = jnp.vstack([*terms.values(), rows]).sum(1)
    return dict(zip(terms, sums[: len(terms)], strict=True)), sums[len(terms) :]


def leaf_sums(per_leaf: Sequence[Terms], dtype: Any) -> Terms:
    """The sum of each term over all leaves."""
    # XLA's CPU backend gives each `jnp.sum` its own pass, and stores what two of them share. One
    # variadic reduction avoids both, but its partial sums would travel if the leaf were sharded.
    if jax.default_backend() == "cpu" and on_one_device():
        vectorise = sum(map(_size, per_leaf)) <= _MAX_VECTORISED
        partial = [_partial_sums(terms, vectorise) for terms in per_leaf]
    else:
        partial = [jax.tree.map(jnp.sum, terms) for terms in per_leaf]
    return jax.tree.map(lambda *parts: sum(part.astype(dtype).sum() for part in parts), *partial)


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
    zeros = jax.tree.map(lambda term: np.zeros((), term.dtype), terms)
    shaped = jax.tree.map(lambda term: term.reshape(shape), terms)
    return lax.reduce(shaped, zeros, lambda a, b: jax.tree.map(lax.add, a, b), axes)


@_reduce.defjvp
def _reduce_jvp(shape: Any, axes: Any, primals: Any, tangents: Any) -> tuple[Terms, Terms]:
    # JAX would differentiate a general reduction as a tree of slices.
    summed = jax.tree.map(lambda tangent: tangent.reshape(shape).sum(axes), tangents[0])
    return _reduce(primals[0], shape, axes), summed
