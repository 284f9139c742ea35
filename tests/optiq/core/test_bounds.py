import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import optiq_optax as oq

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize(("method", "n"), [("sequential", 6), ("block", 6), ("block", 30)])
def test_bounded_least_squares_matches_scipy(method, n):
    for seed in range(15):
        rng = np.random.default_rng(seed)
        matrix = rng.normal(size=(2 * n, n)) + 2 * rng.normal(size=(2 * n, 1))
        target = 3 * rng.normal(size=2 * n)
        bounds = rng.choice([-np.inf, -0.2, 0], n), rng.choice([np.inf, 0.1, 0.5], n)
        result = oq.minimize(
            lambda x, a, b: jnp.sum((a @ x - b) ** 2),
            3 * rng.normal(size=n),
            (matrix, target),
            bounds=bounds,
            method=method,
        )
        expected = scipy.optimize.lsq_linear(matrix, target, bounds, "bvls", tol=1e-14)
        assert result.success and result.num_steps < 30
        assert_allclose(result.x, expected.x, atol=1e-9)


@pytest.mark.parametrize("method", ["auto", "published"])
@pytest.mark.slow
def test_f_is_never_evaluated_outside_and_equal_bounds_fix_a_variable(method):
    seen = []

    def fun(x):
        # Compared here, since a callback on another thread would round x to float32.
        jax.debug.callback(seen.append, jnp.all((x >= lower) & (x <= upper)))
        return (x[0] - 3) ** 2 + 10 * (x[1] - x[0] ** 2) ** 2 + x[2] * x[0] + x[3] ** 4

    lower, upper = np.array([-1, -1, 0.3, -1]), np.array([0.5, 2, 0.3, 1])
    result = oq.minimize(fun, [-5, 9, 0, 0], bounds=(lower, upper), method=method)
    jax.effects_barrier()
    assert result.success
    assert_allclose(result.x, [0.5, 0.25, 0.3, 0], atol=1e-9)
    assert len(seen) > 10 and all(seen)


def test_minima_that_only_a_bound_makes():
    cases = [  # A function, its bounds, a start, and the least value.
        (lambda a, b: a * b, (0, np.inf), (0, 0), 0),
        (lambda a, b: -(a**2) - b**2, (0, 1), (0, 0), -2),
        (lambda a, b: a**3 + b**3, (0, 1), (1, 0.5), 0),
        (lambda a, b: jnp.sqrt(a) + (b - 0.5) ** 2, (0, 1), (1, 1), 0),
        (lambda a, b: a * jnp.log(a) + b, (0, 9), (5, 5), -1 / np.e),
        (lambda a, b: jnp.exp(-a) - b, (0, 50), (0, 0), -50),
        (lambda a, b: a**2 + b**2 - 3 * a * b, (0, 1), (0, 0), -1),
        (lambda a, b: a - b, (2, 2), (0, 0), 0),
    ]
    branches = [lambda x, f=case[0]: f(*x) for case in cases]
    for index, (_, bounds, start, least) in enumerate(cases):
        fun = lambda x, index: jax.lax.switch(index, branches, x)
        result = oq.minimize(fun, start, np.int32(index), bounds=bounds)
        assert result.success, (index, result)
        assert_allclose(result.value, least, atol=1e-12)


def test_bounds_in_every_form():
    fun = lambda p: jnp.sum((p["a"] - 5) ** 2) + (p["b"] + 5) ** 2
    x0 = {"a": np.zeros(2), "b": 0.0}
    for bounds in [
        (-1, 2),
        ({"a": None, "b": -1}, {"a": [2, 2], "b": np.inf}),
        ({"a": [None, 0], "b": jnp.array(-1.0)}, 2.0),
    ]:
        assert_array_equal(
            np.hstack(jax.tree.leaves(oq.minimize(fun, x0, bounds=bounds).x)), [2, 2, -1]
        )


def test_traced_bounds_that_cross_fail_by_status():
    solve = jax.vmap(lambda top: oq.minimize(lambda x: -x, 0.5, bounds=(0.0, top)))
    result = solve(jnp.array([1.0, -1.0]))
    assert_array_equal(result.status, [oq.Status.CONVERGED, oq.Status.BAD_BOUNDS])
