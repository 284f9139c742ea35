"""`least_squares` with 50 parameters as the rows grow: time, and XLA's memory beyond the data."""

import jax
import jax.numpy as jnp
import numpy as np

import optiq_optax as oq
from benchmarks import comparison, harness
from benchmarks.harness import Row

PARAMETERS = 50
ROWS = [10**5, 10**6, 10**7]


def model(weights: jax.Array, features: jax.Array) -> jax.Array:
    return jnp.exp(features @ weights)


@jax.jit
def fit(data: tuple[jax.Array, jax.Array]) -> oq.Result:
    return oq.least_squares(
        lambda w, row: model(w, row[0]) - row[1], np.zeros(PARAMETERS), data=data
    )


def run(rows: int) -> list[Row]:
    rng = np.random.default_rng(0)
    features = jnp.asarray(rng.random((rows, PARAMETERS), np.float32) - 0.5)
    truth = rng.normal(size=PARAMETERS) / PARAMETERS**0.5
    data = features, model(truth, features) + 0.1 * rng.normal(size=rows)
    compiled = fit.lower(data).compile()
    result, seconds = harness.timed(lambda: compiled(data))
    memory = compiled.memory_analysis()
    return [
        {"rows": rows, "solved": bool(result.success), "Hessians": int(result.num_hessians)}
        | {
            "seconds": seconds,
            "µs a row and Hessian": 1e6 * seconds / rows / int(result.num_hessians),
        }
        | {"MB beyond the data": (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e6}
    ]


def main() -> None:
    comparison.report("many_rows", {"Float32": comparison.each(run, ROWS, 1, x64=False)}, [], True)


if __name__ == "__main__":
    main()
