"""The sketch in plain float64 NumPy. Saved states depend on this very map, so never change it."""

import math

import jax
import numpy as np


def hashes(count, seed):
    bits = (np.arange(count, dtype=np.uint64) * 0x9E3779B1 + seed) % 2**32
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B % 2**32
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35 % 2**32
    return bits ^ (bits >> 16)


def signs(bits):
    return np.where(bits % 2**32 < 2**31, 1.0, -1.0)


def sides(shape):
    cut = max([1, *(cut for cut in range(1, len(shape)) if math.prod(shape[cut:]) >= 16)])
    return shape[:cut], shape[cut:]


def folded_ranks(shape, to_leave, banded):
    """For each index of these axes, in row-major order, its rank after the fold."""
    axis = np.argmax(shape)
    pleats, band = np.clip(math.prod(shape) // to_leave, 1, 8), shape[axis]
    while banded and band % 2 == 0 and band >= 16 * pleats:
        band //= 2
    pleat = math.ceil(band / pleats)
    in_band = [*range(pleat)] * (band // pleat) + [*range(pleat - band % pleat, pleat)]
    along = np.add.outer(pleat * np.arange(shape[axis] // band), in_band).ravel()
    others = np.delete(shape, axis)
    ranks = np.add.outer((along.max() + 1) * np.arange(others.prod()).reshape(others), along)
    return np.moveaxis(ranks, -1, axis).ravel()


def wrapped(line, seed):
    line = np.pad(line, (0, -len(line) % 2048))
    return (line * signs(hashes(len(line), seed))).reshape(-1, 2048).sum(0)


def project(leaf):
    entries = leaf.ravel()
    short, long = sorted(map(math.prod, sides(leaf.shape)))
    if long > 4 * short**2:
        axis = np.argmax(leaf.shape)
        length = leaf.shape[axis]
        runs = math.gcd(length, 26880)
        fewest = math.ceil(length / runs / math.isqrt(length))
        exact = [n for n in range(fewest, 2 * fewest) if length % (n * runs) == 0]
        rows = runs * min(exact, default=fewest)
        grid = np.insert(leaf, [length] * (-length % rows), 0, axis)
        leaf = grid.reshape(*leaf.shape[:axis], rows, -1, *leaf.shape[axis + 1 :])
    row_axes, column_axes = sides(leaf.shape)
    matrix = leaf.reshape(math.prod(row_axes), -1)
    height, width = matrix.shape
    if min(height, width) < 16:
        return wrapped(entries, 0x243F6A88)
    rows, columns = np.arange(height), np.arange(width)
    if height < 256 and width > 8 * height:
        columns = folded_ranks(column_axes, 64, banded=False)
    else:
        rows = folded_ranks(row_axes, 32, banded=True)
    signed = matrix * signs(np.outer(hashes(height, 0x243F6A88), hashes(width, 0x13198A2E)))
    buckets = np.zeros((32, 64), leaf.dtype)
    np.add.at(buckets, np.ix_(rows % 32, columns % 64), signed)
    return buckets.ravel()


def sketch(tree):
    leaves = [np.asarray(leaf) * np.float64(1) for leaf in jax.tree.leaves(tree)]
    small = np.concatenate([[], *(leaf.ravel() for leaf in leaves if leaf.size <= 2048)])
    large = [project(leaf) for leaf in leaves if leaf.size > 2048]
    line = np.concatenate([np.pad(small, (0, -len(small) % 2048)), *large])
    return wrapped(line, 0xA4093822)
