"""AC power grids with a sparse Hessian, up to 25,000 buses, beside Ipopt with exact Hessians."""

import resource
from collections.abc import Callable

import casadi
import jax
import numpy as np
import scipy.sparse
from pypower import idx_bus
from pypower.ppoption import ppoption
from pypower.runpf import runpf

import optiq_optax as oq
from benchmarks import comparison, harness, peers
from benchmarks.harness import Row
from benchmarks.optiq import grids
from benchmarks.problems import power_flow
from benchmarks.problems.power_flow import Grid

CASES = [*power_flow.OVERLOADS, "case13659pegase", "case_ACTIVSg25k", *power_flow.HELD_OUT]
# The cases from 1,354 to 9,241 buses, on which `minimize` runs too.
MIDDLING = [*list(power_flow.OVERLOADS)[-3:], *power_flow.HELD_OUT]
SWEEP_CASE = "case1354pegase"
MAX_STEPS = 200


class CasadiOps:
    cos, sin = map(staticmethod, (casadi.cos, casadi.sin))
    sum, concatenate = map(staticmethod, (casadi.sum1, casadi.vcat))

    @staticmethod
    def add_at(totals: casadi.SX, index: np.ndarray, terms: casadi.SX) -> casadi.SX:
        ends = np.ones(index.size), (index, np.arange(index.size))
        incidence = scipy.sparse.csc_matrix(ends, (totals.numel(), index.size))
        return totals + casadi.DM(incidence) @ terms


def ipopt(grid: Grid) -> Callable[[np.ndarray, float], peers.Outcome]:
    """Unscaled, so that its test is max|g| <= gtol too."""
    x, factor = casadi.SX.sym("x", grid.x0.size), casadi.SX.sym("factor")
    p, q = power_flow.mismatch(x, grid, factor, CasadiOps)
    settings = {"tol": comparison.GTOL, "nlp_scaling_method": "none", "acceptable_iter": 0}
    settings |= {"max_iter": MAX_STEPS, "print_level": 0, "sb": "yes"}
    program = {"x": x, "p": factor, "f": 0.5 * (casadi.sumsqr(p) + casadi.sumsqr(q))}
    solver = casadi.nlpsol("grid", "ipopt", program, {"ipopt": settings, "print_time": False})

    def solve(x0: np.ndarray, factor: float) -> peers.Outcome:
        answer = solver(x0=np.asarray(x0), p=factor)["x"].full().ravel()
        return peers.Outcome(
            answer, solver.stats()["iter_count"], solver.stats()["n_call_nlp_hess_l"]
        )

    return solve


def optiq(grid: Grid, squares: bool = True) -> Callable[[np.ndarray, float], peers.Outcome]:
    pattern = oq.hessian_sparsity(power_flow.objective, grid.x0, (grid, 1.0))

    @jax.jit
    def solve(x0: jax.Array, factor: float, grid: Grid, pattern: oq.Sparsity) -> peers.Outcome:
        result = (oq.least_squares if squares else oq.minimize)(
            power_flow.mismatch if squares else power_flow.objective,
            x0,
            (grid, factor),
            gtol=comparison.GTOL,
            sparsity=pattern,
            max_steps=MAX_STEPS,
        )
        return peers.Outcome(result.x, result.num_steps, result.num_hessians, result.status)

    on_device = jax.device_put(grid)
    return lambda x0, factor: solve(x0, factor, on_device, pattern)


def newton(name: str, grid: Grid) -> Callable[[np.ndarray, float], peers.Outcome]:
    """PYPOWER's power flow. It starts from the voltages in the case file, which are not flat."""
    case, options = power_flow.read_case(name), ppoption(VERBOSE=0, OUT_ALL=0, PF_TOL=1e-10)

    def solve(x0: np.ndarray, factor: float) -> peers.Outcome:
        bus = runpf(case, options)[0]["bus"]
        bus = bus[bus[:, idx_bus.BUS_TYPE] != idx_bus.NONE]
        angle, magnitude = np.deg2rad(bus[grid.p_buses, idx_bus.VA]), bus[grid.q_buses, idx_bus.VM]
        return peers.Outcome(np.concatenate([angle, magnitude]), 0)

    return solve


def run(name: str) -> list[Row]:
    grid, solvers, first = power_flow.load(name), {}, {}
    for solver, build in {"OptiQ": optiq, "Ipopt": ipopt}.items():
        solvers[solver], set_up = harness.timed(lambda build=build: build(grid))
        solve = harness.timed(lambda solver=solver: solvers[solver](jax.device_put(grid.x0), 1.0))[
            1
        ]
        first[f"{solver} from cold, s"] = set_up + solve
        if solver == "OptiQ":  # The process is fresh, and Ipopt has not run yet.
            first["of which detection, s"] = set_up
            first["OptiQ peak, GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024e-9
    if name in MIDDLING:
        solvers["minimize"] = optiq(grid, squares=False)
    rows = grids.compare(name, False, solvers | {"runpf": newton(name, grid)}, seconds=2)
    rows[0] |= {"cold": {"case": name, "n": grid.x0.size, **first}}
    if name in power_flow.OVERLOADS | power_flow.HELD_OUT:
        rows += grids.compare(name, True, solvers, seconds=2)
    if name == SWEEP_CASE:
        rows[0] |= {"sweep": [sweep(grid, each, solvers[each]) for each in ("OptiQ", "Ipopt")]}
    return [row | {"case": name} for row in rows]


def sweep(grid: Grid, name: str, solve: Callable[[np.ndarray, float], peers.Outcome]) -> Row:
    """Fifty load factors, each solve starting from the last."""
    outcomes, compilations = [peers.Outcome(jax.device_put(grid.x0), 0)], []

    def count(event: str, seconds: float, **_: object) -> None:
        compilations.append(event.endswith("backend_compile_duration"))

    def go() -> list[peers.Outcome]:
        for factor in np.linspace(1, power_flow.OVERLOADS[SWEEP_CASE].factor, 50).tolist():
            outcomes.append(solve(outcomes[-1].x, factor))
        return outcomes

    jax.monitoring.register_event_duration_secs_listener(count)
    seconds = harness.timed(go)[1]
    row = {"solver": name, "seconds": seconds, "new compilations": sum(compilations)}
    last = power_flow.objective(outcomes[-1].x, grid, power_flow.OVERLOADS[SWEEP_CASE].factor)
    return row | {"Hessians": sum(int(o.num_hessians) for o in outcomes), "last value": float(last)}


def main() -> None:
    options = comparison.parser(__doc__).parse_args()
    # One process for each case, so that the peak memory is its own.
    rows = [row for name in options.only or CASES for row in comparison.each(run, [name], 1)]
    held_out = [row for row in rows if row["case"] in power_flow.HELD_OUT]
    large = [row for row in rows if row["n"] > 2000 and row["case"] not in power_flow.HELD_OUT]
    tables = {
        "OptiQ": grids.answers(rows),
        "Milliseconds": comparison.milliseconds(rows),
        "From 1,354 buses up": comparison.summary(large, "Ipopt"),
        "Held out": comparison.summary(held_out, "Ipopt"),
        "Ipopt's time over that of minimize": [
            {"cases": title, "ratio": comparison.ratio(part, "seconds", "Ipopt", "minimize")}
            for title, part in {"1,354 to 9,241 buses": large, "held out": held_out}.items()
        ],
        "First solve": [row["cold"] for row in rows if "cold" in row],
        f"Sweep on {SWEEP_CASE}": [entry for row in rows for entry in row.get("sweep", [])],
    }
    comparison.report("grids_sparse", tables, rows, save=not options.only)


if __name__ == "__main__":
    main()
