"""CUTEst's bound-constrained problems with up to 200 variables, to a projected gradient of 1e-6."""

import numpy as np

from benchmarks import comparison, peers
from benchmarks.harness import Row
from benchmarks.problems import cutest


def run(name: str) -> list[Row]:
    problem = cutest.load(name, bounded=True)
    problem = problem._replace(x0=np.clip(problem.x0, *problem.bounds))
    solvers = peers.build(
        ["OptiQ", "L-BFGS-B"], problem.fun, comparison.GTOL, bounds=problem.bounds
    )
    return comparison.compare(problem, solvers, seconds=0.3)


def main() -> None:
    options = comparison.parser(__doc__).parse_args()
    rows = comparison.each(run, options.only or cutest.names(bounded=True), options.jobs)
    tables = {"Milliseconds": comparison.milliseconds(rows), "Summary": comparison.summary(rows)}
    comparison.report("cutest_bounded", tables, rows, save=not options.only)


if __name__ == "__main__":
    main()
