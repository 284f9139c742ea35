"""NIST's nonlinear regressions from both starts, beside SciPy and optimistix: digits and times."""

import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.optimize

import optiq_optax as oq
from benchmarks import comparison, harness
from benchmarks.harness import Row
from benchmarks.problems import nist
from benchmarks.problems.nist import Fit, digits

# For each dtype: how many certified digits count as right, and the tolerances of the peers.
RIGHT = {"float64": 6, "float32": 2}
TOLERANCE = {"float64": 1e-12, "float32": 1e-6}
LM = "optimistix.LevenbergMarquardt"
BATCH, MAX_STEPS = 1000, 1000
# From a start to the answer, and whether the solver claims success.
Solver = Callable[[Any], tuple[Any, Any]]


def solvers(fit: Fit, dtype: str) -> dict[str, Solver]:
    """Every peer has exact, compiled Jacobians."""
    data, tolerance = jax.tree.map(jnp.asarray, fit.data), TOLERANCE[dtype]

    def ours(x0: jax.Array) -> tuple[jax.Array, jax.Array]:
        result = oq.least_squares(fit.residual, x0, data=data)
        return result.x, result.success

    def levenberg_marquardt(x0: jax.Array) -> tuple[jax.Array, jax.Array]:
        solver = optimistix.LevenbergMarquardt(tolerance, tolerance)
        found = optimistix.least_squares(
            fit.residual, solver, x0, data, max_steps=MAX_STEPS, throw=False
        )
        return found.value, found.result == optimistix.RESULTS.successful

    residuals, jacobian = jax.jit(fit.residual), jax.jit(jax.jacfwd(fit.residual))

    def with_scipy(method: str, x0: np.ndarray) -> tuple[np.ndarray, bool]:
        found = scipy.optimize.least_squares(
            lambda x: np.asarray(residuals(x, data), float),
            np.asarray(x0, float),
            lambda x: np.asarray(jacobian(x, data), float),
            method=method,
            max_nfev=10 * MAX_STEPS,
            **dict.fromkeys(["ftol", "xtol", "gtol"], TOLERANCE["float64"]),
        )
        return found.x, found.success

    methods = {f"SciPy {m}": functools.partial(with_scipy, m) for m in ("lm", "trf", "dogbox")}
    return {"OptiQ": jax.jit(ours), LM: jax.jit(levenberg_marquardt), **methods}


def run(path: Path) -> list[Row]:
    fit, dtype = nist.read(path), jnp.result_type(float).name
    everyone, rows = solvers(fit, dtype), []
    for index, start in enumerate(jnp.asarray(fit.starts)):
        here = {}
        for name, solve in everyone.items():
            (x, success), seconds = harness.timed(functools.partial(solve, start))
            found = digits(fit.matched(x)[0], fit.answer)
            squares = float(jnp.sum(fit.residual(jnp.asarray(x), fit.data) ** 2))
            row = {"problem": fit.name, "start": index, "dtype": dtype, "solver": name}
            row |= {"digits": found, "solved": found >= RIGHT[dtype], "success": bool(success)}
            here[name] = row | {"squares / certified": squares / fit.squares}
            here[name] |= {"first call": seconds} if index == 0 else {}
        result = oq.least_squares(fit.residual, start, data=fit.data)
        errors = np.asarray(result.standard_errors())[fit.matched(result.x)[1]]
        here["OptiQ"]["digits of errors"] = digits(errors, fit.errors)
        if dtype == "float64":
            _time({name: everyone[name] for name in here if here[name]["solved"]}, start, here)
        rows += here.values()
    return rows


def _time(solvers: dict[str, Solver], start: jax.Array, rows: dict[str, dict]) -> None:
    """One solve, and from the second start a batch around it. SciPy's batch is a loop."""
    runs = {name: functools.partial(solve, start) for name, solve in solvers.items()}
    for name, seconds in harness.median_times(runs, 15, 0.3).items():
        rows[name] |= {"seconds": seconds, "batch": BATCH * seconds}
    if rows["OptiQ"]["start"] == 0:
        return
    starts = start * (1 + 1e-3 * np.random.default_rng(0).normal(size=(BATCH, start.size)))
    mapped = [name for name in solvers if not name.startswith("SciPy")]
    runs = {
        name: functools.partial(jax.jit(jax.vmap(solvers[name])).lower(starts).compile(), starts)
        for name in mapped
    }
    for name, seconds in harness.median_times(runs, 3, 1.0).items():
        rows[name]["batch"] = seconds


def accuracy(rows: list[Row]) -> list[Row]:
    table = []
    for name in dict.fromkeys(row["solver"] for row in rows):
        entry = {"solver": name}
        for dtype in RIGHT:
            own = [row for row in rows if (row["solver"], row["dtype"]) == (name, dtype)]
            entry[f"right in {dtype}"] = sum(row["solved"] for row in own)
            entry[f"wrong with success, {dtype}"] = sum(r["success"] > r["solved"] for r in own)
        table.append(entry)
    return table


def speed(rows: list[Row]) -> list[Row]:
    """Geometric means over the runs that both get right. Batches are from the second start."""
    rows = [row for row in rows if row["dtype"] == "float64"]
    peers = [name for name in dict.fromkeys(row["solver"] for row in rows) if name != "OptiQ"]
    table = {name: {"time / OptiQ's": name} for name in [*peers, "fastest peer"]}
    for label, field, starts in [("one solve", "seconds", (0, 1)), ("batch", "batch", (1,))]:
        timed = [row for row in rows if field in row and row["start"] in starts]
        fastest = {
            (row["problem"], row["start"]): {**row, "solver": "fastest peer"}
            for row in sorted(timed, key=lambda row: -row[field])
            if row["solver"] != "OptiQ"
        }
        for name, entry in table.items():
            entry[label] = comparison.ratio([*timed, *fastest.values()], field, name, "OptiQ")
    table[LM]["first call"] = comparison.ratio(rows, "first call", LM, "OptiQ")
    return list(table.values())


def errors(rows: list[Row]) -> list[Row]:
    """The digits of the standard errors, in the runs that are right."""
    table = []
    for dtype in RIGHT:
        own = [r for r in rows if r["dtype"] == dtype and r["solved"] and "digits of errors" in r]
        found = [row["digits of errors"] for row in own]
        worst = {row["problem"] for row in own if row["digits of errors"] < RIGHT[dtype] * 2 / 3}
        entry = {"dtype": dtype, "median": statistics.median(found), "least": min(found)}
        table.append(
            entry | {"under two thirds of the digits asked of x": ", ".join(sorted(worst))}
        )
    return table


def main() -> None:
    parser = comparison.parser(__doc__)
    parser.add_argument("folder", help="with the 27 .dat files of NIST's nonlinear regressions")
    options = parser.parse_args()
    paths = nist.paths(options.folder)
    paths = [path for path in paths if not options.only or path.stem in options.only]
    rows = [row for x64 in (True, False) for row in comparison.each(run, paths, options.jobs, x64)]
    missed = [row for row in rows if row["solver"] == "OptiQ" and not row["solved"]]
    tables = {"Accuracy": accuracy(rows), "Standard errors": errors(rows), "Speed": speed(rows)}
    comparison.report("nist", tables | {"OptiQ's misses": missed}, rows, save=not options.only)


if __name__ == "__main__":
    main()
