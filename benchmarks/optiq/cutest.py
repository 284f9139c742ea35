"""The CUTEst small set with gtol=1e-6: problems solved, Hessians and time, against the peers."""

import functools

import jax
import matplotlib.pyplot as plt
import numpy as np

import optiq_optax as oq
from benchmarks import comparison, harness, peers
from benchmarks.harness import Row
from benchmarks.problems import cutest

PEERS = ["trust-exact", "optimistix.BFGS", "optax.lbfgs", "BFGS", "L-BFGS-B"]


def run(methods: list[str], name: str) -> list[Row]:
    problem = cutest.load(name)
    solvers = peers.build([*methods, *PEERS], problem.fun, comparison.GTOL)
    moved = [*methods, "trust-exact"]
    return credit_rounding(problem, comparison.compare(problem, solvers, moved, seconds=0.1))


def credit_rounding(problem: comparison.Problem, rows: list[Row]) -> list[Row]:
    """Where the gradient rounds more coarsely than gtol, reaching the lowest value counts.

    OptiQ must reach it by its default test, with success.
    """
    own = [row for row in rows if row["start"] == 0]
    if own[0]["solved"]:
        return rows
    result = oq.minimize(problem.fun, problem.x0)
    ulps = np.finfo(float).eps * np.random.default_rng(0).normal(size=(16, problem.x0.size))
    grads = jax.vmap(jax.grad(problem.fun))(result.x * (1 + ulps))
    if not np.ptp(grads, axis=0).max() > comparison.GTOL:
        return rows
    lowest = np.nanmin([result.value, *(row["value"] for row in own)])
    margin = lowest + comparison.SAME_VALUE * max(1, abs(lowest))
    for row in own:
        row["coarse"] = bool(row["value"] <= margin)
    own[0]["coarse"] = bool(result.success and result.value <= margin)
    return rows


def plot_profiles(rows: list[Row]) -> None:
    """The share of problems that each solver finishes within a factor of the fastest."""
    shown = ["OptiQ", *PEERS]
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for axis, title, small in zip(axes, ["n ≤ 10", "10 < n ≤ 200"], [True, False], strict=True):
        part = [row for row in rows if (row["n"] <= 10) == small]
        runs = [comparison.by_run(part, name).values() for name in shown]
        times = np.array([[row.get("seconds", np.inf) for row in solver] for solver in runs])
        factors = np.geomspace(1, 1000, 300)
        for name, own in zip(shown, times, strict=True):
            within = np.isfinite(own) & (own <= factors[:, None] * times.min(axis=0))
            axis.semilogx(
                factors, within.mean(axis=1), label=name, lw=2.5 if name == "OptiQ" else 1.2
            )
        axis.set(title=f"CUTEst, {title} ({times.shape[1]} problems)", ylim=(0, 1.02))
        axis.set_xlabel("time, as a multiple of the fastest solver's")
    axes[0].set_ylabel("share of problems solved")
    axes[1].legend(loc="lower right")
    figure.savefig(harness.result_path("cutest", "png"), dpi=110)


def main() -> None:
    parser = comparison.parser(__doc__)
    parser.add_argument("--sequential", action="store_true", help="run that step rule too")
    options = parser.parse_args()
    methods = ["OptiQ", *["sequential"] * options.sequential]
    names = options.only or cutest.names()
    rows = comparison.each(functools.partial(run, methods), names, options.jobs)
    own, held_out = [row for row in rows if row["start"] == 0], cutest.held_out()
    parts = {
        "Standard starts": own,
        "Problems held out of tuning": [row for row in own if row["problem"] in held_out],
        "Moved starts": [row for row in rows if row["start"]],
        "More than 10 variables": [row for row in own if row["n"] > 10],
    }
    tables = {title: comparison.summary(part, "trust-exact") for title, part in parts.items()}
    tables["Median first call, in seconds"] = [
        {
            name: np.median([row["first call"] for row in comparison.by_run(own, name).values()])
            for name in ["OptiQ", *PEERS]
        }
    ]
    coarse = [row for row in own if "coarse" in row]
    tables["Gradient coarser than gtol: lowest value reached"] = comparison.by_problem(
        [row | {"solved": row["coarse"]} for row in coarse], lambda _: "yes"
    )
    tables["Solved, with those"] = [
        {
            name: sum(
                row.get("coarse", row["solved"]) for row in comparison.by_run(own, name).values()
            )
            for name in [*methods, *PEERS]
        }
    ]
    comparison.report("cutest", tables, rows, save=not options.only)
    if not options.only:
        plot_profiles(own)


if __name__ == "__main__":
    main()
