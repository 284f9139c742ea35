"""The labels of an operation's result, from those of its operands."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from optiq_optax._optiq.curvature.detection import moves
from optiq_optax._optiq.curvature.detection.graph import CONSTANT, ZERO, Graph


@dataclasses.dataclass
class Value:
    """What is known of an array.

    Attributes:
        array: Its value if `known`, and else the labels of its entries.
        partial: For indices of which only some are known, those, with NaN for the others.
    """

    array: Any
    known: bool = False
    partial: np.ndarray | None = None

    @functools.cached_property
    def labels(self) -> np.ndarray:
        if not self.known:
            return np.asarray(self.array)
        return np.asarray(self.array != 0, np.int32)

    def as_indices(self) -> np.ndarray:
        """The value as floats, with NaN wherever it is not known."""
        if self.known:
            return self.array.astype(float)
        return np.full(self.array.shape, np.nan) if self.partial is None else self.partial


def opaque(graph: Graph, eqn: Any, *operands: Value) -> list[np.ndarray]:
    """Every entry of every result may depend on everything."""
    each = [graph.reduce(x.labels, range(x.labels.ndim)).reshape(()) for x in operands]
    return [graph.union(np.array(CONSTANT, np.int32), *each)] * len(eqn.outvars)


def _sum(graph: Graph, eqn: Any, *operands: Value) -> np.ndarray:
    """Entry by entry, and zero where all operands are."""
    return graph.union(*(x.labels for x in operands))


def _elementwise(graph: Graph, eqn: Any, *operands: Value) -> np.ndarray:
    return np.maximum(_sum(graph, eqn, *operands), CONSTANT)


def _product(graph: Graph, eqn: Any, a: Value, b: Value) -> np.ndarray:
    return graph.union(a.labels * (b.labels != ZERO), b.labels * (a.labels != ZERO))


def _quotient(graph: Graph, eqn: Any, a: Value, b: Value) -> np.ndarray:
    return graph.union(a.labels, b.labels * (a.labels != ZERO))


def _power(graph: Graph, eqn: Any, x: Value) -> np.ndarray:
    return x.labels if eqn.params["y"] > 0 else np.maximum(x.labels, CONSTANT)


def _select(graph: Graph, eqn: Any, which: Value, *cases: Value) -> np.ndarray:
    if which.known:
        return np.choose(which.array.astype(int), [x.labels for x in cases], mode="clip")
    open_choice = which.labels != ZERO
    return graph.union(cases[0].labels, *(x.labels * open_choice for x in cases[1:]))


def _reduce(graph: Graph, eqn: Any, x: Value) -> np.ndarray:
    axes = tuple(eqn.params["axes"])
    return graph.reduce(x.labels, axes).squeeze(axes)


def _cumulative(graph: Graph, eqn: Any, x: Value) -> np.ndarray:
    order = slice(None, None, -1 if eqn.params["reverse"] else 1)
    labels, span = np.moveaxis(x.labels, eqn.params["axis"], 0)[order].copy(), 1
    while span < len(labels):
        labels[span:] = graph.union(labels[span:], labels[:-span])
        span *= 2
    return np.moveaxis(labels[order], 0, eqn.params["axis"])


def _window(graph: Graph, eqn: Any, x: Value, *_: Value) -> np.ndarray:
    names = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
    filler = ZERO if eqn.primitive.name == "reduce_window_sum" else CONSTANT
    windows = moves.windows(x.labels, filler, *(eqn.params[name] for name in names))
    axes = tuple(range(x.labels.ndim, windows.ndim))
    return graph.reduce(windows, axes).squeeze(axes)


def _fft(graph: Graph, eqn: Any, x: Value) -> np.ndarray:
    return graph.reduce(x.labels, range(-len(eqn.params["fft_lengths"]), 0))


def _triangular_solve(graph: Graph, eqn: Any, a: Value, b: Value) -> np.ndarray:
    solved = graph.reduce(b.labels, [-2 if eqn.params["left_side"] else -1])
    return graph.union(solved, graph.reduce(a.labels, [-2, -1]) * (solved != ZERO))


def _matmul(graph: Graph, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For stacks of matrices."""
    shape = len(a), a.shape[1], b.shape[2]

    def through(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """What a @ b takes from `a`."""
        if b.all():
            return graph.reduce(a, [2])
        graph.make_room(int(np.count_nonzero(b)) * a.shape[1])
        stack, inner, column = np.nonzero(b)
        rows = stack[:, None] * a.shape[1] + np.arange(a.shape[1])
        targets = rows * b.shape[2] + column[:, None]
        return graph.collect(a[stack, :, inner], targets, (len(a), a.shape[1], b.shape[2]))

    parts = []
    if a.max(initial=ZERO) > CONSTANT:
        parts.append(through(a, b))
    if b.max(initial=ZERO) > CONSTANT:
        parts.append(through(b.mT, a.mT).mT)
    if not parts:
        parts.append((a.astype(np.float32) @ b.astype(np.float32) > 0).astype(np.int32))
    return np.broadcast_to(graph.union(*parts), shape)


def _grouped(array: np.ndarray, *groups: Sequence[int]) -> np.ndarray:
    """One axis for each group of axes."""
    lengths = [math.prod(array.shape[axis] for axis in group) for group in groups]
    return array.transpose([axis for group in groups for axis in group]).reshape(lengths)


def _dot(graph: Graph, eqn: Any, a: Value, b: Value) -> np.ndarray:
    (a_inner, b_inner), (a_stack, b_stack) = eqn.params["dimension_numbers"]
    rows = [axis for axis in range(a.labels.ndim) if axis not in (*a_inner, *a_stack)]
    columns = [axis for axis in range(b.labels.ndim) if axis not in (*b_inner, *b_stack)]
    left = _grouped(a.labels, a_stack, rows, a_inner)
    right = _grouped(b.labels, b_stack, b_inner, columns)
    return _matmul(graph, left, right).reshape(eqn.outvars[0].aval.shape)


def _sparse_dot(graph: Graph, eqn: Any, data: Value, *rest: Value) -> Any:
    """A BCOO or BCSR matrix times a dense one."""
    *structure, b = rest
    if not all(x.known for x in structure):
        return opaque(graph, eqn, data, b)
    shape, indices = eqn.params["lhs_spinfo"].shape, structure[0].array
    if len(structure) == 2:
        count = functools.partial(np.searchsorted, v=np.arange(indices.shape[-1]), side="right")
        row = np.apply_along_axis(count, -1, structure[1].array) - 1
        indices = np.stack(np.broadcast_arrays(row, indices), -1)
    # The data has the axes of a batch, one for the stored entries, and those of a dense block.
    batch, sparse = indices.ndim - 2, indices.shape[-1]
    stored = *shape[:batch], indices.shape[-2], *shape[batch + sparse :]
    grid = np.indices(stored, sparse=True)
    indices = np.expand_dims(np.moveaxis(indices, -1, 0), tuple(range(batch + 2, len(stored) + 1)))
    labels, *places = np.broadcast_arrays(data.labels, *grid[:batch], *indices, *grid[batch + 1 :])
    inside = np.all([place < length for place, length in zip(places, shape, strict=True)], 0)

    def flat(axes: Sequence[int]) -> np.ndarray:
        position = np.zeros(np.count_nonzero(inside), np.int64)
        for axis in axes:
            position = position * shape[axis] + places[axis][inside] % shape[axis]
        return position

    (inner, b_inner), (stack, b_stack) = eqn.params["dimension_numbers"]
    rows = [axis for axis in range(len(shape)) if axis not in (*inner, *stack)]
    columns = [axis for axis in range(b.labels.ndim) if axis not in (*b_inner, *b_stack)]
    right = _grouped(b.labels, [*b_stack, *b_inner], columns)
    graph.make_room(labels.size * right.shape[1])
    terms = _product(
        graph, eqn, Value(labels[inside][:, None]), Value(right[flat([*stack, *inner])])
    )
    targets = flat([*stack, *rows])[:, None] * right.shape[1] + np.arange(right.shape[1])
    return graph.collect(terms, targets, eqn.outvars[0].aval.shape)


def _convolution(graph: Graph, eqn: Any, image: Value, kernel: Value) -> np.ndarray:
    """A product of the image's windows with the kernel, for each group of features or images."""
    params = eqn.params
    image_axes, kernel_axes, result_axes = params["dimension_numbers"]
    weights, rank = kernel.labels.transpose(kernel_axes), len(image_axes) - 2
    layout = (
        params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
    )
    windows = moves.windows(image.labels.transpose(image_axes), ZERO, weights.shape[2:], *layout)
    graph.make_room(windows.size)
    by_image, by_feature = params["batch_group_count"], params["feature_group_count"]
    count, places = len(windows) // by_image, windows.shape[2 : 2 + rank]
    windows = windows.reshape(by_image, count, by_feature, weights.shape[1], math.prod(places), -1)
    left = _grouped(windows, [0, 2], [1, 4], [3, 5])
    result = _matmul(graph, left, weights.reshape(len(left), -1, left.shape[2]).mT)
    result = result.mT.reshape(len(weights), count, *places).swapaxes(0, 1)
    return result.transpose(np.argsort(result_axes))


def _region(
    shape: Sequence[int], sizes: Sequence[int], starts: Sequence[Value]
) -> tuple[tuple[slice, ...], list[int]]:
    """Where a dynamic slice lies, and the axes along which it could be anywhere."""
    region, loose = [], []
    for axis, (length, size, start) in enumerate(zip(shape, sizes, starts, strict=True)):
        first = min(max(int(start.array), 0), length - size) if start.known else 0
        region.append(slice(first, first + size) if start.known else slice(None))
        if not start.known and size < length:
            loose.append(axis)
    return tuple(region), loose


def _dynamic_slice(graph: Graph, eqn: Any, x: Value, *starts: Value) -> Any:
    region, loose = _region(x.array.shape, eqn.params["slice_sizes"], starts)
    if loose:
        return graph.reduce(x.labels[region], loose)
    return Value(x.array[(*region, ...)], x.known)


def _dynamic_update(graph: Graph, eqn: Any, x: Value, update: Value, *starts: Value) -> np.ndarray:
    region, loose = _region(x.array.shape, update.array.shape, starts)
    result, labels = x.labels.copy(), update.labels
    result[region] = graph.union(result[region], graph.reduce(labels, loose)) if loose else labels
    return result


def _split(indices: Value, axes: Sequence[int]) -> tuple[np.ndarray, list[int]]:
    """The indices, with zero for the axes along which they are not known, and those axes."""
    values = indices.as_indices()
    unknown = np.isnan(values).any(tuple(range(values.ndim - 1)))
    return np.where(unknown, 0, values), list(itertools.compress(axes, unknown))


def _gather(graph: Graph, eqn: Any, x: Value, indices: Value) -> np.ndarray:
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    starts, loose = _split(indices, numbers.start_index_map)
    fills = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    filler = CONSTANT if fills and eqn.params["fill_value"] != 0 else ZERO
    places = moves.positions(x.labels.shape, starts, numbers, sizes, clip=not fills)
    labels = np.append(graph.spread(x.labels, loose), np.int32(filler))[places]
    return np.maximum(labels, filler) if loose else labels


def _scatter(graph: Graph, eqn: Any, x: Value, indices: Value, updates: Value) -> np.ndarray:
    """The updates go where the matching gather would read."""
    window, inserted, axes, *batching = eqn.params["dimension_numbers"]
    numbers = lax.GatherDimensionNumbers(window, inserted, axes, *batching)
    shape, lengths = x.labels.shape, (updates.labels.shape[axis] for axis in window)
    sizes = [
        1 if axis in (*inserted, *batching[0]) else next(lengths) for axis in range(len(shape))
    ]
    starts, loose = _split(indices, axes)
    clip = eqn.params["mode"] == lax.GatherScatterMode.CLIP
    places = moves.positions(shape, starts, numbers, sizes, clip)
    inside, old = places >= 0, x.labels
    added = graph.spread(graph.collect(updates.labels[inside], places[inside], shape), loose)
    sets = eqn.primitive.name == "scatter"
    if sets and eqn.params["update_jaxpr"] is not None:  # From `apply`, which may fill a zero.
        old = np.maximum(old, CONSTANT)
    elif sets and not loose:
        old = old.copy()
        old.flat[places[inside]] = ZERO
    return graph.union(old, added)


def _step(graph: Graph, eqn: Any, x: Value) -> np.ndarray:
    return np.minimum(x.labels, CONSTANT)


_NAMES: dict[Callable[..., Any], str] = {
    _sum: """
        abs add add_any asin asinh atan atanh cbrt clamp complex conj convert_element_type erf
        erf_inv expm1 imag log1p max min neg or real reduce_precision sin sinh sqrt square sub tan
        tanh
    """,
    _elementwise: """
        acos acosh atan2 bessel_i0e bessel_i1e cos cosh digamma erfc exp exp2 igamma igamma_grad_a
        igammac lgamma log logistic nextafter polygamma pow regularized_incomplete_beta rem rsqrt
        zeta
    """,
    _step: "ceil floor round sign",
    _product: "and mul",
    _quotient: "div",
    _power: "integer_pow",
    _select: "select_n",
    _reduce: "reduce_max reduce_min reduce_or reduce_sum",
    _cumulative: "cummax cummin cumprod cumsum",
    _window: "reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add",
    _fft: "fft",
    _triangular_solve: "triangular_solve",
    _dot: "dot_general",
    _sparse_dot: "bcoo_dot_general bcsr_dot_general",
    _convolution: "conv_general_dilated",
    _dynamic_slice: "dynamic_slice",
    _dynamic_update: "dynamic_update_slice",
    _gather: "gather",
    _scatter: "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub",
}
# Each gives labels that broadcast to the result's shape, or a `Value`.
RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
