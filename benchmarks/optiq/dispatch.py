"""AC optimal power flow from a flat start, beside Ipopt with exact sparse Hessians."""

from collections.abc import Callable

import casadi
import jax
import numpy as np

import optiq_optax as oq
from benchmarks import comparison, harness
from benchmarks.harness import Row
from benchmarks.optiq.grids_sparse import CasadiOps
from benchmarks.problems import dispatch
from benchmarks.problems.dispatch import Network, cost, headroom, surplus

CASES = ["case14", "case30", "case57", "case118", "case300", "case1354pegase"]
# From a start to the cost, the prices of real power, the Hessians taken, and success.
Solver = Callable[[np.ndarray], tuple]


def optiq(network: Network, x0: np.ndarray, bounds: tuple) -> Solver:
    constraints = {"equalities": surplus, "inequalities": headroom}
    pattern = oq.hessian_sparsity(cost, x0, (network,), **constraints)

    @jax.jit
    def solve(x0: jax.Array, network: Network, pattern: oq.Sparsity) -> tuple:
        result = oq.minimize(cost, x0, (network,), bounds=bounds, sparsity=pattern, **constraints)
        return result.value, result.multipliers[0][0], result.num_hessians, result.success

    on_device = jax.device_put(network)
    return lambda x0: solve(x0, on_device, pattern)


def ipopt(network: Network, x0: np.ndarray, bounds: tuple) -> Solver:
    x, buses = casadi.SX.sym("x", x0.size), network.demand[0].size
    rows = casadi.vcat([*surplus(x, network, CasadiOps), headroom(x, network, CasadiOps)])
    options = {"ipopt": {"print_level": 0, "sb": "yes"}, "print_time": False}
    program = {"x": x, "f": cost(x, network, CasadiOps), "g": rows}
    solver = casadi.nlpsol("dispatch", "ipopt", program, options)
    upper = np.where(np.arange(rows.numel()) < 2 * buses, 0, np.inf)

    def solve(x0: np.ndarray) -> tuple:
        answer = solver(x0=x0, lbx=bounds[0], ubx=bounds[1], lbg=0, ubg=upper)
        prices, stats = -answer["lam_g"].full().ravel()[:buses], solver.stats()
        return float(answer["f"]), prices, stats["n_call_nlp_hess_l"], stats["success"]

    return solve


def run(name: str) -> list[Row]:
    problem = dispatch.load(name)
    solvers = {"OptiQ": optiq(*problem), "Ipopt": ipopt(*problem)}
    ours, theirs = (jax.device_get(solve(problem[1])) for solve in solvers.values())
    runs = {key: lambda solve=solve: solve(problem[1]) for key, solve in solvers.items()}
    times = harness.median_times(runs, 7, 3)
    return [
        {"case": name, "n": problem[1].size, "both succeed": bool(ours[3] and theirs[3])}
        | {"cost, relative gap": abs(ours[0] / theirs[0] - 1)}
        | {"prices, relative gap": np.abs(ours[1] - theirs[1]).max() / np.abs(theirs[1]).max()}
        | {"Hessians": int(ours[2]), "Ipopt's": theirs[2]}
        | {f"{key}, ms": 1e3 * seconds for key, seconds in times.items()}
    ]


def main() -> None:
    options = comparison.parser(__doc__).parse_args()
    rows = comparison.each(run, options.only or CASES, options.jobs)
    comparison.report("dispatch", {"Optimal power flow": rows}, [], save=not options.only)


if __name__ == "__main__":
    main()
