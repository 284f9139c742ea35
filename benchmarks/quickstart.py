"""Both optimisers on real problems, each beside a peer. Downloads nothing."""

import jax
import numpy as np
import optax

import optiq_optax as oq
from benchmarks import harness, peers
from benchmarks.problems import networks, power_flow


def overloaded_grid(factor: float = 3.5) -> None:
    grid = power_flow.load("case118")

    @jax.jit
    def least_squares(x0: jax.Array) -> oq.Result:
        return oq.least_squares(power_flow.mismatch, x0, (grid, factor), gtol=1e-6)

    solvers = {"OptiQ": least_squares} | peers.build(
        ["trust-exact", "optax.lbfgs"],
        lambda x: power_flow.objective(x, grid, factor),
        gtol=1e-6,
    )
    rows = []
    for name, solve in solvers.items():
        solve(grid.x0)  # Compile.
        outcome, seconds = harness.timed(lambda solve=solve: solve(grid.x0))
        missing = power_flow.shortfall(outcome.x, grid, factor)
        worst = np.argsort(-missing)[:3]
        rows.append(
            {
                "solver": name,
                "mismatch f": f"{power_flow.objective(outcome.x, grid, factor):.8f}",
                "worst buses": ", ".join(
                    f"{grid.numbers[i]} ({100 * missing[i]:.1f} MVA)" for i in worst
                ),
                "steps": int(outcome.num_steps),
                "ms": round(1e3 * seconds),
            }
        )
    harness.show(f"Where the IEEE 118-bus grid falls short at {factor} times its load", rows, 8)


def digits() -> None:
    optimisers = {"AdaptiveMomentum": oq.adaptive_momentum(1e-3), "optax.adam": optax.adam(1e-3)}
    rows = [
        {"optimiser": name, "test accuracy": f"{networks.digits_accuracy(optimiser):.1%}"}
        for name, optimiser in optimisers.items()
    ]
    harness.show("A Flax network on handwritten digits", rows)


if __name__ == "__main__":
    with jax.enable_x64():
        overloaded_grid()
    digits()
