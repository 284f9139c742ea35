"""Flax's two training states, and Orbax checkpoints."""

import functools
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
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
    with ocp.StandardCheckpointer() as checkpointer, pytest.raises(ValueError, match="sketched"):
        checkpointer.restore(Path(__file__).parent / "checkpoint_0_1", target)


def stored_sequences():
    """Free of random numbers, and with a leaf long enough to be folded in runs."""
    steps = np.arange(12)[:, None]
    tree = lambda wave: {
        "long": np.float32(wave(steps * (1 + np.arange(4098) % 3))),
        "matrix": np.float32(wave(steps * np.arange(6) + 1)).reshape(12, 2, 3),
        "scalar": np.float32(wave(3 * steps[:, 0])),
    }
    return tree(np.cos), tree(np.sin)
