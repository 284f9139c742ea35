"""Standard errors from `minimize` in float32, against the information matrix in float64."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from statsmodels.genmod.families import Binomial, Poisson
from statsmodels.genmod.generalized_linear_model import GLM

import optiq_optax as oq


def likelihood(w, design, y, is_logit):
    """The keys are not in the order in which JAX sorts them."""
    z = design @ jnp.concatenate([w["slopes"], w["last"][None]])
    return jnp.sum(jnp.where(is_logit, jnp.logaddexp(0, z), jnp.exp(z)) - y * z)


def sample(seed, is_logit):
    """An intercept, a year, an income and a group, none of them centred."""
    random = np.random.default_rng(seed)
    year, group = np.round(random.normal(2010, 4, 500)), random.integers(2, size=500)
    design = np.c_[np.ones(500), year, np.exp(random.normal(10, 0.5, 500)), group]
    z = 0.1 * (year - 2010) + 0.5 * group
    return design, 1.0 * (random.binomial(1, expit(z)) if is_logit else random.poisson(np.exp(z)))


def reference(design, y, is_logit):
    """Newton's method, with the errors from a QR factor."""
    w = np.zeros(design.shape[1])
    for _ in range(30):
        mean = (expit if is_logit else np.exp)(design @ w)
        root = np.sqrt(mean * (1 - is_logit * mean))
        inverse = np.linalg.inv(np.linalg.qr(design * root[:, None], "r"))
        w += inverse @ inverse.T @ design.T @ (y - mean)
    return np.linalg.norm(inverse, axis=1)


def fit(design, y, is_logit, top=np.inf):
    start, bounds = {"slopes": np.zeros(4), "last": 0.0}, {"last": (None, top)}
    result = oq.minimize(likelihood, start, (design, y, np.asarray(is_logit)), bounds=bounds)
    errors = result.raise_if_failed().standard_errors()
    return result, np.r_[errors["slopes"], errors["last"]]


@pytest.mark.parametrize("is_logit", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_errors_on_raw_data(seed, is_logit):
    design, y = sample(seed, is_logit)
    design = np.c_[design, (design[:, 1] - 2000) ** 2]
    result, errors = fit(design, y, is_logit)
    assert_allclose(errors, reference(design, y, is_logit), rtol=5e-3)
    assert_allclose(np.diag(result.covariance()), np.roll(errors, 1) ** 2, rtol=1e-5)


def test_a_variable_on_its_bound_has_none_and_counts_as_fixed():
    design, y = sample(0, True)
    result, errors = fit(design[:, [0, 1, 2, 2, 3]] ** [1, 1, 1, 0.1, 1], y, True, top=0.0)
    assert result.at_bound["last"] == 1 and not result.at_bound["slopes"].any()
    expected = reference(design[:, [0, 1, 2, 2]] ** [1, 1, 1, 0.1], y, True)
    assert_allclose(errors, [*expected, np.nan], rtol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_undetermined_variables_have_infinite_errors(seed):
    design, y = sample(seed, False)
    design[:, 1] -= 2000
    expected = reference(design, y, False)
    trapped = fit(np.c_[design, 1 - design[:, 3]], y, False)[1]
    assert_allclose(trapped, [np.inf, *expected[1:3], np.inf, np.inf], rtol=5e-3)
    unused = fit(np.c_[design, 0 * y], y, False)[1]
    assert_allclose(unused, [*expected, np.inf], rtol=5e-3)


@pytest.mark.slow
def test_only_a_product_is_determined():
    t = np.linspace(0, 2, 40)
    y = 3 * np.exp(-1.5 * t) + 0.01 * np.cos(40 * t)
    product = oq.least_squares(lambda p: p[0] * p[1] * jnp.exp(-p[2] * t) - y, [1, 2, 1])
    plain = oq.least_squares(lambda p: p[0] * jnp.exp(-p[1] * t) - y, [1, 1])
    assert_allclose(product.standard_errors(), [np.inf, np.inf, plain.standard_errors()[1]], 1e-3)


@pytest.mark.parametrize("is_logit", [True, False])
def test_fits_match_statsmodels(is_logit):
    design, y = sample(3, is_logit)
    design = np.c_[design, design[:, 3] * (design[:, 1] - 2010)]
    expected = GLM(y, design, Binomial() if is_logit else Poisson()).fit()
    result, errors = fit(design, y, is_logit)
    assert_allclose(errors, expected.bse, rtol=2e-3)
    found = np.r_[result.x["slopes"], result.x["last"]]
    assert_allclose(found / errors, expected.tvalues, atol=0.01)
