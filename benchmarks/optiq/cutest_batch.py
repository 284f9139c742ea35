"""Cheap held-out CUTEst problems with up to 10 variables, from 1,000 starts under `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import comparison, harness, peers
from benchmarks.harness import Row
from benchmarks.problems import cutest

SOLVERS = ["OptiQ", "optimistix.BFGS", "optax.lbfgs"]
STARTS = 1000
# A batch waits for its slowest lane, so a higher limit would only slow the peers down.
MAX_STEPS = 1000
# On costlier objectives one batch of `optax.lbfgs` takes minutes.
MAX_FLOPS = 500


def run(name: str) -> list[Row]:
    problem = cutest.load(name)
    if jax.jit(problem.fun).lower(problem.x0).cost_analysis()["flops"] > MAX_FLOPS:
        return []
    starts = jnp.asarray(comparison.moved_starts(problem.x0, STARTS))
    norms = jax.jit(jax.vmap(lambda x: jnp.abs(jax.grad(problem.fun)(x)).max()))
    rows, runs = [], {}
    for solver, solve in peers.build(
        SOLVERS, problem.fun, comparison.GTOL, max_steps=MAX_STEPS
    ).items():
        batch = jax.jit(jax.vmap(solve)).lower(starts).compile()
        outcome, seconds = harness.timed(lambda batch=batch: batch(starts))
        share = float(np.mean(norms(outcome.x) <= comparison.GTOL))
        row = {"problem": name, "n": problem.x0.size, "solver": solver, "start": 0}
        rows.append(row | {"share": share, "solved": share >= 0.9, "seconds": seconds})
        if share >= 0.9 and seconds < 1:
            runs[solver] = lambda batch=batch: batch(starts)
    medians = harness.median_times(runs, 5, seconds=0.5)
    return [row | {"seconds": medians.get(row["solver"], row["seconds"])} for row in rows]


def main() -> None:
    options = comparison.parser(__doc__).parse_args()
    names = sorted(set(cutest.names(largest=10)) & set(cutest.held_out()))
    rows = comparison.each(run, options.only or names, options.jobs)
    table = []
    for solver in SOLVERS:
        own = comparison.by_run(rows, solver).values()
        every_lane = [row | {"solved": row["share"] == 1} for row in rows]
        table.append(
            {"solver": solver, "problems": len(own)}
            | {"share of lanes solved": np.mean([row["share"] for row in own])}
            | {"problems with 90% solved": sum(row["solved"] for row in own)}
            | {"time / OptiQ's on those": comparison.ratio(rows, "seconds", solver, "OptiQ")}
            | {"where all lanes solve": comparison.ratio(every_lane, "seconds", solver, "OptiQ")}
        )
    comparison.report("cutest_batch", {"1,000 starts": table}, rows, save=not options.only)


if __name__ == "__main__":
    main()
