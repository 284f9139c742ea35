"""The signals of a rule, measured on sketches of the gradients in place of the gradients.

The variance of n vectors is the sum of the squared distances of all pairs, over n². Each distance
is measured once, and kept with the older of its pair, so nothing is ever subtracted.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optiq_optax._momentum import sketch, xla
from optiq_optax._momentum.arithmetic import Terms, abs_sq
from optiq_optax._momentum.blocks import shape_code
from optiq_optax._momentum.rule import Leaf, Rule
from optiq_optax._momentum.sums import AxisName


class SketchState(NamedTuple):
    """The window of `window="sketch"`. Every device holds all of it."""

    sketched_grads: jax.Array  # The last `window_size - 1`, or at least one; newest first.
    sketched_mu: jax.Array  # The sketch is linear, so this follows the recursion of `mu`.
    sketched_params: jax.Array | None  # None when the rule does not use it.
    distances: jax.Array  # For each gradient of the window, the sum of squares to newer ones.
    shape_codes: jax.Array  # Of each leaf, as `init` saw it.


def init(
    leaves: list[jax.Array], window_size: int, rule: Rule, dtype: Any, axis_name: AxisName
) -> SketchState:
    """An empty window for the non-empty `leaves`, whose real precision is `dtype`."""
    # With `axis_name` these leaves may be shards of a larger tree.
    length = sketch.length(sum(leaf.size for leaf in leaves) if axis_name is None else None)
    is_complex = any(map(jnp.iscomplexobj, leaves))
    field = np.result_type(dtype, np.complex64) if is_complex else dtype
    return SketchState(
        sketched_grads=jnp.zeros((max(window_size - 1, 1), length), field),
        sketched_mu=jnp.zeros(length, field),
        sketched_params=jnp.zeros(length, field) if rule.needs_params else None,
        distances=jnp.zeros(window_size, dtype),
        shape_codes=jnp.array([shape_code(leaf.shape) for leaf in leaves] or [0], jnp.int32),
    )


def measure(
    rule: Rule,
    axis_name: AxisName,
    grads: list[jax.Array],
    params: list[jax.Array] | None,
    state: Any,
) -> tuple[Terms, jax.Array, Any]:
    """The rule's sums, the variance summed over coordinates, and `state` with its window moved."""
    past, mu, past_params, distances, shape_codes = state.window
    grad = sketch.sketch(grads, shape_codes, mu, axis_name)
    point = sketch.sketch(params, shape_codes, mu, axis_name) if params else None
    terms = rule.terms(Leaf(grad, past[0], mu, point - past_params if params else None))
    # From the shapes, because a wrapper may have turned `window_size` into a tracer.
    older = len(distances) - 1
    sums, to_newest = xla.row_sums(terms, abs_sq(past[:older] - grad[None]))

    is_held = jnp.arange(older, dtype=state.count.dtype) < state.count
    distances = jnp.pad(jnp.where(is_held, distances[:-1] + to_newest, 0), (1, 0))
    held = jnp.minimum(state.count, older).astype(distances.dtype) + 1
    window = SketchState(jnp.vstack([grad, past[:-1]]), mu, point, distances, shape_codes)
    return sums, distances.sum() / held**2, state._replace(window=window)


def follow(
    momentum: Callable[[jax.Array, jax.Array], jax.Array], directions: list[jax.Array], state: Any
) -> tuple[list[jax.Array], Any]:
    """The directions, and `state` with the sketch of `mu` moved by `momentum(mu, grad)`."""
    sketched_mu = momentum(state.window.sketched_mu, state.window.sketched_grads[0])
    return directions, state._replace(window=state.window._replace(sketched_mu=sketched_mu))
