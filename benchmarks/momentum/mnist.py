"""The 784-128-64-10 network on MNIST with the report's settings: batch 64, rate 1e-3, 20 epochs.

python -m benchmarks.mnist MNIST_FOLDER [--seeds 5] [--epochs 20]
"""

import argparse
import collections
import functools
import statistics
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import optax
from tqdm import tqdm

import optiq_optax as oq
from benchmarks import harness
from benchmarks.momentum.common import paired_p, restart_count, spread
from benchmarks.problems import networks

LEARNING_RATE = 1e-3
FACTORIES: dict[str, Callable[..., optax.GradientTransformation]] = {
    "adaptive": oq.adaptive_momentum,
    "Adam": optax.adam,
    "SGD with momentum": functools.partial(optax.sgd, momentum=0.9),
    "RMSprop": optax.rmsprop,
    "scale-free": oq.scale_free_momentum,
}


def compare(data: networks.Data, seeds: int, epochs: int) -> list[harness.Row]:
    """Trains under each optimiser, an epoch at a time and in turns, so that times compare."""
    model = networks.Perceptron()
    trainers = {name: networks.Trainer(model, f(LEARNING_RATE)) for name, f in FACTORIES.items()}
    run_epoch = {name: jax.jit(t.epoch, donate_argnums=0) for name, t in trainers.items()}
    seconds, accuracy, restarts = (collections.defaultdict[str, list](list) for _ in range(3))
    with tqdm(total=seeds * epochs, unit="epoch") as progress:
        for seed in range(seeds):
            runs = {name: trainer.init(data, seed) for name, trainer in trainers.items()}
            for _ in range(epochs):
                for name, epoch in run_epoch.items():
                    runs[name], time = harness.timed(functools.partial(epoch, runs[name], data))
                    seconds[name].append(time)
                progress.update()
            for name, run in runs.items():
                accuracy[name].append(100 * trainers[name].evaluate(run.params, data)[1])
                restarts[name].append(restart_count(run.opt_state))
    return [
        {
            "optimiser": name,
            "test accuracy, %": spread(accuracy[name], 2),
            "p against Adam": paired_p(accuracy[name], accuracy["Adam"]),
            "restarts": float(np.mean(restarts[name])),
            "seconds an epoch": statistics.median(seconds[name]),
        }
        for name in trainers
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds MNIST's four idx files, gzipped or not")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()
    rows = compare(networks.mnist(options.folder), options.seeds, options.epochs)
    harness.show("MNIST, mean ± standard deviation over seeds", rows)
    harness.save("mnist", {"mnist": rows})


if __name__ == "__main__":
    main()
