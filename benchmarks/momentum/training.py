"""Three networks under constant and cosine schedules, with every learning rate tuned alike.

python -m benchmarks.momentum_training MNIST_FOLDER [--seeds 5] [--workers 1] [--peers]

Rates are tuned on one seed and a validation split, then scored on other seeds and the test set.
"""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import optiq_optax as oq
from benchmarks import harness
from benchmarks.momentum.common import (
    argument_parser,
    evaluation_point,
    paired_p,
    restart_count,
    run_all,
    spread,
)
from benchmarks.problems import networks

TUNING_SEED = 1000


class Task(NamedTuple):
    model: nn.Module
    load: Callable[[Path], networks.Data]
    epochs: int
    batch_size: int
    rates: np.ndarray


class Scores(NamedTuple):
    """One entry for each run."""

    loss: Any
    accuracy: Any
    restarts: Any


def train(
    task: Task, data: networks.Data, build: Callable[..., Any], seeds: Any, **settings: Any
) -> Scores:
    """Trains one network for each seed under `build(steps, **its settings)`."""
    steps = task.epochs * (len(data.train_labels) // task.batch_size)

    def one(data: networks.Data, seed: jax.Array, settings: Any) -> Scores:
        trainer = networks.Trainer(task.model, build(steps, **settings), task.batch_size)
        start = trainer.init(data, seed)
        run = jax.lax.fori_loop(0, task.epochs, lambda _, run: trainer.epoch(run, data), start)
        answer = evaluation_point(run.opt_state, run.params)
        return Scores(*trainer.evaluate(answer, data), restart_count(run.opt_state))

    def all_runs(data: networks.Data, seeds: Any, settings: Any) -> Scores:
        # An accelerator is fastest with all runs at once, a CPU with one in its cache.
        together = None if jax.default_backend() == "cpu" else len(seeds)
        return jax.lax.map(lambda run: one(data, *run), (seeds, settings), batch_size=together)

    settings = {name: jnp.broadcast_to(value, (len(seeds),)) for name, value in settings.items()}
    return jax.device_get(jax.jit(all_runs)(data, np.array(seeds), settings))


def tune(task: Task, data: networks.Data, build: Callable[..., Any], by: str, **grid: Any) -> dict:
    """The combination from `grid` that is best `by` loss or accuracy on a validation split."""
    split = len(data.train_labels) * 9 // 10
    fit, held = zip(*((x[:split], x[split:]) for x in data[:2]), strict=True)
    columns = np.array(list(itertools.product(*grid.values()))).T
    settings, seeds = dict(zip(grid, columns, strict=True)), [TUNING_SEED] * columns.shape[1]
    scores = train(task, networks.Data(*fit, *held), build, seeds, **settings)
    best = np.nanargmin(scores.loss if by == "loss" else -scores.accuracy)
    return {name: float(column[best]) for name, column in settings.items()}


RATES = 1e-3 * 2.0 ** np.arange(5)
# Sized to finish on one CPU core.
TASKS = {
    "MNIST network": Task(networks.Perceptron(), networks.mnist, 4, 64, RATES),
    "convolutional": Task(networks.ConvNet(), networks.mnist, 1, 64, 2 * RATES),
    "transformer": Task(
        networks.Transformer(width=32), lambda _: networks.python_reference(), 1, 16, 2 * RATES
    ),
}
OURS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "adaptive": oq.adaptive_momentum,
    "scale-free, exact": functools.partial(oq.scale_free_momentum, window="exact"),
    "scale-free": oq.scale_free_momentum,
}
PEERS = {"Adam, b1 tuned": optax.adam, "schedule-free": optax.contrib.schedule_free_adamw}
FACTORIES = {"Adam": optax.adam, **OURS, **PEERS}


def experiment(case: tuple[str, str, str], folder: Path, seeds: int) -> tuple[dict, Scores]:
    """The tuned settings and the scores of one optimiser on one task under one schedule."""
    task, schedule, name = TASKS[case[0]], case[1], case[2]
    data = task.load(folder)

    def build(steps: int, rate: Any, **more: Any) -> optax.GradientTransformation:
        cosine = optax.cosine_decay_schedule(rate, steps)
        return FACTORIES[name](cosine if schedule == "cosine" else rate, **more)

    grid = {"rate": task.rates} | ({"b1": (0.8, 0.9, 0.95)} if name == "Adam, b1 tuned" else {})
    settings = tune(task, data, build, "loss" if case[0] == "transformer" else "accuracy", **grid)
    return settings, train(task, data, build, range(seeds), **settings)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path, help="holds MNIST's four idx files")
    parser.add_argument("--peers", action="store_true", help="optax's optimisers in place of ours")
    options = parser.parse_args()
    names = ["Adam", *(PEERS if options.peers else OURS)]
    cases = [
        case
        for case in itertools.product(TASKS, ("constant", "cosine"), names)
        if case[1:] != ("cosine", "schedule-free")
    ]
    run = functools.partial(experiment, folder=options.folder, seeds=options.seeds)
    results = run_all(run, cases, options.workers)
    rows = []
    for (task, schedule, name), (settings, scores) in results.items():
        adam = results[task, schedule, "Adam"][1]
        rows.append(
            {"task": task, "schedule": schedule, "optimiser": name, "b1": None}
            | settings
            | {"test loss": spread(scores.loss, 4), "p, loss": paired_p(scores.loss, adam.loss)}
            | {"accuracy, %": spread(100 * scores.accuracy, 2)}
            | {"p, accuracy": paired_p(scores.accuracy, adam.accuracy)}
        )
    harness.show("Mean ± standard deviation; p is from a paired t-test against Adam", rows)
    harness.save("momentum_training" + "_peers" * options.peers, {"training": rows})


if __name__ == "__main__":
    main()
