"""The solver's state, and its history."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optiq_optax._optiq.model import Point
from optiq_optax._optiq.result import History


class Review(enum.IntEnum):
    """Why the stopping test is due."""

    NOT_DUE = 0
    ROUTINE = 1  # Many steps have passed: is f falling without end?
    CANDIDATE = 2  # The gradient meets gtol, or seems to be rounding noise.
    STUCK = 3  # The step is too short to move x.


class Memory(NamedTuple):
    """What one step hands to the next, besides the point.

    Attributes:
        quiescent: The quiescent set.
        control: The rule's trust radius or damping.
        heading: The last accepted move.
        origin, origin_value: Where the solve started.
        span: The size of each variable at the start, or a share of its first move from zero.
        reviewed_step, reviewed_value, reviewed_size: When the stopping test last ran, f then, and
            how far out x was.
        strikes: Steps since then that were lost in rounding.
        detour_step, detour_noise: When the current detour began, and the rounding of f there.
        creep: Reviews that found x further out for next to no gain, since the last real gain.
    """

    quiescent: Array
    control: Array
    heading: Array
    origin: Array
    origin_value: Array
    span: Array
    reviewed_step: Array
    reviewed_value: Array
    reviewed_size: Array
    strikes: Array
    detour_step: Array
    detour_noise: Array
    creep: Array


class State(NamedTuple):
    """The carry of the outer loop.

    Attributes:
        point: Where the next step starts.
        best: The answer so far. It differs from `point` on a detour, and under `published`.
        hessian: The stored entries of the last Hessian.
        stale: Whether `point` has moved since.
        detour: Whether `point` has left a flat `best`, to see if there is lower ground nearby.
        review: A `Review` code.
        status: A `Status` code.
    """

    point: Point
    best: Point
    hessian: Array
    stale: Array
    detour: Array
    review: Array
    status: Array
    memory: Memory
    num_steps: Array
    num_hessians: Array
    num_grads: Array
    history: History | None

    @property
    def span(self) -> Array:
        """The size of each variable, now or in the past."""
        return jnp.maximum(jnp.abs(self.point.x), self.memory.span)

    @property
    def gain(self) -> Array:
        """How far f has fallen since the start."""
        return self.memory.origin_value - self.point.value

    def still_falling(self, noise: Array) -> Array:
        """Whether this is a routine review, and f has visibly fallen since the last one."""
        fallen = self.memory.reviewed_value - self.point.value
        return (self.review == Review.ROUTINE) & (fallen > noise)


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def first_case(*cases: tuple[Array, Any], otherwise: Any) -> Array:
    """The code of the first case whose condition holds."""
    for condition, code in reversed(cases):
        otherwise = jnp.where(condition, jnp.int32(code), jnp.int32(otherwise))
    return otherwise


def blank_history(rows: int, x: Array, full: bool) -> History:
    """A history with nothing recorded."""
    blank = jnp.full(rows, jnp.nan, x.dtype)
    history = History(blank, blank, blank, jnp.zeros(rows, jnp.int32))
    if not full:
        return history
    shape = (rows, x.size)
    return history._replace(x=jnp.full(shape, jnp.nan, x.dtype), quiescent=jnp.zeros(shape, bool))
