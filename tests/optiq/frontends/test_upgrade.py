"""Checkpoints from the first release resume through `upgrade_state`."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optiq_optax as oq

pytestmark = pytest.mark.usefixtures("x64")
PARAMS = {"a": np.array(0.0), "b": np.zeros(1)}


def valley(p):
    return (1 - p["a"]) ** 2 + 100 * jnp.sum((p["b"] - p["a"] ** 2) ** 2)


@pytest.fixture
def released():
    """Parameters and `optiq()` state after four updates, nested as Orbax restores them."""
    saved = [{}, {}]
    for path, leaf in np.load(Path(__file__).parents[1] / "optiq_state_v1.npz").items():
        index, *parents, name = path.translate(str.maketrans("[].'", "    ")).split()
        node = saved[int(index)]
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = leaf
    return saved


def through_orbax(tree, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "run", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "run")


def test_the_released_state_resumes(released, tmp_path):
    opt = oq.optiq()
    params, state = oq.upgrade_state(through_orbax(released, tmp_path), (PARAMS, opt.init(PARAMS)))
    assert jax.tree.structure(state) == jax.tree.structure(opt.init(PARAMS))
    assert (state.count, state.num_steps, state.status) == (4, 4, oq.Status.RUNNING)
    assert_allclose(state.value, valley(params))
    jax.tree.map(assert_allclose, state.grad, jax.grad(valley)(params))
    assert_array_equal(state.memory.start, [-1.2, 1])
    assert state.memory.quiescent.all()

    for _ in range(20):
        updates, state = opt.update(state.grad, state, params, value_fn=valley)
        params = optax.apply_updates(params, updates)
    assert state.status == oq.Status.CONVERGED and state.count == 24
    assert_allclose(params["a"], 1)


def test_a_released_state_that_had_ended_keeps_its_verdict(released):
    released[1]["status"] = np.int32(oq.Status.STALLED)
    state = oq.upgrade_state(released[1], oq.optiq().init(PARAMS))
    assert state.status == state.chain.verdict == oq.Status.STALLED


def test_it_is_found_inside_a_chain(released):
    like = optax.chain(oq.optiq(), optax.scale(1.0), optax.trace(0.5)).init(PARAMS)
    upgraded = oq.upgrade_state([released[1], None, {"trace": released[0]}], like)
    assert upgraded[0].count == 4 and upgraded[2].trace["a"] == released[0]["a"]


def test_a_state_of_today_comes_back_as_it_was(tmp_path):
    opt = optax.chain(oq.optiq(), oq.scale_free_momentum(0.1))
    like = opt.init(PARAMS)
    state = jax.tree.map(lambda leaf: (leaf + 3).astype(leaf.dtype), like)
    jax.tree.map(assert_array_equal, oq.upgrade_state(through_orbax(state, tmp_path), like), state)


def test_the_wrong_state_is_named(released, tmp_path):
    with pytest.raises(ValueError, match=r"grad\['b'\] has shape \(1,\)"):
        oq.upgrade_state(released[1], oq.optiq().init({"a": np.array(0.0), "b": np.zeros(2)}))
    with pytest.raises(ValueError, match="has no"):
        oq.upgrade_state(released[1], optax.adam(0.1).init(PARAMS))
    exact = through_orbax(oq.scale_free_momentum(0.1, window="exact").init(PARAMS), tmp_path)
    with pytest.raises(ValueError, match='window="exact"'):
        oq.upgrade_state(exact, oq.scale_free_momentum(0.1).init(PARAMS))
