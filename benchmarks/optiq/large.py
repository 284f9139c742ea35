"""Matrix-free solves with 10⁴ to 10⁶ variables, against `optax.lbfgs`; and how a step scales."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import optiq_optax as oq
from benchmarks import comparison, harness, peers
from benchmarks.harness import Row
from benchmarks.problems import large

SIZES = [10**4, 10**5, 10**6, 10**7]


def run(name: str) -> list[Row]:
    problem = large.load(name)
    solvers = peers.build(["OptiQ", "optax.lbfgs"], problem.fun, comparison.GTOL)
    return comparison.compare(problem, solvers, seconds=2)


def springs(x: jax.Array, load: jax.Array) -> jax.Array:
    stretch = jnp.diff(x)
    return jnp.sum(50 * stretch**2 + stretch**4) + jnp.sum(jnp.cosh(x) - load * x)


def scaling(n: int) -> list[Row]:
    """The first two steps on a chain of springs, and XLA's memory for a whole solve."""
    x, load = jnp.zeros(n), jnp.asarray(np.random.default_rng(0).normal(size=n))

    def solve(x: jax.Array, load: jax.Array, bounds: Any = None) -> tuple[jax.Array, jax.Array]:
        result = oq.minimize(springs, x, (load,), max_steps=2, bounds=bounds)
        return result.x, result.num_hessians + result.num_grads

    def product(x: jax.Array, load: jax.Array, vector: jax.Array) -> jax.Array:
        return jax.jvp(lambda x: jax.grad(springs)(x, load), (x,), (vector,))[1]

    ours, one = jax.jit(solve).lower(x, load).compile(), jax.jit(product).lower(x, load, x)
    count = int(ours(x, load)[1])
    seconds = harness.median_times({"": lambda: ours(x, load)}, 5, 2)[""]
    programs = ours, jax.jit(solve).lower(x, load, (x, x)).compile(), one.compile()
    plain, bounded, least = (p.memory_analysis().temp_size_in_bytes / x.nbytes for p in programs)
    return [
        {"n": n, "seconds a step": seconds / 2, "products and gradients": count}
        | {"ns a variable, each": 1e9 * seconds / count / n, "copies of x": plain - least}
        | {"with bounds": bounded - least}
    ]


def main() -> None:
    options = comparison.parser(__doc__).parse_args()
    rows = comparison.each(run, options.only or large.NAMES, options.jobs)
    held_out = [row for row in rows if row["problem"] in large.HELD_OUT]
    tables = {
        "Milliseconds": comparison.milliseconds(rows),
        "Summary": comparison.summary(rows),
        "Held out": comparison.summary(held_out),
        "Scaling": [] if options.only else comparison.each(scaling, SIZES, 1),
    }
    comparison.report("large", tables, rows, save=not options.only)


if __name__ == "__main__":
    main()
