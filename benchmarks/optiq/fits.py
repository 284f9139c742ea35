"""Dense fits with 200 to 2,000 parameters: ill-conditioned logistic and Poisson regression."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import comparison, peers
from benchmarks.harness import Row

SOLVERS = ["OptiQ", "optax.lbfgs", "L-BFGS-B"]
FITS = ["logistic-200", "poisson-200", "logistic-600", "poisson-600", "logistic-2000"]
ROWS_PER_PARAMETER = 4
CONDITION = 1e4


def logistic(weights: jax.Array, features: jax.Array, labels: jax.Array) -> jax.Array:
    score = features @ weights
    return jnp.mean(jax.nn.softplus(score) - labels * score)


def poisson(weights: jax.Array, features: jax.Array, counts: jax.Array) -> jax.Array:
    score = features @ weights
    return jnp.mean(jnp.exp(score) - counts * score)


def regression(family: str, n: int, rows: int, seed: int = 0) -> comparison.Problem:
    """A fit to features whose covariance has the condition number `CONDITION`."""
    rng = np.random.default_rng(seed)
    spread = np.geomspace(1, CONDITION**-0.5, n)
    white, rotation = rng.normal(size=(rows, n)), np.linalg.qr(rng.normal(size=(n, n)))[0]
    features, score = jnp.asarray(white * spread @ rotation), white @ rng.normal(size=n) / n**0.5
    if family == "logistic":
        loss, observed = logistic, rng.binomial(1, 1 / (1 + np.exp(-score)))
    else:
        loss, observed = poisson, rng.poisson(np.exp(score))
    return comparison.Problem(f"{family}-{n}", lambda w: loss(w, features, observed), np.zeros(n))


def run(name: str) -> list[Row]:
    family, n = name.split("-")
    problem = regression(family, int(n), ROWS_PER_PARAMETER * int(n))
    return comparison.compare(
        problem, peers.build(SOLVERS, problem.fun, comparison.GTOL), seconds=1
    )


def main() -> None:
    options = comparison.parser(__doc__).parse_args()
    rows = comparison.each(run, options.only or FITS, options.jobs)
    tables = {"Milliseconds": comparison.milliseconds(rows), **comparison.against_fastest(rows)}
    comparison.report("fits", tables, rows, save=not options.only)


if __name__ == "__main__":
    main()
