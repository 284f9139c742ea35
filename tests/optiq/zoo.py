"""Small functions on which minimisers go wrong, with what is true of each."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.numpy import cos, exp, log, sqrt
from scipy.stats import weibull_min

import optiq_optax as oq

UNBOUNDED, ASYMPTOTE = oq.Status.UNBOUNDED, oq.Status.ASYMPTOTE
NONFINITE, STALLED = oq.Status.NONFINITE, oq.Status.STALLED
# Where there is no direct evidence of a cause, the path decides which of these ends the solve.
NO_CAUSE = STALLED, oq.Status.ILL_CONDITIONED, oq.Status.MAX_STEPS


class Case(NamedTuple):
    """`expected` is the least value, the status that says why there is none, or None.

    With None, the solve may name the true `cause` or none.
    """

    f: Callable
    start: tuple
    expected: float | oq.Status | None
    cause: oq.Status | None = None


def softplus(z):
    return jnp.logaddexp(0, z)


def hinge(z):
    return jnp.maximum(z, 0)


def logistic_loss(points, labels):
    u, v = np.array(points, np.float32).T
    sign = np.array(labels, np.float32)
    return lambda a, b: jnp.sum(softplus(-sign * (a * u + b * v)))


_LIFETIMES = [310, 520, 640, 770, 905, 1180, 1460]
_WEIBULL_LEAST = float(weibull_min.nnlf(weibull_min.fit(_LIFETIMES, floc=0), _LIFETIMES))


def weibull(shape, scale):
    z = log(np.array(_LIFETIMES, np.float32) / scale)
    return -jnp.sum(log(shape / scale) + (shape - 1) * z - exp(shape * z))


def bowl(a, b):
    """Least value 3, at (1, -2)."""
    u, v = a - 1, b + 2
    return exp(u + 0.5 * v) + exp(-0.25 * u - v) + exp(-0.75 * u + 0.5 * v)


_POINTS = [(1, 0.5), (2, -1), (0.3, 1.5), (-1, -0.7), (-1.5, 0.2), (0.2, -2)]
_OVERLAP = [(1, 0), (1, 0), (1, 0), (1, 1), (1, 2)]

ONE_MINIMUM = {
    "bowl": Case(bowl, (3, 1), 3.0),
    "bowl from far": Case(bowl, (40, -25), 3.0),
    "rosenbrock": Case(lambda a, b: (1 - a) ** 2 + 100 * (b - a**2) ** 2, (-1.2, 1), 0.0),
    "log barrier": Case(lambda a, b: 8 * a - log(a) + b - sqrt(b), (5, 9), 0.75 + np.log(8)),
    "soft absolute value": Case(
        lambda a, b: sqrt(1 + a**2) + sqrt(1 + (a - b) ** 2), (90, -9), 2.0
    ),
    "log cosh": Case(lambda a, b: log(jnp.cosh(a)) + log(jnp.cosh(a + b)), (4, -1), 0.0),
    "minimum at zero": Case(lambda a, b: exp(a) - a + exp(a + b) - a - b - 2, (1, 2), 0.0),
    "start at the minimum": Case(lambda a, b: a**2 + a * b + b**2, (0, 0), 0.0),
    "rotated quartic": Case(lambda a, b: (a - b) ** 2 + (a + b - 1) ** 4, (2, -3), 0.0),
    "quartic at zero": Case(lambda a, b: a**4 + b**6, (1, 2), 0.0),
    "start at a flat minimum": Case(lambda a, b: a**4 + b**4, (0, 0), 0.0),
    "gaussian well": Case(lambda a, b: -exp(-(a**2) - b**2), (2, 1.5), -1.0),
    "inflection first": Case(lambda a, b: a**3 + a**4 + b**2, (1, 1), -27 / 256),
}
MINIMA = {
    **ONE_MINIMUM,
    "saddle": Case(lambda a, b: a**2 - b**2 + b**4, (0, 0), -0.25),
    "into a saddle": Case(lambda a, b: a**2 - b**2 + b**4, (2, 0), -0.25),
    "a hair from a saddle": Case(lambda a, b: 1e3 * a**2 + (b**2 - 1) ** 2, (1, 1e-12), 0.0),
    "a hair from a rotated saddle": Case(
        lambda a, b: (a + b) ** 2 + ((a - b) ** 2 - 1) ** 2 / 9, (1e-12, 1e-12), 0.0
    ),
    "maximum": Case(lambda a, b: cos(a) + cos(b), (0, 0), -2.0),
    "saddle with no diagonal": Case(lambda a, b: a * b + (a**4 + b**4) / 4, (0, 0), -0.5),
    "shallow saddle": Case(lambda a, b: 1e4 * (a - 1) ** 2 + 1e-2 * (b**2 - 1) ** 2, (3, 0), 0.0),
    "along a steep ridge": Case(
        lambda a, b: jnp.cosh(a) / 100 + 1e3 * (b**2 - 1) ** 2, (3, 0), 0.01
    ),
    "monkey saddle": Case(lambda a, b: a**3 - 3 * a * b**2 + (a**2 + b**2) ** 2, (0, 0), -27 / 256),
    "quartic saddle": Case(lambda a, b: a**2 - b**4 + b**6, (1, 0), -4 / 27),
    "all-flat saddle": Case(lambda a, b: 9 * a**4 - b**4 + b**6, (0, 0), -4 / 27),
    "peano": Case(lambda a, b: (b - a**2) * (b - 2 * a**2) + a**6, (0, 0), -1 / 432),
    "rim of a hat": Case(lambda a, b: (a**2 + b**2 - 1) ** 2, (0, 0), 0.0),
    "hyperbola": Case(lambda a, b: (a * b - 2) ** 2, (3, 0.1), 0.0),
    "line of minima": Case(lambda a, b: (0.3 * a - 0.7 * b - 1) ** 2 + 5, (4, 1), 5.0),
    "unused variable": Case(lambda a, b: jnp.cosh(a - 2), (0, 3), 1.0),
    "constant": Case(lambda a, b: 0 * a + 7, (1, 2), 7.0),
    "squared hinge": Case(lambda a, b: hinge(a + b - 1) ** 2 + (a - b) ** 2, (4, 2), 0.0),
    "cubed hinge": Case(lambda a, b: hinge(a - 1) ** 3 + b**2, (4, 2), 0.0),
    "inside a hinge": Case(lambda a, b: hinge(a - 1) ** 2 + b**2, (0.5, 2), 0.0),
    "softmax": Case(lambda a, b: 4 * jnp.logaddexp(a, b) - a - 3 * b, (2, -1), np.log(256 / 27)),
    "small ridge": Case(lambda a, b: exp(-a) + 1e-12 * a**2 + b**2, (0, 1), 6.125e-10),
    "weibull": Case(weibull, (1, 100), _WEIBULL_LEAST),
    "infinite outside": Case(lambda a, b: jnp.where(a > 0, a + 1 / a, jnp.inf) + b**2, (9, 1), 2.0),
    "minus infinity outside": Case(
        lambda a, b: jnp.where(a > 0, a - log(a), -jnp.inf) + b**2, (9, 1), 1.0
    ),
    "only a ratio matters": Case(lambda a, b: (3 * a + 4 * b) / jnp.hypot(a, b), (0.3, -1), -5.0),
    "rounded line of minima": Case(
        lambda a, b: 0.09 * a**2 + 0.42 * a * b + 0.49 * b**2 - 0.6 * a - 1.4 * b, (4, 1), -1.0
    ),
    "rotated quartic at zero": Case(
        lambda a, b: (a + 10 * b) ** 2 + (a - 2 * b) ** 4, (3, -1), 0.0
    ),
    "hessian not finite": Case(lambda a, b: jnp.abs(a) ** 1.5 + (a + b - 1) ** 2, (0, 3), 0.0),
}
NO_MINIMUM = {
    "linear": Case(lambda a, b: a + b**2, (0, 1), UNBOUNDED),
    "plane": Case(lambda a, b: a - 2 * b, (1, 1), UNBOUNDED),
    "rotated trough": Case(lambda a, b: (a + 0.7 * b) ** 2 + a - b, (1, 2), UNBOUNDED),
    "curved trough": Case(lambda a, b: (b - a**2) ** 2 - a, (0, 1), None),
    "concave": Case(lambda a, b: -(a**2) - b**2, (0, 0), UNBOUNDED),
    "pure saddle": Case(lambda a, b: a * b, (1, 1), UNBOUNDED),
    "minus log": Case(lambda a, b: -log(a) + b**2, (1, 1), UNBOUNDED),
    "minus root": Case(lambda a, b: -sqrt(a) + (b - 1) ** 2, (2, 3), UNBOUNDED),
    "log": Case(lambda a, b: log(a) + b**2, (1, 1), UNBOUNDED),
    "minus exp": Case(lambda a, b: -exp(a) + b**2, (0, 1), UNBOUNDED),
    "cubic": Case(lambda a, b: a**3 + b**2, (0.7, 1), UNBOUNDED),
    "start on an inflection": Case(lambda a, b: a**3 + b**2, (0, 0), UNBOUNDED),
    "moved cubic": Case(lambda a, b: (a - 2) ** 3 + (b - 1) ** 2 + 4, (3, 3), UNBOUNDED),
    "rotated cubic": Case(lambda a, b: (a + b) ** 3 + (a - b - 1) ** 2, (2, 0.5), UNBOUNDED),
    "quintic": Case(lambda a, b: (a - 1) ** 5 + b**2, (2, 1), UNBOUNDED),
    "staircase": Case(lambda a, b: a + jnp.sin(a) + b**2, (4, 1), None, UNBOUNDED),
    "exp": Case(lambda a, b: exp(-a) + b**2, (0, 1), ASYMPTOTE),
    "exp beside a bowl": Case(lambda a, b: exp(-a) + exp(b) - 3 * b, (0, 2), ASYMPTOTE),
    "rotated exp": Case(lambda a, b: exp(-a - b) + (a - 0.6 * b - 1) ** 2, (0, 1), ASYMPTOTE),
    "reciprocal": Case(lambda a, b: 1 / a + (b - 1) ** 2, (1, 3), ASYMPTOTE),
    "bump": Case(lambda a, b: 1 / (1 + a**2 + b**2), (0.5, 0.2), ASYMPTOTE),
    "gaussian": Case(lambda a, b: exp(-(a**2)) + b**2, (0.3, 1), ASYMPTOTE),
    "tanh": Case(lambda a, b: jnp.tanh(a) + b**2, (1, 1), ASYMPTOTE),
    "arctan": Case(lambda a, b: jnp.arctan(a) + b**2, (0, 1), ASYMPTOTE),
    "separable": Case(logistic_loss(_POINTS, [1, 1, 1, -1, -1, -1]), (0, 0), ASYMPTOTE),
    "nearly separable": Case(logistic_loss(_OVERLAP, [1, -1, -1, 1, 1]), (0, 0), ASYMPTOTE),
    "curved asymptote": Case(lambda a, b: a**2 + (a * b - 1) ** 2, (1, 2), None),
    "edge of the domain": Case(lambda a, b: sqrt(a) + b**2, (1, 1), NONFINITE),
    "NaN at the start": Case(lambda a, b: a - log(a) + b**2, (-2, 0), NONFINITE),
    "NaN with no gradient": Case(lambda a, b: log(a) - a**2 / 2 + b**2, (-1, 0), NONFINITE),
}
# A solve may fail on these, but a success must be at the least value.
TRAPS = {
    "narrow ring": Case(lambda a, b: a + 1e6 * (a**2 + b**2 - 1) ** 2, (1.1, 0.1), -1 - 1 / 16e6),
    "narrow trough": Case(
        lambda a, b: 1e7 * (a + 0.7 * b - 3) ** 2 + (a - b - 9) ** 2 / 10, (1, 2), 0.0
    ),
    "valley": Case(lambda a, b: 10 * jnp.abs(a - b) + (a + b - 2) ** 2, (5, 3.3), 0.0),
    "lasso": Case(
        lambda a, b: 3 * jnp.abs(a) + (a - 1) ** 2 + (a + b - 4) ** 2 / 9, (1.3, -9), 1.0
    ),
    "maximum": Case(lambda a, b: jnp.maximum(a**2 + b**2, (a - 2) ** 2 + b**2), (3, 4), 1.0),
}
_ALL = (*MINIMA.values(), *NO_MINIMUM.values(), *TRAPS.values())


@functools.partial(jax.jit, static_argnames=("method", "among"))
def _solve(index, start, scale, shift, units, gtol, method, among):
    branches = [lambda x, case=case: case.f(*x).astype(x.dtype) for case in among]

    def f(x):
        return scale * jax.lax.switch(index, branches, x / units) + shift

    return oq.minimize(f, start * units, method=method, gtol=gtol)


def solve(case, method, dtype, scale=1.0, shift=0.0, units=(1, 1), gtol=None, among=_ALL):
    """The result, and the plain function's value there. The cases `among` share one compilation."""
    with jax.enable_x64(dtype == "float64"):
        numbers = [np.asarray(part, dtype) for part in (case.start, scale, shift, units)]
        index = [other.f for other in among].index(case.f)
        result = jax.device_get(_solve(index, *numbers, gtol, method, among))
    with jax.enable_x64():
        return result, float(case.f(*jnp.asarray(result.x / np.asarray(units, float))))
