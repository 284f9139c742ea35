"""Energies on cubic meshes and random graphs, whose Hessians' factors fill in."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.comparison import Problem


def _slopes(u: jax.Array) -> list[jax.Array]:
    """Along each axis, with zero beyond the faces."""
    return [jnp.diff(u, axis=axis, prepend=0.0, append=0.0) for axis in range(3)]


def _reaction(side: int, rng: np.random.Generator) -> tuple[Callable, np.ndarray]:
    """A nonlinear Poisson equation."""
    source = 30 * (1 + rng.normal(size=(side,) * 3))

    def energy(x: jax.Array) -> jax.Array:
        u = x.reshape(source.shape)
        local = jnp.sum(jnp.cosh(u) - source * u) / side**2
        return local + sum(jnp.sum(slope**2) for slope in _slopes(u)) / 2

    return energy, np.zeros(source.size)


def _phases(side: int, rng: np.random.Generator) -> tuple[Callable, np.ndarray]:
    """Ginzburg-Landau double wells, from near their saddle."""

    def energy(x: jax.Array) -> jax.Array:
        slopes = _slopes(x.reshape((side,) * 3))
        return jnp.sum((x**2 - 1) ** 2) / 8 + sum(jnp.sum(slope**2) for slope in slopes) / 2

    return energy, 0.05 + 0.1 * rng.normal(size=side**3)


def _denoising(side: int, rng: np.random.Generator) -> tuple[Callable, np.ndarray]:
    """A noisy ball, by smoothed total variation."""
    ball = np.linalg.norm(np.indices((side,) * 3) - side / 2, axis=0) < side / 3
    seen = ball + 0.3 * rng.normal(size=ball.shape)

    def energy(x: jax.Array) -> jax.Array:
        u = x.reshape(seen.shape)
        variation = sum(jnp.sum(jnp.sqrt(1e-3 + slope**2)) for slope in _slopes(u))
        return jnp.sum((u - seen) ** 2) / 2 + 0.3 * variation

    return energy, seen.ravel()


def _springs(side: int, rng: np.random.Generator) -> tuple[Callable, np.ndarray]:
    """A braced lattice, held at one face, sags under its weight."""
    rest = np.indices((side,) * 3, float).reshape(3, -1).T
    numbers, pairs = np.arange(side**3).reshape((side,) * 3), []
    for offset in list(itertools.product([0, 1], repeat=3))[1:-1]:
        near = numbers[tuple(slice(side - step) for step in offset)]
        pairs.append([near.ravel(), numbers[tuple(slice(step, None) for step in offset)].ravel()])
    a, b = np.concatenate(pairs, axis=1)
    lengths, stiffness = np.linalg.norm(rest[a] - rest[b], axis=1), rng.uniform(1, 2, a.size)

    def energy(x: jax.Array) -> jax.Array:
        moves = jnp.concatenate([jnp.zeros((side**2, 3)), x.reshape(-1, 3)])
        stretch = jnp.linalg.norm((rest + moves)[a] - (rest + moves)[b], axis=1) - lengths
        return jnp.sum(stiffness * stretch**2) / 2 + 0.03 / side * jnp.sum(moves[:, 2])

    return energy, np.zeros(3 * (side**3 - side**2))


def _ratings(side: int, rng: np.random.Generator) -> tuple[Callable, np.ndarray]:
    """Bradley-Terry strengths from games between random pairs."""
    n = side**3
    a, b = rng.integers(n, size=(2, 5 * n))
    strength = rng.normal(size=n)
    sign = np.sign(strength[a] - strength[b] + rng.logistic(size=a.size))

    def energy(x: jax.Array) -> jax.Array:
        return jnp.sum(jax.nn.softplus(sign * (x[b] - x[a]))) + 0.01 * jnp.sum(x**2)

    return energy, np.zeros(n)


_KINDS = {
    "reaction": _reaction,
    "phases": _phases,
    "denoising": _denoising,
    "springs": _springs,
    "ratings": _ratings,
}
NAMES = "reaction-28 reaction-48 phases-28 denoising-28 springs-16 ratings-28".split()  # noqa: SIM905


def load(name: str) -> Problem:
    """`name` is a kind and the side of its cube."""
    kind, side = name.split("-")
    return Problem(name, *_KINDS[kind](int(side), np.random.default_rng(0)))
