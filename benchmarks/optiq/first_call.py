"""Seconds to the first answer on a new objective, with tracing and compilation, in float32."""

import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import optiq_optax as oq
from benchmarks import comparison, harness, peers
from benchmarks.harness import Row
from benchmarks.optiq import features, fits

ROUNDS = 3
_TIMES = np.linspace(0, 4, 50)
_DECAY = 2 * np.exp(-_TIMES) + 0.05 * np.cos(40 * _TIMES)


def problems() -> dict[str, tuple[peers.Function, Any, dict[str, Any]]]:
    """Each is an objective, a start, and the options of `minimize`."""
    regressions = [fits.regression("logistic", n, 20 * n) for n in (8, 30, 100)]
    return {
        "Rosenbrock": (lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2, [-1.2, 1], {}),
        "curve fit": (
            lambda p: jnp.sum((p[0] * jnp.exp(-p[1] * _TIMES) + p[2] - _DECAY) ** 2),
            [1, 2, 1],
            {},
        ),
        **{fit.name: (fit.fun, fit.x0, {}) for fit in regressions},
        "sparse chain": (
            features.springs,
            np.zeros(1000),
            {"sparsity": scipy.sparse.eye_array(1000, k=1)},
        ),
        "500 leaves": (
            lambda leaves: features.springs(jnp.stack(leaves)),
            [np.zeros((), "float32")] * 500,
            {},
        ),
    }


def run(name: str) -> list[Row]:
    fun, x0, options = problems()[name]
    x0 = x0 if name == "500 leaves" else np.asarray(x0, "float32")
    calls = {
        "minimize": lambda: oq.minimize(fun, x0, **options).raise_if_failed().x,
        "under jit": lambda: jax.jit(lambda x: oq.minimize(fun, x, **options).x)(x0),
    }
    if isinstance(x0, np.ndarray):
        calls["optax.lbfgs"] = lambda: peers.optax_lbfgs(fun, 1e-3, 200)(x0)
    peers.optax_lbfgs(jnp.sum, 1.0, 1)(np.ones(3, "float32"))  # Start XLA.
    samples: dict[str, list[float]] = {label: [] for label in calls}
    for _ in range(ROUNDS):
        for label, call in calls.items():
            jax.clear_caches()
            samples[label].append(harness.timed(call)[1])
    row = {label: statistics.median(seconds) for label, seconds in samples.items()}
    if "optax.lbfgs" in row:
        row |= {
            f"{own} / lbfgs": row[own] / row["optax.lbfgs"] for own in ("minimize", "under jit")
        }
    return [{"problem": name, "n": np.size(x0), **row}]


def main() -> None:
    options = comparison.parser(__doc__).parse_args()
    rows = comparison.each(run, options.only or list(problems()), options.jobs, x64=False)
    comparison.report("first_call", {"Seconds": rows}, [], save=not options.only)


if __name__ == "__main__":
    main()
