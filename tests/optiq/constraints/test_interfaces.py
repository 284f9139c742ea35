"""Constraints through each interface and curvature form, against closed forms and peers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize as so
import scipy.sparse
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import optiq_optax as oq
from benchmarks.optiq import control
from benchmarks.problems import dispatch, power_flow


def nearest_in_disc(point, radius):
    return oq.minimize(
        lambda x, point, _: jnp.sum((x["at"] - point) ** 2),
        {"at": jnp.zeros(2)},
        (point, radius),
        inequalities=lambda x, _, r: {"disc": r**2 - jnp.sum(x["at"] ** 2), "far": x["at"] + 9},
    )


def outputs(point, radius):
    result = nearest_in_disc(point, radius)
    return result.x["at"], result.value, result.multipliers[1]["disc"]


def closed_form(point, radius):
    length = jnp.linalg.norm(point)
    return radius * point / length, (length - radius) ** 2, length / radius - 1


@pytest.mark.slow
@pytest.mark.parametrize("derive", [jax.jacrev, jax.hessian])
def test_x_value_and_multipliers_have_derivatives(derive, x64):
    inputs = jnp.array([3.0, 4.0]), 2.0
    ours, expected = (jax.jit(derive(f, (0, 1)))(*inputs) for f in (outputs, closed_form))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-9), ours, expected)


def test_pytrees_vmap_and_a_derivative_in_float32():
    points = jnp.array([[3.0, 4.0], [0.5, 0.0]])
    solve = jax.vmap(lambda point: jax.jvp(lambda r: nearest_in_disc(point, r), (2.0,), (1.0,)))
    result, slope = jax.jit(solve)(points)
    assert result.success.all() and result.multipliers[0] is None
    assert_allclose(result.x["at"], [[1.2, 1.6], [0.5, 0]], atol=1e-5)
    assert_allclose(result.grad["at"], 2 * (result.x["at"] - points), atol=1e-5)
    assert_allclose(result.multipliers[1]["disc"], [1.5, 0], atol=1e-5)
    assert_allclose(result.multipliers[1]["far"], np.zeros((2, 2)))
    assert_allclose(slope.multipliers[1]["disc"], [-1.25, 0], atol=1e-4)
    assert_allclose(slope.value, [-6, 0], rtol=1e-4)
    with pytest.raises(ValueError, match="no covariance"):
        result.standard_errors()


@pytest.mark.slow
def test_least_squares_on_the_simplex_and_its_derivative_by_differences(x64):
    rng = np.random.default_rng(0)
    matrix, seen, change = rng.normal(size=(30, 6)), *rng.normal(size=(2, 30))

    def fit(seen):
        return oq.least_squares(
            lambda w, row: row[0] @ w - row[1],
            np.ones(6),
            data=(matrix, seen),
            bounds=(0, None),
            equalities=lambda w: [w.sum() - 1, 3 * w.sum() - 3],
        )

    both = jax.jit(lambda seen: jax.jvp(fit, (seen,), (change,)))
    result, slope = both(seen)
    expected = so.nnls(np.vstack([matrix, np.full(6, 1e5)]), np.append(seen, 1e5))[0]
    assert result.success and 0 < np.count_nonzero(expected) < 6
    assert_allclose(result.x, expected, atol=1e-8)
    assert_allclose(result.residuals, matrix @ result.x - seen, atol=1e-12)
    ahead, behind = (both(seen + h * change)[0] for h in (1e-5, -1e-5))
    assert_allclose(slope.x, (ahead.x - behind.x) / 2e-5, atol=1e-7)
    assert_allclose(slope.value, (ahead.value - behind.value) / 2e-5, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", [{"sparsity": scipy.sparse.eye(200)}, {"hessian": "matrix_free"}], ids=str
)
def test_isotonic_regression(form):
    """The pattern is that of f alone."""
    seen = np.linspace(0, 9, 200) + np.random.default_rng(0).normal(size=200)
    result = oq.minimize(
        lambda x: jnp.sum((x - seen) ** 2), np.zeros(200), inequalities=jnp.diff, **form
    )
    assert result.success
    assert_allclose(result.x, so.isotonic_regression(seen).x, atol=1e-3)


@pytest.mark.slow
def test_optimal_power_flow_has_the_cost_and_prices_of_pypower(x64):
    from pypower.api import ppoption, runopf

    network, x0, bounds = dispatch.load("case30")
    constraints = {
        "equalities": dispatch.surplus,
        "inequalities": dispatch.headroom,
    }
    result = oq.minimize(dispatch.cost, x0, (network,), bounds=bounds, **constraints)
    case = power_flow.read_case("case30")
    expected = runopf(case, ppoption(VERBOSE=0, OUT_ALL=0, PDIPM_GRADTOL=1e-9, PDIPM_COMPTOL=1e-9))
    assert result.success and np.any(result.multipliers[1] > 0)
    assert_allclose(result.value, expected["f"], rtol=1e-7)
    assert_allclose(result.multipliers[0][0] / case["baseMVA"], expected["bus"][:, 13], rtol=1e-5)


def test_f_and_a_constraint_may_be_plain_numbers():
    constraints = {"equalities": lambda x: x @ x - 1, "inequalities": lambda x: 1.0}
    result = jax.eval_shape(lambda: oq.minimize(lambda x: 0.0, [1.0, 2.0], **constraints))
    assert [part.shape for part in (result.x, *result.multipliers)] == [(2,), (), ()]


def hs71(x):
    return float(x[0] * x[3] * np.sum(x[:3]) + x[2])


SPELLINGS = {
    "NumPy dicts": [
        {"type": "ineq", "fun": lambda x, least: float(np.prod(x)) - least, "args": (25,)},
        {"type": "eq", "fun": lambda x: np.array([np.dot(x, x) - 40]), "jac": lambda x: 2 * x},
    ],
    "objects": [
        so.NonlinearConstraint(lambda x: jnp.array([x @ x, x.prod()]), [40, 25], [40, np.inf]),
        so.LinearConstraint(scipy.sparse.csr_array(np.ones((1, 4))), 0, 99),
    ],
}


@pytest.mark.parametrize("name", ["NumPy dicts", pytest.param("objects", marks=pytest.mark.slow)])
def test_scipy_method_agrees_with_slsqp(name):
    problem = {"fun": hs71, "x0": [1, 5, 5, 1], "bounds": [(1, 5)] * 4}
    expected = so.minimize(**problem, constraints=SPELLINGS["NumPy dicts"], tol=1e-12)
    result = so.minimize(**problem, constraints=SPELLINGS[name], method=oq.scipy_method)
    assert result.success and result.maxcv < 1e-10
    assert_allclose(result.x, expected.x, atol=1e-6)
    assert_allclose(result.multipliers[:2], expected.multipliers, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"inequalities": lambda x: x >= 1}, TypeError, "inequalities has type bool.*a - b"),
        ({"equalities": lambda x: {"a": "x"}}, TypeError, r"equalities\['a'\] has type str"),
        ({"equalities": [jnp.sum]}, TypeError, "one function"),
        ({"equalities": jnp.sum, "hessian": jnp.diag}, ValueError, "curvature of equalities"),
    ],
)
def test_bad_constraints_name_their_cause(options, error, words):
    with pytest.raises(error, match=words):
        oq.minimize(lambda x: x @ x, [1.0, 2.0], **options)


@pytest.mark.parametrize(
    ("constraint", "error", "words"),
    [
        ({"type": "leq", "fun": np.sum}, ValueError, "'eq' or 'ineq'"),
        (so.LinearConstraint(np.ones(3), 0, 1), ValueError, "for 2 variables"),
        (so.NonlinearConstraint(np.sum, 1, 0), ValueError, "lb is above"),
        (so.NonlinearConstraint(np.sum, 0, 1, keep_feasible=True), ValueError, "keep_feasible"),
        ([np.sum], TypeError, "must be a dict"),
    ],
)
def test_bad_scipy_constraints_name_their_cause(constraint, error, words):
    with pytest.raises(error, match=words):
        oq.scipy_method(so.rosen, np.ones(2), constraints=constraint)


@pytest.mark.slow
def test_an_objective_with_only_a_reverse_rule_has_a_constrained_derivative(x64):
    def solve(total):
        def end(rates):
            return odeint(lambda y, _, k: -k * y, jnp.ones(2), jnp.array([0.0, 1.0]), rates)[1]

        result = oq.minimize(
            lambda k: end(k).sum(), [0.5, 1.0], equalities=lambda k: k.sum() - total
        )
        return result.x[0] + result.value

    assert_allclose(jax.grad(solve)(2.0), 0.5 - np.exp(-1), rtol=1e-5)


@pytest.mark.slow
def test_a_constraint_that_rounding_hides_at_the_first_minimum_is_still_met(x64):
    """The first φ is least at 0, where c is level."""
    result = oq.minimize(
        lambda x: x[0] ** 2 + 2 * x[1] ** 2,
        [0.5, 0.5],
        inequalities=lambda x: (x @ x) ** 2 + 0.01 * (x @ x) - 0.0272,
    )
    assert result.success
    assert_allclose(np.abs(result.x), [0.4, 0], atol=1e-8)


@pytest.mark.slow
def test_a_batch_of_control_problems_has_the_derivative_that_differences_give(x64):
    starts, weights = np.array([[0.8, 0.1], [-0.3, 0.2], [0.9, -0.2]]), np.array([5.0, 0.5])
    both = jax.jit(jax.value_and_grad(control.effort, has_aux=True))
    (_, results), grad = both(weights, starts)
    assert results.success.all() and np.any(results.multipliers[1] > 0)
    assert_allclose(jax.vmap(control.rollout)(results.x, starts)[:, -1], 0, atol=1e-10)
    ahead, behind = (
        [both(weights + h, starts)[0][0] for h in s * np.eye(2)] for s in (1e-5, -1e-5)
    )
    assert_allclose(grad, np.subtract(ahead, behind) / 2e-5, rtol=1e-6)


@pytest.mark.slow
def test_the_value_has_its_derivative_in_a_bound_with_a_differenced_hessian(x64):
    @jax.custom_vjp
    def square(x):
        return x @ x

    @jax.custom_jvp
    def twice(x):
        return x + x

    @twice.defjvp
    def no_second_derivative(primals, tangents):
        raise NotImplementedError

    square.defvjp(lambda x: (x @ x, x), lambda x, change: (change * twice(x),))

    def least(lower):
        constraint = {"equalities": lambda x: x.sum() - 3}
        return oq.minimize(square, jnp.full(3, 4.0), bounds=(lower, 9), **constraint).value

    # x is (l, (3 - l) / 2, (3 - l) / 2) for the first bound l.
    assert_allclose(jax.jit(jax.grad(least))(jnp.array([2.0, -9, -9])), [3, 0, 0], atol=1e-6)
