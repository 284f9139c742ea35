"""The OptiQ paper's comparison: damped Newton, BFGS and SR1, on grids and classic functions."""

from benchmarks import comparison, peers
from benchmarks.harness import Row
from benchmarks.optiq import grids
from benchmarks.problems import cutest, power_flow

SOLVERS = ["OptiQ", "published", "damped Newton", "BFGS", "SR1"]
CLASSIC = ["ROSENBR", "BEALE", "HIMMELBCLS", "HELIX", "BROWNBS", "BOX3", "BARD", "CHNROSNB"]


def run(name: str) -> list[Row]:
    if name in CLASSIC:
        problem = cutest.load(name)
        return comparison.compare(problem, peers.build(SOLVERS, problem.fun, comparison.GTOL))
    return grids.compare(name, False, SOLVERS, 0.3) + grids.compare(name, True, SOLVERS, 0.3)


def main() -> None:
    options = comparison.parser(__doc__).parse_args()
    rows = comparison.each(run, options.only or [*power_flow.DENSE[:4], *CLASSIC], options.jobs)
    tables = {
        "Iterations": comparison.by_problem(rows, lambda row: str(row["steps"])),
        "Milliseconds": comparison.milliseconds(rows),
    }
    comparison.report("optiq_published", tables, rows, save=not options.only)


if __name__ == "__main__":
    main()
