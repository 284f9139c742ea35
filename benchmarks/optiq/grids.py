"""AC power grids with a dense Hessian, up to case300, at load factor 1 and overloaded."""

import numpy as np

from benchmarks import comparison, peers
from benchmarks.harness import Row
from benchmarks.problems import power_flow

SOLVERS = ["OptiQ", "optimistix.BFGS", "optax.lbfgs", "trust-exact", "L-BFGS-B"]


def compare(
    name: str, overloaded: bool, solvers: dict | list[str], seconds: float = 2.0
) -> list[Row]:
    """Only the reference counts as solved: its value, and the voltages of `runpf` at factor 1."""
    case, overload = (
        power_flow.read_case(name),
        (power_flow.OVERLOADS | power_flow.HELD_OUT).get(name),
    )
    grid = power_flow.build_grid(case)
    factor, reference = (overload.factor, overload.value) if overloaded else (1.0, 0.0)
    problem = comparison.Problem(
        f"{name} x{factor:g}", lambda x: power_flow.objective(x, grid, factor), grid.x0
    )

    def describe(x: np.ndarray) -> Row:
        wrong = (
            reference is not None and not abs(problem.fun(x) - reference) <= 1e-9 + 1e-6 * reference
        )
        if overloaded:
            found = {"worst bus": grid.numbers[power_flow.shortfall(x, grid, factor).argmax()]}
        else:
            found = {"voltage error": power_flow.voltage_error(x, case)}
            wrong |= not found["voltage error"] < 1e-3
        return found | ({"solved": False} if wrong else {})

    if isinstance(solvers, list):
        solvers = peers.build(solvers, problem.fun, comparison.GTOL)
        if "OptiQ" in solvers:
            squares = peers.least_squares(
                lambda x: power_flow.mismatch(x, grid, factor), comparison.GTOL
            )
            solvers["OptiQ"] = squares
    else:
        solvers = {name: lambda x, solve=solve: solve(x, factor) for name, solve in solvers.items()}
    return comparison.compare(problem, solvers, describe=describe, seconds=seconds)


def answers(rows: list[Row]) -> list[Row]:
    """What OptiQ found."""
    fields = ["problem", "solved", "value", "worst bus", "voltage error", "hessians"]
    return [
        {field: row.get(field) for field in fields} | {"value": f"{row['value']:.10g}"}
        for row in comparison.by_run(rows, "OptiQ").values()
    ]


def run(name: str) -> list[Row]:
    return compare(name, False, SOLVERS) + compare(name, True, SOLVERS)


def main() -> None:
    options = comparison.parser(__doc__).parse_args()
    rows = comparison.each(run, options.only or power_flow.DENSE, options.jobs)
    tables = {"OptiQ": answers(rows), "Milliseconds": comparison.milliseconds(rows)}
    comparison.report(
        "grids", tables | comparison.against_fastest(rows), rows, save=not options.only
    )


if __name__ == "__main__":
    main()
