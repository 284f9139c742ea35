"""The verdict on random fits that end on flat ground: redundant, separated or unbounded ones."""

import collections
import functools
import zlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import optiq_optax as oq
from benchmarks import comparison
from benchmarks.harness import Row

ROWS, N, DRAWS = 200, 6, 100


def logistic(w: Array, features: Array, labels: Array) -> Array:
    """In the form whose terms cancel."""
    return jnp.sum(jnp.logaddexp(0, features @ w) - labels * (features @ w))


def softplus(w: Array, features: Array, labels: Array) -> Array:
    return jnp.sum(jnp.logaddexp(0, (1 - 2 * labels) * (features @ w)))


def poisson(w: Array, features: Array, counts: Array) -> Array:
    return jnp.sum(jnp.exp(features @ w) - counts * (features @ w))


def hinge(w: Array, features: Array, labels: Array) -> Array:
    return jnp.sum(jnp.maximum(0, 1 + (1 - 2 * labels) * (features @ w)) ** 2)


def rayleigh(w: Array, features: Array, _: Array) -> Array:
    return jnp.sum((features @ w) ** 2) / (w @ w)


def trough(w: Array, features: Array, targets: Array) -> Array:
    return jnp.sum((features @ w - targets) ** 2) + targets[:N] @ w


def gram(w: Array, features: Array, targets: Array) -> Array:
    """The same through XᵀX, whose rounding hides whether it is singular."""
    return w @ (features.T @ features) @ w + targets[:N] @ w


LOSSES = logistic, softplus, poisson, hinge, rayleigh, trough, gram
Draw = tuple[np.ndarray, np.ndarray, np.ndarray]


def regression(rng: np.random.Generator, counts: bool, raw: bool, flaws: str) -> Draw:
    """An intercept, three covariates and two dummies. If `raw`, with a year and an income."""
    features, group = rng.normal(size=(ROWS, N)), np.arange(ROWS) % rng.integers(4, 12)
    features[:, 0], features[:, 4], features[:, 5] = 1, group == 1, group == 2
    features[:, 1] = features[:, 1].round(1)
    score = 0.6 * features @ rng.normal(size=N)
    y = rng.poisson(np.exp(score.clip(-3, 3))) if counts else score + rng.logistic(size=ROWS) > 0
    y, label = y.astype(float), 0 if counts else rng.integers(2)
    for level in range(3):  # So that no category is separated by chance.
        first, second = np.flatnonzero(group == level)[:2]
        features[second], y[first], y[second] = features[first], 0, 1
    if "category" in flaws:
        y[group == 1] = label
    if "reference" in flaws:
        features[:, 4] = group != 1
    if "all rows" in flaws:
        y = 1.0 * (features[:, 1] + features[:, 3] > 0.2)
    if "dummy trap" in flaws:
        features[:, 5] = 1 - features[:, 4]
    if raw:
        features[:, 1] = 2010 + np.round(10 * features[:, 1])
        features[:, 2] = np.round(np.exp(10 + features[:, 2] / 2))
    return np.zeros(N), features, y


def low_rank(rng: np.random.Generator, rank: int) -> Draw:
    features = rng.integers(-3, 4, (ROWS, rank)) @ rng.integers(-3, 4, (rank, N))
    return rng.normal(size=N), features, rng.normal(size=ROWS)


class Family(NamedTuple):
    loss: Callable[..., Array]
    draw: Callable[[np.random.Generator], Draw]
    expected: oq.Status


def families() -> dict[str, Family]:
    result = {
        "scale-free": Family(rayleigh, functools.partial(low_rank, rank=50), oq.Status.CONVERGED),
        "trough": Family(trough, functools.partial(low_rank, rank=4), oq.Status.UNBOUNDED),
        "trough through XᵀX": Family(
            gram, functools.partial(low_rank, rank=4), oq.Status.ILL_CONDITIONED
        ),
    }
    separations = "category", "reference category", "category, dummy trap", "all rows"
    for raw in (False, True):
        for loss in (logistic, softplus, poisson, hinge):
            for flaws in ("dummy trap", *separations[: 3 if loss is poisson else 4]):
                draw = functools.partial(regression, counts=loss is poisson, raw=raw, flaws=flaws)
                attained = loss is hinge or flaws not in separations
                expected = oq.Status.CONVERGED if attained else oq.Status.ASYMPTOTE
                name = f"{'raw' if raw else 'centred'} {loss.__name__}: {flaws}"
                result[name] = Family(loss, draw, expected)
    return result


@jax.jit
def _status(index: Array, x0: Array, *data: Array) -> Array:
    """One compilation serves every family."""
    return oq.minimize(lambda w, *data: jax.lax.switch(index, LOSSES, w, *data), x0, data).status


def statuses(name: str, dtype: str, draws: int) -> list[oq.Status]:
    family, rng = families()[name], np.random.default_rng(zlib.crc32(name.encode()))
    with jax.enable_x64(dtype == "float64"):
        cases = ([np.asarray(part, dtype) for part in family.draw(rng)] for _ in range(draws))
        return [oq.Status(int(_status(LOSSES.index(family.loss), *case))) for case in cases]


def verdict(status: oq.Status, expected: oq.Status) -> str:
    if status == expected:
        return "right"
    if status == oq.Status.CONVERGED:
        return "false success"
    named = status in (oq.Status.ASYMPTOTE, oq.Status.UNBOUNDED, oq.Status.NONFINITE)
    return "wrong cause" if named and expected != oq.Status.ILL_CONDITIONED else "no cause"


def main() -> None:
    options = comparison.parser(__doc__).parse_args()
    rows: list[Row] = []
    totals: dict[tuple[str, str], collections.Counter] = {}
    kinds = dict.fromkeys(["right", "no cause", "wrong cause", "false success"], 0)
    for dtype in ("float32", "float64"):
        for name in options.only or families():
            expected = families()[name].expected
            counts = collections.Counter(verdict(s, expected) for s in statuses(name, dtype, DRAWS))
            rows.append({"dtype": dtype, "family": name, **kinds, **counts})
            data = "raw" if name.startswith("raw") else "centred"
            totals.setdefault((dtype, data), collections.Counter()).update(counts)
    tables = {
        "Families with another verdict": [row for row in rows if row["right"] < DRAWS],
        "Verdicts": [{"dtype": d, "data": k, **kinds, **c} for (d, k), c in totals.items()],
    }
    comparison.report("flat_fits", tables, rows, save=not options.only)


if __name__ == "__main__":
    main()
