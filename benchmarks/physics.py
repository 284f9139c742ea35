"""A physics-informed Flax network: error against wall time, beside Adam followed by L-BFGS.

It solves the damped oscillator u'' + 2u' + 145u = 0 on [0, 1], with u(0) = 1 and u'(0) = -1.
"""

import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from tqdm import tqdm

import optiq_optax as oq
from benchmarks import harness

SEEDS = range(3)
WARM_UP_STEPS = 2000
SECONDS = 8.0
# Each is a warm-up optimiser, a finisher, and how many of its steps make one timed call.
PIPELINES = {
    "AdaptiveMomentum, then OptiQ": (oq.adaptive_momentum(1e-2), oq.optiq(), 2),
    "Adam, then optax.lbfgs": (optax.adam(1e-2), optax.lbfgs(), 100),
}


class Network(nn.Module):
    """321 parameters, built to meet the initial conditions."""

    @nn.compact
    def __call__(self, t: jax.Array) -> jax.Array:
        hidden = 6 * t[None] - 3
        for _ in range(2):
            hidden = jnp.tanh(nn.Dense(16, param_dtype=jnp.float64)(hidden))
        return 1 - t + jnp.tanh(6 * t) ** 2 * nn.Dense(1, param_dtype=jnp.float64)(hidden)[0]


def loss(params: optax.Params) -> jax.Array:
    def with_slope(t: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.jvp(lambda t: Network().apply(params, t), (t,), (1.0,))

    def residual(t: jax.Array) -> jax.Array:
        (u, velocity), (_, acceleration) = jax.jvp(with_slope, (t,), (1.0,))
        return (acceleration + 2 * velocity) / 145 + u

    return jnp.mean(jax.vmap(residual)(jnp.linspace(0, 1, 96)) ** 2)


@jax.jit
def error(params: optax.Params) -> jax.Array:
    """Relative, against the closed form, between the collocation points too."""
    t = jnp.linspace(0, 1, 500)
    exact = jnp.exp(-t) * jnp.cos(12 * t)
    miss = jax.vmap(lambda t: Network().apply(params, t))(t) - exact
    return jnp.linalg.norm(miss) / jnp.linalg.norm(exact)


def trainer(optimiser: Any, steps: int, evaluate: Callable, params: optax.Params) -> Callable:
    """A compiled call that takes `steps` steps."""

    def step(_: int, carry: tuple) -> tuple:
        params, state = carry
        value, grad = evaluate(params, state=state)
        updates, state = optimiser.update(
            grad, state, params, value=value, grad=grad, value_fn=loss
        )
        return optax.apply_updates(params, updates), state

    run = jax.jit(lambda carry: jax.lax.fori_loop(0, steps, step, carry))
    return run.lower((params, optimiser.init(params))).compile()


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    starts = [Network().init(jax.random.key(seed), jnp.zeros(())) for seed in SEEDS]
    curves: dict[str, list[np.ndarray]] = {}
    for name, (first, second, steps) in PIPELINES.items():
        plain = lambda params, state: jax.value_and_grad(loss)(params)  # noqa: E731
        warm_up = trainer(first, WARM_UP_STEPS, plain, starts[0])
        finish = trainer(second, steps, optax.value_and_grad_from_state(loss), starts[0])
        for params in tqdm(starts, name):
            carry = params, first.init(params)
            (params, _), elapsed = harness.timed(lambda: warm_up(carry))  # noqa: B023
            curve, carry = [(elapsed, error(params))], (params, second.init(params))
            while elapsed < SECONDS:
                began = time.perf_counter()
                carry = jax.block_until_ready(finish(carry))
                elapsed += time.perf_counter() - began
                curve.append((elapsed, float(error(carry[0]))))
            curves.setdefault(name, []).append(np.array(curve))

    rows = []
    for seed, ours, theirs in zip(SEEDS, *curves.values(), strict=True):
        target = theirs[-1, 1]
        reached = [min(curve[curve[:, 1] <= target, 0], default=np.nan) for curve in (ours, theirs)]
        row = {"seed": seed, "L-BFGS's final error": target, "OptiQ's": ours[-1, 1]}
        rows.append(row | {"OptiQ's time to it / L-BFGS's": reached[0] / reached[1]})
    harness.show(f"After {SECONDS:g} seconds", rows)
    harness.save("physics", {"rows": rows})

    figure, axis = plt.subplots(figsize=(6, 3.6), layout="constrained")
    for colour, (name, runs) in enumerate(curves.items()):
        lines = [axis.semilogy(*curve.T, color=f"C{colour}", lw=1.2)[0] for curve in runs]
        lines[0].set_label(name)
    axis.set(xlabel="seconds, after compilation", ylabel="relative error of u", xlim=(0, SECONDS))
    axis.legend()
    figure.savefig(harness.result_path("physics", "png"), dpi=110)


if __name__ == "__main__":
    main()
