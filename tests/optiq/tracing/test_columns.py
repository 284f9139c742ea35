"""Reading a column gives what the product would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from optiq_optax._optiq.tracing import columns

A, B = np.random.default_rng(0).normal(size=(2, 5, 12))
LINEAR = {
    "matrix times vector": lambda v: jnp.dot(A, v),
    "vector times matrix": lambda v: v @ A.T,
    "parts": lambda v: jnp.dot(A[:, :7], v[:7]) + jnp.dot(B[:, 7:], v[7:]),
    "weights of a layer": lambda v: jnp.dot(A[:, :4], v.reshape(3, 4).T),
    "batch": lambda v: jnp.einsum("bij,bj->bi", np.stack([A, B])[..., :6], v.reshape(2, 6)),
    "two summed axes": lambda v: jnp.einsum("ijk,jk->i", A.reshape(5, 3, 4), v.reshape(3, 4)),
    "inside jit": jax.jit(lambda v: jnp.dot(B.T, jnp.dot(A, v))),
    "after a sum": lambda v: jnp.dot(A, jnp.cumsum(v)),
}


@pytest.mark.parametrize("name", LINEAR)
def test_unit_vectors_and_others(name):
    @jax.jit
    def both(vectors, units):
        reading = columns.reading(LINEAR[name], vectors[0], units)
        return jax.vmap(reading)(vectors), jax.vmap(LINEAR[name])(vectors)

    assert_allclose(*both(3 * jnp.eye(12), True), atol=1e-5)
    assert_allclose(*both(jnp.tri(12), False), atol=1e-5)


def test_only_one_column_is_read():
    matrix = np.array([[1.0, np.nan], [2.0, np.nan]])
    reading = columns.reading(lambda v: jnp.dot(matrix, v), jnp.zeros(2), jnp.array(True))
    assert_allclose(reading(jnp.array([1.0, 0.0])), [1, 2])
