"""The status tells the truth, with default settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo

import optiq_optax as oq

TOLERANCE = {"float64": 1e-9, "float32": 1e-5}
# One worker runs all tests of a compiled solver.
solvers = pytest.mark.parametrize(
    ("method", "dtype"),
    [
        pytest.param(method, dtype, marks=[pytest.mark.xdist_group(method + dtype), *marks])
        for method, marks in (("sequential", [pytest.mark.slow]), ("block", []))
        for dtype in TOLERANCE
    ],
)


def is_least(case, value, dtype):
    return abs(value - case.expected) <= TOLERANCE[dtype] * max(1, abs(case.expected))


@solvers
@pytest.mark.parametrize("name", zoo.MINIMA)
def test_finds_the_minimum(name, method, dtype):
    result, value = zoo.solve(zoo.MINIMA[name], method, dtype)
    assert result.success, result
    assert is_least(zoo.MINIMA[name], value, dtype), value


@solvers
@pytest.mark.parametrize("name", zoo.NO_MINIMUM)
def test_says_why_there_is_no_minimum(name, method, dtype):
    case = zoo.NO_MINIMUM[name]
    result, _ = zoo.solve(case, method, dtype)
    if case.expected is None:
        assert result.status in (*zoo.NO_CAUSE, case.cause), result
    else:
        assert result.status == case.expected, result
        assert result.num_steps <= (0 if name.startswith("NaN") else 150)
    assert np.isfinite(result.x).all()
    assert np.isfinite(result.value) == (not name.startswith("NaN"))


@solvers
@pytest.mark.parametrize("name", zoo.TRAPS)
def test_a_kink_or_a_narrow_valley_is_no_excuse_for_a_false_success(name, method, dtype):
    result, value = zoo.solve(zoo.TRAPS[name], method, dtype)
    assert not result.success or is_least(zoo.TRAPS[name], value, dtype)


@solvers
@pytest.mark.parametrize("name", zoo.ONE_MINIMUM)
def test_scale_shift_and_units_change_neither_answer_nor_verdict(name, method, dtype):
    rng, decades = np.random.default_rng(0), 10 if dtype == "float64" else 4
    for _ in range(10):
        scale, *units = 10 ** rng.uniform(-decades, decades, 3)
        shift = scale * rng.normal() * 10 ** rng.uniform(0, decades - 1)
        result, value = zoo.solve(zoo.ONE_MINIMUM[name], method, dtype, scale, shift, units)
        assert result.success, (result, scale, shift, units)
        assert is_least(zoo.ONE_MINIMUM[name], value, dtype), (value, scale, shift, units)


@pytest.mark.xdist_group("published")
@pytest.mark.slow
def test_published_may_fail_but_never_falsely_succeeds():
    solved = 0
    for name, case in (zoo.MINIMA | zoo.NO_MINIMUM).items():
        result, value = zoo.solve(case, "published", "float64")
        solved += result.success
        if result.success:
            assert name in zoo.MINIMA and is_least(case, value, "float64"), name
    assert solved > len(zoo.MINIMA) / 2


@pytest.mark.xdist_group("gtol")
def test_gtol_replaces_the_size_test_but_not_the_curvature_check():
    saddles = [zoo.MINIMA[name] for name in ("into a saddle", "maximum", "quartic saddle")]
    endless = [zoo.NO_MINIMUM[name] for name in ("cubic", "start on an inflection", "pure saddle")]
    among = (*saddles, *endless, zoo.MINIMA["weibull"])

    def solve(case, gtol):
        return zoo.solve(case, "block", "float64", gtol=gtol, among=among)

    for case in saddles:
        result, value = solve(case, 1e-6)
        assert result.success and np.abs(result.grad).max() <= 1e-6
        assert is_least(case, value, "float64")
    assert not any(solve(case, 1e-6)[0].success for case in endless)

    loose, tight, impossible = (solve(among[-1], gtol)[0] for gtol in (1e-1, 1e-10, 0.0))
    assert loose.success and tight.success and loose.value > tight.value
    assert impossible.success == (not impossible.grad.any())
    assert impossible.num_steps < 200


@pytest.mark.slow
def test_leaves_a_saddle_that_only_a_product_of_four_variables_reveals():
    result = oq.minimize(lambda x: (jnp.prod(x[:4]) - 1) ** 2, jnp.zeros(6))
    assert result.success and result.value < 1e-10


@pytest.mark.slow
def test_separable_data_has_no_maximum_likelihood_fit_but_overlapping_data_has():
    def loss(w, features, signs):
        return jnp.sum(jnp.logaddexp(0, -signs * (features @ w)))

    for seed in range(10):
        rng = np.random.default_rng(seed)
        features = rng.normal(size=(120, 5))
        score = features @ rng.normal(size=5)
        separable = oq.minimize(loss, jnp.zeros(5), (features, np.sign(score)))
        assert separable.status == oq.Status.ASYMPTOTE, seed
        noisy = np.sign(score + 2 * rng.logistic(size=120))
        assert oq.minimize(loss, jnp.zeros(5), (features, noisy)).success, seed
        # One rare category in which every label is the same.
        features[:, 0] = (np.arange(120) < 12) & (noisy > 0)
        assert oq.minimize(loss, jnp.zeros(5), (features, noisy)).status == oq.Status.ASYMPTOTE


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.slow
def test_a_redundant_parameterisation_is_a_success(dtype):
    def normalised(p, features, target):
        return jnp.sum((features @ p[:3] / jnp.linalg.norm(p[:3]) * p[3] - target) ** 2)

    def normal_equations(x, gram, moment):
        return x @ gram @ x / 2 - moment @ x

    with jax.enable_x64(dtype == "float64"):
        for seed in range(12):
            rng = np.random.default_rng(seed)
            features, target = rng.normal(size=(30, 3)), rng.normal(size=30)
            least = np.linalg.lstsq(features, target)[1][0]
            result = oq.minimize(normalised, rng.normal(size=4), (features, target))
            assert result.success and result.value == pytest.approx(least, rel=1e-5), seed
            wide = features @ rng.normal(size=(3, 5))
            data = wide.T @ wide, wide.T @ target
            result = oq.minimize(normal_equations, rng.normal(size=5), data)
            misfit = np.sum((wide @ result.x - target) ** 2)
            assert result.success and misfit == pytest.approx(least, rel=1e-5), seed


def test_max_steps_returns_the_best_point_so_far():
    case = zoo.MINIMA["rosenbrock"]
    result = oq.minimize(lambda x: case.f(*x), case.start, max_steps=3)
    assert result.status == oq.Status.MAX_STEPS and result.num_steps == 3
    assert result.value < case.f(*case.start)
    assert "max_steps" in result.message and "MAX_STEPS" in repr(result)
    with pytest.raises(RuntimeError, match="MAX_STEPS"):
        result.raise_if_failed()
