"""Read the ways in which users write bounds."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optiq_optax._optiq.core.bounds import Box
from optiq_optax._optiq.tracing.objective import Layout

_FORMS = (
    "Write bounds=(lower, upper), each a scalar or a pytree like x0, or bounds=[(min, max), ...] "
    "with a pair for each variable."
)


def as_box(bounds: Any, layout: Layout) -> Box | None:
    """Flat bounds, from `(lower, upper)`, from `(min, max)` pairs or from SciPy's `Bounds`."""
    if bounds is None:
        return None
    indices = layout.treedef.unflatten(range(len(layout.shapes)))
    names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(indices)]
    sides = _sides(bounds, layout, indices)
    lower = _side(sides[0], "lower", -np.inf, layout, indices, names)
    upper = _side(sides[1], "upper", np.inf, layout, indices, names)
    if _is_traced((lower, upper)):
        return Box(layout.ravel(lower), layout.ravel(upper))  # The status reports crossed ones.
    for name, low, high in zip(names, lower, upper, strict=True):
        if not np.all((low <= high) & (low < np.inf) & (high > -np.inf)):
            raise ValueError(
                f"bounds for x0{name} are crossed or NaN: each lower bound must be at most its "
                f"upper bound. {_FORMS}"
            )
    flat: list[Any] = [np.concatenate([leaf.ravel() for leaf in side]) for side in (lower, upper)]
    return Box(*flat)


def _sides(bounds: Any, layout: Layout, indices: Any) -> tuple[Any, Any]:
    """`(lower, upper)`, however the bounds were spelled."""
    if isinstance(bounds, Mapping):
        return _ends(bounds, 0), _ends(bounds, 1)
    if hasattr(bounds, "lb"):
        return _in_order(bounds.lb, layout, indices), _in_order(bounds.ub, layout, indices)
    items = list(bounds) if np.iterable(bounds) else []
    fits = len(items) in (1, layout.size, len(layout.shapes)) and all(map(_is_pair, items))
    if fits and (len(items) != 2 or _means_pairs(bounds, items, indices)):
        lower, upper = (_in_order(list(ends), layout, indices) for ends in zip(*items, strict=True))
        return lower, upper
    if len(items) != 2:
        raise ValueError(f"These bounds do not fit an x0 of {layout.size} variables. {_FORMS}")
    return items[0], items[1]


def _is_pair(node: Any) -> bool:
    if isinstance(node, list | tuple):
        return len(node) == 2 and not any(
            isinstance(end, list | tuple | Mapping) or np.ndim(end) for end in node
        )
    return getattr(node, "shape", None) == (2,)


def _means_pairs(bounds: Any, items: list[Any], indices: Any) -> bool:
    """Whether ((a, b), (c, d)) is a pair for each of two variables, and not `(lower, upper)`."""
    (a, b), (c, d) = items
    tuples = all(isinstance(item, tuple) for item in items)
    arrays = isinstance(bounds, list | tuple) and all(hasattr(item, "shape") for item in items)
    as_sides = isinstance(bounds, tuple) and (not tuples or isinstance(indices, tuple))
    as_pairs = tuples and not isinstance(bounds, tuple)
    if arrays or ((as_sides or as_pairs) and _is_traced(items)):
        return as_pairs
    if not _is_traced(items):
        ends = np.array([[a, b], [c, d]], float)  # None becomes NaN.
        if np.array_equal(ends, ends.T, equal_nan=True):  # Both readings give the same box.
            return False
        # A reading is out if it is crossed, or does nothing but fix variables.
        sides_fix = np.array_equal(ends[0], ends[1], equal_nan=True)
        pairs_fix = np.array_equal(*ends.T)
        if (as_sides and not sides_fix) or (as_pairs and not pairs_fix):
            return as_pairs
        sides_out = sides_fix or np.greater(*ends).any()
        pairs_out = pairs_fix or np.greater(*ends.T).any()
        if sides_out != pairs_out and not (as_sides or as_pairs):
            return bool(sides_out)

    def sides(lower: list[Any], upper: list[Any]) -> str:
        arrays = (
            f"np.array([{', '.join(none if end is None else str(end) for end in side)}])"
            for side, none in ((lower, "-np.inf"), (upper, "np.inf"))
        )
        return f"bounds=({', '.join(arrays)})"

    raise ValueError(
        f"These bounds are ambiguous. If they are (lower, upper), write {sides([a, b], [c, d])}. "
        "If they are a (min, max) pair for each variable, write them as a list of tuples, "
        f"bounds=[(min, max), (min, max)], or as {sides([a, c], [b, d])}."
    )


def _ends(pairs: Any, end: int) -> Any:
    """One side of a dict of `(min, max)` pairs."""
    if isinstance(pairs, Mapping):
        return {key: _ends(child, end) for key, child in pairs.items()}
    if pairs is not None and not (isinstance(pairs, tuple) and len(pairs) == 2 or _is_pair(pairs)):
        raise ValueError(f"A dict of bounds holds (min, max) pairs, not {pairs!r}. {_FORMS}")
    return None if pairs is None else pairs[end]


def _in_order(ends: Any, layout: Layout, indices: Any) -> Any:
    """A pytree like `x0`, from one end for all variables, for each leaf or for each variable."""
    if len(ends) == 1:
        return ends[0]
    keys = [key for path, _ in jax.tree.leaves_with_path(indices) for key in path]
    if len(layout.shapes) > 1 and any(isinstance(key, jax.tree_util.DictKey) for key in keys):
        raise ValueError(
            "bounds cannot go by position when x0 holds a dict, since JAX sorts its keys. Name "
            "them, as in bounds={'rate': (0, None)}."
        )
    if len(ends) == len(layout.shapes):
        return layout.treedef.unflatten(ends)
    if layout.shapes == (getattr(ends, "shape", (len(ends),)),):
        return layout.treedef.unflatten([ends])
    if len(ends) != layout.size:
        raise ValueError(f"There are {len(ends)} bounds, but x0 has {layout.size} variables.")
    order = layout._replace(dtypes=(np.dtype(int),) * len(layout.shapes))
    places = order.unravel(np.arange(layout.size))
    return jax.tree.map(lambda leaf: jax.tree.map(ends.__getitem__, leaf.tolist()), places)


def _side(
    side: Any, which: str, open_end: float, layout: Layout, indices: Any, names: list[str]
) -> list[Any]:
    """One array for each leaf of `x0`, with its shape."""
    arrays = []
    leaves = _spread(side, indices, f"The {which} bounds for x0")
    for name, leaf, shape in zip(names, leaves, layout.shapes, strict=True):
        leaf = jax.tree.map(lambda end: open_end if end is None else end, leaf, is_leaf=_is_none)
        xp: Any = jnp if _is_traced(leaf) else np
        try:
            arrays.append(xp.broadcast_to(xp.asarray(leaf, layout.dtype), shape))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"The {which} bounds for x0{name} do not fit its shape {shape}: {error}. {_FORMS}"
            ) from error
    return arrays


def _spread(side: Any, node: Any, where: str) -> list[Any]:
    """The part of `side` for each leaf of `node`. A key that a dict leaves out has no bound."""
    count = len(jax.tree.leaves(node))
    if isinstance(node, int) or side is None or np.isscalar(side) or hasattr(side, "shape"):
        return [side] * count
    wanted, given = _children(node), _children(side)
    if isinstance(side, Mapping):
        unknown = [name for name in given if name not in wanted]
        if unknown:
            raise ValueError(f"{where} name {unknown}, but its keys are {list(wanted)}.")
    elif list(given) != list(wanted):
        by_position = isinstance(side, list | tuple) and isinstance(node, list | tuple)
        if not by_position or len(given) != len(wanted):
            raise ValueError(f"{where} do not have its structure. {_FORMS}")
        given = dict(zip(wanted, given.values(), strict=True))
    return [
        leaf
        for name, child in wanted.items()
        for leaf in _spread(given.get(name), child, f"{where}[{name!r}]")
    ]


def _children(node: Any) -> dict[str, Any]:
    found = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in found}


def _is_none(node: Any) -> bool:
    return node is None


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
