"""Time, memory and compilation of both momentum variants, as ratios to `optax.adam`.

python -m benchmarks.momentum_speed [--largest 2e8] [--devices 1]

With `--devices`, JAX sees that many CPU devices and the leaves are split over none of them.
"""

import argparse
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import optiq_optax as oq
from benchmarks import harness
from benchmarks.problems import networks

Shapes = list[tuple[int, ...]]

OPTIMIZERS = {
    "adam": optax.adam(1e-3),
    "scale-free": oq.scale_free_momentum(1e-3),
    "adaptive": oq.adaptive_momentum(1e-3),
}
# Beyond this many parameters an exact window takes several gigabytes, and is left out.
MAX_EXACT = 2e7


def perceptron(*widths: int) -> Shapes:
    return [shape for pair in itertools.pairwise(widths) for shape in (pair, pair[1:])]


def convolutional(channels: int, depth: int) -> Shapes:
    """Four stages of `depth` normalised 3 by 3 convolutions, each twice as wide as the last."""
    widths = [3, *(channels * 2**stage for stage in range(4) for _ in range(depth))]
    layers = [[(3, 3, a, b), (b,), (b,)] for a, b in itertools.pairwise(widths)]
    return [*itertools.chain(*layers), *perceptron(widths[-1], 100)]


def transformer(width: int, depth: int, vocabulary: int) -> Shapes:
    model = networks.Transformer(width, depth, vocabulary)
    params = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 64), np.int32))
    return [leaf.shape for leaf in jax.tree.leaves(params)]


def models() -> list[tuple[str, Shapes]]:
    return [
        ("MLP", perceptron(784, 128, 64, 10)),
        ("MLP", perceptron(*[33] * 101)),
        ("MLP", perceptron(784, 2048, 2048, 2048, 10)),
        ("MLP", perceptron(784, *[1000] * 99, 10)),
        ("convolutional", convolutional(16, 1)),
        ("convolutional", convolutional(28, 16)),
        ("convolutional", convolutional(90, 16)),
        ("transformer", transformer(64, 2, 128)),
        ("transformer", transformer(224, 12, 6000)),
        ("transformer", transformer(768, 12, 10_000)),
        ("one vector", [(10**6,)]),
    ]


def random_arrays(shapes: Shapes, seed: int) -> list[jax.Array]:
    rng = np.random.default_rng(seed)
    return [jnp.asarray(rng.random(shape, np.float32) - 0.5) for shape in shapes]


def compile_update(optimizer: optax.GradientTransformation, params: Any) -> jax.stages.Compiled:
    """`update` and `apply_updates`, with parameters and state donated."""

    def update(carry: Any, grads: Any) -> Any:
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    carry = (params, jax.eval_shape(optimizer.init, params))
    return jax.jit(update, donate_argnums=0).lower(carry, params).compile()


def repeated(step: Callable[..., Any], carry: Any, inputs: list[Any], calls: int) -> Callable:
    """A callable that advances `carry` by `calls` steps, cycling through `inputs`."""
    taken = 0

    def run() -> Any:
        nonlocal carry, taken
        for _ in range(calls):
            carry = step(carry, inputs[taken % len(inputs)])
            taken += 1
        return carry

    return run


def ratios(seconds: Mapping[str, float], unit: float) -> dict[str, float]:
    """Adam's time in multiples of `unit`, and the others' in multiples of Adam's."""
    return {
        name: time / (unit if name == "adam" else seconds["adam"]) for name, time in seconds.items()
    }


def costs(shapes: Shapes) -> Iterator[harness.Row]:
    """For each optimiser: the time of an update, that of compiling it, and its memory."""
    size = sum(map(math.prod, shapes))
    optimizers = {n: o for n, o in OPTIMIZERS.items() if n != "adaptive" or size <= MAX_EXACT}
    grads = [random_arrays(shapes, seed) for seed in (1, 2)]
    steps: dict[str, Any] = {}

    def from_scratch(name: str) -> None:
        jax.clear_caches()
        steps[name] = compile_update(optimizers[name], grads[0])

    compilers = {name: functools.partial(from_scratch, name) for name in optimizers}
    compilation = ratios(harness.median_times(compilers, rounds=5, seconds=3), unit=1)

    calls = int(np.clip(5e6 / size, 1, 20)) if jax.default_backend() == "cpu" else 30
    runs, state_bytes = {}, {}
    for name, optimizer in optimizers.items():
        params = jax.tree.map(jnp.copy, grads[0])
        state = optimizer.init(params)
        state_bytes[name] = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
        runs[name] = repeated(steps[name], (params, state), grads, calls)
        harness.timed(runs[name])
    update = ratios(harness.median_times(runs, rounds=31, seconds=3), unit=1e-3 * calls)
    for name in optimizers:
        yield {
            "parameters": str(size),
            "leaves": len(shapes),
            "optimiser": name,
            "update": update[name],
            "compilation": compilation[name],
            "state": state_bytes[name] / size,
            "temporary": steps[name].memory_analysis().temp_size_in_bytes / size,
        }


def updates(largest: float) -> Iterator[harness.Row]:
    """Adam's update is in ms and its compilation in s. Memory is in bytes a parameter."""
    for label, shapes in models():
        if sum(map(math.prod, shapes)) <= largest:
            yield from ({"model": label, **row} for row in costs(shapes))


def training_steps() -> Iterator[harness.Row]:
    """Adam's step is in ms."""
    rng = np.random.default_rng(0)
    images = (rng.random((50, 64, 28, 28, 1), np.float32), rng.integers(10, size=(50, 64)))
    text = (rng.integers(128, size=(8, 32, 64)), rng.integers(128, size=(8, 32, 64)))
    tasks = {"MNIST network": (networks.Perceptron(), images)}
    for label, (model, arrays) in (tasks | {"transformer": (networks.Transformer(), text)}).items():
        batches = [jax.tree.map(jnp.asarray, batch) for batch in zip(*arrays, strict=True)]
        runs = {}
        for name, optimizer in OPTIMIZERS.items():
            trainer = networks.Trainer(model, optimizer)
            start = jax.jit(trainer.init)(networks.Data(*batches[0], *batches[0]), 0)
            step = jax.jit(lambda run, batch, t=trainer: t.step(run, *batch), donate_argnums=0)
            runs[name] = repeated(step, start, batches, len(batches))
            harness.timed(runs[name])
        seconds = harness.median_times(runs, rounds=101, seconds=8)
        yield {"model": label} | ratios(seconds, unit=1e-3 * len(batches))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--largest", type=float, default=2e8, help="the most parameters to try")
    parser.add_argument("--devices", type=int, default=1, help="CPU devices for JAX to see")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", options.devices)
    tables = {}
    for name, rows in {"updates": updates(options.largest), "steps": training_steps()}.items():
        tables[name] = list(tqdm(rows, desc=name))
        harness.show(name, tables[name])
    harness.save("momentum_speed" + ("_devices" if options.devices > 1 else ""), tables)


if __name__ == "__main__":
    main()
