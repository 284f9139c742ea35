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
from benchmarks import comparison, harness, peers
from benchmarks.harness import Row
from benchmarks.optiq import fits
from optiq_optax.optimistix import OptiQMinimiser

SIZES = [6, 300]


def springs(x: jax.Array, pull: Any = 1.0) -> jax.Array:
    """A chain of stiffening springs, each mass in a well."""
    stretch = jnp.diff(x)
    return jnp.sum(jnp.cosh(x) + 30 * x * pull) + jnp.sum(50 * (stretch - 0.3) ** 2 + stretch**4)


def misfit(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.sinh(x) + 30, 7 * jnp.diff(x) + jnp.diff(x) ** 2 - 2


def in_a_loop(x: jax.Array) -> jax.Array:
    """`springs` with no reverse mode."""
    return jax.lax.while_loop(lambda f: f == 0, lambda _: springs(x), jnp.zeros(()))


def with_rule(twice: bool) -> Callable[[jax.Array], jax.Array]:
    """`springs` with a reverse rule, which can be differentiated in reverse again if `twice`."""

    @jax.custom_vjp
    def fun(x: jax.Array) -> jax.Array:
        return springs(x)

    def forward(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return fun(x), x

    def backward(x: jax.Array, change: jax.Array) -> tuple[jax.Array]:
        return (change * slope(x),)

    slope = jax.custom_vjp(lambda x: jax.grad(springs)(x))
    inner = springs if twice else in_a_loop
    slope.defvjp(lambda x: (slope(x), x), lambda x, v: jax.vjp(jax.jacfwd(inner), x)[1](v))
    fun.defvjp(forward, backward)
    return fun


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
        "least_squares": lambda x: oq.least_squares(misfit, x).x,
        "constraints": lambda x: solve(
            x,
            equalities=lambda x, _: x[0] - x[-1],
            inequalities=lambda x, _: 0.2 - jnp.diff(x),
        ),
        "matrix-free": lambda x: solve(x, hessian="matrix_free"),
        "sparse": lambda x: solve(x, sparsity=scipy.sparse.eye_array(n, k=1)),
        "forward mode twice": lambda x: oq.minimize(in_a_loop, x).x,
        "reverse mode twice": lambda x: oq.minimize(with_rule(True), x).x,
        "differences of the gradient": lambda x: oq.minimize(with_rule(False), x).x,
        "bounds, some active": lambda x: solve(x, bounds=(-4.2, 9)),
        "history": lambda x: oq.minimize(springs, x, history=True).history,
        "gradient through the solve": lambda x: jax.grad(lambda pull: solve(x, pull).sum())(1.0),
        "float32": lambda x: solve(x.astype(jnp.float32)),
    }
    calls = {name: jax.jit(function) for name, function in compiled.items()} | {
        "minimize outside jit": solve,
        "scipy_method": lambda x: scipy.optimize.minimize(springs, x, method=oq.scipy_method).x,
        "optax.lbfgs": peers.optax_lbfgs(springs, comparison.GTOL),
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
