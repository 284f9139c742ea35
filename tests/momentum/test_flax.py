"""Flax's two training states, and Orbax checkpoints."""

import functools
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx, serialization
from flax.training.train_state import TrainState

import optiq_optax as oq
from tests.momentum.reference import (
    EXACT,
    VARIANTS,
    assert_close,
    at,
    every_variant,
    flat,
    replay,
    sequences,
)

FIX = 'pass window="exact" if the checkpoint lacks this, else window="sketch"'
INPUTS = np.random.default_rng(0).normal(size=(14, 8, 4)).astype(np.float32)


def assert_trained_by_rule(variant, history, stats):
    grads, before, after = jax.tree.map(lambda *steps: np.stack(steps), *history)
    directions, expected = variant.expected(grads, before)
    assert_close(after, flat(before) - 0.05 * directions, 1e-5)
    np.testing.assert_allclose(stats.beta, expected.beta[-1], rtol=3e-5)


@every_variant
def test_nnx_optimizer_with_donation_traces_once(variant):
    model = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, variant.optimizer(0.05), wrt=nnx.Param)
    traces = []

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x):
        traces.append(x)
        grads, before = (
            nnx.grad(lambda m: jnp.mean(m(x) ** 2))(model),
            nnx.as_pure(nnx.state(model)),
        )
        optimizer.update(model, grads, unused_keyword=1.0)
        return jax.tree.map(jnp.copy, (grads, before, nnx.state(model)))

    history = [jax.device_get(step(model, optimizer, x)) for x in INPUTS]
    assert len(traces) == 1
    assert_trained_by_rule(variant, history, oq.momentum_stats(optimizer.opt_state))


@every_variant
def test_linen_train_state_with_partitioned_parameters_and_donation_traces_once(variant):
    kernel_init = linen.with_partitioning(linen.initializers.lecun_normal(), (None, "model"))
    model = linen.Dense(3, kernel_init=kernel_init)
    params = model.init(jax.random.key(0), INPUTS[0])
    state = TrainState.create(apply_fn=model.apply, params=params, tx=variant.optimizer(0.05))
    traces, history = [], []

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, x):
        traces.append(x)
        grads = jax.grad(lambda p: jnp.mean(state.apply_fn(p, x) ** 2))(state.params)
        return state.apply_gradients(grads=grads), grads

    for x in INPUTS:
        before = jax.tree.map(np.array, state.params)
        state, grads = step(state, x)
        history.append((grads, before, jax.tree.map(np.array, state.params)))
    assert len(traces) == 1
    assert_trained_by_rule(variant, history, oq.momentum_stats(state.opt_state))
    specs = linen.get_partition_spec(state)
    window = specs.opt_state[0].window
    if hasattr(window, "rings"):
        assert window.rings == specs.params
    else:
        assert set(jax.tree.leaves(window)) == {jax.P()}


def state_after(optimizer, grads, params, steps):
    state = optimizer.init(at(params, 0))
    for step in range(steps):
        _, state = optimizer.update(at(grads, step), state, at(params, step))
    return state


@every_variant
@pytest.mark.parametrize("history_dtype", [None, jnp.bfloat16])
def test_an_orbax_checkpoint_continues_bit_for_bit(variant, history_dtype, tmp_path):
    grads, params = sequences()
    optimizer = variant.scale_by(history_dtype=history_dtype)
    state = state_after(optimizer, grads, params, 12)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", optimizer.init(at(params, 0)))
    rest = at((grads, params), slice(12, None))
    chex.assert_trees_all_equal(replay(optimizer, *rest, restored), replay(optimizer, *rest, state))


@pytest.mark.parametrize("name", EXACT)
def test_a_checkpoint_from_version_0_1_still_opens(name):
    """It holds each variant's `state_after` 5 of these steps. Never regenerate it."""
    grads, params = stored_sequences()
    optimizers = {key: v.optimizer(1.0, window_size=4) for key, v in EXACT.items()}
    target = {key: optimizer.init(at(params, 0)) for key, optimizer in optimizers.items()}
    with ocp.StandardCheckpointer() as checkpointer:
        states = checkpointer.restore(Path(__file__).parent / "checkpoint_0_1", target)
    updates, _ = replay(optimizers[name], *at((grads, params), slice(5, None)), states[name])
    assert_close(updates, -EXACT[name].expected(grads, params, window_size=4)[0][5:])


def test_a_checkpoint_from_version_0_1_does_not_open_as_a_sketch():
    params = at(stored_sequences()[1], 0)
    target = {key: v.optimizer(1.0, window_size=4).init(params) for key, v in VARIANTS.items()}
    with ocp.StandardCheckpointer() as checkpointer, pytest.raises(ValueError, match=FIX):
        checkpointer.restore(Path(__file__).parent / "checkpoint_0_1", target)


both_ways = pytest.mark.parametrize("made, given", [("exact", "sketch"), ("sketch", "exact")])
every_layout = pytest.mark.parametrize(
    "factory",
    [
        oq.scale_free_momentum,
        oq.adaptive_momentum,
        functools.partial(oq.scale_free_momentum, variance_sensitivity=0),
    ],
    ids=["scale_free", "adaptive", "no variance"],
)
PARAMS = {"w": np.ones((2, 3), np.float32)}


@both_ways
@every_layout
def test_update_refuses_the_other_window_and_names_the_fix(made, given, factory):
    state = factory(0.1, window=made).init(PARAMS)
    with pytest.raises(ValueError, match=f'Pass window="{made}" to continue'):
        factory(0.1, window=given).update(PARAMS, state, PARAMS)


@both_ways
@every_layout
def test_flax_refuses_the_other_window_and_names_the_fix(made, given, factory):
    saved, target = (factory(0.1, window=window).init(PARAMS) for window in (made, given))
    content = serialization.to_bytes(saved)
    chex.assert_trees_all_equal(serialization.from_bytes(saved, content), saved)
    with pytest.raises(ValueError, match="pass_window_exact_if_checkpoint_lacks_this_else_window_"):
        serialization.from_bytes(target, content)


@both_ways
@pytest.mark.parametrize("in_nnx", [False, True])
def test_orbax_refuses_the_other_window_and_names_the_fix(made, given, in_nnx, tmp_path):
    def state(window):
        optimizer = oq.scale_free_momentum(0.1, window=window)
        if not in_nnx:
            return optimizer.init(PARAMS)
        model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        return nnx.state(nnx.Optimizer(model, optimizer, wrt=nnx.Param))

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state(made))
        checkpointer.wait_until_finished()
        with pytest.raises(ValueError, match=FIX):
            checkpointer.restore(tmp_path / "state", state(given))


def stored_sequences():
    """Free of random numbers, and with a leaf long enough to be folded in runs."""
    steps = np.arange(12)[:, None]
    tree = lambda wave: {
        "long": np.float32(wave(steps * (1 + np.arange(4098) % 3))),
        "matrix": np.float32(wave(steps * np.arange(6) + 1)).reshape(12, 2, 3),
        "scalar": np.float32(wave(3 * steps[:, 0])),
    }
    return tree(np.cos), tree(np.sin)
