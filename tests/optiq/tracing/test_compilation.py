"""Compiled code is reused whenever it can be, and never when it would be stale."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from numpy.testing import assert_allclose

import optiq_optax as oq
from optiq_optax._optiq.core import loop
from optiq_optax._optiq.tracing import cpu


@pytest.fixture
def traces(monkeypatch):
    """One entry for each time the solver is traced."""
    seen, trip = [], loop.trip
    monkeypatch.setattr(loop, "trip", lambda *args: seen.append(1) or trip(*args))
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


def primitives(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from primitives(inner)


@pytest.mark.parametrize(
    ("n", "options", "most"),
    [
        (3, {}, 2400),
        (100, {}, 2400),
        (3, {"bounds": (0, 1)}, 2650),
        (100, {"sparsity": np.eye(100)}, 2250),
    ],
)
def test_f_is_compiled_at_one_place_its_hessian_at_one_and_little_else(n, options, most):
    solve = lambda x: oq.minimize(lambda x: jnp.sum(jnp.log1p(x * x)), x, **options)
    names = list(primitives(jax.make_jaxpr(solve)(np.ones(n)).jaxpr))
    assert names.count("log1p") == 2
    assert len(names) <= most


def test_outside_jit_the_surveys_are_compiled_only_when_reached(traces):
    fun = lambda x, weight: jnp.cosh(x[0] - 1) + weight * x[1] ** 2
    assert oq.minimize(fun, [0, 1], 1.0).status == oq.Status.CONVERGED and len(traces) == 1
    assert oq.minimize(fun, [0, 1], 0.0).status == oq.Status.CONVERGED and len(traces) == 2


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a CPU layout")
def test_only_what_a_kernel_can_hold_is_put_in_one_and_only_on_a_tested_jaxlib(monkeypatch):
    def hinted(function):
        lowered = jax.jit(lambda a: cpu.kernel(function, a)).lower(jnp.ones((8, 8)))
        return "xla_cpu_small_call" in lowered.as_text()

    plain = lambda a: jnp.sum(jnp.exp(a))
    assert hinted(plain) == (cpu.jaxlib.__version__ in cpu.TESTED_JAXLIBS)
    for function in (lambda a: a @ a, jnp.sort, jnp.linalg.cholesky, lambda a: jnp.tile(a, 64)):
        assert not hinted(function)
    monkeypatch.setattr(cpu.jaxlib, "__version__", "9.0.0")
    assert not hinted(plain)
    assert_allclose(oq.minimize(lambda x: jnp.sum(jnp.cosh(x - 2)), np.zeros(5)).x, 2)


def test_every_tested_jaxlib_is_in_the_lock_file():
    lock = (Path(__file__).parents[3] / "requirements.lock").read_text()
    assert all(f"jaxlib=={version} " in lock for version in cpu.TESTED_JAXLIBS)
