"""What each trick in `_momentum/xla.py` does to the compiled update.

Each test also takes its trick away. If that half fails, XLA no longer needs the trick: delete it.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optiq_optax as oq
from optiq_optax._momentum import xla

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or jax.device_count() > 1, reason="pins the CPU compiler"
)
LARGE = [(2048, 2049)]


def compiled(optimizer, shapes):
    def update(carry, grads):
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    jax.clear_caches()
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    carry = (params, jax.eval_shape(optimizer.init, params))
    return jax.jit(update, donate_argnums=0).lower(carry, params).compile()


def temporary_leaves(optimizer):
    """Temporary memory, in copies of the parameters."""
    return compiled(optimizer, LARGE).memory_analysis().temp_size_in_bytes / (4 * 2048 * 2049)


def test_an_exact_update_copies_no_leaf(monkeypatch):
    optimizer = oq.adaptive_momentum(variance_sensitivity=0)
    assert temporary_leaves(optimizer) < 0.1
    monkeypatch.setattr(xla, "_partial_sums", lambda terms, _: jax.tree.map(jnp.sum, terms))
    assert temporary_leaves(optimizer) >= 1


def test_the_ring_is_written_in_place():
    assert temporary_leaves(oq.adaptive_momentum()) < 1.1  # One, for recomputing the moments.


@pytest.mark.parametrize("shape", [(2048, 2049), (2047, 2050), (64, 16001)])
def test_a_sketched_update_stores_only_the_folded_leaf(shape, monkeypatch):
    def temporary_share():
        update = compiled(oq.scale_free_momentum(0.1), [shape])
        return update.memory_analysis().temp_size_in_bytes / (4 * np.prod(shape))

    assert temporary_share() < 0.25
    unfolded = lambda block, fold: (block.values, np.arange(shape[fold.axis], dtype=np.uint32))
    monkeypatch.setattr(xla, "folded", unfolded)
    assert temporary_share() >= 1


def test_large_leaves_take_turns_in_the_same_memory(monkeypatch):
    def temporary_bytes():
        update = compiled(oq.scale_free_momentum(0.1), [(4096, 4096)] * 6)
        return update.memory_analysis().temp_size_in_bytes

    assert temporary_bytes() < 2**24
    monkeypatch.setattr(xla, "_TURN", 2**40)
    assert temporary_bytes() > 2**25


def test_small_leaves_need_products_only_on_several_devices(monkeypatch):
    def update():
        return compiled(oq.scale_free_momentum(0.1), [(33, 33)] * 20)

    assert " dot(" not in update().as_text()
    monkeypatch.setattr(xla, "on_one_device", lambda: False)
    shardable = update()
    assert shardable.as_text().count(" dot(") == 40  # One for each side.
    assert shardable.memory_analysis().temp_size_in_bytes < 6 * 4 * 20 * 33 * 33


def test_small_trees_are_summed_in_lanes_that_vectorise(monkeypatch):
    def in_lanes():
        text = compiled(oq.adaptive_momentum(variance_sensitivity=0), [(128, 128)]).as_text()
        return re.search(r"= \(f32\[128,16\].* reduce\(", text)

    assert in_lanes()
    monkeypatch.setattr(xla, "_MAX_VECTORISED", 0)
    assert not in_lanes()


def test_the_sums_of_a_sketch_share_their_kernels(monkeypatch):
    def kernels():
        return compiled(oq.scale_free_momentum(0.1), LARGE).as_text().count("kind=kLoop")

    together = kernels()
    monkeypatch.setattr(xla, "row_sums", lambda t, rows: (jax.tree.map(jnp.sum, t), rows.sum(1)))
    assert kernels() > 1.2 * together
