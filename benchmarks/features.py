"""What each of OptiQ's features and front ends costs, and how time and memory grow with n."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import scipy.optimize

import optiq_optax as oq
from benchmarks import comparison, fits, harness
from benchmarks.harness import Row
from optiq_optax.optimistix import OptiQMinimiser

SIZES = [6, 300]


def springs(x: jax.Array, pull: Any = 1.0) -> jax.Array:
    """A chain of stiffening springs, each mass in a well."""
    stretch = jnp.diff(x)
    return jnp.sum(jnp.cosh(x) + 30 * x * pull) + jnp.sum(50 * (stretch - 0.3) ** 2 + stretch**4)


def optax_loop(x: jax.Array) -> jax.Array:
    optimiser, evaluate = oq.optiq(), optax.value_and_grad_from_state(springs)

    def step(carry: tuple) -> tuple:
        x, state = carry
        value, grad = evaluate(x, state=state)
        updates, state = optimiser.update(grad, state, x, value=value, grad=grad, value_fn=springs)
        return x + updates, state

    running = lambda carry: carry[1].status == oq.Status.RUNNING  # noqa: E731
    return jax.lax.while_loop(running, step, (x, optimiser.init(x)))[0]


def features(n: int) -> list[Row]:
    def solve(x: jax.Array, pull: Any = 1.0, **options: Any) -> jax.Array:
        return oq.minimize(springs, x, (pull,), **options).x

    compiled: dict[str, Callable[[jax.Array], Any]] = {
        "minimize under jit": solve,
        "optiq in an optax loop": optax_loop,
        "OptiQMinimiser": lambda x: (
            optimistix.minimise(springs, OptiQMinimiser(0, 0), x, 1.0).value
        ),
        "bounds, some active": lambda x: solve(x, bounds=(-4.2, 9)),
        "history": lambda x: oq.minimize(springs, x, history=True).history,
        "gradient through the solve": lambda x: jax.grad(lambda pull: solve(x, pull).sum())(1.0),
        "float32": lambda x: solve(x.astype(jnp.float32)),
        "a leaf for every 3 variables": lambda x: jnp.concatenate(
            oq.minimize(lambda parts: springs(jnp.concatenate(parts)), jnp.split(x, n // 3)).x
        ),
    }
    calls = {name: jax.jit(function) for name, function in compiled.items()} | {
        "minimize outside jit": solve,
        "scipy_method": lambda x: scipy.optimize.minimize(springs, x, method=oq.scipy_method).x,
        "one trace of fun": lambda x: jax.make_jaxpr(lambda x: springs(x))(x) and None,
    }
    x0 = jnp.sin(jnp.arange(n, dtype=float))
    runs = {name: lambda call=call: call(x0) for name, call in calls.items()}
    first = {name: harness.timed(run)[1] for name, run in runs.items()}
    times = harness.median_times(runs, 101, seconds=1)
    return [
        {"n": n, "call": name, "ms": 1e3 * seconds}
        | {"over minimize": seconds / times["minimize under jit"], "first call, s": first[name]}
        for name, seconds in times.items()
    ]


def measure(label: str, solve: Callable[..., oq.Result], *inputs: Any) -> Row:
    compiled = jax.jit(solve).lower(*inputs).compile()
    result, seconds = harness.timed(lambda: compiled(*inputs))
    if seconds < 1:
        seconds = harness.median_times({label: lambda: compiled(*inputs)}, 5)[label]
    memory = compiled.memory_analysis()
    row = {
        "problem": label,
        "n": inputs[0].size,
        "solved": bool(result.success),
        "ms": 1e3 * seconds,
    }
    return row | {
        "MB beyond the data": (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e6
    }


def growth(kind: str) -> list[Row]:
    if kind == "a million rows":
        rng = np.random.default_rng(0)
        data = jnp.asarray(rng.normal(size=(10**6, 200)) / 14), jnp.asarray(rng.random(10**6) < 0.4)
        return [
            measure(
                kind,
                lambda x, *data: oq.minimize(fits.logistic, x, data, gtol=1e-6),
                jnp.zeros(200),
                *data,
            )
        ]
    rows = []
    for n in {"dense": [30, 300, 3000], "sparse": [300, 3000, 30_000, 300_000]}[kind]:
        band = scipy.sparse.eye_array(n, k=1) if kind == "sparse" else None
        x0 = jnp.sin(jnp.arange(n, dtype=float))
        rows.append(measure(kind, lambda x, band=band: oq.minimize(springs, x, sparsity=band), x0))
    return rows


def main() -> None:
    options = comparison.parser(__doc__).parse_args()
    tables = {
        "Features": comparison.each(features, SIZES, options.jobs),
        "Growth": comparison.each(growth, ["dense", "sparse", "a million rows"], options.jobs),
    }
    comparison.report("features", tables, [], save=True)


if __name__ == "__main__":
    main()
