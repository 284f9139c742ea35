"""The constrained problems of Hock and Schittkowski, beside SLSQP and Ipopt."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.flatten_util import ravel_pytree

import optiq_optax as oq
from benchmarks import comparison, constrained_peers, harness
from benchmarks.constrained_peers import Problem
from benchmarks.harness import Row
from benchmarks.problems import cutest

# A point counts as feasible, stationary, or as low as the published one, within this.
TOLERANCE = 1e-6
# Where `sif2jax` misquotes the least value. The first three are Hock and Schittkowski's own. For
# the other two, which are convex, it gives the values of HS21 and HS35.
ERRATA = {"HS34": -0.83403245, "HS88": 1.36265681, "HS89": 1.36265681}
ERRATA |= {"HS21MOD": -95.96, "HS35MOD": 0.25}


def load(name: str) -> tuple[Problem, float | None]:
    """The problem, and its published value."""
    source = cutest.hock_schittkowski()[name]

    def side(index: int) -> Callable:
        return lambda x: ravel_pytree(source.constraint(x)[index])[0].astype(x.dtype)

    bounds = source.bounds and tuple(np.asarray(end, float) for end in source.bounds)
    x0, args, value = np.asarray(source.y0, float), source.args, source.expected_objective_value
    problem = Problem(lambda x: source.objective(x, args), side(0), side(1), x0, bounds)
    return problem, ERRATA.get(name, None if value is None else float(value))


def solve(problem: Problem, x0: np.ndarray, constrained: bool = True) -> oq.Result:
    constraints = {"equalities": problem.equalities, "inequalities": problem.inequalities}
    return oq.minimize(
        problem.fun, x0, bounds=problem.bounds, **(constraints if constrained else {})
    )


def checker(problem: Problem) -> Callable:
    """From x to f, the violation, and the share of the gradient that no multipliers balance."""

    @jax.jit
    def linearise(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        def everything(x: jax.Array) -> jax.Array:
            lower, upper = problem.bounds or (-np.inf, np.inf)
            equal, rest = problem.equalities(x), (problem.inequalities(x), x - lower, upper - x)
            return jnp.concatenate([problem.fun(x)[None], equal, -equal, *rest])

        return everything(x), jax.jacfwd(everything)(x)

    def check(x: np.ndarray) -> Row:
        values, slopes = map(np.asarray, linearise(x))
        sizes = np.maximum(np.abs(slopes) @ np.abs(x), 1)
        row = {"value": values[0], "violation": np.max(-values[1:] / sizes[1:], initial=0)}
        active = slopes[1:][values[1:] < 10 * TOLERANCE * sizes[1:]]
        if not np.isfinite(active).all() or not np.isfinite(slopes[0]).all():
            return row | {"residual": np.inf}
        left = scipy.optimize.nnls(np.vstack([active, 0 * x]).T, slopes[0], maxiter=10_000)[1]
        return row | {"residual": left / max(np.linalg.norm(slopes[0]), 1)}

    return check


def run(name: str) -> list[Row]:
    (problem, published), rows = load(name), []
    check = checker(problem)

    @jax.jit
    def optiq(x0: jax.Array) -> tuple[jax.Array, jax.Array]:
        result = solve(problem, x0)
        return result.x, result.success

    solvers = {"OptiQ": optiq, "SLSQP": constrained_peers.slsqp(problem)}
    solvers["Ipopt"] = constrained_peers.ipopt(problem)
    for solver, call in solvers.items():
        x, success = call(problem.x0)
        row = {"problem": name, "n": x.size, "solver": solver, "start": 0, "success": bool(success)}
        rows.append(row | check(np.asarray(x)))
    feasible = [row["value"] for row in rows if row["violation"] <= TOLERANCE]
    goal = min(feasible, default=np.nan) if published is None else published
    times = harness.median_times({k: lambda f=f: f(problem.x0) for k, f in solvers.items()}, 7, 0.3)
    for row in rows:
        low = row["value"] <= goal + 10 * TOLERANCE * max(abs(goal), 1)
        row |= {"solved": low and row["violation"] <= TOLERANCE, "seconds": times[row["solver"]]}
    return rows


def first_call(name: str) -> list[Row]:
    """Outside `jit`. The problem without constraints may have no minimum, so takes no step."""
    problem = load(name)[0]
    free = harness.timed(
        lambda: oq.minimize(problem.fun, problem.x0, bounds=problem.bounds, max_steps=0)
    )
    return [
        {"problem": name, "ratio": harness.timed(lambda: solve(problem, problem.x0))[1] / free[1]}
    ]


def is_false(row: Row) -> bool:
    return row["success"] and not (
        row["violation"] <= TOLERANCE and row["residual"] <= 1e3 * TOLERANCE
    )


def main() -> None:
    options = comparison.parser(__doc__).parse_args()
    with jax.enable_x64():
        names = options.only or sorted(cutest.hock_schittkowski())
    rows = comparison.each(run, names, options.jobs)
    summary = comparison.against_fastest([row for row in rows if row["solved"]])["Summary"]
    for entry in summary:
        del entry["runs"], entry["lowest value"]
        entry["false successes"] = sum(is_false(r) for r in rows if r["solver"] == entry["solver"])
    ratios = [row["ratio"] for row in comparison.each(first_call, names[::10], options.jobs)]
    first = [{"problems": len(ratios), "over unconstrained": harness.geometric_mean(ratios)}]
    tables = {"Summary": summary, "First call": first}
    comparison.report("hock_schittkowski", tables, rows, save=not options.only)


if __name__ == "__main__":
    main()
