"""What every benchmark shares: interleaved timing, tables, and results saved with their origin."""

import datetime
import json
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import cpuinfo
import jax
import numpy as np
from tabulate import tabulate

RESULTS = Path(__file__).parent / "results"
_PACKAGES = {"jax", "jaxlib", "optax", "flax", "optimistix", "scipy", "numpy", "casadi", "qdldl"}
_QUICK = 0.01

Row = Mapping[str, Any]


def timed(run: Callable[[], Any]) -> tuple[Any, float]:
    """The result of `run` and the seconds until all its arrays were ready."""
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return result, time.perf_counter() - start


def median_times(
    runs: Mapping[str, Callable[[], Any]], rounds: int = 7, seconds: float = float("inf")
) -> dict[str, float]:
    """Median seconds of each warm callable, taken in turns so that drift hits all alike.

    A quick one is timed on a second call, or it would pay for the caches that the one before it
    has filled. A callable sits out the later rounds once it has used up `seconds`.
    """
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            if sum(samples[name]) < seconds:
                taken = timed(run)[1]
                samples[name].append(timed(run)[1] if taken < _QUICK else taken)
    return {name: statistics.median(times) for name, times in samples.items()}


def geometric_mean(values: Iterable[float]) -> float:
    """NaN when there is nothing to average."""
    logs = np.log(list(values))
    return float(np.exp(logs.mean())) if logs.size else float("nan")


def show(title: str, rows: Sequence[Row], digits: int = 3) -> None:
    """Print rows as a Markdown table."""
    table = tabulate(rows, headers="keys", tablefmt="github", floatfmt=f".{digits}g")
    print(f"\n{title}\n\n{table}", flush=True)


def environment() -> dict[str, Any]:
    """The versions and hardware behind a figure."""
    installed = {d.name.lower(): d.version for d in metadata.distributions()}
    return {
        "date": datetime.date.today().isoformat(),
        "arguments": [Path(argument).name for argument in sys.argv[1:]],
        "processor": cpuinfo.get_cpu_info().get("brand_raw"),
        "cores": os.cpu_count(),
        "device": jax.devices()[0].device_kind,
        "python": platform.python_version(),
        "versions": {name: installed[name] for name in sorted(_PACKAGES & installed.keys())},
    }


def result_path(name: str, suffix: str) -> Path:
    """Where a benchmark keeps a file: results from different devices stand side by side."""
    RESULTS.mkdir(exist_ok=True)
    return RESULTS / f"{name}.{jax.default_backend()}.{suffix}"


def save(name: str, tables: Mapping[str, Sequence[Row]]) -> None:
    """Write the tables and their environment as JSON."""
    path = result_path(name, "json")
    content = {"environment": environment(), **tables}
    path.write_text(json.dumps(content, default=lambda value: np.asarray(value).tolist()) + "\n")
    print(f"\nSaved {path.relative_to(RESULTS.parents[1])}")
