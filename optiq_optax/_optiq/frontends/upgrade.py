"""`upgrade_state`: checkpoints from earlier releases, in today's layout."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optiq_optax._optiq.core.state import Memory
from optiq_optax._optiq.frontends.chain import ChainState
from optiq_optax._optiq.rules.rule import FRESH

# Up to this many variables, the default rule of the first format kept a radius, not a damping.
_RADIUS_UP_TO = 4
_STATUS = jax.tree_util.GetAttrKey("status")


def upgrade_state(saved: Any, like: Any) -> Any:
    """Turn optimiser state that an earlier release saved into today's.

    State whose layout has not changed comes back as it was saved, so this is safe on any
    checkpoint.

    Args:
        saved: The checkpoint as Orbax restores it with no target: nested dicts and lists.
        like: `opt.init(params)`, or whichever pytree around it was saved, such as a `TrainState`.

    Returns:
        The saved state, with the structure, dtypes and sharding of `like`.

    Raises:
        ValueError: If `saved` lacks part of `like`, or a shape differs.
    """

    def restore(path: tuple, node: Any) -> Any:
        if isinstance(node, ChainState):
            owner = _children(_find(saved, path[:-1]))
            if "chain" not in owner:  # The first format knew nothing of its chain.
                verdict = _conform(_child(owner, (*path[:-1], _STATUS)), node.verdict, path)
                return node._replace(verdict=jnp.copy(verdict))
            return ChainState(**upgrade_state(owner["chain"], node._asdict()))
        found = _find(saved, path)
        if not isinstance(node, Memory):
            return _conform(found, node, path)
        fields = _children(found)
        if "span" in fields:
            fields |= {
                "start": np.where(fields["origin"], fields["origin"], fields["span"]),
                "start_value": fields["origin_value"],
            }
            fields |= {"noisy": 0, "descents": 0, "exact": False}
            fields |= {"control": FRESH} if np.size(fields["span"]) <= _RADIUS_UP_TO else {}
        return Memory(**upgrade_state(fields, node._asdict()))

    return jax.tree.map_with_path(
        restore, like, is_leaf=lambda node: isinstance(node, Memory | ChainState)
    )


def _find(node: Any, path: tuple) -> Any:
    for depth in range(len(path)):
        node = _child(node, path[: depth + 1])
    return node


def _children(node: Any) -> dict[str, Any]:
    """By name. Orbax may have turned a key into text."""
    if hasattr(node, "_asdict"):
        node = node._asdict()
    elif isinstance(node, list | tuple):
        node = dict(enumerate(node))
    return {str(key): child for key, child in node.items()} if isinstance(node, Mapping) else {}


def _child(node: Any, path: tuple) -> Any:
    """What the last key of `path` names in `node`."""
    name, children = jax.tree_util.keystr(path[-1:], simple=True), _children(node)
    if name not in children:
        raise ValueError(
            f"The saved state has no {jax.tree_util.keystr(path)}. Pass as `like` the same pytree "
            "that was saved, from an optimiser with the same settings. A momentum state from "
            'release 0.1 needs window="exact".'
        )
    return children[name]


def _conform(value: Any, like: Any, path: tuple) -> Any:
    if np.shape(value) != np.shape(like):
        raise ValueError(
            f"The saved {jax.tree_util.keystr(path)} has shape {np.shape(value)}, but `like` has "
            f"{np.shape(like)}. Was it saved for other parameters, or by another optimiser?"
        )
    if not isinstance(like, jax.Array):
        return value
    value = jnp.asarray(value, like.dtype)
    return jax.device_put(value, like.sharding) if like.committed else value
