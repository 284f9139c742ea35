"""Solves that form no matrix, against closed forms, SciPy and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
import scipy.optimize
import zoo
from numpy.testing import assert_allclose

import optiq_optax as oq
from optiq_optax._optiq.curvature import conjugate

N = 20_000


def smoothing(x, seen, units):
    x = x / units
    return jnp.sum((x - seen) ** 2) / 2 + 5 * jnp.sum(jnp.diff(x) ** 2)


def smoothed(seen):
    bands = np.array([[-10.0], [21.0]]).repeat(seen.size, axis=1)
    bands[1, [0, -1]] = 11
    return scipy.linalg.solveh_banded(bands, seen)


@pytest.mark.parametrize("decades", [0, 3])
def test_a_large_problem_needs_no_option_in_any_units(decades):
    rng = np.random.default_rng(0)
    seen, units = rng.normal(size=N), 10 ** rng.uniform(-decades, decades, N)
    result = oq.minimize(smoothing, np.zeros(N), (seen, units), history=True, max_steps=100)
    assert result.status == oq.Status.CONVERGED
    assert result.hessian is None and np.all(result.quiescent)
    assert_allclose(result.x / units, smoothed(seen), atol=1e-4)
    values = result.history.value[: result.num_steps + 1]
    assert values[-1] == result.value and values[1] < values[0]
    with pytest.raises(ValueError, match="hessian='dense'"):
        result.covariance()


@pytest.mark.parametrize("seed", range(5))
def test_conjugate_gradients_solve_a_block_or_meet_its_negative_curvature(seed, x64):
    rng = np.random.default_rng(seed)
    vectors, rhs = np.linalg.qr(rng.normal(size=(40, 40)))[0], rng.normal(size=40)
    matrix, block = vectors * np.geomspace(1e-2, 1, 40) @ vectors.T, rng.uniform(size=40) < 0.8
    inside = np.ix_(block, block)
    last, solved = _iterate(matrix, block / np.diag(matrix), rhs)
    assert solved and not np.any(last.solution[~block])
    assert_allclose(last.solution[block], np.linalg.solve(matrix[inside], rhs[block]), rtol=1e-6)

    matrix -= 1.01 * np.linalg.eigvalsh(matrix[inside])[0] * np.eye(40)
    last, solved = _iterate(matrix, block / np.diag(matrix), rhs)
    assert not solved and last.direction @ matrix @ last.direction < 0


@jax.jit
def _iterate(matrix, inverse, rhs):
    return conjugate.solve(lambda vector: matrix @ vector, inverse, rhs, 1e-10, 500)


@pytest.mark.slow
@pytest.mark.parametrize("gtol", [None, 1e-5])
def test_it_leaves_a_saddle_whose_way_out_is_along_no_axis(gtol):
    n = 250_000
    way, stiffness = np.random.default_rng(0).normal(size=n), np.geomspace(1, 100, n)
    way /= np.linalg.norm(way)

    def fun(x):
        along = jnp.dot(way, x)
        return jnp.sum(stiffness * (x - along * way) ** 2) / 2 + (along**2 - 1) ** 2 / 40

    result = oq.minimize(fun, np.zeros(n), gtol=gtol)
    assert result.status == oq.Status.CONVERGED
    assert abs(way @ result.x) == pytest.approx(1, abs=1e-2)


@pytest.mark.slow
def test_separable_data_has_no_minimum_and_a_penalty_gives_it_one():
    rng = np.random.default_rng(0)
    signed = rng.normal(size=(100, 1000))

    def loss(w, penalty):
        return jnp.sum(jax.nn.softplus(-jnp.dot(signed, w))) + penalty * w @ w

    statuses = [
        oq.minimize(loss, np.zeros(1000), (penalty,), hessian="matrix_free").status
        for penalty in (0.0, 1e-3)
    ]
    assert statuses == [oq.Status.ASYMPTOTE, oq.Status.CONVERGED]


@pytest.mark.slow
def test_bounded_least_squares_and_its_derivative(x64):
    rng = np.random.default_rng(0)
    matrix, seen, change = rng.normal(size=(400, 300)), *rng.normal(size=(2, 400))

    def fit(seen):
        residuals = lambda x: matrix @ x - seen
        return oq.least_squares(residuals, np.ones(300), bounds=(0, None), hessian="matrix_free").x

    x, slope = jax.jvp(fit, (seen,), (change,))
    expected = scipy.optimize.nnls(matrix, seen)[0]
    assert_allclose(x, expected, atol=1e-9)
    assert_allclose(slope[expected > 0], np.linalg.lstsq(matrix[:, expected > 0], change)[0], 1e-6)
    assert not np.any(slope[expected == 0])


@pytest.mark.slow
def test_optiq_takes_many_parameters():
    seen = np.random.default_rng(0).normal(size=N)
    loss, optimizer = lambda params: smoothing(params["x"], seen, 1.0), oq.optiq()

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params), state, params, value_fn=loss)
        return optax.apply_updates(params, updates), state

    params = {"x": jnp.zeros(N)}
    state = optimizer.init(params)
    for _ in range(30):
        params, state = step(params, state)
    assert state.status == oq.Status.CONVERGED
    assert_allclose(params["x"], smoothed(seen), atol=1e-4)


@pytest.mark.slow
def test_scipy_method_takes_many_variables_with_only_a_gradient():
    seen = np.random.default_rng(0).normal(size=N)

    def fun(x):
        slopes = np.diff(x)
        grad = x - seen - 10 * np.diff(slopes, prepend=0, append=0)
        return np.sum((x - seen) ** 2) / 2 + 5 * slopes @ slopes, grad

    result = scipy.optimize.minimize(fun, np.zeros(N), jac=True, method=oq.scipy_method)
    assert result.success and result.hess is None
    assert_allclose(result.x, smoothed(seen), atol=1e-8)


@pytest.mark.slow
def test_small_traps_among_many_variables_are_no_false_success():
    cases = [zoo.MINIMA["a hair from a saddle"], zoo.MINIMA["a hair from a rotated saddle"]]
    cases += [zoo.NO_MINIMUM["bump"], zoo.NO_MINIMUM["rotated exp"]]
    branches = [lambda x, case=case: case.f(*x) for case in cases]

    def fun(x, index):
        rest = np.geomspace(0.1, 10, 30) @ (x[2:] - 1) ** 2
        return jax.lax.switch(index, branches, x[:2]) + rest

    solve = jax.jit(lambda x0, index: oq.minimize(fun, x0, (index,), hessian="matrix_free"))
    for index, case in enumerate(cases):
        result = solve(np.r_[case.start, np.zeros(30)], index)
        assert result.success == (index < 2), index
        assert index >= 2 or result.value < 1e-6
