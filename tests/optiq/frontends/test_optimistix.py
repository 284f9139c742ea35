import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
import scipy.sparse
import scipy.sparse.linalg
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose

import optiq_optax as oq
from optiq_optax.optimistix import OptiQMinimiser

pytestmark = pytest.mark.usefixtures("x64")


def valley(y, centre):
    return (centre - y[0]) ** 2 + 100 * (y[1] - y[0] ** 2) ** 2, {"sum": y[0] + y[1]}


def test_takes_the_steps_of_minimize_and_honours_its_tolerances():
    start, centre = (jnp.array(-1.2), jnp.array(1.0)), jnp.array(2.0)
    whole = oq.minimize(valley, start, centre, has_aux=True, history="full")
    exact, loose = (
        optx.minimise(valley, OptiQMinimiser(tol, tol), start, centre, has_aux=True)
        for tol in (jnp.array(0.0), jnp.array(1e-2))
    )
    # The two are compiled apart, so the steps that only move x by its rounding may differ.
    early = optx.minimise(
        valley, OptiQMinimiser(0.0, 0.0), start, centre, has_aux=True, max_steps=5, throw=False
    )
    steps = int(early.state.solve.num_steps)
    assert_allclose(early.value, np.array(whole.history.x)[:, steps], rtol=1e-9)
    assert 3 < steps < whole.num_steps - 3
    assert_allclose([*exact.value, exact.aux["sum"]], [2, 4, 6], rtol=1e-12)
    assert loose.stats["num_grads"] < exact.stats["num_grads"]
    assert_allclose(loose.value, [2, 4], rtol=2e-2)


@pytest.mark.slow
def test_result_codes_in_a_batch():
    def solve(c):
        fn = lambda y, c: c[0] * y**2 + c[1] * y
        return optx.minimise(fn, OptiQMinimiser(1e-8, 1e-8), 1.0, c, throw=False).result

    results = jax.vmap(solve)(jnp.array([[1, 1], [0, 1], [jnp.nan, 0]]))
    for lane, name in enumerate(["successful", "nonlinear_divergence", "nonfinite"]):
        assert (results == getattr(optx.RESULTS, name))[lane]


def test_max_steps():
    solution = optx.minimise(
        valley,
        OptiQMinimiser(1e-8, 1e-8),
        jnp.zeros(2),
        9.0,
        has_aux=True,
        max_steps=2,
        throw=False,
    )
    assert solution.result == optx.RESULTS.nonlinear_max_steps_reached


@pytest.mark.parametrize("adjoint", [optx.ImplicitAdjoint(), optx.RecursiveCheckpointAdjoint()])
@pytest.mark.slow
def test_adjoints(adjoint):
    def height(centre):
        solver = OptiQMinimiser(1e-10, 1e-10)
        return optx.minimise(
            valley, solver, jnp.zeros(2), centre, has_aux=True, adjoint=adjoint
        ).value[1]

    assert_allclose(jax.jit(jax.grad(height))(jnp.array(1.5)), 3)


@pytest.mark.slow
def test_the_best_iterate_has_the_derivative_from_any_start():
    def fit(centre, start):
        fn = lambda y, centre: (jnp.log1p((y - centre**2) ** 2), 2 * y)  # Concave far out.
        solver = optx.BestSoFarMinimiser(OptiQMinimiser(1e-10, 1e-10))
        adjoint = optx.RecursiveCheckpointAdjoint()
        solution = optx.minimise(fn, solver, start, centre, has_aux=True, adjoint=adjoint)
        return solution.value + solution.aux

    slope = jax.jit(jax.grad(fit))
    for start in (-50.0, 1.5**2, 1.5**2 + 1e-12):  # Far away, at the minimum, and all but there.
        assert_allclose(slope(1.5, start), 9, rtol=1e-6)


@pytest.mark.slow
def test_every_form_of_sparsity_and_a_derivative_with_no_dense_matrix():
    n = 3000
    matrix = scipy.sparse.diags_array([-1.0, 3, -1], offsets=[-1, 0, 1], shape=(n, n)).tocsr()
    fn = lambda y, pull: 1.5 * y @ y - y[1:] @ y[:-1] - pull @ y
    pull = np.random.default_rng(0).normal(size=n)
    expected = scipy.sparse.linalg.spsolve(matrix, pull)
    adjoint = optx.RecursiveCheckpointAdjoint()

    def solve(data, sparsity=matrix):
        solver = OptiQMinimiser(1e-10, 1e-10, sparsity=sparsity)
        return optx.minimise(fn, solver, jnp.zeros(n), data, adjoint=adjoint).value

    for sparsity in (matrix, scipy.sparse.coo_matrix(matrix), BCOO.from_scipy_sparse(matrix)):
        assert_allclose(solve(pull, sparsity), expected, atol=1e-10)
    derivative = jax.jit(jax.grad(lambda data: solve(data) @ pull)).lower(pull)
    assert f"{n}x{n}" not in derivative.as_text()
    assert_allclose(derivative.compile()(pull), expected, atol=1e-10)
