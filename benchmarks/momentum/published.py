"""The AdaptiveMomentum report's three experiments, and an ablation of its three mechanisms.

python -m benchmarks.momentum_published MNIST_FOLDER [--seeds 5] [--workers 1] [--epochs 20]

Each runs at the report's learning rate and at one tuned on other seeds.
"""

import functools
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import optiq_optax as oq
from benchmarks import harness
from benchmarks.momentum import mnist, training
from benchmarks.momentum.common import argument_parser, paired_p, restart_count, run_all, spread
from benchmarks.problems import first_order, networks

MAX_STEPS = 30_000
FACTORIES = mnist.FACTORIES | {
    "scale-free": functools.partial(oq.scale_free_momentum, window="exact"),
    "adaptive, no curvature": functools.partial(oq.adaptive_momentum, curvature_sensitivity=0),
    "adaptive, no variance": functools.partial(oq.adaptive_momentum, variance_sensitivity=0),
    "adaptive, no restart": functools.partial(oq.adaptive_momentum, restart_threshold=-1),
}
# The report gives neither the quadratic's size nor any start.
FUNCTIONS = {
    "quadratic": lambda rng: first_order.quadratic(rng, 10, 100)._replace(target=1e-6),
    "Rosenbrock": lambda rng: first_order.rosenbrock(rng, 2)._replace(target=1e-4),
}
# In the order of `mnist.FACTORIES`.
REPORTED = {
    "quadratic": ("247 ± 12", "312 ± 18", "445 ± 34", "298 ± 21"),
    "Rosenbrock": ("1245 ± 87", "1856 ± 132", "over 5000", "2134 ± 156"),
    "MNIST": ("97.8 ± 0.2", "97.4 ± 0.3", "96.9 ± 0.4", "97.2 ± 0.3"),
}


class Outcome(NamedTuple):
    """Steps or accuracy, and restarts, for each seed at one learning rate."""

    rate: float
    scores: np.ndarray
    restarts: np.ndarray


@jax.enable_x64()
def on_function(function: str, name: str, seeds: int) -> list[Outcome]:
    rates = np.array([mnist.LEARNING_RATE, *10 ** np.arange(-4, 1.51, 0.25)])

    def sweep(seed: int) -> Any:
        problem = FUNCTIONS[function](np.random.default_rng(seed))

        def solve(rate: jax.Array) -> Any:
            steps, end = first_order.steps_to_target(FACTORIES[name](rate), problem, MAX_STEPS)
            return steps, restart_count(end)

        with jax.default_device(jax.devices("cpu")[0]):
            return jax.lax.map(solve, rates)

    steps, restarts = np.array([sweep(seed) for seed in range(2 * seeds)]).transpose(1, 2, 0)
    best = np.log(steps[:, seeds:]).mean(1).argmin()
    return [Outcome(rates[i], steps[i, :seeds], restarts[i, :seeds]) for i in (0, best)]


def on_mnist(folder: Path, name: str, seeds: int, epochs: int) -> list[Outcome]:
    task = training.TASKS["MNIST network"]._replace(epochs=epochs)
    data = networks.mnist(folder)

    def build(steps: int, rate: jax.Array) -> Any:
        return FACTORIES[name](rate)

    grid = (32 if name == "SGD with momentum" else 1) * 5e-4 * 2.0 ** np.arange(3)
    tuned = training.tune(task, data, build, "accuracy", rate=grid)["rate"]
    rates = list(dict.fromkeys([mnist.LEARNING_RATE, tuned]))
    runs = training.train(
        task, data, build, np.tile(range(seeds), len(rates)), rate=np.repeat(rates, seeds)
    )
    accuracy, restarts = (x.reshape(-1, seeds) for x in (100 * runs.accuracy, runs.restarts))
    return [Outcome(rates[i], accuracy[i], restarts[i]) for i in (0, -1)]


def experiment(case: tuple[str, str], folder: Path, seeds: int, epochs: int) -> list[Outcome]:
    if case[0] == "MNIST":
        return on_mnist(folder, case[1], seeds, epochs)
    return on_function(*case, seeds)


def table(task: str, results: dict[Any, list[Outcome]]) -> list[harness.Row]:
    rows: list[harness.Row] = []
    for name, reported in itertools.zip_longest(FACTORIES, REPORTED[task]):
        row = {"optimiser": name, "report": reported}
        outcomes = zip(("1e-3", "tuned"), results[task, name], results[task, "Adam"], strict=True)
        for label, ours, adam in outcomes:
            failed = np.sum(ours.scores >= MAX_STEPS)
            summary = spread(ours.scores, 2 if task == "MNIST" else 0)
            row[label] = f"{failed} of {len(ours.scores)} fail" if failed else summary
            row[f"p ({label})"] = None if failed else paired_p(ours.scores, adam.scores)
            row[f"restarts ({label})"] = round(ours.restarts.mean())
        rows.append(row | {"tuned rate": ours.rate})
    return rows


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path, help="holds MNIST's four idx files")
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()
    run = functools.partial(
        experiment, folder=options.folder, seeds=options.seeds, epochs=options.epochs
    )
    results = run_all(run, itertools.product(reversed(REPORTED), FACTORIES), options.workers)
    tables = {task: table(task, results) for task in REPORTED}
    # Timed apart from the runs above, which share the device.
    timed = mnist.compare(networks.mnist(options.folder), seeds=2, epochs=min(3, options.epochs))
    tables["time"] = [{k: row[k] for k in ("optimiser", "seconds an epoch")} for row in timed]
    for task, rows in tables.items():
        harness.show(task, rows, digits=2)
    harness.save("momentum_published", tables)


if __name__ == "__main__":
    main()
