"""The CUTEst small set with gtol=1e-6: problems solved, Hessians and time, against the peers."""

import matplotlib.pyplot as plt
import numpy as np

from benchmarks import comparison, cutest_problems, harness, peers
from benchmarks.harness import Row
from optiq_optax._optiq.frontends.minimize import CROSSOVER

PEERS = ["trust-exact", "optimistix.BFGS", "optax.lbfgs", "BFGS", "L-BFGS-B"]


def run(name: str) -> list[Row]:
    problem = cutest_problems.load(name)
    # The default is one of the two rules, so only the other needs a run of its own.
    default, other = ("sequential", "block")[:: 1 if problem.x0.size <= CROSSOVER else -1]
    solvers = peers.build(["OptiQ", other, *PEERS], problem.fun, comparison.GTOL)
    rows = comparison.compare(problem, solvers, moved=["OptiQ", other, "trust-exact"], seconds=0.1)
    return rows + [{**row, "solver": default} for row in rows if row["solver"] == "OptiQ"]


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
    options = comparison.parser(__doc__).parse_args()
    rows = comparison.each(run, options.only or cutest_problems.names(), options.jobs)
    own, held_out = [row for row in rows if row["start"] == 0], cutest_problems.held_out()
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
    tables["Time of sequential / block, for the crossover"] = [
        {
            f"n {low} to {high}": comparison.ratio(
                [row for row in own if low <= row["n"] <= high], "seconds", "sequential", "block"
            )
            for low, high in [(1, 2), (3, 4), (5, 8), (9, 50), (51, 200)]
        }
    ]
    comparison.report("cutest", tables, rows, save=not options.only)
    if not options.only:
        plot_profiles(own)


if __name__ == "__main__":
    main()
