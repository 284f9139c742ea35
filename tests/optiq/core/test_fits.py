"""Ordinary fits on raw data, judged by NumPy in float64 on centred data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.scipy.special import expit, gammaln, xlogy
from numpy.testing import assert_allclose, assert_array_equal

import optiq_optax as oq

DTYPES = pytest.mark.parametrize("dtype", ["float32", "float64"])
ROWS, FITS = 150, 20


def logistic(w, features, labels):
    score = features @ w
    return jnp.sum(jnp.logaddexp(0, score) - labels * score)


def squares(w, features, targets):
    return jnp.sum((features @ w - targets) ** 2)


def fit_each(loss, features, observed, dtype):
    solve = lambda *data: oq.minimize(loss, np.zeros(features.shape[-1], dtype), data)
    with jax.enable_x64(dtype == "float64"):
        return jax.device_get(jax.vmap(solve)(features.astype(dtype), observed.astype(dtype)))


def powers_of_years(rng, degree, others=0):
    """Raw columns, and an orthonormal basis of the same space."""
    years = rng.integers(1995, 2025, (FITS, ROWS, 1)).astype(float)
    extra = rng.normal(size=(FITS, ROWS, others)).astype("float32")
    raw, centred = (t ** np.arange(degree + 1) for t in (years, (years - 2010) / 10))
    return np.dstack([raw, extra]), np.linalg.qr(np.dstack([centred, extra]))[0]


def logistic_scores(basis, labels):
    """Those of the maximum-likelihood fit, by Newton's method."""
    score = np.zeros(ROWS)
    for _ in range(20):
        p = scipy.special.expit(score)
        score -= basis @ np.linalg.solve(basis.T * (p * (1 - p)) @ basis, basis.T @ (p - labels))
    return score


# Past 15 variables the basis comes from LAPACK, and past 64 the Hessian comes in batches.
@pytest.mark.parametrize(("degree", "others"), [(1, 0), (2, 0), (2, 14)])
def test_logistic_fit_on_raw_years_in_float32(degree, others):
    rng = np.random.default_rng(degree)
    features, basis = powers_of_years(rng, degree, others)
    labels = rng.random((FITS, ROWS)) < np.asarray(
        expit(8 * basis[..., 1] + 5 * basis[..., degree])
    )
    result = fit_each(logistic, features, labels, "float32")
    assert_array_equal(result.status, oq.Status.CONVERGED)
    for x, raw, *data in zip(result.x, features, basis, labels, strict=True):
        assert_allclose(raw @ x.astype(float), logistic_scores(*data), atol=0.05)


@pytest.mark.parametrize(
    ("degree", "others", "dtype", "status"),
    [
        (2, 0, "float32", oq.Status.CONVERGED),
        (2, 70, "float32", oq.Status.CONVERGED),
        (3, 0, "float64", oq.Status.CONVERGED),
        (3, 0, "float32", oq.Status.ILL_CONDITIONED),
    ],
)
@pytest.mark.slow
def test_polynomial_trend_is_right_or_says_that_the_dtype_cannot_tell(
    degree, others, dtype, status
):
    rng = np.random.default_rng(degree)
    features, basis = powers_of_years(rng, degree, others)
    targets = 400 + 30 * basis[..., 1 : degree + 1].sum(-1) + rng.normal(size=(FITS, ROWS))
    result = fit_each(squares, features, targets, dtype)
    assert_array_equal(result.status, status)
    if status == oq.Status.CONVERGED:
        least = [np.linalg.lstsq(*data)[1][0] for data in zip(basis, targets, strict=True)]
        reached = np.sum((np.einsum("kij,kj->ki", features, result.x) - targets) ** 2, axis=1)
        # Rounding x to float32 moves each prediction by a few hundredths.
        assert_allclose(reached, least, atol=ROWS * 0.05**2)
    else:
        assert "centre the data" in result.message and "float64" in result.message


def test_a_weak_cubic_trend_that_float32_cannot_see_is_no_success():
    rng = np.random.default_rng(0)
    features = powers_of_years(rng, 3)[0]
    targets = 400 + ((features[..., 1] - 2010) / 10) ** 3 + rng.normal(size=(FITS, ROWS))
    status = fit_each(squares, features, targets, "float32").status
    assert_array_equal(status, oq.Status.ILL_CONDITIONED)


@pytest.mark.slow
def test_an_ill_conditioned_fit_has_its_plain_hessian_and_a_derivative():
    rng = np.random.default_rng(0)
    features = np.vander(rng.integers(2018, 2025, ROWS), 2).astype("float32")
    targets = rng.normal(size=ROWS).astype("float32")
    fit = lambda targets: oq.minimize(squares, np.zeros(2), (features, targets))
    assert_allclose(fit(targets).hessian, 2 * features.T.astype(float) @ features, rtol=1e-5)
    expected = np.linalg.pinv(features.astype(float))[0]
    slope = jax.grad(lambda targets: fit(targets).x[0])(targets)
    assert_allclose(slope, expected, atol=1e-2 * np.abs(expected).max())


@DTYPES
def test_a_separated_reference_category_is_an_asymptote_and_a_redundant_one_is_not(dtype):
    rng = np.random.default_rng(0)
    features = np.dstack([np.ones((FITS, ROWS, 3)), rng.normal(size=(FITS, ROWS))])
    labels = rng.random((FITS, ROWS)) < 0.5
    features[..., 1] = np.arange(ROWS) % 2
    features[..., 2] = 1 - features[..., 1]
    assert_array_equal(fit_each(logistic, features, labels, dtype).status, oq.Status.CONVERGED)
    features[..., 2] = (np.arange(ROWS) >= 20) | ~labels
    assert_array_equal(fit_each(logistic, features, labels, dtype).status, oq.Status.ASYMPTOTE)


@DTYPES
def test_entropy_reaches_minima_next_to_a_bound_on_which_it_is_not_finite(dtype):
    costs = np.random.default_rng(0).uniform(-3, 30, (FITS, 6)).astype(dtype)
    entropy = lambda x, cost: jnp.sum(xlogy(x, x) + cost * x)
    with jax.enable_x64(dtype == "float64"):
        start = np.full(6, 0.5, dtype)
        result = jax.vmap(lambda cost: oq.minimize(entropy, start, (cost,), bounds=(0, 1)))(costs)
    best = np.minimum(np.exp(-1 - costs.astype(float)), 1)
    assert_array_equal(result.status, oq.Status.CONVERGED)
    assert_allclose(result.value, np.sum(best * (np.log(best) + costs), axis=1), rtol=1e-5)


@pytest.mark.slow
def test_a_value_that_becomes_rounding_noise_is_no_success(x64):
    """Counts with too little spread: the negative binomial tends to the Poisson."""
    counts = np.random.default_rng(1).binomial(8, 0.5, 80).astype(float)

    def loss(p):
        mean, size = jnp.exp(p)
        share = size / (size + mean)
        ways = gammaln(counts + size) - gammaln(size) - gammaln(counts + 1)
        return -jnp.sum(ways + size * jnp.log(share) + counts * jnp.log(mean / (size + mean)))

    result = oq.minimize(loss, [0.0, 0.0])
    assert result.status in (oq.Status.STALLED, oq.Status.ILL_CONDITIONED, oq.Status.ASYMPTOTE)
    assert_allclose(result.value, -scipy.stats.poisson.logpmf(counts, counts.mean()).sum(), 1e-3)


# From NIST's Statistical Reference Datasets: x and y, the far start, and the certified values.
ROSZMAN1 = """
    -4868.68 -4868.09 -4867.41 -3375.19 -3373.14 -3372.03 -2473.74 -2472.35 -2469.45 -1894.65
    -1893.4 -1497.24 -1495.85 -1493.41 -1208.68 -1206.18 -1206.04 -997.92 -996.61 -996.31
    -834.94 -834.66 -710.03 -530.16 -464.17
    0.252429 0.252141 0.251809 0.297989 0.296257 0.295319 0.339603 0.337731 0.33382 0.38951
    0.386998 0.438864 0.434887 0.427893 0.471568 0.461699 0.461144 0.513532 0.506641 0.505062
    0.535648 0.533726 0.568064 0.612886 0.624169
"""
MGH10 = """
    50 55 60 65 70 75 80 85 90 95 100 105 110 115 120 125
    34780 28610 23650 19630 16370 13720 11540 9744 8261 7030 6005 5147 4427 3820 3307 2872
"""


@pytest.mark.parametrize(
    ("data", "model", "start", "certified"),
    [
        (
            ROSZMAN1,
            lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / np.pi,
            [0.1, -1e-5, 1000, -100],
            [2.0196866396e-01, -6.1953516256e-06, 1.2044556708e03, -1.8134269537e02],
        ),
        (
            MGH10,
            lambda b, x: b[0] * jnp.exp(b[1] / (x + b[2])),
            [2, 400_000, 25_000],
            [5.6096364710e-03, 6.1813463463e03, 3.4522363462e02],
        ),
    ],
    ids=["Roszman1", "MGH10"],
)
def test_nist_from_the_far_start(data, model, start, certified, x64):
    x, y = np.array(data.split(), float).reshape(2, -1)
    result = oq.minimize(lambda b: jnp.sum((model(b, x) - y) ** 2), start)
    assert result.status == oq.Status.CONVERGED
    assert_allclose(result.x, certified, rtol=1e-8)
