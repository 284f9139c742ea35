"""Run solvers side by side on problems, check their answers from outside, and sum up."""

import argparse
import multiprocessing
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from benchmarks import harness, peers
from benchmarks.harness import Row

GTOL = 1e-6
# Values this close, relative to the larger of 1 and their size, count as the same minimum.
SAME_VALUE = 1e-6


class Problem(NamedTuple):
    name: str
    fun: peers.Function
    x0: np.ndarray
    bounds: tuple[np.ndarray, np.ndarray] | None = None


def parser(description: str | None) -> argparse.ArgumentParser:
    """The options of a benchmark over many problems."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--jobs", type=int, default=1, help="processes, each pinned to one core")
    result.add_argument("--only", nargs="+", metavar="PROBLEM", help="run these, and save nothing")
    return result


def each(work: Callable[[Any], list[Row]], items: Sequence, jobs: int, x64: bool = True) -> list:
    """All rows of `work(item)`, from fresh processes, with a progress bar."""
    context = multiprocessing.get_context("spawn")
    cores = context.Queue()
    for core in sorted(os.sched_getaffinity(0))[:jobs] if jobs > 1 else [None]:
        cores.put(core)
    with ProcessPoolExecutor(jobs, context, _start_worker, (cores, x64)) as pool:
        batches = pool.map(_run_item, [work] * len(items), items)
        return [row for rows in tqdm(batches, total=len(items)) for row in rows]


def _start_worker(cores: Any, x64: bool) -> None:
    if (core := cores.get()) is not None:
        from threadpoolctl import threadpool_limits

        os.sched_setaffinity(0, {core})
        threadpool_limits(1)
    jax.config.update("jax_enable_x64", x64)
    warnings.simplefilter("ignore")  # Peers warn of every overflow on their way.


def _run_item(work: Callable[[Any], list[Row]], item: Any) -> list[Row]:
    jax.clear_caches()  # Each compiled kernel takes memory mappings, which are limited.
    return work(item)


def moved_starts(x0: np.ndarray, count: int, seed: int = 2) -> np.ndarray:
    """Each variable moved by about a tenth of its size, or by 0.01 if it is zero."""
    noise = np.random.default_rng(seed).normal(size=(count, x0.size))
    return x0 + noise * np.where(x0 == 0, 0.01, 0.1 * np.abs(x0))


def compare(
    problem: Problem,
    solvers: Mapping[str, peers.Solver],
    moved: Sequence[str] = (),
    describe: Callable[[np.ndarray], Row] = lambda _: {},
    seconds: float = 1.0,
) -> list[Row]:
    """A row for each solver from the problem's start, timed. Those in `moved` get two more."""
    evaluate = jax.jit(jax.value_and_grad(problem.fun))
    starts = [jnp.asarray(x) for x in (problem.x0, *moved_starts(problem.x0, 2))]
    rows = []
    for name, solve in solvers.items():
        for index, start in enumerate(starts if name in moved else starts[:1]):
            outcome, first_call = harness.timed(lambda: solve(start))  # noqa: B023
            value, grad = evaluate(outcome.x)
            norm = peers.gradient_norm(outcome.x, grad, problem.bounds)
            rows.append(
                {"problem": problem.name, "n": start.size, "solver": name, "start": index}
                | {"solved": bool(norm <= GTOL and np.isfinite(value)), "value": float(value)}
                | {"steps": int(outcome.num_steps), "hessians": int(outcome.num_hessians)}
                | {"status": None if outcome.status is None else int(outcome.status)}
                | {"first call": first_call, **describe(np.asarray(outcome.x))}
            )
    timed = {row["solver"]: row for row in rows if row["start"] == 0 and row["solved"]}
    runs = {name: lambda name=name: solvers[name](starts[0]) for name in timed}
    for name, median in harness.median_times(runs, 15, seconds).items():
        timed[name]["seconds"] = median
    return rows


def by_run(rows: Sequence[Row], solver: str) -> dict[tuple, Row]:
    return {(row["problem"], row["start"]): row for row in rows if row["solver"] == solver}


def ratio(rows: Sequence[Row], field: str, solver: str, other: str) -> float:
    """The geometric mean of `solver`'s field over `other`'s, where both solve."""
    theirs = by_run(rows, other)
    return harness.geometric_mean(
        row[field] / theirs[run][field]
        for run, row in by_run(rows, solver).items()
        if row["solved"] and row.get(field) and run in theirs
        if theirs[run]["solved"] and theirs[run].get(field)
    )


def summary(rows: Sequence[Row], hessians_of: str | None = None) -> list[Row]:
    """A row for each solver. The lowest value is the lowest that any of them reached."""
    lowest: dict[tuple, float] = {}
    for row in rows:
        run = row["problem"], row["start"]
        lowest[run] = np.fmin(lowest.get(run, np.inf), row["value"])
    table = []
    for solver in sorted({row["solver"] for row in rows}, key=lambda name: (name != "OptiQ", name)):
        runs = by_run(rows, solver)
        margins = {run: lowest[run] + SAME_VALUE * max(1, abs(lowest[run])) for run in runs}
        entry = {"solver": solver, "runs": len(runs)}
        entry["solved"] = sum(row["solved"] for row in runs.values())
        entry["lowest value"] = sum(row["value"] <= margins[run] for run, row in runs.items())
        if hessians_of:
            entry[f"Hessians / {hessians_of}'s"] = ratio(rows, "hessians", solver, hessians_of)
        table.append(entry | {"time / OptiQ's": ratio(rows, "seconds", solver, "OptiQ")})
    return table


def by_problem(rows: Sequence[Row], cell: Callable[[Row], str]) -> list[Row]:
    """A row for each problem, with a cell for each solver. Failures stay in the table."""
    table: dict[str, dict[str, Any]] = {}
    for row in rows:
        entry = table.setdefault(row["problem"], {"problem": row["problem"], "n": row["n"]})
        entry[row["solver"]] = cell(row) if row["solved"] else "failed"
    return list(table.values())


def milliseconds(rows: Sequence[Row]) -> list[Row]:
    return by_problem(
        rows,
        lambda row: np.format_float_positional(1e3 * row["seconds"], 3, fractional=False, trim="-"),
    )


def report(name: str, tables: Mapping[str, Sequence[Row]], rows: Sequence[Row], save: bool) -> None:
    """Print the tables, and save them with the rows behind them."""
    for title, table in tables.items():
        harness.show(title, table)
    if save:
        harness.save(name, {**tables, "rows": rows})


def against_fastest(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """The summary, with a last row for whichever peer solves each problem fastest."""
    fastest: dict[str, Row] = {}
    for row in sorted(rows, key=lambda row: row.get("seconds", np.inf)):
        if row["solver"] != "OptiQ":
            fastest.setdefault(row["problem"], {**row, "solver": "fastest peer"})
    return {"Summary": summary([*rows, *fastest.values()])}
