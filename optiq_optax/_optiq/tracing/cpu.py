"""How a solve is laid out for XLA's CPU backend. Other backends run it as it is traced."""

from collections.abc import Callable
from typing import Any

import jax


def in_turn(solve: Callable[..., Any], *args: Any) -> Any:
    """`solve(*args)`. Under `vmap` on a CPU the lanes run in turn.

    So none waits for the slowest, or pays for another's branches.
    """
    if jax.default_backend() != "cpu":
        return solve(*args)
    return jax.custom_batching.sequential_vmap(lambda args: solve(*args))(args)
