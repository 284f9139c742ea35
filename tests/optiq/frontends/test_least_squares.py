"""`least_squares` and `optiq(residual_fn=...)`, against SciPy, NumPy and closed forms."""

import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import optiq_optax as oq
from benchmarks.problems import power_flow

T = np.linspace(0, 2, 40)
Y = 3 * np.exp(-1.5 * T) + 0.05 * np.random.default_rng(0).normal(size=40)
FIT, COVARIANCE = scipy.optimize.curve_fit(lambda t, a, b: a * np.exp(-b * t), T, Y, xtol=1e-12)


def decay(p, row):
    return p[0] * jnp.exp(-p[1] * row[0]) - row[1]


@pytest.mark.parametrize(
    "data", [(T, Y), (list(T), list(Y)), [jnp.asarray(T), Y.astype(">f8")]], ids=type
)
def test_a_fit_matches_curve_fit(data):
    result = oq.least_squares(decay, [1, 0], data=data)
    assert result.success
    assert_allclose(result.x, FIT, rtol=1e-5)
    assert_allclose(result.residuals, decay(FIT, (T, Y)), atol=1e-5)
    assert_allclose(result.covariance(), COVARIANCE, rtol=1e-4)
    variance = 2 * result.value / 38
    assert_allclose(result.covariance(absolute_sigma=True), COVARIANCE / variance, rtol=1e-4)
    hessian = jax.hessian(lambda p: jnp.sum(decay(p, (T, Y)) ** 2) / 2)(result.x)
    assert_allclose(result.hessian, hessian, rtol=1e-5)


@pytest.mark.parametrize(
    ("residuals", "data", "error", "words"),
    [
        (decay, (T, Y[1:]), ValueError, r"data\[0\] has 40, data\[1\] has 39"),
        (decay, (T, 1.0), ValueError, r"data\[1\] is a scalar"),
        (decay, (T[:0], Y[:0]), ValueError, "no rows"),
        (decay, {"t": np.array(["a"])}, TypeError, "must be numbers"),
        ((decay, decay), [(T, Y)], ValueError, "an entry for each"),
        (T, None, TypeError, "a function"),
        (lambda p: None, None, ValueError, "empty"),
        (lambda p: p[:0], None, ValueError, "empty"),
        (lambda p: {"z": 1j * p}, None, TypeError, r"\['z'\] has type complex64.*z.real"),
        (lambda p: p > 0, None, TypeError, "bool"),
    ],
)
def test_bad_input_is_named(residuals, data, error, words):
    with pytest.raises(error, match=words):
        oq.least_squares(residuals, [1, 0], data=data)


def test_groups_of_many_rows_match_a_linear_solve():
    """The rows fill several chunks and part of another. The design squares beyond float32."""
    random = np.random.default_rng(1)
    design = np.c_[np.ones(25_001), random.integers(2000, 2010, 25_001), random.normal(size=25_001)]
    y = design @ [-1000, 0.5, 2] + random.normal(size=len(design))
    result = oq.least_squares(
        (
            lambda w, row, weight: ({"miss": row["x"] @ w - row["y"]}, row["x"] @ w),
            lambda w, weight: (weight * w[2], None),
        ),
        np.zeros(3),
        (100.0,),
        data=({"x": design, "y": y}, None),
        has_aux=True,
    )
    whole = np.r_[design, [[0, 0, 100]]]
    answer, squares = np.linalg.lstsq(whole, np.r_[y, 0])[:2]
    errors = np.sqrt(np.diag(np.linalg.inv(whole.T @ whole)) * squares / (len(whole) - 3))
    assert result.success
    assert np.all(np.abs(result.x - answer) < 0.05 * errors)
    assert_allclose(result.standard_errors(), errors, rtol=1e-3)
    assert_allclose(result.residuals[0]["miss"], design @ answer - y, atol=2e-3)
    assert_allclose(result.aux[0], design @ answer, atol=2e-3)


@pytest.mark.slow
def test_large_residuals_converge_fast_and_a_saddle_is_left(x64):
    """Brown and Dennis's function, on which steps on JᵀJ take hundreds of iterations."""
    t = np.arange(1, 21) / 5

    def brown(x, weight):
        large = (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2
        return weight * large, (1 - weight) * jnp.array([*x[:3], 1 - x[3] ** 2, x[3] / 2])

    result = oq.least_squares(brown, [25, 5, -5, -1], 1.0)
    assert result.success and result.num_hessians < 20
    assert_allclose(2 * result.value, 85822.2016, rtol=1e-8)
    # From here JᵀJ is positive definite, and its step lands on a saddle.
    result = oq.least_squares(brown, [1, 1, 1, 0], 0.0)
    assert result.success
    assert_allclose(result.x[3] ** 2, 7 / 8)


@pytest.mark.slow
def test_a_curved_valley_takes_few_jacobians(x64):
    t = np.linspace(7, 13, 50)
    y = -2500 * (47 + t) ** (-1 / 0.93)
    result = oq.least_squares(lambda b: b[0] * (b[1] + t) ** (-1 / b[2]) - y, [-1500, 45, 0.85])
    assert result.success and result.num_hessians < 40
    assert_allclose(result.x, [-2500, 47, 0.93], rtol=1e-7)


@pytest.mark.slow
def test_residuals_that_only_fade_are_no_success():
    result = oq.least_squares(lambda w: jax.nn.sigmoid(w[0] * T + w[1]) - (T > 1), [0, 0])
    assert result.status == oq.Status.ASYMPTOTE
    assert np.isnan(result.standard_errors()).all()


@pytest.mark.slow
def test_vmap_history_bounds_and_derivatives(x64):
    def fit(y, top):
        bounds = None, jnp.array([jnp.inf, top])
        return oq.least_squares(decay, [1, 0], data=(T, y), bounds=bounds, history=True)

    batch = jax.vmap(fit, (None, 0))(Y, jnp.array([9.0, 1.0]))
    shape = np.exp(-T)
    assert_allclose(batch.x, [FIT, [shape @ Y / (shape @ shape), 1]], rtol=1e-6)
    assert_array_equal(batch.at_bound, [[0, 0], [0, 1]])
    held = np.sqrt(2 * batch.value[1] / 39 / (shape @ shape))
    assert_allclose(batch.standard_errors(), [np.diag(COVARIANCE) ** 0.5, [held, np.nan]], 1e-5)
    assert_allclose(batch.history.value[:, 0], np.sum((1 - Y) ** 2) / 2)

    def outputs(y):
        result = fit(y, 9.0)
        return result.x[1] + result.residuals[3] + result.standard_errors()[0]

    change = np.random.default_rng(1).normal(size=40)
    difference = (outputs(Y + 1e-6 * change) - outputs(Y - 1e-6 * change)) / 2e-6
    assert_allclose(jax.grad(outputs)(Y) @ change, difference, rtol=1e-6)


@pytest.mark.slow
def test_residuals_with_only_a_reverse_rule():
    exp = jax.custom_vjp(lambda z: jnp.exp(z))
    exp.defvjp(lambda z: (jnp.exp(z), jnp.exp(z)), lambda value, bar: (value * bar,))
    result = oq.least_squares(lambda p: p[0] * exp(-p[1] * T) - Y, [1, 0])
    assert_allclose(result.x, FIT, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "sparsity"), [("case14", None), ("case300", "auto")])
def test_grids_reach_their_references(name, sparsity, x64):
    case, overload = power_flow.read_case(name), power_flow.OVERLOADS[name]
    grid = power_flow.build_grid(case)
    normal, overloaded = (
        oq.least_squares(power_flow.mismatch, grid.x0, (grid, factor), sparsity=sparsity)
        for factor in (1.0, overload.factor)
    )
    assert normal.success and overloaded.success and overloaded.num_steps < 30
    assert power_flow.voltage_error(normal.x, case) < 1e-9
    assert_allclose(overloaded.value, overload.value, rtol=1e-9)


@pytest.mark.slow
def test_few_residuals_need_no_n_by_n_matrix():
    random = np.random.default_rng(2)
    rows, y = random.normal(size=(20, 30_000)) / 170, random.normal(size=20) / 2
    result = oq.least_squares(
        lambda w, row: jnp.sinh(row[0] @ w) - row[1], np.zeros(30_000), data=(rows, y)
    )
    assert result.success and result.hessian is None
    assert_allclose(result.x, np.linalg.lstsq(rows, np.arcsinh(y))[0], atol=1e-4)
    with pytest.raises(ValueError, match="hessian='dense'"):
        result.standard_errors()


@pytest.mark.slow
def test_optiq_takes_residuals_and_data():
    opt, params = oq.optiq(), jnp.array([1.0, 0.0])

    @jax.jit
    def step(params, state):
        scaled = lambda p, row, scale: scale * decay(p, row)
        updates, state = opt.update(
            params, state, params, grad=params, residual_fn=scaled, data=(T, Y), scale=2.0, other=1
        )
        return optax.apply_updates(params, updates), state

    state = opt.init(params)
    for _ in range(12):
        params, state = step(params, state)
    assert state.status == oq.Status.CONVERGED
    assert_allclose(params, FIT, rtol=1e-5)
    assert_allclose(state.value, 2 * np.sum(decay(FIT, (T, Y)) ** 2), rtol=1e-4)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_jacobian():
    def temporary_bytes(count):
        fit = lambda t: oq.least_squares(
            lambda p, t: jnp.cos(t * jnp.arange(50)) @ jnp.tanh(p) - t, jnp.zeros(50), data=t
        )
        rows = jax.ShapeDtypeStruct((count,), "float32")
        return jax.jit(fit).lower(rows).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(10_000_001) < 2e8  # J would take 2e9.


SHARDED = """
import sys, jax, jax.numpy as jnp, optiq_optax as oq
t = jnp.linspace(0, 2, 100_000)
fit = lambda d: oq.least_squares(lambda p, d: p[0] * jnp.exp(-p[1] * d[0]) - d[1], [1, 0], data=d)
mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType[sys.argv[1]],))
data = jax.device_put((t, 3 * jnp.exp(-1.5 * t)), jax.NamedSharding(mesh, jax.P("rows")))
solve = jax.jit(fit).lower(data).compile()
assert jnp.allclose(solve(data).x, jnp.array([3, 1.5]))
print(solve.as_text())
"""


@pytest.mark.slow
@pytest.mark.parametrize("axes", ["Auto", "Explicit"])
def test_only_small_sums_travel_between_devices(axes):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", SHARDED, axes]
    text = subprocess.check_output(command, env=environment, text=True)
    travelling = re.findall(r"= (.*) (?:all-[a-z-]+|collective-permute)\(", text)
    assert travelling and not re.search(r"\[[\d,]*\d{3}", "".join(travelling))


@pytest.mark.slow
def test_float32_follows_a_valley_whose_fall_is_below_the_rounding_of_f():
    """The model is that of NIST's Bennett5."""
    t, true = np.linspace(7.4, 12.3, 154), np.array([-2500, 46.7, 0.93])
    model = lambda p, t: p[0] * (p[1] + t) ** (-1 / p[2])
    solve = jax.jit(lambda y: oq.least_squares(lambda p: model(p, t) - y, [-2000, 50, 0.8]).x)
    for seed in range(4):
        y = np.float32(model(true, t) + 2e-3 * np.random.default_rng(seed).normal(size=154))
        close = dict.fromkeys(["xtol", "ftol", "gtol"], 1e-14) | {"jac": "cs"}
        expected = scipy.optimize.least_squares(lambda p: model(p, t) - y, true, **close).x  # noqa: B023
        assert_allclose(solve(y), expected, rtol=1e-2)


@pytest.mark.slow
def test_a_curved_valley_that_is_level_to_rounding_is_no_success():
    """The model is that of NIST's MGH17, where two large exponentials can all but cancel."""
    t, true = np.arange(0.0, 330, 10), np.array([0.375, 1.94, -1.46, 0.0129, 0.0221])
    model = lambda p: p[0] + p[1] * jnp.exp(-p[3] * t) + p[2] * jnp.exp(-p[4] * t)
    rng = np.random.default_rng(0)
    y = model(true) + 1.4e-3 * rng.normal(size=33)
    far = [50, 150, -100, 1, 2] * (1 + 0.1 * rng.normal(size=(100, 5)))
    fit = jax.vmap(lambda x0: oq.least_squares(lambda p: model(p) - y, x0))(np.vstack([true, far]))
    assert fit.success[0] and np.any(fit.status == oq.Status.ILL_CONDITIONED)
    assert_allclose(fit.value[fit.success], fit.value[0], rtol=1e-2)
