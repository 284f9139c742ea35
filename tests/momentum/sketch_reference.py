"""The sketch in plain float64 NumPy. Saved states depend on this very map, so never change it."""

import math

import jax
import numpy as np


def signs(count, seed):
    bits = (np.arange(count, dtype=np.uint64) * 0x9E3779B1 + seed) % 2**32
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B % 2**32
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35 % 2**32
    return np.where(bits < 2**31, 1.0, -1.0)


def tall_matrix(leaf):
    matrices = [leaf.reshape(math.prod(leaf.shape[: cut + 1]), -1) for cut in range(leaf.ndim)]
    matrix = min(matrices, key=lambda matrix: max(matrix.shape))
    return matrix if len(matrix) >= matrix.shape[1] else matrix.T


def project(leaf):
    matrix = tall_matrix(leaf)
    if len(matrix) > 4 * matrix.shape[1] ** 2:
        axis = np.argmax(leaf.shape)
        length = leaf.shape[axis]
        runs = math.gcd(length, 26880)
        fewest = math.ceil(length / runs / math.isqrt(length))
        exact = [n for n in range(fewest, 2 * fewest) if length % (n * runs) == 0]
        rows = runs * min(exact, default=fewest)
        grid = np.insert(leaf, [length] * (-length % rows), 0, axis)
        matrix = tall_matrix(grid.reshape(*leaf.shape[:axis], rows, -1, *leaf.shape[axis + 1 :]))
    if matrix.shape[1] < 16:
        return leaf
    return matrix.T @ signs(16 * len(matrix), 0x243F6A88).reshape(-1, 16) / 4


def sketch(tree):
    """In the order of the state, which holds the 1,024 buckets as 16 rows of 64."""
    leaves = [np.asarray(leaf) * np.float64(1) for leaf in jax.tree.leaves(tree)]
    small = np.concatenate([[], *(leaf.ravel() for leaf in leaves if leaf.size <= 2048)])
    large = [project(leaf).ravel() for leaf in leaves if leaf.size > 2048]
    line = np.concatenate([np.pad(part, (0, -len(part) % 16)) for part in [small, *large]])
    buckets = np.zeros(1024, line.dtype)
    np.add.at(buckets, np.arange(len(line)) % 1024, line * signs(len(line), 0xA4093822))
    return buckets.reshape(64, 16).T.ravel()
