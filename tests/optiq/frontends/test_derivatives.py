"""Derivatives through a solve, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optiq_optax as oq

pytestmark = pytest.mark.usefixtures("x64")
THETA = np.array([2.0, 0.7])


def outputs(x, value, aux, hessian):
    return jnp.stack([x[0], x[1], value, aux, jnp.linalg.slogdet(hessian)[1]])


def solved(theta):
    """theta[0] goes in through `args`, and theta[1] through the closure."""

    def fun(x, rate):
        return jnp.exp(x[0]) - rate * x[0] + (x[1] - theta[1] * x[0]) ** 2, x[1] * rate

    result = oq.minimize(fun, jnp.zeros(2), (theta[0],), has_aux=True)
    return outputs(result.x, result.value, result.aux, result.hessian)


def closed_form(theta):
    rate, slope = theta
    x = jnp.log(rate) * jnp.array([1, slope])
    hessian = jnp.array([[rate + 2 * slope**2, -2 * slope], [-2 * slope, 2]])
    return outputs(x, rate - rate * x[0], x[1] * rate, hessian)


@pytest.mark.parametrize(
    "transform",
    [
        jax.jacfwd,
        jax.jacrev,
        lambda f: jax.jit(jax.hessian(f)),
        lambda f: jax.jit(jax.jacrev(jax.jacrev(f))),
        lambda f: lambda t: jax.jit(jax.vmap(jax.jacrev(f)))(jnp.stack([t, 2 * t])),
    ],
    ids=["forward", "reverse", "second order", "reverse twice", "vmap"],
)
@pytest.mark.slow
def test_x_value_aux_and_hessian(transform):
    assert_allclose(transform(solved)(THETA), transform(closed_form)(THETA), atol=1e-10)


def test_at_an_active_bound():
    def solve(theta):
        fun = lambda x: (x[0] - 5 * theta[0]) ** 2 + (x[1] - theta[0] * x[0] ** 2) ** 2
        result = oq.minimize(fun, jnp.zeros(2), bounds=(None, [theta[1], np.inf]))
        return jnp.append(result.x, result.value)

    def exact(theta):
        return jnp.array([theta[1], theta[0] * theta[1] ** 2, (theta[1] - 5 * theta[0]) ** 2])

    both = lambda f: jax.jit(lambda t: (jax.jacrev(f)(t), jax.hessian(f)(t)))(THETA)
    for ours, expected in zip(both(solve), both(exact), strict=True):
        assert_allclose(ours, expected, atol=1e-10)


def test_no_plausible_derivative_without_a_unique_minimum():
    @jax.jit
    def slopes(coupling, max_steps):
        def solve(t):
            fun = lambda x: jnp.cosh(x[0] + coupling * x[1] - t) + t**2
            return oq.minimize(fun, jnp.full(2, 9.0), max_steps=max_steps)

        return jax.grad(lambda t: solve(t).x[0])(1.5), jax.grad(lambda t: solve(t).value)(1.5)

    assert_allclose(slopes(0.0, 100), [1, 3])  # An unused variable does no harm.
    assert_allclose(slopes(1.0, 100), [np.nan, 3])  # A line of minima has one value, but no one x.
    assert np.isnan(slopes(0.0, 1)).all()
