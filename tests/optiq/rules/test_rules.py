"""The step rules against their equations, on quadratics."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optiq_optax as oq
from optiq_optax._optiq.curvature.dense import DenseForm
from optiq_optax._optiq.rules import block, published, sequential
from optiq_optax._optiq.rules.rule import Model

pytestmark = pytest.mark.usefixtures("x64")
N = 6
NOBODY = np.zeros(N, bool)
segment = jax.jit(sequential.segment)
RULES = {sequential: sequential.SEQUENTIAL, block: block.BLOCK, published: published.PUBLISHED}
propose = {module: jax.jit(rule.propose) for module, rule in RULES.items()}


def quadratic(seed, lowest=0.1, n=N):
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.normal(size=(n, n)))[0]
    return basis * np.linspace(lowest, 5, n) @ basis.T, rng.normal(size=n)


def unit_model(hessian, grad):
    ones = jnp.ones(len(grad))
    curvature = DenseForm().blank(ones, jnp)._replace(entries=jnp.asarray(hessian))
    return Model(jnp.asarray(grad), curvature, curvature.diagonal(), ones > 0, ones, 0 * ones)


def flow(hessian, grad, q):
    """The velocity with the set q slaved to the rest."""
    velocity = np.where(q, 0, -grad)
    velocity[q] = -np.linalg.solve(hessian[q][:, q], (hessian @ velocity)[q])
    return velocity


def time_constants(velocity, acceleration, q):
    constants = velocity / np.where(q, np.nan, acceleration)
    return np.where(constants > 0, constants, np.inf)


@pytest.mark.parametrize("seed", range(8))
def test_each_admitted_gradient_is_zero_and_n_segments_reach_the_newton_point(seed):
    hessian, grad = quadratic(seed)
    local = unit_model(hessian, grad)
    path = sequential.start_path(local, NOBODY)
    step, q = np.zeros(N), NOBODY.copy()
    for _ in range(N):
        assert not path.done
        velocity = flow(hessian, grad + hessian @ step, q)
        constants = time_constants(velocity, hessian @ velocity, q)
        step = step + constants.min() * velocity
        q[constants.argmin()] = True

        before, path = local.decrease(path.step), segment(local, 1e6, path)
        assert_allclose(path.step, step, atol=1e-11)
        assert_array_equal(path.blocks.eliminated, q)
        assert_allclose((grad + hessian @ path.step)[q], 0, atol=1e-12)
        assert local.decrease(path.step) > before
    assert path.done
    assert_allclose(path.step, -np.linalg.solve(hessian, grad), atol=1e-11)


def test_a_released_variable_moves_again_and_a_kept_one_settles_first():
    hessian, everyone = np.diag(np.arange(1.0, N + 1)), ~NOBODY
    grad = np.array([0.01, 1, 0, 0, 0, 0])
    assert_array_equal(sequential.release(grad, everyone), grad < 0.1)
    proposal = propose[sequential](unit_model(hessian, grad), 0.1, everyone)
    assert_array_equal(proposal.quiescent, grad < 0.1)
    assert_allclose(proposal.step[:2], [-0.01, -np.sqrt(0.1**2 - 0.01**2)])


@pytest.mark.parametrize("seed", range(12))
def test_an_indefinite_model_falls_all_the_way_to_the_radius(seed):
    local, radius = unit_model(*quadratic(seed, lowest=-2)), 10.0 ** (seed % 3 - 1)
    proposal = propose[sequential](local, radius, NOBODY)
    assert local.decrease(proposal.step) > 0
    assert np.linalg.norm(proposal.step) <= radius * (1 + 1e-12)
    assert not proposal.quiescent.all()


@pytest.mark.parametrize("n", [N, 40])
def test_sequential_takes_the_newton_step_when_it_fits(n):
    hessian, grad = quadratic(0, n=n)
    proposal = propose[sequential](unit_model(hessian, grad), 1e3, np.zeros(n, bool))
    assert proposal.quiescent.all()
    assert_allclose(proposal.step, -np.linalg.solve(hessian, grad), rtol=1e-9)
    assert_allclose(proposal.factor.solve(grad), -proposal.step, rtol=1e-9)


def test_block_follows_its_equations():
    hessian, grad = quadratic(1)
    slow = np.array([1, 1e-3, 1, 1, 1e-3, 1])
    hessian, damping = hessian * slow * slow[:, None], 0.5
    q = np.abs(hessian).sum(axis=1) / damping > 0.25
    step = np.where(q, 0, -grad / damping)
    step[q] = -np.linalg.solve(
        hessian[q][:, q] + damping * np.eye(q.sum()), (grad + hessian @ step)[q]
    )
    proposal = propose[block](unit_model(hessian, grad), damping, NOBODY)
    assert_array_equal(proposal.quiescent, slow == 1)
    assert_allclose(proposal.step, step)


def test_block_shortens_the_time_step_until_the_block_is_definite():
    proposal = propose[block](unit_model(*quadratic(2, lowest=-2)), 0.01, NOBODY)
    assert 2 < 1 / proposal.time_step <= 8


def test_published_is_the_source_iteration_in_the_users_own_units():
    hessian, grad = quadratic(3)
    result = oq.minimize(
        lambda x: x @ hessian @ x / 2 + grad @ x, np.zeros(N), method="published", history="full"
    )
    x, q = np.zeros(N), NOBODY.copy()
    for k in range(1, 5):
        g = grad + hessian @ x
        velocity = flow(hessian, g, q)
        constants = time_constants(velocity, hessian @ np.where(q, 0, velocity), q)
        x = x + constants.min() * velocity
        q &= np.abs(velocity + g) <= 0.1 * np.abs(g).max()
        q[constants.argmin()] = True
        assert_allclose(result.history.x[k], x)
        assert_allclose(result.history.time_step[k], constants.min())
        assert_array_equal(result.history.quiescent[k], q)
