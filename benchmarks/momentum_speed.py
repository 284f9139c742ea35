"""Time, memory and compilation of both momentum variants, as ratios to `optax.adam`.

python -m benchmarks.momentum_speed [--sizes 110000 10000000 100000000] [--parts updates ...]
"""

import argparse
import functools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import optiq_optax as oq
from benchmarks import harness, networks

VARIANTS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "adaptive": oq.adaptive_momentum,
    "scale-free": oq.scale_free_momentum,
}
Optimizers = Mapping[str, optax.GradientTransformation]


def beside_adam(**settings: Any) -> Optimizers:
    return {"adam": optax.adam(1e-3)} | {n: f(1e-3, **settings) for n, f in VARIANTS.items()}


def matrices(size: int, leaves: int, seed: int = 0) -> list[jax.Array]:
    """Random near-square matrices of one shape, with about `size` entries in all."""
    rows = 8 * max(1, round(math.sqrt(size / leaves) / 8))
    shape = (rows, round(size / leaves / rows))
    return [jax.random.normal(key, shape) for key in jax.random.split(jax.random.key(seed), leaves)]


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


def ratios(seconds: Mapping[str, float], calls: int = 1) -> dict[str, float]:
    others = {name: time / seconds["adam"] for name, time in seconds.items() if name != "adam"}
    return {"Adam, ms": 1e3 * seconds["adam"] / calls, **others}


def update_ratios(optimizers: Optimizers, size: int, leaves: int) -> dict[str, float]:
    grads = [matrices(size, leaves, seed) for seed in (1, 2)]
    calls = int(np.clip(2e7 / size, 1, 50)) if jax.default_backend() == "cpu" else 30
    runs = {}
    for name, optimizer in optimizers.items():
        params = matrices(size, leaves)
        carry = (params, optimizer.init(params))
        runs[name] = repeated(compile_update(optimizer, params), carry, grads, calls)
        harness.timed(runs[name])
    return ratios(harness.median_times(runs, rounds=15, seconds=3), calls)


def updates(sizes: list[int]) -> Iterator[harness.Row]:
    for size in sizes:
        for leaves in (4, 200):
            yield {"parameters": size, "leaves": leaves} | update_ratios(
                beside_adam(), size, leaves
            )


def windows(sizes: list[int]) -> Iterator[harness.Row]:
    size = statistics.median_low(sizes)
    for window in (3, 10, 30):
        row = {"parameters": size, "window_size": window}
        yield row | update_ratios(beside_adam(window_size=window), size, leaves=4)


def memory(sizes: list[int]) -> Iterator[harness.Row]:
    params = matrices(statistics.median_low(sizes), leaves=4)
    size = optax.tree.size(params)
    settings: dict[str, dict[str, Any]] = {
        "default": {},
        "bfloat16 history": {"history_dtype": jnp.bfloat16},
        "no variance term": {"variance_sensitivity": 0},
    }
    for label, setting in settings.items():
        row: dict[str, Any] = {"bytes a parameter": label}
        for name, factory in VARIANTS.items():
            optimizer = factory(1e-3, **setting)
            state = jax.tree.leaves(jax.eval_shape(optimizer.init, params))
            analysis: Any = compile_update(optimizer, params).memory_analysis()
            row[f"{name}: state"] = sum(x.size * x.dtype.itemsize for x in state) / size
            row[f"{name}: temporary"] = analysis.temp_size_in_bytes / size
        yield row


def training_steps(sizes: list[int]) -> Iterator[harness.Row]:
    rng = np.random.default_rng(0)
    images = (rng.random((50, 64, 28, 28, 1), np.float32), rng.integers(10, size=(50, 64)))
    text = (rng.integers(128, size=(8, 32, 64)), rng.integers(128, size=(8, 32, 64)))
    tasks = {"MNIST network": (networks.Perceptron(), images)}
    for label, (model, arrays) in (tasks | {"transformer": (networks.Transformer(), text)}).items():
        batches = [jax.tree.map(jnp.asarray, batch) for batch in zip(*arrays, strict=True)]
        runs = {}
        for name, optimizer in beside_adam().items():
            trainer = networks.Trainer(model, optimizer)
            start = jax.jit(trainer.init)(networks.Data(*batches[0], *batches[0]), 0)
            step = jax.jit(lambda run, batch, t=trainer: t.step(run, *batch), donate_argnums=0)
            runs[name] = repeated(step, start, batches, len(batches))
            harness.timed(runs[name])
        yield {"model": label} | ratios(harness.median_times(runs, 21, seconds=4), len(batches))


def compilation(sizes: list[int]) -> Iterator[harness.Row]:
    def from_scratch(optimizer: optax.GradientTransformation, params: Any) -> None:
        jax.clear_caches()
        compile_update(optimizer, params)

    trees = {
        "one shape": matrices(min(sizes), leaves=200),
        "all different": [np.ones((24, 8 + index), np.float32) for index in range(200)],
    }
    for label, params in trees.items():
        runs = {n: functools.partial(from_scratch, o, params) for n, o in beside_adam().items()}
        yield {"200 leaves": label} | ratios(harness.median_times(runs, rounds=3, seconds=4))


PARTS = {part.__name__: part for part in (updates, windows, memory, training_steps, compilation)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[110_000, 10**7, 10**8])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    tables = {}
    for name in options.parts:
        tables[name] = list(tqdm(PARTS[name](options.sizes), desc=name))
        harness.show(name, tables[name])
    harness.save("momentum_speed", tables)


if __name__ == "__main__":
    main()
