"""Problems with 10⁴ to 10⁶ variables, for solvers that form no matrix."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from benchmarks.comparison import GTOL, Problem
from benchmarks.problems import meshes, networks

# Each objective is scaled so that the shared test asks for this share of its first gradient.
REDUCTION = 1e-5
Built = tuple[Callable, np.ndarray]


def _zipf(rng: np.random.Generator, count: int, size: tuple[int, ...]) -> np.ndarray:
    chance = 1 / np.arange(1, count + 1)
    return rng.choice(count, size, p=chance / chance.sum()).astype(np.int32)


def _words(rng: np.random.Generator) -> Built:
    """Logistic regression on bags of words, a few of which are common."""
    n, words = 50_000, _zipf(rng, 50_000, (20_000, 20))
    sign = np.sign(rng.normal(size=n)[words].sum(1) / 3 + rng.logistic(size=len(words)))
    return lambda w: jnp.sum(jax.nn.softplus(-sign * w[words].sum(1))) + w @ w / 2, np.zeros(n)


def _softmax(rng: np.random.Generator) -> Built:
    """Twenty classes, on dense and correlated features."""
    white, rotation = rng.normal(size=(2000, 500)), np.linalg.qr(rng.normal(size=(500, 500)))[0]
    features = white * np.geomspace(1, 0.02, 500) @ rotation
    labels = np.argmax(features @ rng.normal(size=(500, 20)) / 3 + rng.gumbel(size=(2000, 20)), 1)

    def loss(w: jax.Array) -> jax.Array:
        scores = features @ w.reshape(500, 20)
        return jnp.sum(optax.softmax_cross_entropy_with_integer_labels(scores, labels)) + w @ w / 2

    return loss, np.zeros(10_000)


def _effects(rng: np.random.Generator) -> Built:
    """Poisson counts with two crossed effects, and covariates in their raw units."""
    levels = _zipf(rng, 10_000, (2, 100_000))
    covariates = rng.normal(size=(100_000, 4)) * [0.1, 1, 10, 100]

    def score(w: jax.Array) -> jax.Array:
        return w[levels[0]] + w[10_000 + levels[1]] + covariates @ w[-5:-1] + w[-1]

    counts = rng.poisson(np.exp(score(np.r_[rng.normal(size=20_000) / 3, 2, 0.2, 0.02, 0.002, 1])))
    return (
        lambda w: jnp.sum(jnp.exp(score(w)) - counts * score(w)) + 4 * w[:-5] @ w[:-5],
        np.zeros(20_005),
    )


def _discs(side: int, rng: np.random.Generator) -> np.ndarray:
    pixels = np.indices((side, side)).T / side
    centres, radii, shades = rng.uniform(size=(12, 2)), *rng.uniform(0.05, 0.25, (2, 12))
    return (np.linalg.norm(pixels[:, :, None] - centres, axis=-1) < radii) @ shades


def _variation(u: jax.Array, smoothing: float) -> jax.Array:
    return sum(jnp.sum(jnp.sqrt(smoothing**2 + jnp.diff(u, axis=axis) ** 2)) for axis in (0, 1))


def _deblurring(rng: np.random.Generator) -> Built:
    """A Gaussian blur, undone with smoothed total variation."""
    taps = np.exp(-((np.arange(4, 252)[:, None] - np.arange(256)) ** 2) / 8)
    taps = np.where(taps > 1e-4, taps, 0) / taps.sum(axis=1, keepdims=True)

    def blur(u: jax.Array) -> jax.Array:
        return taps @ u @ taps.T

    seen = blur(_discs(256, rng)) + 0.01 * rng.normal(size=(248, 248))

    def energy(x: jax.Array) -> jax.Array:
        u = x.reshape(256, 256)
        return jnp.sum((blur(u) - seen) ** 2) / 2 + 2e-3 * _variation(u, 0.02)

    return energy, np.zeros(256**2)


def _inpainting(rng: np.random.Generator) -> Built:
    """An image from a tenth of its pixels."""
    image, known = _discs(384, rng), rng.uniform(size=(384, 384)) < 0.1

    def energy(x: jax.Array) -> jax.Array:
        u = x.reshape(image.shape)
        return jnp.sum(known * (u - image) ** 2) / 2 + 0.01 * _variation(u, 0.05)

    return energy, np.zeros(image.size)


def _completion(rng: np.random.Generator) -> Built:
    """A matrix of rank 5 from its noisy entries, in some rows and columns more than in others."""
    a, b = (rng.beta(1, 3, (2, 60_000)) * 1500).astype(np.int32) + [[0], [1500]]

    def entries(x: jax.Array) -> jax.Array:
        return jnp.sum(x.reshape(-1, 5)[a] * x.reshape(-1, 5)[b], axis=1)

    seen = entries(rng.normal(size=15_000)) + 0.1 * rng.normal(size=a.size)
    return lambda x: jnp.sum((entries(x) - seen) ** 2) + 0.3 * x @ x, 0.1 * rng.normal(size=15_000)


def _surface(rng: np.random.Generator) -> Built:
    """A minimal surface on a wavy frame."""
    side, t = 200, np.linspace(0, 1, 202)
    frame = 0.2 * np.outer(np.cos(7 * t), np.sin(5 * t + 1))

    def area(x: jax.Array) -> jax.Array:
        u = jnp.asarray(frame).at[1:-1, 1:-1].add(x.reshape(side, side))
        slopes = jnp.diff(u, axis=0)[:, :-1] ** 2 + jnp.diff(u, axis=1)[:-1] ** 2
        return jnp.sum(jnp.sqrt(1 + side**2 * slopes))

    return area, np.zeros(side**2)


def _diffusion(rng: np.random.Generator) -> Built:
    """A reaction in a medium whose conductivity varies a thousandfold."""
    field = _discs(129, rng)
    conductivity = 1e3 ** (field / field.max())

    def energy(x: jax.Array) -> jax.Array:
        u = jnp.pad(x.reshape(128, 128), 1)
        slopes = jnp.diff(u, axis=0)[:, :-1] ** 2 + jnp.diff(u, axis=1)[:-1] ** 2
        return jnp.sum(conductivity * slopes) / 2 + jnp.sum(x**4 - 50 * x) / x.size

    return energy, np.zeros(128**2)


def _classifier(rng: np.random.Generator) -> Built:
    """A Flax network on handwritten digits, with the full batch and weight decay."""
    images, labels = networks.digits()[:2]
    images, dense = (
        images.reshape(-1, 64).astype(float),
        functools.partial(nn.Dense, param_dtype=float),
    )
    model = nn.Sequential([dense(140), jnp.tanh, dense(10)])
    x0, unravel = ravel_pytree(model.init(jax.random.key(0), images))

    def loss(x: jax.Array) -> jax.Array:
        scores = model.apply(unravel(x), images)
        return jnp.sum(optax.softmax_cross_entropy_with_integer_labels(scores, labels)) + x @ x

    return loss, np.asarray(x0)


_KINDS = {
    "words": _words,
    "softmax": _softmax,
    "deblurring": _deblurring,
    "completion": _completion,
    "surface": _surface,
    "diffusion": _diffusion,
    "classifier": _classifier,
    "effects": _effects,
    "inpainting": _inpainting,
}
HELD_OUT = ["effects", "inpainting", "springs-16", "phases-48"]
NAMES = [*(name for name in _KINDS if name not in HELD_OUT), "reaction-100", *HELD_OUT]


def load(name: str) -> Problem:
    fun, x0 = _KINDS[name](np.random.default_rng(0)) if name in _KINDS else meshes.load(name)[1:3]
    scale = GTOL / REDUCTION / float(jnp.max(jnp.abs(jax.jit(jax.grad(fun))(x0))))
    return Problem(name, lambda x: scale * fun(x), x0)
