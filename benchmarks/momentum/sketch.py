"""How far a sketch moves beta, and how long three networks take to reach a target loss.

python -m benchmarks.momentum_sketch MNIST_FOLDER [--seeds 5]
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optiq_optax as oq
from benchmarks import harness
from benchmarks.momentum.common import argument_parser
from benchmarks.momentum.steps import FACTORIES
from benchmarks.momentum.training import TASKS, TUNING_SEED, Task
from benchmarks.problems import networks

STEPS = 120  # Of each synthetic sequence.
CHUNK = 20  # Training steps between looks at the loss.
MAX_CHUNKS = 100
# The middle of the three rates that are tried, and the target test loss.
GOALS = {"MNIST network": (4e-3, 0.15), "convolutional": (8e-3, 0.15), "transformer": (8e-3, 2.3)}


def gap_recorder(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """`optimizer`, with a running sum of how far its beta is from the exact rule's."""
    exact = oq.scale_by_scale_free_momentum(window="exact")

    def update(grads: Any, state: Any, params: Any = None) -> Any:
        updates, ours = optimizer.update(grads, state[0], params)
        _, shadow = exact.update(grads, state[1])
        gap = abs(oq.momentum_stats(ours).beta - shadow.stats.beta)
        return updates, (ours, shadow, state[2] + gap)

    def init(params: Any) -> Any:
        return optimizer.init(params), exact.init(params), jnp.zeros(())

    return optax.GradientTransformation(init, update)


def synthetic(rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """Sequences of gradients for a single leaf, so that no other leaf averages its error out."""

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    def drifting(*shape: int) -> np.ndarray:
        return normal(*shape) + 0.7 * normal(STEPS, *shape)

    yield "dense", drifting(300, 200)
    yield "long vector", drifting(20_011)
    for rows in (1, 32):
        table, tokens = np.zeros((STEPS, 2000, 64), np.float32), rng.zipf(1.3, (STEPS, rows)) % 2000
        np.add.at(table, (np.arange(STEPS)[:, None], tokens), drifting(rows, 64))
        yield f"embedding, {rows} of 2,000 rows a step", table
    yield "rank 1, independent", normal(STEPS, 300, 1) @ normal(STEPS, 1, 200)
    for rank in (1, 4):
        yield f"rank {rank}, drifting", drifting(300, rank) @ drifting(rank, 200)

    def two_fixed(label: str, terms: np.ndarray) -> tuple[str, np.ndarray]:
        return f"two fixed {label}, one swinging", terms[0] + normal(STEPS, 1, 1) * terms[1]

    def one_hot(length: int) -> np.ndarray:
        return np.eye(length, dtype=np.float32)[rng.integers(length, size=2)]

    yield two_fixed("rank-1 terms", normal(2, 300, 1) @ normal(2, 1, 200))
    yield two_fixed("rows", one_hot(300)[:, :, None] @ normal(2, 1, 200))
    yield two_fixed("columns", normal(2, 300, 1) @ one_hot(200)[:, None, :])


@jax.jit
def synthetic_gap(grads: jax.Array) -> jax.Array:
    recorder = gap_recorder(oq.scale_by_scale_free_momentum())
    end, _ = jax.lax.scan(
        lambda s, g: (recorder.update(g, s)[1], None), recorder.init(grads[0]), grads
    )
    return end[2] / len(grads)


def training_gaps(task: Task, data: networks.Data, rate: float, seeds: int) -> list[float]:
    trainer = networks.Trainer(
        task.model, gap_recorder(oq.scale_free_momentum(rate)), task.batch_size
    )
    total = jax.jit(lambda data, seed: trainer.epoch(trainer.init(data, seed), data).opt_state[2])
    return [float(total(data, seed)) / trainer.steps_per_epoch(data) for seed in range(seeds)]


def time_to_target(label: str, data: networks.Data, seeds: int) -> Iterator[harness.Row]:
    """The rate is tuned on another seed. Evaluation, on 1,000 test examples, is not timed."""
    task, (middle, target) = TASKS[label], GOALS[label]
    data = data._replace(test_inputs=data.test_inputs[:1000], test_labels=data.test_labels[:1000])

    def trainer(name: str, rate: Any) -> networks.Trainer:
        return networks.Trainer(task.model, FACTORIES[name](rate))

    @functools.partial(jax.jit, static_argnums=0)
    def advance(name: str, rate: float, run: networks.Run, batches: Any) -> networks.Run:
        return jax.lax.scan(lambda r, b: (trainer(name, rate).step(r, *b), None), run, batches)[0]

    start = jax.jit(lambda name, data, seed: trainer(name, 1).init(data, seed), static_argnums=0)
    evaluate = jax.jit(trainer("Adam", 1).evaluate)
    examples = jax.device_get(data[:2])

    def draw(rng: np.random.Generator) -> Any:
        rows = rng.integers(len(data.train_labels), size=(CHUNK, task.batch_size))
        return tuple(jnp.asarray(array[rows]) for array in examples)

    def steps(name: str, rate: float, seed: int) -> int:
        run, rng = start(name, data, seed), np.random.default_rng(seed)
        for chunk in range(1, MAX_CHUNKS):
            run = advance(name, rate, run, draw(rng))
            if evaluate(run.params, data)[0] < target:
                return chunk * CHUNK
        return MAX_CHUNKS * CHUNK

    names, rates = ("Adam", "scale-free", "scale-free, exact"), (middle / 2, middle, 2 * middle)
    tuned = {n: min(rates, key=functools.partial(steps, n, seed=TUNING_SEED)) for n in names}
    batches = draw(np.random.default_rng(0))
    runs = {n: functools.partial(advance, n, tuned[n], start(n, data, 0), batches) for n in names}
    seconds = harness.median_times(runs, rounds=31, seconds=2)
    for name, rate in tuned.items():
        mean = np.mean([steps(name, rate, seed) for seed in range(seeds)])
        row = {"task": label, "target": target, "optimiser": name, "rate": rate, "steps": mean}
        yield row | {"seconds": mean * seconds[name] / CHUNK}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path, help="holds MNIST's four idx files")
    options = parser.parse_args()
    gaps: dict[str, list[float]] = {}
    for seed in range(20):
        for label, grads in synthetic(np.random.default_rng(seed)):
            gaps.setdefault(label, []).append(float(synthetic_gap(grads)))
    times: list[harness.Row] = []
    for label, task in TASKS.items():
        data = task.load(options.folder)
        gaps[label] = training_gaps(task, data, GOALS[label][0], seeds=2)
        times += time_to_target(label, data, options.seeds)
    rows = [{"gradients": k, "mean": np.mean(v), "worst run": max(v)} for k, v in gaps.items()]
    harness.show("Distance of beta from the exact rule's, averaged over a run", rows, digits=2)
    harness.show("Time to a target test loss", times)
    harness.save("momentum_sketch", {"beta": rows, "time to target": times})


if __name__ == "__main__":
    main()
