"""Finite differences of NumPy functions, within bounds, with a step fitted to each variable."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

# Rounding counts for this much more than a higher derivative, whose effect is of second order.
_ROUNDING = 1e5 * np.finfo(float).eps
# A step grows or shrinks by this factor, at most so many times in a row.
_RATIO, _ROUNDS = 8.0, 16
# A step with more error than this says nothing.
_USELESS = 0.3
# Rounding is taken to be at most this share of the second difference.
_NOISIEST = 1e-7


class _Line(NamedTuple):
    """A function along one axis.

    Attributes:
        slope: The derivative at x of the polynomial through its values.
        noise: How much of the slope of f could be rounding.
        error: The share of the curvature that rounding and higher derivatives could account for.
    """

    step: float
    slope: Any
    noise: float
    error: float


class _Slopes:
    """Derivatives along the axes from `order + 1` points. Each call starts from the last steps.

    The steps suit the curvature: the second difference of f or of a vector's first entry, or the
    first of a gradient.
    """

    def __init__(self, function: Callable[[np.ndarray], Any], box: Any, order: int) -> None:
        self.function, self.order = function, order
        self.lower, self.upper = box
        self.first_step, self.tolerance = (1e-3, 1e-2) if order == 4 else (1e-5, 1e-4)
        self.steps = np.zeros(len(self.lower))

    def along(self, x: np.ndarray, here: Any, i: int) -> _Line:
        """The line along axis `i` at `x`, where the function is `here`."""
        longest = min(max(abs(x[i]), 1) / 4, (self.upper[i] - self.lower[i]) / self.order)
        shortest = 1e-12 * abs(x[i])
        if longest <= shortest:
            self.steps[i] = 0
            return _Line(0, np.zeros_like(here), 0, 0)
        step = self.steps[i] or self.first_step * (abs(x[i]) or 1)
        first = best = self._line(x, here, i, np.clip(step, shortest, longest))
        for ratio in (1 / _RATIO, _RATIO):
            line = first
            for _ in range(_ROUNDS):
                step = np.clip(line.step * ratio, shortest, longest)
                if best.error <= self.tolerance or step == line.step:
                    break
                line = self._line(x, here, i, step)
                if line.error < min(best.error, _USELESS) or not np.all(np.isfinite(best.slope)):
                    best = line
                elif best.error < _USELESS or (ratio < 1 and not np.any(line.slope)):
                    break
        self.steps[i] = best.step
        return best

    def _line(self, x: np.ndarray, here: Any, i: int, step: float) -> _Line:
        half, low, high = self.order // 2, self.lower[i], self.upper[i]
        centre = np.clip(x[i], low + half * step, high - half * step)
        nodes = np.clip(centre + step * np.arange(-half, half + 1), low, high)
        values = np.array([here if at == x[i] else self.function(_with(x, i, at)) for at in nodes])
        powers = np.vander((nodes - x[i]) / step, increasing=True)
        slope = np.linalg.inv(powers)[1] @ (values - here) / step

        own = values if values.ndim == 1 else values[:, i if self.order == 2 else 0]
        sizes = [np.abs(np.diff(own, k)).mean() for k in range(1, self.order + 1)]
        # Where f is nearly linear its slope stands in for the curvature.
        signal = sizes[half - 1] + (half > 1) * 1e-3 * sizes[0]
        error = (sum(sizes[half:]) + _ROUNDING * np.abs(own).max()) / signal
        # The last difference shows the rounding of f, unless it is large enough to be real.
        noise = 2 * np.spacing(np.abs(own).min()) + min(sizes[-1], _NOISIEST * signal)
        noise += sizes[1] * np.spacing(abs(x[i])) / step  # And x itself is rounded.
        return _Line(step, slope, noise / step, np.inf if np.isnan(error) else error)


def _with(x: np.ndarray, index: Any, value: Any) -> np.ndarray:
    x = x.copy()
    x[index] = value
    return x


class FromValues:
    """The gradient from 4n values and the Hessian from 2n², both to fourth order."""

    def __init__(self, fun: Callable[[np.ndarray], Any], box: Any) -> None:
        self.fun, self.slopes = fun, _Slopes(fun, box, 4)
        self.fitted_at: np.ndarray | None = None

    def grad(self, x: np.ndarray) -> np.ndarray:
        here, self.fitted_at = self.fun(x), x.copy()
        if not np.isfinite(here):
            return np.full(x.size, np.nan)
        _, grad, noise, _ = np.array([self.slopes.along(x, here, i) for i in range(x.size)]).T
        held = np.where(grad > 0, x == self.slopes.lower, x == self.slopes.upper)
        # The solver would follow for ever a gradient that is all rounding.
        return grad * held if np.all(held | (np.abs(grad) <= noise)) else grad

    def hessian(self, x: np.ndarray) -> np.ndarray:
        if not np.array_equal(x, self.fitted_at):  # type: ignore[arg-type]
            self.grad(x)
        steps, lower, upper = self.slopes.steps, self.slopes.lower, self.slopes.upper
        centre = np.clip(x, lower + 2 * steps, upper - 2 * steps)
        here = self.fun(centre)
        ends = np.clip(centre + np.outer([-2, -1, 1, 2], steps), lower, upper)

        def bend(axes: list[int]) -> float:
            """sᵀHs for the step s along these axes together."""
            rises = [self.fun(_with(centre, axes, end[axes])) - here for end in ends]
            return np.dot([-1, 16, 16, -1], rises) / 12

        own = {i: bend([i]) for i in np.flatnonzero(steps).tolist()}
        matrix = np.zeros((x.size, x.size))
        for i in own:
            for j in (j for j in own if j <= i):
                change = own[i] if i == j else (bend([i, j]) - own[i] - own[j]) / 2
                real = not abs(change) <= 8 * np.spacing(abs(here))
                matrix[i, j] = matrix[j, i] = real * change / (steps[i] * steps[j])
        return matrix


class FromVectors:
    """A Jacobian from 4n values, to fourth order, with steps that suit a sum of its rows."""

    def __init__(self, fun: Callable[[np.ndarray], np.ndarray], box: Any, x0: np.ndarray) -> None:
        sizes = np.fmax(np.abs(fun(x0)), 1)
        weights = np.random.default_rng(0).uniform(1, 2, sizes.size) / sizes

        def with_sum(x: np.ndarray) -> np.ndarray:
            values = fun(x)
            return np.append(weights @ values, values)

        self.slopes = _Slopes(with_sum, box, 4)

    def jacobian(self, x: np.ndarray) -> np.ndarray:
        here = self.slopes.function(x)
        return np.array([self.slopes.along(x, here, i).slope[1:] for i in range(x.size)]).T


class FromGradients:
    """The Hessian, to second order from 2n gradients. If `sparse`, its zeros take no memory."""

    def __init__(self, jac: Callable[[np.ndarray], Any], box: Any, sparse: bool) -> None:
        self.jac, self.slopes, self.sparse = jac, _Slopes(jac, box, 2), sparse

    def hessian(self, x: np.ndarray) -> Any:
        here = self.jac(x)
        rows = (self.slopes.along(x, here, i).slope for i in range(x.size))
        if self.sparse:
            matrix = scipy.sparse.vstack([scipy.sparse.csr_array(row[None]) for row in rows])
        else:
            matrix = np.array(list(rows))
        return (matrix + matrix.T) / 2

    def product(self, x: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """The Hessian times `vector`, from the ends of a move that is centred if it can be."""
        lower, upper = self.slopes.lower, self.slopes.upper
        room = np.minimum(self.slopes.first_step * np.maximum(np.abs(x), 1), upper - lower)
        share = np.max(np.abs(vector) / np.where(room > 0, room, np.inf))
        if not share > 0:
            return np.zeros_like(x)
        half = np.where(room > 0, vector / share / 2, 0)
        centre = np.clip(x, lower + np.abs(half), upper - np.abs(half))
        ahead, behind = (self.jac(np.clip(centre + move, lower, upper)) for move in (half, -half))
        return share * (ahead - behind)
