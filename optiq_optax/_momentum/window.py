"""The variance of the last `window_size` gradients, at a cost that does not depend on their number.

Between steps the rings hold the last `window_size - 1` gradients, with their mean and their sum of
squared deviations. A step adds the new gradient by Welford's rule, which gives the variance, and
then takes out the oldest. Taking out cancels digits, so the mean and the sum are recomputed from
the rings whenever the sum is small beside what has passed through it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optiq_optax._momentum import ring
from optiq_optax._momentum.arithmetic import Terms, abs_sq, times, weighted
from optiq_optax._momentum.rule import Leaf, Rule
from optiq_optax._momentum.sums import AxisName, tree_sums

# The sum's relative error is at most about this many roundings. On steady gradients it means one
# pass over the rings in this many laps.
_MAX_TURNOVER = 64


class WindowState(NamedTuple):
    """The last `window_size - 1` gradients and their running moments."""

    rings: optax.Updates
    # The mean less the newest gradient, so that its rounding error scales with the spread.
    mean_offset: optax.Updates
    squared_deviations: jax.Array
    turnover: jax.Array  # Everything added to `squared_deviations` since it was last exact.
    cursor: jax.Array  # The slot to write next: the oldest once the rings are full.


def init(zeros: optax.Updates, window_size: int, history_dtype: Any, dtype: Any) -> WindowState:
    """An empty window that takes ownership of `zeros`."""
    return WindowState(
        rings=jax.tree.map(lambda z: ring.allocate(z, window_size - 1, history_dtype), zeros),
        mean_offset=zeros,
        squared_deviations=jnp.zeros((), dtype),
        turnover=jnp.zeros((), dtype),
        cursor=jnp.zeros((), jnp.int32),
    )


def measure(
    rule: Rule,
    axis_name: AxisName,
    grads: list[jax.Array],
    params: list[jax.Array] | None,
    state: Any,
) -> tuple[Terms, jax.Array, Any]:
    """The rule's sums, the variance summed over coordinates, and `state` with its window moved."""
    dtype = state.stats.beta.dtype
    slide = state.window and _Slide(state.window, grads, state.count, axis_name)
    previous = state.previous_grad or [slide.newest(index) for index in range(len(grads))]

    per_leaf = []
    for index, grad in enumerate(grads):
        step = params and params[index] - state.previous_params[index]
        leaf = Leaf(grad, previous[index], state.mu[index].astype(grad.dtype), step)
        per_leaf.append(rule.terms(leaf) | (slide.terms(index, previous[index]) if slide else {}))
    sums = tree_sums(per_leaf, dtype, axis_name)

    variance, window = slide.finish(sums, previous) if slide else (jnp.zeros((), dtype), None)
    moved = {"previous_grad": state.previous_grad and grads, "previous_params": params}
    return sums, variance, state._replace(**moved, window=window)


def follow(
    momentum: Callable[[jax.Array, jax.Array], jax.Array], directions: list[jax.Array], state: Any
) -> tuple[list[jax.Array], Any]:
    """The directions and `state`. This window reads `mu` itself, so it has no copy to move."""
    del momentum
    return directions, state


class _Slide:
    """One step of a window whose trees are lists of non-empty leaves."""

    def __init__(
        self, state: WindowState, grads: list[jax.Array], count: jax.Array, axis_name: AxisName
    ) -> None:
        self.state, self.grads, self.axis_name = state, grads, axis_name
        self.local = axis_name is not None
        self.dtype = state.turnover.dtype
        # From the shapes, because a wrapper may have turned `window_size` into a tracer.
        self.slots = state.rings[0].size // grads[0].size
        self.held = jnp.minimum(count, self.slots).astype(self.dtype)
        self.share_in = 1 / (self.held + 1)
        self.share_out = jnp.where(count >= self.slots, 1 / self.slots, 0).astype(self.dtype)

    def _read(self, index: int, slot: jax.Array) -> jax.Array:
        return ring.read(self.state.rings[index], slot, self.grads[index], self.local)

    def newest(self, index: int) -> jax.Array:
        """The previous gradient of a leaf."""
        return self._read(index, (self.state.cursor + self.slots - 1) % self.slots)

    def _deviations(self, index: int, previous: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Of the new gradient from the mean without it, and of the oldest from the mean with it."""
        offset = self.state.mean_offset[index]
        entering = (ring.as_stored(self.grads[index], self.state.rings[index]) - previous) - offset
        oldest = self._read(index, self.state.cursor)
        return entering, (oldest - previous) - offset - times(self.share_in, entering)

    def terms(self, index: int, previous: jax.Array) -> Terms:
        """What `finish` needs summed over all coordinates."""
        entering, leaving = self._deviations(index, previous)
        return {"entering": abs_sq(entering), "leaving": abs_sq(leaving)}

    def finish(self, sums: Terms, previous: Sequence[jax.Array]) -> tuple[jax.Array, WindowState]:
        """The variance summed over coordinates, and the window for the next step."""
        state = self.state
        added = weighted(self.held * self.share_in, sums["entering"])
        removed = weighted(self.share_out * (self.held + 1), sums["leaving"])
        total = state.squared_deviations + added
        variance = total * self.share_in

        remaining, turnover = total - removed, state.turnover + added
        stale = (turnover > _MAX_TURNOVER * remaining) | ~jnp.isfinite(turnover + remaining)
        offsets = []
        for index, grad in enumerate(self.grads):
            entering, leaving = self._deviations(index, previous[index])
            shift = times(self.share_in, entering) - times(self.share_out, leaving)
            offsets.append(state.mean_offset[index] - (grad - previous[index]) + shift)

        older = jnp.minimum(self.held, self.slots - 1).astype(jnp.int32)
        offsets, remaining = _refresh(
            self.axis_name, offsets, remaining, stale, state.rings, self.grads, state.cursor, older
        )
        cursor = state.cursor
        rings = [
            ring.write(stored, cursor, grad, self.local)
            for stored, grad in zip(state.rings, self.grads, strict=True)
        ]
        turnover = jnp.where(stale, remaining, turnover)
        return variance, WindowState(rings, offsets, remaining, turnover, (cursor + 1) % self.slots)


class _Pass(NamedTuple):
    slot: jax.Array
    offsets: list[jax.Array]
    squared_deviations: jax.Array


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _refresh(
    axis_name: AxisName,
    offsets: list[jax.Array],
    squared_deviations: jax.Array,
    stale: jax.Array,
    rings: list[jax.Array],
    grads: list[jax.Array],
    cursor: jax.Array,
    older: jax.Array,
) -> tuple[list[jax.Array], jax.Array]:
    """If `stale`, recomputes the moments of `grads` and the `older` slots before the cursor.

    Otherwise the loop over those slots makes no trip.
    """
    slots, dtype = rings[0].size // grads[0].size, squared_deviations.dtype
    first = jnp.where(stale, cursor - older, cursor)

    def add_slot(carry: _Pass) -> _Pass:
        seen = (carry.slot - first + 1).astype(dtype)
        share = 1 / (seen + 1)
        deviations = [
            (ring.read(stored, carry.slot % slots, grad, axis_name is not None) - grad) - offset
            for stored, grad, offset in zip(rings, grads, carry.offsets, strict=True)
        ]
        total = tree_sums([{"total": abs_sq(d)} for d in deviations], dtype, axis_name)["total"]
        offsets = [o + times(share, d) for o, d in zip(carry.offsets, deviations, strict=True)]
        return _Pass(carry.slot + 1, offsets, carry.squared_deviations + seen * share * total)

    offsets = [
        jnp.where(stale, ring.as_stored(grad, stored) - grad, offset)
        for stored, grad, offset in zip(rings, grads, offsets, strict=True)
    ]
    start = _Pass(first, offsets, jnp.where(stale, 0, squared_deviations))
    end = lax.while_loop(lambda carry: carry.slot < cursor, add_slot, start)
    return end.offsets, end.squared_deviations


@_refresh.defjvp
def _refresh_jvp(axis_name: AxisName, primals: Any, tangents: Any) -> tuple[Any, Any]:
    # A refresh only removes rounding error, so its derivative is the identity.
    return _refresh(axis_name, *primals), (tangents[0], tangents[1])
