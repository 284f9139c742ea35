"""Steps to solve deterministic problems, with every optimiser's learning rate tuned alike.

python -m benchmarks.momentum_steps [--seeds 5] [--workers 1]

Each optimiser gets the rate from one grid that is best over the tuning seeds, and is scored on as
many other seeds. The second ratio lets each take its best rate on every scored instance instead.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import optiq_optax as oq
from benchmarks import harness
from benchmarks.momentum_common import argument_parser, run_all
from benchmarks.momentum_problems import DESIGN, HELD_OUT, Problem, steps_to_target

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
    "scale-free, bias corrected": functools.partial(oq.scale_free_momentum, bias_correction=True),
}


def sweep(name: str, problem: Problem) -> np.ndarray:
    """The steps that an optimiser takes under each of its candidate settings."""
    grid = {"learning_rate": RATES}
    if name == "Adam, b1 tuned":
        grid = {"learning_rate": np.tile(RATES, len(ADAM_B1)), "b1": np.repeat(ADAM_B1, len(RATES))}

    def steps(settings: dict[str, Any]) -> jax.Array:
        return steps_to_target(FACTORIES[name](**settings), problem, MAX_STEPS)[0]

    return np.asarray(jax.lax.map(steps, grid))


@jax.enable_x64()
def score(label: str, seeds: int) -> tuple[dict[str, float], dict[str, float]]:
    """Geometric-mean steps on the scored seeds: with the tuned setting, and with their own best."""
    build = (HELD_OUT | DESIGN)[label]
    problems = [build(np.random.default_rng(seed)) for seed in range(2 * seeds)]
    tuned, best = {}, {}
    for name in FACTORIES:
        tuning, scored = np.split(np.array([sweep(name, problem) for problem in problems]), 2)
        tuned[name] = harness.geometric_mean(scored[:, np.log(tuning).mean(0).argmin()])
        best[name] = harness.geometric_mean(scored.min(1))
    jax.clear_caches()
    return tuned, best


def main() -> None:
    options = argument_parser(__doc__).parse_args()
    tables: dict[str, list[harness.Row]] = {"summary": []}
    run = functools.partial(score, seeds=options.seeds)
    scores = run_all(run, HELD_OUT | DESIGN, options.workers)
    for group, names in {"held out": HELD_OUT, "design": DESIGN}.items():
        tables[group] = [
            {"problem": name} | {k: round(v) for k, v in scores[name][0].items()} for name in names
        ]
        harness.show(f"Steps, {group} (a failure counts as {MAX_STEPS})", tables[group])
        for index, tuning in enumerate(["other seeds", "each instance"]):
            steps = [scores[name][index] for name in names]
            gains = {k: harness.geometric_mean(s["Adam"] / s[k] for s in steps) for k in FACTORIES}
            tables["summary"].append({"problems": group, "tuned on": tuning} | gains)
    harness.show("Adam's steps over each optimiser's, geometric mean", tables["summary"])
    harness.save("momentum_steps", tables)


if __name__ == "__main__":
    main()
