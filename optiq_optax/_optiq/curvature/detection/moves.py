"""JAX's operations that only move entries, in NumPy. They serve for values and labels alike."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def pad(operand: np.ndarray, filler: Any, padding_config: Sequence) -> np.ndarray:
    for axis, (low, high, interior) in enumerate(padding_config):
        if (low, high, interior) != (0, 0, 0):
            operand = np.moveaxis(operand, axis, 0)
            length = low + high + len(operand) + interior * max(len(operand) - 1, 0)
            places = low + (interior + 1) * np.arange(len(operand))
            inside = (places >= 0) & (places < length)
            padded = np.full((length, *operand.shape[1:]), filler, operand.dtype)
            padded[places[inside]] = operand[inside]
            operand = np.moveaxis(padded, 0, axis)
    return operand


def windows(
    operand: np.ndarray,
    filler: int,
    sizes: Sequence[int],
    strides: Sequence[int],
    padding: Sequence,
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> np.ndarray:
    """Sliding windows over the last axes. The axes within a window come last."""
    lead = operand.ndim - len(sizes)
    config = [(*ends, step - 1) for ends, step in zip(padding, base_dilation, strict=True)]
    padded = pad(operand, filler, [(0, 0, 0)] * lead + config)
    spans = [(size - 1) * step + 1 for size, step in zip(sizes, window_dilation, strict=True)]
    axes: Any = tuple(range(lead, operand.ndim))
    view: Any = np.lib.stride_tricks.sliding_window_view(padded, spans, axes)
    return view[(..., *(slice(None, None, step) for step in (*strides, *window_dilation)))]


def positions(
    shape: Sequence[int], indices: np.ndarray, numbers: Any, sizes: Sequence[int], clip: bool
) -> np.ndarray:
    """The flat position that each entry of a gather reads, or -1 if it is out of bounds."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    batch = indices.shape[:-1]
    starts, inside = np.zeros(batch, np.int64), np.ones(batch, bool)
    for column, axis in enumerate(numbers.start_index_map):
        start = np.clip(indices[..., column].astype(np.int64), 0, shape[axis] - sizes[axis])
        inside &= clip | (start == indices[..., column])
        starts += strides[axis] * start
    paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    for axis, partner in paired:
        starts += strides[axis] * np.indices(batch, sparse=True)[partner]
    for axis in range(len(shape)):
        if axis not in (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims):
            starts = starts[..., None] + strides[axis] * np.arange(sizes[axis])
            inside = inside[..., None]
    window = range(len(batch), starts.ndim)
    return np.moveaxis(np.where(inside, starts, -1), window, numbers.offset_dims)


def _broadcast(params: dict, x: np.ndarray) -> np.ndarray:
    lengths = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
    aligned = x.transpose(np.argsort(params["broadcast_dimensions"]))
    aligned = aligned.reshape([lengths.get(axis, 1) for axis in range(len(params["shape"]))])
    return np.broadcast_to(aligned, params["shape"])


def _slice(params: dict, x: np.ndarray) -> np.ndarray:
    steps = params["strides"] or [1] * x.ndim
    return x[
        tuple(map(slice, params["start_indices"], params["limit_indices"], steps, strict=True))
    ]


def _reshape(params: dict, x: np.ndarray) -> np.ndarray:
    order = params["dimensions"]
    return (x if order is None else x.transpose(order)).reshape(params["new_sizes"])


_SAME = """
    copy device_put name optimization_barrier pvary reshard sharding_constraint stop_gradient
""".split()  # noqa: SIM905

# Each takes the parameters and the operands, and gives an array or a list of them.
MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_SAME, lambda _, *xs: list(xs)),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda p, *xs: np.concatenate(xs, p["dimension"]),
    "pad": lambda p, x, filler: pad(x, filler, p["padding_config"]),
    "reshape": _reshape,
    "rev": lambda p, x: np.flip(x, p["dimensions"]),
    "slice": _slice,
    "split": lambda p, x: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]),
    "squeeze": lambda p, x: x.squeeze(tuple(p["dimensions"])),
    "stack": lambda p, *xs: np.stack(xs, p["axis"]),
    "tile": lambda p, x: np.tile(x, p["reps"]),
    "transpose": lambda p, x: x.transpose(p["permutation"]),
    "unstack": lambda p, x: list(np.moveaxis(x, p["axis"], 0)),
}
