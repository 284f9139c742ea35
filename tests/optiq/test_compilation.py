"""Compiled code is reused whenever it can be, and never when it would be stale."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optiq_optax as oq
from optiq_optax._optiq import cpu, loop


@pytest.fixture
def traces(monkeypatch):
    """One entry for each time the solver is traced."""
    seen, init = [], loop.init
    monkeypatch.setattr(loop, "init", lambda *args: seen.append(1) or init(*args))
    return seen


def test_new_data_start_bounds_and_limits_reuse_the_solver(traces):
    for k in range(1, 4):
        result = oq.minimize(
            lambda x, data, weight, mode: weight * jnp.sum(jax.nn.softplus(x) - data * x),
            [k, 0.5] if k == 1 else jnp.full(2, 0.1 * k),
            (np.full(2, 0.2 * k) if k == 1 else jnp.full(2, 0.2 * k, "float32"), 1.0 * k, "fit"),
            gtol=10.0**-k / 1000,
            max_steps=100 * k,
            bounds=(-9 * k, jnp.full(2, 9.0)),
        )
        assert_allclose(jax.nn.sigmoid(result.x), 0.2 * k, atol=1e-4)
    assert len(traces) == 1


def test_a_changed_closure_is_never_stale(traces):
    settings = {"number": 1.0, "array": np.ones(2)}

    def fun(x):
        inner = jax.jit(lambda: jnp.asarray(settings["array"])[1])()
        return (x[0] - settings["number"]) ** 2 + (x[1] - inner) ** 2

    assert_allclose(oq.minimize(fun, [0, 0]).x, [1, 1])
    settings["number"] = 2.0
    assert_allclose(oq.minimize(fun, [0, 0]).x, [2, 1])
    settings["array"] = np.array([1.0, 3.0])
    assert_allclose(oq.minimize(fun, [0, 0]).x, [2, 3])


def test_a_closed_over_array_is_data(traces):
    target = np.zeros(3)
    for value in (1.0, 2.0):
        target[:] = value
        assert_allclose(oq.minimize(lambda x: jnp.sum((x - target) ** 2), [0, 0, 0]).x, value)
    assert len(traces) == 1


def test_a_changed_custom_derivative_is_never_stale(traces):
    settings = {"slope": 2.0}

    @jax.custom_vjp
    def square(x):
        return x**2

    square.defvjp(lambda x: (x**2, x), lambda x, bar: (settings["slope"] * x * bar,))
    for slope in (2.0, 2.0, 3.0):
        settings["slope"] = slope
        assert oq.minimize(square, 1.0, max_steps=0).grad == slope
    assert len(traces) == 2


def test_a_function_may_branch_on_a_float_argument():
    fun = lambda x, penalty: (x - 1) ** 2 + (penalty * x**2 if penalty > 0 else 0)
    assert_allclose(oq.minimize(fun, 0.0, 1.0).x, 0.5)


def test_one_kernel_survives_unused_and_constant_inputs():
    @jax.jit
    def solve(unused):
        fun = lambda x, unused, zero: jnp.sum((x - 1) ** 2) + zero * 0
        return oq.minimize(fun, jnp.zeros(2), (unused, np.int32(0))).x

    assert_allclose(solve(jnp.ones(3)), 1)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a CPU layout")
def test_only_what_a_kernel_can_hold_is_put_in_one():
    small = jnp.ones((8, 8))
    assert cpu.fits_one_kernel(lambda a: jnp.sum(jnp.exp(a @ a[0])), small)
    for function in (lambda a: a @ a, jnp.sort, jnp.linalg.cholesky, lambda a: jnp.tile(a, 64)):
        assert not cpu.fits_one_kernel(function, small)
