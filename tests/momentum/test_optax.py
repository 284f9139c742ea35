"""Optax's wrappers, and its own suite for contributed optimisers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.momentum.reference import (
    assert_close,
    at,
    every_variant,
    exact_variants,
    flat,
    replay,
    sequences,
)


@every_variant
def test_chain_with_clipping_masked_decay_and_warm_up_from_zero(variant):
    targets, start = sequences()[0], at(sequences()[1], 0)
    schedule = optax.warmup_cosine_decay_schedule(0.0, 0.3, 5, 30)
    optimizer = optax.chain(
        optax.clip_by_global_norm(2.0),
        variant.optimizer(schedule, weight_decay=0.2, mask={"b": False, "w": True}),
    )

    def step(carry, target):
        params, state = carry
        grads = optax.tree.sub(params, target)
        updates, state = optimizer.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), (grads, params, updates)

    _, (grads, params, updates) = jax.lax.scan(step, (start, optimizer.init(start)), targets)
    grads = flat(grads)
    clipped = grads * np.minimum(1, 2 / np.linalg.norm(grads, axis=1, keepdims=True))
    decay = 0.2 * flat(params) * (np.arange(15) >= 3)
    rates = np.asarray(schedule(np.arange(25)))[:, None]
    assert_close(updates, -rates * (variant.expected(clipped, params)[0] + decay))


@every_variant
def test_multi_steps_sees_the_mean_gradient(variant):
    grads, params = sequences(steps=36)
    updates, _ = replay(optax.MultiSteps(variant.scale_by(), 3), grads, params)
    means = flat(grads).reshape(12, 3, -1).mean(1)
    assert_close(flat(updates)[2::3], variant.expected(means, flat(params)[2::3])[0])
    np.testing.assert_array_equal(flat(updates)[::3], 0)


@every_variant
@pytest.mark.parametrize("wrapper", ["masked", "partition"])
def test_only_the_selected_leaves_enter_the_signals(variant, wrapper):
    grads, params = sequences()
    optimizer = {
        "masked": optax.masked(variant.scale_by(), {"b": False, "w": True}),
        "partition": optax.partition(
            {"ours": variant.scale_by(), "rest": optax.identity()}, {"b": "rest", "w": "ours"}
        ),
    }[wrapper]
    updates, _ = replay(optimizer, grads, params)
    assert_close(updates["w"], variant.expected(grads["w"], params["w"])[0])
    np.testing.assert_array_equal(updates["b"], grads["b"])


@every_variant
def test_apply_if_finite_skips_a_bad_step_entirely(variant):
    grads, params = sequences()
    grads["w"][6, 0, 0] = np.nan
    updates, _ = replay(optax.apply_if_finite(variant.scale_by(), 3), grads, params)
    good = np.arange(25) != 6
    assert_close(at(updates, good), variant.expected(at(grads, good), at(params, good))[0])


@exact_variants
def test_tree_map_params_reaches_every_array(variant):
    optimizer = variant.optimizer(0.1, history_dtype=jnp.bfloat16)
    state = optimizer.init(at(sequences()[1], 0))
    ranks = optax.tree_map_params(
        optimizer, lambda _, rank: rank, state, {"b": 1, "w": 2}, transform_non_params=lambda _: 0
    )
    assert ranks == jax.tree.map(jnp.ndim, state)


@every_variant
def test_inject_hyperparams_needs_no_static_args(variant):
    grads, params = sequences(dtype=jnp.bfloat16)
    grads, params = jax.tree.map(np.float32, (grads, params))
    optimizer = optax.inject_hyperparams(variant.optimizer)(
        lambda step: 0.1 / (step + 1), window_size=4, history_dtype=jnp.bfloat16
    )
    state = jax.jit(optimizer.init)(at(params, 0))
    state.hyperparams["curvature_sensitivity"] = jnp.float32(0.5)
    expected, _ = variant.expected(grads, params, window_size=4, curvature_sensitivity=0.5)
    rates = 0.1 / np.arange(1, 26)[:, None]
    assert_close(replay(optimizer, grads, params, state)[0], -rates * expected)


@every_variant
def test_inject_hyperparams_through_a_factory_that_traces_the_window_size(variant):
    grads, params = sequences()
    factory = optax.inject_hyperparams(lambda size: variant.scale_by(window_size=size))
    expected, _ = variant.expected(grads, params, window_size=3)
    assert_close(replay(factory(3), grads, params)[0], expected)


@pytest.mark.skipif(optax.__version__ != "0.2.9", reason="the suite is private to optax")
@every_variant
@pytest.mark.parametrize(
    "name, options",
    [
        ("optimizers_accept_extra_args", {"wrap": False}),
        ("optimizers", {"target": "_setup_parabola", "dtype": "float32"}),
        ("optimizers", {"target": "_setup_rosenbrock", "dtype": "float32"}),
        ("optimizers", {"target": "_setup_matrix_parabola", "dtype": "float32"}),
        ("optimizers", {"target": "_setup_mixed_tensor_target", "dtype": "float32"}),
        ("optimizers_can_be_wrapped_in_inject_hyperparams", {}),
        ("preserve_dtype", {"dtype": "bfloat16"}),
        ("preserve_dtype", {"dtype": "float32"}),
        ("gradient_accumulation", {"dtype": "bfloat16"}),
        ("gradient_accumulation", {"dtype": "float32"}),
        ("state_shape_dtype_shard_stability", {"dtype": jnp.bfloat16}),
        ("state_shape_dtype_shard_stability", {"dtype": jnp.float32}),
        ("state_shape_dtype_shard_stability", {"dtype": jnp.float64}),
        ("optimizers_accept_learning_rate_schedule_if_type_annotated_as_such", {}),
    ],
)
def test_optax_contrib_suite(variant, name, options, monkeypatch):
    from optax.contrib import _common_test as suite

    monkeypatch.setattr(optax.contrib, "ours", variant.optimizer, raising=False)
    if "target" in options:
        options = options | {"target": getattr(suite, options["target"])}
    getattr(suite.ContribTest, f"test_{name}0").__wrapped__(
        suite.ContribTest(),
        opt_name="ours",
        opt_kwargs={"learning_rate": 1e-3},
        wrapper_name=None,
        wrapper_kwargs=None,
        **options,
    )
