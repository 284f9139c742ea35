"""Solves on sharded arrays. The test runs this file again, on four CPU devices."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from numpy.testing import assert_allclose

import optiq_optax as oq

DATA = np.array([[1.0, 2.0], [3.0, 5.0]], "float32")


@pytest.mark.slow
def test_shard_map():
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    settings["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, __file__], env=os.environ | settings, check=True, timeout=300)


def on_mesh(function, out_specs):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    return jax.shard_map(function, mesh=mesh, in_specs=P("a", "b"), out_specs=out_specs)


def each_device_has_its_own_problem():
    def solve(data):
        def fun(x):
            score = lax.scan(lambda total, _: (total + x * data, None), 0 * data, length=2)[0]
            return jnp.sum(jax.nn.softplus(score) - 0.75 * score)

        return oq.minimize(fun, jnp.zeros((1, 1)), bounds=(-9, 9)).x

    x, slope = jax.jit(lambda d: jax.jvp(on_mesh(solve, P("a", "b")), (d,), (d,)))(DATA)
    assert_allclose([x, -slope], [np.log(3) / 2 / DATA] * 2, rtol=1e-5)


def devices_share_a_problem(axes, out_specs, expected):
    def solve(data):
        return oq.minimize(lambda x: lax.psum(jnp.sum((x - data) ** 2), axes), jnp.zeros(1)).x

    x, pull_back = jax.vjp(jax.jit(on_mesh(solve, out_specs)), DATA)
    assert_allclose(x, expected, rtol=1e-5)
    assert_allclose(pull_back(jnp.ones_like(x))[0], len(expected) / 4, rtol=1e-5)


def sharded_variables_are_refused():
    solve = lambda x0: oq.minimize(lambda x: lax.psum(jnp.sum(x**2), "b"), x0).x
    with pytest.raises(ValueError, match="gather x0"):
        jax.jit(on_mesh(solve, P("a", "b")))(DATA)


def sharded_variables_stay_sharded(axis_type):
    mesh = jax.make_mesh((4,), ("a",), axis_types=(axis_type,))
    seen = np.random.default_rng(0).uniform(1, 2, (200, 100)).astype("float32")
    x0, target = jax.device_put((np.zeros_like(seen), seen), jax.NamedSharding(mesh, P("a")))
    result = oq.minimize(lambda x, y: jnp.sum(jnp.exp(x) - y * x), x0, (target,))
    assert result.success and result.x.sharding.is_equivalent_to(x0.sharding, 2)
    assert_allclose(result.x, np.log(seen), atol=1e-5)


if __name__ == "__main__":
    sharded_variables_stay_sharded(jax.sharding.AxisType.Auto)
    sharded_variables_stay_sharded(jax.sharding.AxisType.Explicit)
    each_device_has_its_own_problem()
    devices_share_a_problem("b", P("a"), DATA.mean(axis=1))
    devices_share_a_problem(("a", "b"), P(), [DATA.mean()])
    sharded_variables_are_refused()
