"""What the first-order experiments share: options, worker processes and statistics."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import optax
import scipy.stats
from joblib import Parallel, delayed
from tqdm import tqdm


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with the options that all these experiments take."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, default=5, help="to score on; tuning uses others")
    parser.add_argument("--workers", type=int, default=1, help="experiments to run at once")
    return parser


def run_all(experiment: Callable[[Any], Any], cases: Iterable[Any], workers: int) -> dict[Any, Any]:
    """The result of `experiment` for each case."""
    cases = list(cases)
    # Processes would take turns on one accelerator, which is slower than sharing its queue.
    kind = "processes" if jax.default_backend() == "cpu" else "threads"
    results = Parallel(workers, prefer=kind, return_as="generator")(map(delayed(experiment), cases))
    return dict(zip(cases, tqdm(results, total=len(cases)), strict=True))


def evaluation_point(state: Any, params: Any) -> Any:
    """The parameters to score, which for a schedule-free optimiser are an average."""
    if isinstance(state, optax.contrib.ScheduleFreeState):
        return optax.contrib.schedule_free_eval_params(state, params)
    return params


def restart_count(state: optax.OptState) -> jax.Array:
    """Zero for an optimiser without restarts."""
    return optax.tree.get(state, "restarts", default=0)


def spread(values: Any, digits: int) -> str:
    """Mean and standard deviation."""
    return f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=1):.{digits}f}"


def paired_p(values: Any, baseline: Any) -> float | None:
    """The two-sided p-value of a paired t-test; None for identical samples."""
    return None if np.array_equal(values, baseline) else scipy.stats.ttest_rel(values, baseline)[1]
