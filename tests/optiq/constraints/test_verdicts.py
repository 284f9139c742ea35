"""Small constrained problems with known answers, which share one compiled solver a dtype."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optiq_optax as oq

R = 0.5**0.5
# f, equalities, inequalities, the start; then x and the multipliers, where those are unique.
SOLVED = {
    "no slope at the start": (lambda a, b: (a + b, [a**2 + b**2 - 1], []), (0, 0), (-R, -R), [-R]),
    "start at the maximum": (lambda a, b: (a, [a**2 + b**2 - 1], []), (1, 0), (-1, 0), [-0.5]),
    "redundant": (
        lambda a, b: (a**2 + b**2, [a + b - 1, 2 * a + 2 * b - 2], [a + b - 1]),
        (3, 1),
        (0.5, 0.5),
        None,
    ),
    "linear": (
        lambda a, b: (-a - 2 * b, [], [4 - a - 3 * b, 3 - 2 * a - b]),
        (0, 0),
        (1, 1),
        [0.6, 0.2],
    ),
    "constant f": (lambda a, b: (0 * a, [a**2 + b**2 - 1, a - b], [a]), (1, 3), (R, R), [0, 0, 0]),
    "weakly active": (lambda a, b: (a**2 + (b - 1) ** 2, [], [a]), (1, 3), (0, 1), [0]),
    "slack": (lambda a, b: ((a - 1) ** 2 + b**2, [], [5 - a, 9 - b**2]), (7, 7), (1, 0), [0, 0]),
    "unbounded off the constraints": (
        lambda a, b: (-a * b**2, [a + b - 3], [a, b]),
        (0.5, 0.5),
        (1, 2),
        [-4, 0, 0],
    ),
    "far start": (lambda a, b: (a + b, [a**4 + b**4 - 2], []), (300, -100), (-1, -1), [-0.25]),
    "very far start": (lambda a, b: (a + b, [a**2 + b**2 - 1], []), (1e5, 3e4), (-R, -R), [-R]),
    "answer at 0": (
        lambda a, b: ((a - 1) ** 2 + (b - 1) ** 2, [], [1 - jnp.exp(a + b)]),
        (2, -3),
        (0, 0),
        [2],
    ),
    "answer near 0": (
        lambda a, b: ((a - 1) ** 2 + (b - 1) ** 2, [np.exp(0.002) - jnp.exp(a + b)], []),
        (2, -3),
        (0.001, 0.001),
        [1.998 / np.exp(0.002)],
    ),
    "steep wall": (lambda a, b: (-a, [], [b - jnp.exp(a), 1 - b]), (-9, 0.5), (0, 1), [1, 1]),
}
# The same, then the status and the least violation.
FAILED = {
    "inequalities": (lambda a, b: (a**2 + b**2, [], [a - 2, 1 - a]), (0, 0), "INFEASIBLE", 0.5),
    "equalities": (lambda a, b: (a**2, [a + b - 1, a + b - 3], []), (0, 5), "INFEASIBLE", 1),
    "no root": (lambda a, b: (a + b, [a**2 + b**2 + 1], []), (1, 2), "INFEASIBLE", 1),
    "narrowly": (lambda a, b: (b**2 + a, [], [a - 1.01, 1 - a]), (0, 0), "INFEASIBLE", 0.005),
    "from far": (lambda a, b: (a**2 + b**2, [], [a - 1.1, 1 - a]), (1e5, 1e5), "INFEASIBLE", 0.05),
    "unbounded": (lambda a, b: (b - a, [b - 1], [a]), (1, 3), "UNBOUNDED", 0),
    "NaN": (lambda a, b: (a + b, [jnp.log(a)], []), (-1, 1), "NONFINITE", np.nan),
}
CASES = [case[0] for case in (*SOLVED.values(), *FAILED.values())]
dtypes = pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)]
)


@jax.jit
def _solve(index, x0, scales):
    def padded(case, x):
        f, equal, unequal = case(*x)
        return jnp.array([f, *(equal + [0, 0])[:2], *(unequal + [1, 1])[:2]], x.dtype)

    def rows(x):
        return scales * jax.lax.switch(index, [lambda x, c=c: padded(c, x) for c in CASES], x)

    constraints = {"equalities": lambda x: rows(x)[1:3], "inequalities": lambda x: rows(x)[3:]}
    return oq.minimize(lambda x: rows(x)[0], x0, **constraints)


def solves(case, start, dtype):
    """As it stands, and then with f and each constraint on a scale of its own."""
    rng, decades = np.random.default_rng(0), 3 if dtype == "float32" else 8
    for scales in np.ones(5), *10 ** rng.uniform(-decades, decades, (5, 5)):
        with jax.enable_x64(dtype == "float64"):
            result = _solve(CASES.index(case), np.array(start, dtype), scales.astype(dtype))
        yield jax.device_get(result), scales


@dtypes
@pytest.mark.parametrize("name", SOLVED)
def test_the_answer_and_its_multipliers_at_any_scale(name, dtype):
    case, start, x, expected = SOLVED[name]
    counts, tolerance = list(map(len, case(1.0, 1.0)[1:])), 1e-4 if dtype == "float32" else 1e-10
    for result, scales in solves(case, start, dtype):
        assert result.status == oq.Status.CONVERGED, scales
        assert_allclose(result.x, x, atol=tolerance)
        assert np.all(result.multipliers[1] >= 0)
        equal, unequal = np.array(result.multipliers) * scales[1:].reshape(2, 2) / scales[0]
        if expected is not None:
            assert_allclose([*equal[: counts[0]], *unequal[: counts[1]]], expected, atol=tolerance)


@dtypes
@pytest.mark.parametrize("name", FAILED)
def test_a_failure_names_its_cause_promptly_at_any_scale(name, dtype):
    case, start, status, violation = FAILED[name]
    results = [result for result, _ in solves(case, start, dtype)]
    assert {oq.Status(int(result.status)).name for result in results} == {status}
    assert max(result.num_steps for result in results) < (150 if status == "UNBOUNDED" else 30)
    assert_allclose(results[0].violation, violation, atol=1e-5)
