"""Deterministic problems for first-order optimisers, and the count of steps to solve them.

`DESIGN` holds the problems on which `scale_free_momentum` was developed. `HELD_OUT` was fixed
beforehand and used only to score the finished rule.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
from sklearn import datasets
from sklearn.preprocessing import scale

from benchmarks.momentum.common import evaluation_point


class Problem(NamedTuple):
    """Solved once `loss` falls below `target`."""

    loss: Callable[[jax.Array], jax.Array]
    start: np.ndarray
    target: float


Builder = Callable[[np.random.Generator], Problem]


def steps_to_target(
    optimizer: optax.GradientTransformation,
    problem: Problem,
    max_steps: int,
) -> tuple[jax.Array, optax.OptState]:
    """The steps until the loss is below the target, or `max_steps`; and the state."""

    def unsolved(carry: Any) -> jax.Array:
        count, x, state = carry
        loss = problem.loss(evaluation_point(state, x))
        return (count < max_steps) & (loss >= problem.target) & jnp.isfinite(loss)

    def step(carry: Any) -> Any:
        count, x, state = carry
        updates, state = optimizer.update(jax.grad(problem.loss)(x), state, x)
        return count + 1, optax.apply_updates(x, updates), state

    start = jnp.asarray(problem.start)
    count, x, state = jax.lax.while_loop(unsolved, step, (0, start, optimizer.init(start)))
    return jnp.where(
        problem.loss(evaluation_point(state, x)) < problem.target, count, max_steps
    ), state


def _relative(
    loss: Callable[[jax.Array], jax.Array], start: np.ndarray, lowest: float | None = 0.0
) -> Problem:
    """The target is a millionth of the start's gap to `lowest`, which None has L-BFGS find."""
    if lowest is None:
        value_and_grad = jax.jit(jax.value_and_grad(loss))
        options = {"ftol": 0, "gtol": 1e-10, "maxiter": 20_000}
        lowest = scipy.optimize.minimize(
            value_and_grad, start, jac=True, method="L-BFGS-B", options=options
        ).fun
    return Problem(loss, start, lowest + 1e-6 * (float(jax.jit(loss)(start)) - lowest))


def _rotated(rng: np.random.Generator, spectrum: np.ndarray) -> np.ndarray:
    basis, _ = np.linalg.qr(rng.normal(size=(len(spectrum),) * 2))
    return basis * spectrum @ basis.T


def quadratic(rng: np.random.Generator, size: int, condition: float) -> Problem:
    """Randomly rotated, since a diagonal one flatters every per-coordinate method."""
    matrix = _rotated(rng, np.geomspace(1, condition, size))
    return _relative(lambda x: x @ matrix @ x / 2, rng.normal(size=size))


def rosenbrock(rng: np.random.Generator, size: int) -> Problem:
    """From near the customary start (-1.2, 1, ...)."""
    start = np.resize([-1.2, 1.0], size) + 0.1 * rng.normal(size=size)
    return _relative(lambda x: jnp.sum((1 - x[:-1]) ** 2 + 100 * (x[1:] - x[:-1] ** 2) ** 2), start)


def _beale(rng: np.random.Generator) -> Problem:
    values, powers = np.array([1.5, 2.25, 2.625]), np.arange(1, 4)
    start = 1 + 0.1 * rng.normal(size=2)
    return _relative(lambda x: jnp.sum((values - x[0] * (1 - x[1] ** powers)) ** 2), start)


def _logistic(rng: np.random.Generator) -> Problem:
    features, labels = datasets.load_breast_cancer(return_X_y=True)
    signed = scale(features) * (2 * labels - 1)[:, None]
    start = 0.1 * rng.normal(size=30)
    return _relative(lambda w: jax.nn.softplus(-signed @ w).mean() + 1e-4 * w @ w, start, None)


def _factorisation(rng: np.random.Generator) -> Problem:
    matrix = rng.normal(size=(12, 3)) * [3, 1, 0.2] @ rng.normal(size=(3, 12))

    def loss(x: jax.Array) -> jax.Array:
        left, right = x.reshape(2, 12, 3)
        return jnp.mean((left @ right.T - matrix) ** 2)

    return _relative(loss, 0.1 * rng.normal(size=72))


def _log_sum_exp(rng: np.random.Generator) -> Problem:
    slopes, offsets = rng.normal(size=(100, 20)), rng.normal(size=100)
    start = rng.normal(size=20)
    return _relative(lambda x: jax.nn.logsumexp(10 * (slopes @ x - offsets)) / 10, start, None)


def _sine_network(rng: np.random.Generator) -> Problem:
    inputs = np.linspace(-2, 2, 32)

    def loss(x: jax.Array) -> jax.Array:
        weights, biases, readout = x.reshape(3, 16)
        fit = jnp.tanh(inputs[:, None] * weights + biases) @ readout
        return jnp.mean((fit - np.sin(3 * inputs)) ** 2)

    return Problem(loss, rng.normal(size=48) * np.repeat([1, 1, 0.2], 16), 1e-5)


def _powell(rng: np.random.Generator) -> Problem:
    def loss(x: jax.Array) -> jax.Array:
        a, b, c, d = x.reshape(-1, 4).T
        return jnp.sum((a + 10 * b) ** 2 + 5 * (c - d) ** 2 + (b - 2 * c) ** 4 + 10 * (a - d) ** 4)

    return _relative(loss, np.resize([3.0, -1, 0, 1], 12) + 0.1 * rng.normal(size=12))


def _wood(rng: np.random.Generator) -> Problem:
    def loss(x: jax.Array) -> jax.Array:
        a, b, c, d = x
        valleys = 100 * (b - a**2) ** 2 + (1 - a) ** 2 + 90 * (d - c**2) ** 2 + (1 - c) ** 2
        return valleys + 10 * (b + d - 2) ** 2 + 0.1 * (b - d) ** 2

    return _relative(loss, np.array([-3.0, -1, -3, -1]) + 0.1 * rng.normal(size=4))


def _zakharov(rng: np.random.Generator) -> Problem:
    weights = np.arange(1, 11) / 2
    start = rng.normal(size=10)
    return Problem(lambda x: x @ x + (weights @ x) ** 2 + (weights @ x) ** 4, start, 1e-6)


def _bratu(rng: np.random.Generator) -> Problem:
    def energy(x: jax.Array) -> jax.Array:
        u = jnp.pad(x.reshape(16, 16), 1)
        stretch = jnp.sum(jnp.diff(u, axis=0) ** 2) + jnp.sum(jnp.diff(u, axis=1) ** 2)
        return stretch / 2 + 5 * jnp.sum(jnp.exp(-x)) / 17**2

    return _relative(energy, 0.01 * rng.normal(size=256), None)


def _least_squares(rng: np.random.Generator) -> Problem:
    features, values = datasets.load_diabetes(return_X_y=True)
    features, values = scale(features), scale(values)
    return _relative(lambda w: jnp.mean((features @ w - values) ** 2), rng.normal(size=10), None)


def _softmax(rng: np.random.Generator) -> Problem:
    features, labels = datasets.load_iris(return_X_y=True)

    def loss(w: jax.Array) -> jax.Array:
        logits = features @ w[:12].reshape(4, 3) + w[12:]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean() + 1e-4 * w @ w

    return _relative(loss, 0.1 * rng.normal(size=15), None)


def _poisson(rng: np.random.Generator) -> Problem:
    features = rng.normal(size=(200, 20)) @ _rotated(rng, np.geomspace(0.03, 1, 20))
    counts = rng.poisson(np.exp(features @ rng.normal(size=20) / 2))
    start = 0.1 * rng.normal(size=20)
    return _relative(
        lambda w: jnp.mean(jnp.exp(features @ w) - counts * (features @ w)), start, None
    )


def _phase_retrieval(rng: np.random.Generator) -> Problem:
    probes = rng.normal(size=(160, 20))
    intensities = (probes @ rng.normal(size=20)) ** 2
    start = 0.1 * rng.normal(size=20)
    return _relative(lambda x: jnp.mean(((probes @ x) ** 2 - intensities) ** 2), start)


def _sensor_positions(rng: np.random.Generator) -> Problem:
    truth = rng.uniform(size=(25, 2))

    def squared_distances(points: Any) -> Any:
        return ((points[:, None] - points) ** 2).sum(-1)

    measured = squared_distances(truth)

    def loss(x: jax.Array) -> jax.Array:
        return jnp.sum((measured < 0.16) * (squared_distances(x.reshape(25, 2)) - measured) ** 2)

    return _relative(loss, truth.ravel() + 0.05 * rng.normal(size=50))


def _deblurring(rng: np.random.Generator) -> Problem:
    grid = np.arange(64)
    blur = np.exp(-((grid[:, None] - grid) ** 2) / 8) / 5
    seen = blur @ np.repeat(rng.normal(size=8), 8) + 0.01 * rng.normal(size=64)

    def loss(x: jax.Array) -> jax.Array:
        return jnp.sum((blur @ x - seen) ** 2) + 0.02 * jnp.sqrt(jnp.diff(x) ** 2 + 1e-3).sum()

    return _relative(loss, np.zeros(64), None)


def _deep_linear(rng: np.random.Generator) -> Problem:
    matrix = _rotated(rng, np.geomspace(0.1, 3, 6))
    start = (np.eye(6) / 2 + 0.1 * rng.normal(size=(3, 6, 6))).ravel()
    return _relative(
        lambda x: jnp.sum((jnp.linalg.multi_dot(list(x.reshape(3, 6, 6))) - matrix) ** 2), start
    )


def _control(rng: np.random.Generator) -> Problem:
    def cost(torques: jax.Array) -> jax.Array:
        def swing(state: Any, torque: jax.Array) -> Any:
            speed = state[1] + 0.1 * (torque - jnp.sin(state[0]))
            return (state[0] + 0.1 * speed, speed), None

        (angle, speed), _ = jax.lax.scan(swing, (0.0, 0.0), torques)
        return (angle - np.pi) ** 2 + speed**2 + 0.01 * torques @ torques

    return _relative(cost, 0.1 * rng.normal(size=30), None)


DESIGN: dict[str, Builder] = {
    "quadratic, n=10, condition 1e2": lambda rng: quadratic(rng, 10, 1e2),
    "quadratic, n=50, condition 1e4": lambda rng: quadratic(rng, 50, 1e4),
    "Rosenbrock, n=2": lambda rng: rosenbrock(rng, 2),
    "Rosenbrock, n=20": lambda rng: rosenbrock(rng, 20),
    "Beale": _beale,
    "logistic regression (breast cancer)": _logistic,
    "matrix factorisation": _factorisation,
    "log-sum-exp": _log_sum_exp,
    "tanh network": _sine_network,
}
HELD_OUT: dict[str, Builder] = {
    "Powell singular": _powell,
    "Wood": _wood,
    "Zakharov": _zakharov,
    "Bratu energy": _bratu,
    "least squares (diabetes)": _least_squares,
    "softmax regression (iris)": _softmax,
    "Poisson regression": _poisson,
    "phase retrieval": _phase_retrieval,
    "sensor positions": _sensor_positions,
    "deblurring": _deblurring,
    "deep linear network": _deep_linear,
    "pendulum control": _control,
}
