"""Fits that end on flat ground: a redundant one is a success, and a separated one is not."""

import collections

import jax.numpy as jnp
import numpy as np
import pytest

import optiq_optax as oq
from benchmarks.optiq import flat_fits

FAMILIES = flat_fits.families()
# In float32 these lose to rounding what tells a hinge from a tail, or a fall from noise.
BEYOND_FLOAT32 = ("hinge", "trough", "raw logistic: all rows")


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_the_status_is_the_true_one(dtype):
    verdicts = collections.Counter()
    for name, family in FAMILIES.items():
        if dtype == "float64" or not any(words in name for words in BEYOND_FLOAT32):
            for status in flat_fits.statuses(name, dtype, 10):
                verdicts[flat_fits.verdict(status, family.expected)] += 1
                assert (status == oq.Status.CONVERGED) == (
                    family.expected == oq.Status.CONVERGED
                ), name
    assert verdicts["right"] >= 0.99 * verdicts.total(), verdicts


@pytest.mark.parametrize(
    "name",
    ["raw logistic: all rows", *(f"raw {f}: reference category" for f in ("logistic", "softplus"))],
)
def test_a_tail_beside_a_year_is_no_success_in_float32(name):
    """Both directions are soft, and the terms of the gradient cancel."""
    assert oq.Status.CONVERGED not in flat_fits.statuses(name, "float32", 300)


def test_a_quadratic_that_is_unbounded_to_rounding_is_no_success():
    for name in ("trough", "trough through XᵀX"):
        statuses = set(flat_fits.statuses(name, "float32", 10))
        assert statuses <= {oq.Status.UNBOUNDED, oq.Status.ILL_CONDITIONED}


@pytest.mark.slow
def test_one_saturated_coefficient_among_many_is_seen():
    """Its gradient rounds to exactly 0, and it has a small share of any norm."""
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(600, 40)) / 6, rng.random(600) < 0.5
    features[:, 0] = (np.arange(600) < 30) & labels
    result = oq.minimize(flat_fits.logistic, jnp.zeros(40), (features, labels))
    assert result.status == oq.Status.ASYMPTOTE


def test_rounding_does_not_drive_x_along_a_line_of_minima(x64):
    rng = np.random.default_rng(0)
    for _ in range(10):
        features = rng.normal(size=(200, 2)) @ rng.normal(size=(2, 6))
        targets, x0 = rng.normal(size=200), rng.normal(size=6)
        result = oq.minimize(lambda w, a, b: jnp.sum((a @ w - b) ** 2), x0, (features, targets))
        nearest = x0 + np.linalg.lstsq(features, targets - features @ x0)[0]
        assert result.success
        np.testing.assert_allclose(result.x, nearest, atol=1e-3)
