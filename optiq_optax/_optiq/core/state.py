"""The carry of the loop."""

import enum
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from optiq_optax._optiq.arrays import integer
from optiq_optax._optiq.core.history import History, blank_history
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.status import Status
from optiq_optax._optiq.curvature.protocol import Curvature
from optiq_optax._optiq.rules.rule import FRESH


class Stage(enum.IntEnum):
    """What the next trip round the loop does. Those after `TEST` survey the ground around x."""

    START = 0  # Evaluate f at the start, or where a restart begins.
    STEP = 1  # Take the rule's step.
    TEST = 2  # Take a Newton step, and if that gains nothing, test for a regular minimum.
    RESTART = 3  # Measure the noise in f, and plan the restarts.
    RAY = 4  # Follow f along a line.


class Memory(NamedTuple):
    """What a solve needs, beside x, to go on where it left off.

    Attributes:
        quiescent: The quiescent set.
        control: The rule's trust radius or damping.
        start: x at the start. For a variable that started at 0, a share of its first move.
        start_value: f at the start, and infinite before.
        noisy: How many steps on a gradient that may be rounding have gained nothing that f shows.
        descents: How many restarts have found a lower point.
        exact: For a sum of squares, whether the curvature is the Hessian and not JᵀJ.
    """

    quiescent: Array
    control: Array
    start: Array
    start_value: Array
    noisy: Array
    descents: Array
    exact: Any

    @classmethod
    def blank(cls, x: Array, xp: Any = jnp) -> Memory:
        scalar = functools.partial(xp.asarray, dtype=x.dtype)
        return cls(
            xp.zeros(x.size, bool),
            scalar(FRESH),
            xp.zeros_like(x),
            scalar(xp.inf),
            xp.int32(0),
            xp.int32(0),
            xp.asarray(False),
        )


class Restart(NamedTuple):
    """The restarts that put a flat point to the test, and the ray that may follow.

    Attributes:
        remaining: How many have yet to end. It is 0 when there are none.
        offset: They begin at `best + heading`, at `best + offset`, and at `best - offset`.
        heading: The flat part of the way to `best`, and later the direction of the ray.
        noise: The rounding of f at `best`.
        began: The step at which the present one began.
        verdict: The status of `best`, if nothing else is found.
        doubt: Whether level ground is suspect, so that they must come back.
        scans: Whether the ray is to scan level ground, and not to follow a fall.
    """

    remaining: Array
    offset: Array
    heading: Array
    noise: Array
    began: Array
    verdict: Array
    doubt: Array
    scans: Array


class State(NamedTuple):
    """The carry of the loop.

    Attributes:
        point: Where the next step starts.
        best: The answer so far. It differs from `point` in a restart, and under `published`.
        moved: Whether `point` has moved since `curvature` was taken.
        soft: The last block that was factored, if rounding came near to hiding a direction of it.
        outer: The state of `Problem.layer`.
    """

    point: Point
    best: Point
    curvature: Curvature
    moved: Array
    soft: Array
    stage: Array
    status: Array
    memory: Memory
    restart: Restart
    num_steps: Array
    num_hessians: Array
    num_grads: Array
    history: History | None
    outer: Any

    @property
    def gain(self) -> Array:
        """How far f has fallen since the start."""
        return self.memory.start_value - self.best.value

    @classmethod
    def at(cls, problem: Problem, x: Any, xp: Any = jnp) -> State:
        """The state before the first trip. With `xp=np`, making it compiles nothing."""
        zeros, nobody = xp.zeros_like(x), xp.zeros(x.size, bool)
        zero: Any = integer(0)
        point = Point(x, x.dtype.type(np.inf), zeros)
        memory = Memory.blank(x, xp)
        return cls(
            point=point,
            best=point,
            curvature=problem.form.blank(x, xp),
            moved=xp.asarray(False),
            soft=nobody,
            stage=zero + Stage.START.value,
            status=zero + Status.RUNNING.value,
            memory=memory if problem.slow_fall else memory._replace(exact=None),
            restart=Restart(
                zero,
                zeros,
                zeros,
                x.dtype.type(0),
                zero,
                zero,
                xp.asarray(False),
                xp.asarray(False),
            ),
            num_steps=zero,
            num_hessians=zero,
            num_grads=zero,
            history=problem.history and blank_history(*problem.history, x, xp),
            outer=problem.layer and problem.layer.blank(x, xp),
        )
