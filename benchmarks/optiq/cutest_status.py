"""The default stopping test on the CUTEst small set, judged by polishing each answer in float64."""

import jax
import numpy as np

import optiq_optax as oq
from benchmarks import comparison, peers
from benchmarks.harness import Row
from benchmarks.problems import cutest

# An answer is right if polishing moves no variable by more than the first share of its size, or
# lowers f by less than the second share of it plus 100 times the rounding of f in that dtype.
TOLERANCES = {"float32": (1e-2, 1e-4), "float64": (1e-6, 1e-9)}


def solve(name: str) -> list[Row]:
    problem = cutest.load(name)
    result = oq.minimize(problem.fun, problem.x0)
    row = {"problem": name, "dtype": result.x.dtype.name, "x": np.asarray(result.x, float)}
    return [row | {"value": float(result.value), "status": oq.Status(int(result.status)).name}]


def judge(single: Row) -> list[Row]:
    """The float32 answer that is passed in, and the float64 one."""
    problem = cutest.load(single["problem"])
    fun, trust_exact = jax.jit(problem.fun), peers.scipy_peer("trust-exact", problem.fun, 0.0)
    rows = []
    for answer in (single, *solve(problem.name)):
        x, value = answer["x"], float(fun(answer["x"]))
        ours = oq.minimize(problem.fun, x)
        polished = min(
            np.asarray(ours.x), trust_exact(x).x, key=lambda y: np.nan_to_num(fun(y), nan=np.inf)
        )
        ulps = np.finfo(answer["dtype"]).eps * np.random.default_rng(0).normal(size=(8, x.size))
        rounding = max(abs(other - value) for other in [answer["value"], *map(fun, x * (1 + ulps))])
        gap, (x_share, f_share) = value - float(fun(polished)), TOLERANCES[answer["dtype"]]
        size = np.maximum(np.abs(x), 1e-3 * np.abs(problem.x0))
        right = np.all(np.abs(polished - x) <= x_share * size)
        right |= gap <= f_share * abs(value) + 100 * float(rounding)
        success = answer["status"] == "CONVERGED"
        if success:
            verdict = "true success" if right else "false success"
        else:
            verdict = "false failure" if right and ours.success else "true failure"
        row = {key: answer[key] for key in ("problem", "dtype", "status")}
        rows.append(row | {"verdict": verdict, "value": value, "lowered by": gap})
    return rows


def main() -> None:
    options = comparison.parser(__doc__).parse_args()
    singles = comparison.each(solve, options.only or cutest.names(), options.jobs, x64=False)
    rows = comparison.each(judge, singles, options.jobs)
    verdicts = ["true success", "false success", "false failure", "true failure"]
    counts = [
        {"dtype": dtype}
        | {v: sum(row["dtype"] == dtype and row["verdict"] == v for row in rows) for v in verdicts}
        for dtype in TOLERANCES
    ]
    others = [row for row in rows if row["verdict"] != "true success"]
    tables = {"All but the true successes": others, "Verdicts": counts}
    comparison.report("cutest_status", tables, rows, save=not options.only)


if __name__ == "__main__":
    main()
