"""What the optimiser saw and chose at its last step, for logging."""

from typing import NamedTuple

import jax
import optax


class MomentumStats(NamedTuple):
    """The signals of the last update; all are zero before the first.

    Attributes:
        beta: The momentum coefficient.
        curvature: The curvature estimate, as it enters the formula for `beta`.
        variance: The window's variance, as it enters that formula; 0 if no window is kept.
        restarts: The number of soft restarts so far.
    """

    beta: jax.Array
    curvature: jax.Array
    variance: jax.Array
    restarts: jax.Array


def momentum_stats(opt_state: optax.OptState) -> MomentumStats:
    """Finds the `MomentumStats` anywhere in an optimiser's state. Works under `jit`.

    Args:
        opt_state: The state of any chain or wrapper that holds exactly one of this package's
            momentum transformations. For Flax, pass `optimizer.opt_state`.

    Raises:
        ValueError: If the state holds none, or several.

    Examples:
        >>> import jax.numpy as jnp, optax, optiq_optax as oq
        >>> optimizer = optax.chain(optax.clip(1.0), oq.adaptive_momentum())
        >>> params = jnp.ones(3)
        >>> _, state = optimizer.update(params, optimizer.init(params), params)
        >>> print(f"{oq.momentum_stats(state).beta:.3f}")
        0.818
    """
    nodes = jax.tree.leaves_with_path(opt_state, is_leaf=lambda x: isinstance(x, MomentumStats))
    found = {path: node for path, node in nodes if isinstance(node, MomentumStats)}
    if not found:
        raise ValueError("`opt_state` holds no adaptive_momentum or scale_free_momentum state.")
    if len(found) > 1:
        places = ", ".join(f"opt_state{jax.tree_util.keystr(path[:-1])}" for path in found)
        raise ValueError(f"`opt_state` holds several momentum states; pass one of: {places}.")
    (stats,) = found.values()
    # Flax wraps each array in a variable, which is a pytree node around it.
    return MomentumStats(*jax.tree.leaves(stats))
