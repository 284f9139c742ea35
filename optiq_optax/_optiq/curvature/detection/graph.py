"""A graph of dependences between array entries, and the pattern that it implies.

Each entry of each array is labelled by a node. Moving entries about only moves their labels, and a
sum adds one node. So the graph is no larger than the work of evaluating the function, even where
the pattern is dense.
"""

import math
from collections.abc import Sequence

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph

# The labels of an entry that is always zero, and of any other that depends on no input. The inputs
# follow. So if at most one of several labels is above CONSTANT, the largest stands for them all.
ZERO, CONSTANT, _FIRST_INPUT = 0, 1, 2
# The graph may have this many edges, and so many more for each entry of the function's data.
_EDGES, _EDGES_PER_ENTRY = 2**25, 64
# A node with more parents than this, and more children, is costly to eliminate.
_HUB = 16
# Elimination may do this many operations for each edge that it may hold.
_WORK_PER_EDGE = 32


class TooDense(Exception):
    """The pattern, or the way to it, is too large to hold."""


class Graph:
    """Edges run from a node to the parents that it is computed from."""

    def __init__(self, num_inputs: int, data_size: int) -> None:
        self.inputs = np.arange(_FIRST_INPUT, _FIRST_INPUT + num_inputs, dtype=np.int32)
        self._size = _FIRST_INPUT + num_inputs
        self._limit = min(_EDGES + _EDGES_PER_ENTRY * (num_inputs + data_size), 2**28)
        self._children: list[np.ndarray] = []
        self._parents: list[np.ndarray] = []
        self._num_edges = 0

    def make_room(self, count: int) -> None:
        """Raise unless the graph could take `count` more edges."""
        if self._num_edges + count > self._limit:
            raise TooDense

    def new_nodes(self, count: int) -> np.ndarray:
        self.make_room(count)
        self._size += count
        return np.arange(self._size - count, self._size, dtype=np.int32)

    def link(self, children: np.ndarray, parents: np.ndarray) -> None:
        self.make_room(children.size)
        self._num_edges += children.size
        self._children.append(children)
        self._parents.append(parents)

    def union(self, first: np.ndarray, *others: np.ndarray) -> np.ndarray:
        """The labels of a sum of arrays, which broadcast."""
        for other in others:
            low, high = np.minimum(first, other), np.asarray(np.maximum(first, other))
            if (both := (low > CONSTANT) & (low != high)).any():
                nodes = self.new_nodes(int(np.count_nonzero(both)))
                self.link(nodes, low[both])
                self.link(nodes, high[both])
                high[both] = nodes
            first = high
        return first

    def collect(self, labels: np.ndarray, targets: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """The labels of an array of zeros, once each entry is added at its flat position."""
        labels, targets = labels.ravel(), targets.ravel()
        result = np.zeros(math.prod(shape), np.int32)
        np.maximum.at(result, targets, labels)
        varies = labels > CONSTANT
        labels, targets = labels[varies], targets[varies]
        mixed = np.zeros(result.size, bool)
        mixed[targets[labels != result[targets]]] = True
        if mixed.any():
            result[mixed] = self.new_nodes(int(np.count_nonzero(mixed)))
            joins = mixed[targets]
            self.link(result[targets[joins]], labels[joins])
        return result.reshape(shape)

    def reduce(self, labels: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        """The labels of a sum over `axes`, which are kept with length one."""
        largest = np.asarray(labels.max(tuple(axes), initial=ZERO, keepdims=True))
        if largest.max(initial=ZERO) <= CONSTANT:
            return largest
        self.make_room(labels.size)
        targets = np.arange(largest.size, dtype=np.int32).reshape(largest.shape)
        return self.collect(labels, np.broadcast_to(targets, labels.shape), largest.shape)

    def spread(self, labels: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        """The labels if each entry may depend on all others along `axes`."""
        return np.broadcast_to(self.reduce(labels, axes), labels.shape) if len(axes) else labels

    def pattern(self, outputs: np.ndarray) -> scipy.sparse.csr_array:
        """Which inputs each of `outputs` depends on.

        Each round replaces parents by their own parents, which halves every path.
        """
        n, m = self.inputs.size, outputs.size
        self.link(self.new_nodes(m), outputs.ravel())
        edges, work = self._without_cycles(), _WORK_PER_EDGE * self._limit
        while True:
            edges = _needed(edges, n, m)
            size, counts = edges.shape[0], np.diff(edges.indptr)
            if size == n + m:
                return edges[n:, :n]
            # A hub waits until its parents are inputs, for they may come down to very few.
            waits = np.minimum(counts, np.bincount(edges.indices, minlength=size)) > _HUB
            waits &= edges @ (np.arange(size) >= n)
            waits[:n] = True
            replaced = _diagonal(~waits) @ edges + _diagonal(waits)
            costs = edges @ np.diff(replaced.indptr).astype(np.int64)
            if (work := work - costs.sum() - 8 * edges.nnz) < 0:
                raise TooDense
            edges = _product(edges, replaced, costs, self._limit)

    def _without_cycles(self) -> scipy.sparse.csr_array:
        """The edges as a matrix that starts at the inputs. Each cycle becomes one node."""
        children, parents = np.concatenate(self._children), np.concatenate(self._parents)
        self._children, self._parents = [], []
        if np.any(parents > children):
            matrix = _matrix(children, parents, self._size)
            count, cycle = csgraph.connected_components(matrix, connection="strong")
            member = np.empty(count, np.int32)
            member[cycle] = np.arange(self._size)
            children, parents = member[cycle[children]], member[cycle[parents]]
        real = (parents > CONSTANT) & (parents != children)
        children, parents = children[real] - _FIRST_INPUT, parents[real] - _FIRST_INPUT
        return _matrix(children, parents, self._size - _FIRST_INPUT)


def _matrix(rows: np.ndarray, columns: np.ndarray, size: int) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((np.ones(rows.size, bool), (rows, columns)), (size, size))


def _diagonal(mask: np.ndarray) -> scipy.sparse.csr_array:
    places = np.flatnonzero(mask).astype(np.int32)
    return _matrix(places, places, mask.size)


def _needed(edges: scipy.sparse.csr_array, n: int, m: int) -> scipy.sparse.csr_array:
    """The first `n` nodes, the last `m`, and those that the last depend on."""
    size = edges.shape[0]
    # The last m rows, read as one, are a single node that leads to all their parents.
    starts = edges.indptr.copy()
    starts[size - m : size] = starts[size - m]
    joined = scipy.sparse.csr_array((edges.data, edges.indices, starts), edges.shape)
    keep = np.zeros(size, bool)
    keep[csgraph.breadth_first_order(joined, size - 1, return_predecessors=False)] = True
    keep[:n] = keep[size - m :] = True
    edges, places = edges[keep], np.cumsum(keep, dtype=np.int32) - 1
    shape = edges.shape[0], edges.shape[0]
    return scipy.sparse.csr_array((edges.data, places[edges.indices], edges.indptr), shape)


def _product(
    left: scipy.sparse.csr_array, right: scipy.sparse.csr_array, costs: np.ndarray, limit: int
) -> scipy.sparse.csr_array:
    """`left @ right`, a few rows at a time, so as to stop soon after `limit` entries."""
    ends = np.flatnonzero(np.diff(np.cumsum(costs) // (limit // 4))) + 1
    parts = []
    for start, end in zip([0, *ends], [*ends, costs.size], strict=True):
        parts.append(left[start:end] @ right)
        if sum(part.nnz for part in parts) > limit:
            raise TooDense
    return scipy.sparse.vstack(parts, format="csr")
