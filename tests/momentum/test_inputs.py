"""Unusual leaves, the size of the state, and errors."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optiq_optax as oq
from tests.momentum.reference import (
    adaptive,
    assert_close,
    assert_follows_rule,
    at,
    every_variant,
    exact_variants,
    replay,
    sequences,
)


@every_variant
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_computed_in_float32(variant, dtype):
    grads, params = sequences(dtype=dtype)
    grads["w"][3] = 1e4  # Its square overflows float16.
    directions, stats = replay(variant.scale_by(), grads, params)
    expected, expected_stats = variant.expected(grads, params)
    assert directions["w"].dtype == dtype
    assert_close(directions, expected, float(jnp.finfo(dtype).eps))
    np.testing.assert_allclose(stats.beta, expected_stats.beta, rtol=3e-5)


@every_variant
def test_complex_scalar_empty_and_none_leaves_under_strict_promotion(variant):
    grads, params = sequences({"scalar": (), "empty": (0, 3), "hollow": (2, 0), "z": (2, 3)})
    for tree in (grads, params):
        tree |= {"z": tree["z"] + 1j * tree["z"][:, ::-1], "none": None}
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_follows_rule(variant, grads, params)


@every_variant
def test_mixed_precisions_keep_their_dtypes(variant):
    grads, params = sequences()
    for tree in (grads, params):
        tree["b"] = tree["b"].astype(np.float64)
    with jax.enable_x64():
        directions, _ = replay(variant.scale_by(), grads, params)
    assert (directions["b"].dtype, directions["w"].dtype) == (np.float64, np.float32)
    assert_close(directions, variant.expected(grads, params)[0])


@every_variant
def test_a_gradient_of_none_freezes_its_parameter(variant):
    grads, params = sequences()
    directions, _ = replay(variant.scale_by(), grads | {"b": None}, params)
    expected, _ = variant.expected(grads | {"b": 0 * grads["b"]}, params)
    assert directions["b"] is None
    assert_close(directions, expected[:, 3:])


@every_variant
@pytest.mark.parametrize("params", [{}, {"a": None, "b": jnp.zeros(0)}])
def test_a_tree_without_coordinates(variant, params):
    optimizer = variant.optimizer(0.1)
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    assert jax.tree.structure(updates) == jax.tree.structure(params)


@every_variant
def test_python_floats_without_jit(variant):
    grads, params = sequences({"x": (2,)}, steps=12)
    optimizer = variant.scale_by()
    state, directions = optimizer.init([0.0, 0.0]), []
    for grad, point in zip(grads["x"].tolist(), params["x"].tolist(), strict=True):
        direction, state = optimizer.update(grad, state, point)
        directions.append(direction)
    assert_close(np.array(directions), variant.expected(grads, params)[0])


@exact_variants
@pytest.mark.parametrize(
    "settings, limit",
    [({}, 52), ({"history_dtype": jnp.bfloat16}, 38), ({"variance_sensitivity": 0}, 16)],
)
def test_bytes_a_parameter(variant, settings, limit):
    state = variant.optimizer(0.1, **settings).init(jnp.zeros((10, 10)))
    arrays = [x for x in jax.tree.leaves(state) if x.ndim]
    has_params = variant.rule is adaptive
    assert sum(x.nbytes for x in arrays) == 100 * (limit if has_params else limit - 4)


@every_variant
@pytest.mark.parametrize(
    "name, value",
    [
        ("learning_rate", -1.0),
        ("learning_rate", "0.1"),
        ("b1", 1.0),
        ("b1", lambda step: 0.9),
        ("b2", -0.1),
        ("b2", np.array([0.9, 0.99])),
        ("eps", float("nan")),
        ("eps_root", -1e-9),
        ("curvature_sensitivity", -1),
        ("variance_sensitivity", float("inf")),
        ("window", "sketched"),
        ("window", 10),
        ("mu_dtype", jnp.int32),
        ("window_size", 0),
        ("window_size", 2.5),
        ("restart_threshold", 1.5),
        ("restart_threshold", None),
        ("restart_factor", 2),
        ("weight_decay", -0.1),
        ("history_dtype", jnp.int8),
        ("history_dtype", "half precision"),
    ],
)
def test_a_bad_hyperparameter_is_named(variant, name, value):
    with pytest.raises((TypeError, ValueError), match=f"`{name}`"):
        variant.optimizer(**{"learning_rate": 0.1, name: value})


@pytest.mark.parametrize(
    "optimizer", [oq.adaptive_momentum(), oq.scale_free_momentum(0.1, weight_decay=0.1)]
)
def test_missing_params_are_named(optimizer):
    with pytest.raises(ValueError, match="needs `params`"):
        optimizer.update(jnp.ones(2), optimizer.init(jnp.ones(2)))


@pytest.mark.parametrize("wrap", [lambda factory: factory, optax.inject_hyperparams])
def test_scale_free_needs_no_params(wrap):
    grads = at(sequences()[0], 0)
    optimizer = wrap(oq.scale_free_momentum)(0.1)
    state, update = optimizer.init(grads), jax.jit(optimizer.update)
    np.testing.assert_array_equal(update(grads, state)[0]["w"], update(grads, state, grads)[0]["w"])


def around(leaf):
    return {"b": np.ones(2, np.float32), "layers": [{"w": leaf}]}


PATH = re.escape("['layers'][0]['w']")


@pytest.mark.parametrize("factory", [oq.adaptive_momentum, oq.scale_free_momentum])
@pytest.mark.parametrize("leaf", ["relu", jnp.tanh, np.array(["a", "b"]), object()], ids=type)
def test_init_gives_the_path_of_a_leaf_that_holds_no_numbers(factory, leaf):
    with pytest.raises(TypeError, match=f"parameter{PATH} must be an array"):
        factory(0.1).init(around(leaf))


@pytest.mark.parametrize(
    "leaf, fault",
    [
        (np.ones(3), r" has shape \(3,\)"),
        (np.ones(2) * 1j, " has dtype complex64"),
        ([1.0, 2.0], " is a list"),
        ("relu", ""),
    ],
)
def test_update_gives_the_path_of_a_bad_gradient_or_parameter(leaf, fault):
    good, optimizer = around(np.ones(2)), oq.adaptive_momentum()
    for grads, params in [(around(leaf), good), (good, around(leaf))]:
        with pytest.raises((TypeError, ValueError), match=PATH + fault):
            optimizer.update(grads, optimizer.init(good), params)


def test_update_gives_the_path_of_the_gradient_of_an_integer():
    params, optimizer = around(jnp.arange(2)), oq.scale_free_momentum(0.1)
    grads = jax.grad(lambda p: p["b"].sum(), allow_int=True)(params)
    with pytest.raises(TypeError, match=f"gradient{PATH} has dtype"):
        optimizer.update(grads, optimizer.init(params))


def test_stats_need_exactly_one_momentum_state():
    with pytest.raises(ValueError, match="holds no"):
        oq.momentum_stats(optax.adam(0.1).init(1.0))
    with pytest.raises(ValueError, match=r"opt_state\[0\]\[0\], opt_state\[1\]\[0\]"):
        oq.momentum_stats(optax.chain(oq.adaptive_momentum(), oq.adaptive_momentum()).init(1.0))
