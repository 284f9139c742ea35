"""Box bounds. `None` stands for no bounds, and costs nothing."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Box(NamedTuple):
    lower: Array
    upper: Array


def project(box: Box | None, x: Array) -> Array:
    """The nearest point inside the box."""
    return x if box is None else jnp.clip(x, box.lower, box.upper)


def held(box: Box | None, x: Array, grad: Array) -> Array:
    """The variables that are fixed, or that the gradient presses against a bound."""
    if box is None:
        return jnp.zeros(x.shape, bool)
    pressed = ((x <= box.lower) & (grad > 0)) | ((x >= box.upper) & (grad < 0))
    return pressed | (box.lower == box.upper)


def on_boundary(box: Box | None, x: Array) -> Array:
    """The variables that lie on a bound."""
    return jnp.zeros(x.shape, bool) if box is None else (x <= box.lower) | (x >= box.upper)
