"""Physics-informed Flax networks on three PDEs: error against time, beside L-BFGS.

Both start from the same Adam warm-up, and run in the same jitted training step.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState

import optiq_optax as oq
from benchmarks import comparison, harness
from benchmarks.harness import Row
from benchmarks.problems.physics import PDES, Linen, Nnx, Pde

WARM_UP_STEPS = 500
# For each optimiser, how many of its steps make one timed call.
OPTIMISERS = {"Adam": (optax.adam(1e-3), WARM_UP_STEPS), "L-BFGS": (optax.lbfgs(), 25)}
OPTIMISERS["OptiQ"] = oq.optiq(), 1
STYLES = {"Poisson": "TrainState", "Burgers": "NNX", "Helmholtz": "TrainState"}


def arguments(
    name: str, residuals: tuple, data: tuple, params: Any, state: Any
) -> tuple[Any, dict]:
    """The gradient and the keywords for an update. OptiQ takes its own gradients."""
    if name == "OptiQ":
        return params, {"grad": params, "residual_fn": residuals, "data": data}

    def loss(params: Any) -> jax.Array:
        groups = zip(residuals, data, strict=True)
        return sum(jnp.sum(jax.vmap(f, (None, 0))(params, rows) ** 2) for f, rows in groups) / 2

    if name == "Adam":
        return jax.grad(loss)(params), {}
    value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
    return grad, {"value": value, "grad": grad, "value_fn": loss}


class WithTrainState:
    def __init__(self, pde: Pde, seed: int) -> None:
        self.network = Linen(pde.widths)
        self.params = self.network.init(jax.random.key(seed), jnp.zeros(pde.dimension))
        self.apply = self.network.apply

    def start(self, params: Any, tx: Any) -> TrainState:
        return TrainState.create(apply_fn=self.apply, params=params, tx=tx)

    def step(self, arguments: Callable, state: TrainState) -> TrainState:
        grad, keywords = arguments(state.params, state.opt_state)
        updates, opt_state = state.tx.update(grad, state.opt_state, state.params, **keywords)
        return state.replace(params=optax.apply_updates(state.params, updates), opt_state=opt_state)

    def read(self, state: TrainState) -> Any:
        return state.params


class WithNnx:
    def __init__(self, pde: Pde, seed: int) -> None:
        graph, self.params = nnx.split(Nnx((pde.dimension, *pde.widths), nnx.Rngs(seed)))
        self.merge = functools.partial(nnx.merge, graph, copy=True)
        self.apply = lambda params, x: self.merge(params)(x)

    def start(self, params: Any, tx: Any) -> nnx.State:
        model = self.merge(params)
        self.graph, state = nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))
        return state

    def step(self, arguments: Callable, state: nnx.State) -> nnx.State:
        model, optimizer = nnx.merge(self.graph, state, copy=True)
        grad, keywords = arguments(nnx.as_pure(nnx.state(model)), nnx.as_pure(optimizer.opt_state))
        optimizer.update(model, jax.tree.map(nnx.Param, grad), **keywords)
        return nnx.state((model, optimizer))

    def read(self, state: nnx.State) -> Any:
        return state[0]


def run(item: tuple[str, int, float]) -> list[Row]:
    name, seed, seconds = item
    pde = PDES[name]
    style = (WithNnx if STYLES[name] == "NNX" else WithTrainState)(pde, seed)
    residuals, data = pde.residuals(style.apply), pde.data(seed)
    error = jax.jit(lambda params: pde.error(functools.partial(style.apply, params)))

    def train(optimiser: str, params: Any) -> Iterator[tuple[float, Any]]:
        """The time so far, after compilation, and the parameters."""
        tx, steps = OPTIMISERS[optimiser]
        step = functools.partial(
            style.step, functools.partial(arguments, optimiser, residuals, data)
        )
        state, elapsed = style.start(params, tx), 0.0
        call = jax.jit(lambda state: jax.lax.fori_loop(0, steps, lambda _, s: step(s), state))
        call = call.lower(state).compile()
        while True:
            began = time.perf_counter()
            state = jax.block_until_ready(call(state))
            elapsed += time.perf_counter() - began
            yield elapsed, style.read(state)

    warm_up, params = next(train("Adam", style.params))
    runs = {optimiser: train(optimiser, params) for optimiser in ("OptiQ", "L-BFGS")}
    curves = {optimiser: [(0.0, float(error(params)))] for optimiser in runs}
    while min(curve[-1][0] for curve in curves.values()) < seconds:
        behind = min(curves, key=lambda each: curves[each][-1][0])
        elapsed, trained = next(runs[behind])  # In turns, so that drift hits both alike.
        curves[behind].append((elapsed, float(error(trained))))

    ours, theirs = (np.array(curve) for curve in curves.values())
    target = theirs[-1, 1]
    reached = [min(curve[curve[:, 1] <= target, 0], default=np.nan) for curve in (ours, theirs)]
    row = {"PDE": name, "with": STYLES[name], "dtype": jnp.result_type(float).name, "seed": seed}
    row["parameters"] = sum(leaf.size for leaf in jax.tree.leaves(params))
    row |= {"L-BFGS's final error": target, "OptiQ's": ours[-1, 1]}
    row["times sooner"] = reached[1] / reached[0]
    row["with the warm-up"] = (warm_up + reached[1]) / (warm_up + reached[0])
    return [row | {"curves": curves}]


def plot(rows: list[Row]) -> None:
    figure, axes = plt.subplots(1, len(PDES), figsize=(10, 3.2), layout="constrained")
    for axis, name in zip(axes, PDES, strict=True):
        for row in (row for row in rows if row["PDE"] == name):
            for colour, (optimiser, curve) in enumerate(row["curves"].items()):
                line = f"C{colour}" + ("-" if row["dtype"] == "float64" else ":")
                axis.semilogy(*np.array(curve).T, line, label=f"{optimiser}, {row['dtype']}")
        axis.set(title=name, xlabel="seconds after the warm-up")
    axes[0].set(ylabel="relative error of u")
    axes[0].legend()
    figure.savefig(harness.result_path("physics", "png"), dpi=100)


def main() -> None:
    parser = comparison.parser(__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="for each optimiser")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    items = [(name, options.seed, options.seconds) for name in options.only or PDES]
    rows = [row for x64 in (True, False) for row in comparison.each(run, items, options.jobs, x64)]
    table = [{key: value for key, value in row.items() if key != "curves"} for row in rows]
    comparison.report("physics", {f"After {options.seconds:g} s": table}, [], save=not options.only)
    if not options.only:
        plot(rows)


if __name__ == "__main__":
    main()
