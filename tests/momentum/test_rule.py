"""The updates against NumPy, Adam and the properties each rule promises."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optiq_optax as oq
from tests.momentum.reference import (
    VARIANTS,
    adaptive,
    assert_close,
    assert_follows_rule,
    at,
    every_variant,
    exact_variants,
    flat,
    replay,
    sequences,
)


@every_variant
def test_follows_the_rule_through_laps_restarts_and_a_standstill(variant):
    grads, params = sequences(steps=45)
    for leaf in params.values():
        leaf[20] = leaf[19]
    assert assert_follows_rule(variant, grads, params).restarts[-1] >= 5


@every_variant
@pytest.mark.parametrize("spike", [1e4, 1e12])
def test_a_spike_leaves_no_trace_in_the_variance(variant, spike):
    grads, params = sequences(steps=3000)
    grads["w"][33] *= spike
    _, stats = replay(variant.scale_by(), grads, params)
    _, expected = variant.expected(grads, params)
    np.testing.assert_allclose(stats.variance, expected.variance, rtol=1e-4)
    assert_follows_rule(variant, at(grads, slice(80)), at(params, slice(80)))


@every_variant
@pytest.mark.parametrize("kind", ["large mean", "decaying", "constant", "zero"])
def test_gradients_that_defeat_running_sums(variant, kind):
    grads, params = sequences(steps=80)
    change = {
        "large mean": lambda g: g + 1e5,
        "decaying": lambda g: (g.T * 0.7 ** np.arange(80)).T,
        "constant": lambda g: np.concatenate([g[:15], np.full_like(g[15:], 0.25)]),
        "zero": lambda g: 0 * g,
    }[kind]
    assert_follows_rule(variant, jax.tree.map(lambda g: np.float32(change(g)), grads), params)


@every_variant
@pytest.mark.parametrize("seed, window_size", list(enumerate([1, 2, 3, 17])))
def test_random_settings_in_float64(variant, seed, window_size):
    rng = np.random.default_rng(seed)
    names = [
        "b1",
        "b2",
        "eps",
        "eps_root",
        "curvature_sensitivity",
        "variance_sensitivity",
        "restart_factor",
    ]
    settings = dict(zip(names, rng.uniform(size=7), strict=True))
    settings |= {"restart_threshold": rng.uniform(-1, 1), "window_size": window_size}
    shapes = {name: tuple(rng.integers(1, 4, size=rng.integers(4))) for name in "ab"}
    with jax.enable_x64():
        assert_follows_rule(variant, *sequences(shapes, 40, seed, np.float64), 1e-11, **settings)


@pytest.mark.parametrize(
    "shape",
    [(20_000,), (4099,), (4110, 3), (129, 131), pytest.param((2048, 2049), marks=pytest.mark.slow)],
)
def test_every_way_of_folding_and_summing_a_large_leaf(shape):
    grads, params = sequences({"x": shape}, steps=4)
    grads["x"][0] *= 100
    assert_follows_rule(VARIANTS["adaptive"], grads, params, window_size=3)


@pytest.mark.parametrize(
    "factory",
    [oq.adaptive_momentum, lambda *a, **k: oq.scale_free_momentum(*a, bias_correction=True, **k)],
)
@pytest.mark.parametrize("nesterov", [False, True])
def test_equals_adam_without_its_three_mechanisms(factory, nesterov):
    grads, params = sequences()
    off = {"curvature_sensitivity": 0, "variance_sensitivity": 0, "restart_threshold": -1}
    ours = factory(0.1, 0.9, nesterov=nesterov, **off)
    adam = optax.adam(0.1, nesterov=nesterov)
    _, expected = jax.lax.scan(lambda s, g: adam.update(g, s)[::-1], adam.init(at(grads, 0)), grads)
    assert_close(replay(ours, grads, params)[0], expected, 1e-5)


@pytest.mark.parametrize("nesterov", [False, True])
def test_scale_free_bias_correction_follows_the_rule(nesterov):
    variant = VARIANTS["scale_free"]
    assert_follows_rule(variant, *sequences(), bias_correction=True, nesterov=nesterov)


@every_variant
def test_nesterov_follows_the_rule(variant):
    assert_follows_rule(variant, *sequences(), nesterov=True)


@every_variant
def test_mu_dtype_rounds_only_what_is_stored(variant):
    grads, params = sequences()
    optimizer = optax.inject_hyperparams(variant.scale_by)(0.9, 0.999, 1e-8, 0.0, jnp.bfloat16)
    state = jax.jit(optimizer.init)(at(params, 0))
    assert state.inner_state.mu["w"].dtype == jnp.bfloat16
    assert state.inner_state.nu["w"].dtype == jnp.float32
    directions, _ = replay(optimizer, grads, params, state)
    expected, _ = variant.expected(grads, params, b1=0.9)
    assert_close(at(directions, slice(1)), expected[:1])
    assert_close(directions, expected, 2**-6)


def test_scale_free_ignores_the_units_of_the_loss():
    grads, params = sequences()
    optimizer = oq.scale_by_scale_free_momentum(eps=0)
    expected = replay(optimizer, grads, params)[0]
    for unit in (1e-9, 1e9):
        assert_close(replay(optimizer, optax.tree.scale(unit, grads), params)[0], expected)


def test_scale_free_behaves_like_adam_under_pure_noise():
    noise = np.random.default_rng(0).normal(size=(400, 500)).astype(np.float32)
    _, stats = replay(oq.scale_by_scale_free_momentum(), noise, noise)
    np.testing.assert_allclose(stats.beta[20:], 0.87, atol=0.01)
    assert stats.restarts[-1] == stats.restarts[100]


@exact_variants
def test_bfloat16_history_rounds_only_the_window(variant):
    grads, params = sequences(steps=40)
    grads["w"][12] *= 1e3
    _, stats = replay(variant.scale_by(history_dtype=jnp.bfloat16), grads, params)
    _, exact = variant.expected(grads, params)
    np.testing.assert_allclose(stats.curvature, exact.curvature, rtol=1e-5)
    np.testing.assert_allclose(stats.variance, exact.variance, rtol=2**-6)


def test_bfloat16_history_gives_the_exact_variance_of_the_rounded_gradients():
    grads, params = sequences(steps=700)
    _, stats = replay(oq.scale_by_adaptive_momentum(history_dtype="bfloat16"), grads, params)
    rounded = jax.tree.map(lambda g: g.astype(jnp.bfloat16), grads)
    _, expected = VARIANTS["adaptive"].expected(rounded, params)
    np.testing.assert_allclose(stats.variance, expected.variance, rtol=3e-5)


@every_variant
def test_the_window_keeps_turning_when_the_count_saturates(variant):
    grads, params = sequences(steps=40)
    optimizer = variant.scale_by(b2=0.0)
    state = optimizer.init(at(params, 0))._replace(count=jnp.int32(2**31 - 3))
    _, stats = replay(optimizer, grads, params, state)
    _, expected = variant.expected(grads, params, b2=0.0)
    np.testing.assert_allclose(stats.variance[10:], expected.variance[10:], rtol=3e-5)


@every_variant
def test_gradients_whose_squares_overflow_freeze_only_their_coordinate(variant):
    grads, params = sequences(steps=40)
    grads["b"][5, 0] = 1e30
    directions, stats = replay(variant.scale_by(), grads, params)
    directions = flat(directions)
    assert np.isfinite(directions).all() and np.isfinite(stats.beta).all()
    np.testing.assert_array_equal(directions[5:, 0], 0)  # As in Adam.
    assert (directions[5:, 1:] != 0).all()
    if variant.rule is adaptive:
        _, expected = variant.expected(grads, params)
        np.testing.assert_allclose(stats.beta, expected.beta, rtol=3e-5, atol=1e-20)


@every_variant
def test_lanes_of_vmap_are_independent(variant):
    lanes = [sequences(seed=seed) for seed in range(2)]
    lanes[1][0]["w"][3] *= 1e4
    stacked = jax.tree.map(lambda *x: np.stack(x), *lanes)
    directions, _ = jax.vmap(lambda g, p: replay(variant.scale_by(), g, p))(*stacked)
    for index, lane in enumerate(lanes):
        assert_close(at(directions, index), variant.expected(*lane)[0])


@every_variant
def test_derivatives_match_finite_differences_of_the_rule(variant):
    grads, params = sequences({"x": (3,)}, steps=9, dtype=np.float64)
    grads["x"][1] *= 100  # Forces a refresh when it leaves the window.
    tangent, _ = sequences({"x": (3,)}, steps=9, seed=1, dtype=np.float64)

    def by_rule(h):
        moved = {"x": grads["x"] + h * tangent["x"]}
        return variant.expected(moved, params, window_size=4)[0].sum()

    with jax.enable_x64():
        total = lambda g: replay(variant.scale_by(window_size=4), g, params)[0]["x"].sum()
        derivative = np.vdot(jax.jit(jax.grad(total))(grads)["x"], tangent["x"])
    np.testing.assert_allclose(derivative, (by_rule(1e-6) - by_rule(-1e-6)) / 2e-6, rtol=1e-6)


@every_variant
@pytest.mark.parametrize("history_dtype", [None, jnp.bfloat16])
def test_derivatives_are_finite_at_zero_gradients_and_steps(variant, history_dtype):
    def total(grads, params, b1):
        return replay(variant.scale_by(b1, history_dtype=history_dtype), grads, params)[0].sum()

    zeros = jnp.zeros((3, 2))
    derivatives = jax.jit(jax.grad(total, (0, 1, 2)))(zeros, zeros, 0.9)
    assert all(np.isfinite(d).all() for d in derivatives)
    assert (derivatives[0] > 0).all()
