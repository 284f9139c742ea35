"""Steps to solve deterministic problems, with every optimiser's learning rate tuned alike.

python -m benchmarks.momentum_steps [--seeds 5] [--workers 1]

Each optimiser gets the rate from one grid that is best over the tuning seeds, and is scored on as
many other seeds. The second ratio lets each take its best rate on every scored instance instead.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import optiq_optax as oq
from benchmarks import harness
from benchmarks.momentum.common import argument_parser, run_all
from benchmarks.problems.first_order import DESIGN, HELD_OUT, Problem, steps_to_target

RATES = 10 ** np.arange(-3, 2.01, 0.25)
MAX_STEPS = 5000
ADAM_B1 = (0.5, 0.8, 0.9, 0.95, 0.99)

Factory = Callable[..., optax.GradientTransformation]
FACTORIES: dict[str, Factory] = {
    "Adam": optax.adam,
    "Adam, b1 tuned": optax.adam,
    "schedule-free": optax.contrib.schedule_free_adamw,
    "adaptive": oq.adaptive_momentum,
    "scale-free": oq.scale_free_momentum,
    "scale-free, exact": functools.partial(oq.scale_free_momentum, window="exact"),
}


class Score(NamedTuple):
    """Geometric means over the scored seeds, for each optimiser."""

    steps: dict[str, float]  # With the setting that was best on the other seeds.
    best_steps: dict[str, float]  # With each instance's own best setting.
    seconds: dict[str, float]  # The warm time that `steps` take.


def candidates(name: str) -> dict[str, np.ndarray]:
    if name == "Adam, b1 tuned":
        return {"learning_rate": np.tile(RATES, len(ADAM_B1)), "b1": np.repeat(ADAM_B1, len(RATES))}
    return {"learning_rate": RATES}


def solver(name: str, problem: Problem) -> Callable[[dict[str, np.ndarray]], jax.Array]:
    """A function that gives the steps an optimiser takes under each of several settings."""

    def steps(settings: dict[str, Any]) -> jax.Array:
        return steps_to_target(FACTORIES[name](**settings), problem, MAX_STEPS)[0]

    return jax.jit(functools.partial(jax.lax.map, steps))


@jax.enable_x64()
def score(label: str, seeds: int) -> Score:
    build = (HELD_OUT | DESIGN)[label]
    problems = [build(np.random.default_rng(seed)) for seed in range(2 * seeds)]
    result, runs = Score({}, {}, {}), {}
    for name in FACTORIES:
        solvers, grid = [solver(name, problem) for problem in problems], candidates(name)
        tuning, scored = np.split(np.array([solve(grid) for solve in solvers]), 2)
        chosen = np.log(tuning).mean(0).argmin()
        result.steps[name] = harness.geometric_mean(scored[:, chosen])
        result.best_steps[name] = harness.geometric_mean(scored.min(1))
        # The chosen setting, repeated to fill the grid, needs no new compilation.
        copies = {key: np.full_like(values, values[chosen]) for key, values in grid.items()}
        runs |= {f"{name} {i}": functools.partial(solvers[i], copies) for i in range(-seeds, 0)}
    times = harness.median_times(runs, rounds=5, seconds=0.1)
    for name in FACTORIES:
        total = harness.geometric_mean(times[f"{name} {i}"] for i in range(-seeds, 0))
        result.seconds[name] = total / len(candidates(name)["learning_rate"])
    jax.clear_caches()
    return result


def main() -> None:
    options = argument_parser(__doc__).parse_args()
    tables: dict[str, list[harness.Row]] = {"summary": []}
    run = functools.partial(score, seeds=options.seeds)
    scores = run_all(run, HELD_OUT | DESIGN, options.workers)
    for group, names in {"held out": HELD_OUT, "design": DESIGN}.items():
        tables[group] = [
            {"problem": name} | {k: round(v) for k, v in scores[name].steps.items()}
            for name in names
        ]
        harness.show(f"Steps, {group} (a failure counts as {MAX_STEPS})", tables[group])
        for index, measure in enumerate(["steps", "steps, tuned on each instance", "time"]):
            steps = [scores[name][index] for name in names]
            gains = {k: harness.geometric_mean(s["Adam"] / s[k] for s in steps) for k in FACTORIES}
            tables["summary"].append({"problems": group, "measure": measure} | gains)
    harness.show("Adam's figure over each optimiser's, geometric mean", tables["summary"])
    harness.save("momentum_steps", tables)


if __name__ == "__main__":
    main()
