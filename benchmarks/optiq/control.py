"""A thousand constrained control problems under `vmap`, differentiated in their cost weights."""

import jax
import jax.numpy as jnp
import numpy as np

import optiq_optax as oq
from benchmarks import harness

LANES, HORIZON, STEP = 1000, 12, 0.25


def rollout(torques: jax.Array, start: jax.Array) -> jax.Array:
    """The angles and speeds of an inverted pendulum."""

    def advance(state: jax.Array, torque: jax.Array) -> tuple[jax.Array, jax.Array]:
        speed = state[1] + STEP * (jnp.sin(state[0]) + torque)
        state = jnp.array([state[0] + STEP * speed, speed])
        return state, state

    return jax.lax.scan(advance, start, torques)[1]


def plan(weights: jax.Array, start: jax.Array) -> oq.Result:
    """End upright and at rest, with limits on the torque and the speed."""
    return oq.minimize(
        lambda u: jnp.sum(rollout(u, start) ** 2 * weights) + jnp.sum(u**2),
        jnp.zeros(HORIZON),
        bounds=(-2, 2),
        equalities=lambda u: rollout(u, start)[-1],
        inequalities=lambda u: 0.5**2 - rollout(u, start)[:, 1] ** 2,
    )


def effort(weights: jax.Array, starts: jax.Array) -> tuple[jax.Array, oq.Result]:
    """The mean square of the first torque."""
    results = jax.vmap(plan, (None, 0))(weights, starts)
    return jnp.mean(results.x[:, 0] ** 2), results


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    starts = np.random.default_rng(0).uniform(-1, 1, (LANES, 2)) * [0.9, 0.3]
    weights, slope = np.array([5.0, 0.5]), jax.jit(jax.grad(effort, has_aux=True))
    (grad, results), first = harness.timed(lambda: slope(weights, starts))

    def mean_effort(weights: np.ndarray) -> jax.Array:
        return jnp.mean(slope(weights, starts)[1].x[:, 0] ** 2)

    changes = [mean_effort(weights + h) - mean_effort(weights - h) for h in 1e-5 * np.eye(2)]
    row = {"lanes": LANES, "solved": int(results.success.sum())}
    row["at the speed limit"] = int(np.any(results.multipliers[1] > 0, axis=1).sum())
    row["gap to differences"] = np.abs(np.array(changes) / 2e-5 / grad - 1).max()
    row["seconds"] = harness.median_times({"": lambda: slope(weights, starts)}, 3)[""]
    row["first call"] = first
    harness.show("Solves and their gradient", [row])
    harness.save("control", {"Solves and their gradient": [row]})


if __name__ == "__main__":
    main()
