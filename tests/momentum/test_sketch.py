"""`window="sketch"` on trees too large for it to be exact."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optiq_optax as oq
from optiq_optax._momentum import xla
from tests.momentum import sketch_reference
from tests.momentum.reference import (
    EXACT,
    SKETCHED,
    assert_close,
    assert_follows_rule,
    at,
    flat,
    replay,
    sequences,
)

SHAPES = {
    "bias": (37,),
    "kernel": (3, 3, 20, 30),
    "long": (5003,),
    "round": (2520,),
    "scalar": (),
    "wide": (40, 70),
}
STEPS = 60


def sketches(stacked):
    return np.stack([sketch_reference.sketch(at(stacked, t)) for t in range(len(flat(stacked)))])


@pytest.mark.parametrize(
    "seed, devices",
    [(0, 1), (1, 1), (0, 6), *(pytest.param(n, n, marks=pytest.mark.slow) for n in range(2, 9))],
)
def test_random_shapes_agree_with_numpy_however_many_devices_there_are(seed, devices, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: devices)
    monkeypatch.setattr(xla, "_TURN", 30_000)
    jax.clear_caches()
    rng = np.random.default_rng(seed)
    shapes = [np.exp(rng.dirichlet([1] * rank) * rng.uniform(5, 11)) for rank in [1, 2, 3, 4] * 2]
    shapes += [np.array([40, 1001]), np.array([600, 20]), np.array([3072]), np.array([5, 6, 7])]
    grads = [rng.normal(size=shape.astype(int)).astype(np.float32) for shape in shapes]
    grads[1] = grads[1] * (1 + 2j if seed else 1)
    optimizer = oq.scale_by_scale_free_momentum()
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        _, state = optimizer.update(grads, optimizer.init(grads))
    assert_close(state.window.sketched_grads[:1], sketch_reference.sketch(grads)[None], 1e-5)


def test_scale_free_applies_the_choices_made_on_sketches_to_the_whole_gradient():
    grads, params = sequences(SHAPES)
    directions, stats = replay(oq.scale_by_scale_free_momentum(), grads, params)
    _, expected = EXACT["scale_free"].expected(sketches(grads), params)
    chex.assert_trees_all_close(stats, expected, rtol=3e-5)
    assert expected.restarts[-1] >= 2

    m = v = 0
    restarted = np.diff(expected.restarts, prepend=0)
    for t, (g, beta) in enumerate(zip(flat(grads), expected.beta, strict=True)):
        m = beta * m * 0.5 ** restarted[t] + (1 - beta) * g
        v = 0.999 * v + 0.001 * g**2
        wanted = m / (np.sqrt(v / (1 - 0.999 ** (t + 1))) + 1e-8)
        assert_close(flat(directions)[t, None], wanted[None])


def test_adaptive_sketches_the_parameters_too():
    grads, params = sequences(SHAPES)
    _, stats = replay(oq.scale_by_adaptive_momentum(window="sketch"), grads, params)
    share = 2048 / flat(grads).shape[1]  # The mean is over coordinates, not buckets.
    _, expected = EXACT["adaptive"].expected(
        sketches(grads), sketches(params), variance_sensitivity=0.05 * share
    )
    chex.assert_trees_all_close(
        stats, expected._replace(variance=expected.variance * share), rtol=3e-5
    )


def test_a_tree_of_2048_coordinates_is_measured_exactly():
    grads, params = sequences({"a": (45, 45), "b": (22,), "c": ()})
    assert_follows_rule(SKETCHED["scale_free"], grads, params)


def structured_gradients(kind, rng):
    normal = lambda *shape: rng.standard_normal(shape, np.float32)
    drifting = lambda *shape: normal(*shape) + 0.7 * normal(STEPS, *shape)
    if kind == "dense":
        return drifting(400, 48)
    if kind == "one column":
        return drifting(400, 1) * (np.arange(48) == 7)
    if kind.startswith("rank"):
        rank = int(kind[-1])
        return drifting(400, rank) @ drifting(rank, 48)
    rows, grads = int(kind[0]), np.zeros((STEPS, 400, 48), np.float32)
    tokens = rng.zipf(1.3, (STEPS, rows)) % 400
    np.add.at(grads, (np.arange(STEPS)[:, None], tokens), drifting(rows, 48))
    return grads


@functools.partial(jax.jit, static_argnums=0)
def betas(window, grads):
    return replay(oq.scale_by_scale_free_momentum(window=window), grads, grads)[1].beta


@pytest.mark.parametrize("kind", ["dense", "1 row", "8 rows", "one column", "rank 1", "rank 4"])
def test_beta_stays_within_a_hundredth_of_the_exact_rule(kind):
    runs = [structured_gradients(kind, np.random.default_rng(seed)) for seed in range(8)]
    assert np.mean([abs(betas("sketch", g) - betas("exact", g)) for g in runs]) < 0.01


@pytest.mark.parametrize("kind", ["random", "smooth", "corner"])
def test_beta_stays_within_a_hundredth_in_every_run_of_two_fixed_rank_one_terms(kind):
    """No error averages out over such a run, so the sketch must be accurate for each term."""
    for seed in range(10):
        rng = np.random.default_rng(seed)
        factor = {
            "random": lambda n, rng=rng: rng.normal(size=n),
            "smooth": lambda n, rng=rng: np.cos(np.linspace(0, rng.uniform(0, 9), n)),
            "corner": lambda n, rng=rng: rng.normal(size=n) * (np.arange(n) < 6),
        }[kind]
        steady, swinging = (np.outer(factor(400), factor(48)) for _ in range(2))
        grads = np.float32(steady + rng.normal(size=(STEPS, 1, 1)) * swinging)
        assert np.mean(abs(betas("sketch", grads) - betas("exact", grads))) < 0.01


def test_leaves_that_are_equal_or_opposite_neither_add_up_nor_cancel():
    leaf = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    optimizer = oq.scale_by_scale_free_momentum()
    for grads in ([leaf, leaf], [leaf, -leaf]):
        _, state = optimizer.update(grads, optimizer.init(grads))
        np.testing.assert_allclose(state.memory.grad_norm, optax.tree.norm(grads), rtol=0.1)


@pytest.mark.parametrize("variant", SKETCHED.values(), ids=SKETCHED)
@pytest.mark.parametrize("shapes", [[(784, 128), (128, 75)], [(24, 23)] * 200, [(10**8,)]])
def test_the_state_takes_under_nine_bytes_a_parameter(variant, shapes):
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    state = jax.eval_shape(variant.optimizer(0.1).init, params)
    state_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    assert state_bytes < 9 * sum(x.size for x in params)


def test_derivatives_pass_through_the_projection():
    grads, params = sequences({"x": (50, 50)}, steps=4, dtype=np.float64)
    tangent, _ = sequences({"x": (50, 50)}, steps=4, seed=1, dtype=np.float64)

    def by_rule(h):
        moved = sketches(grads["x"] + h * tangent["x"])
        return EXACT["scale_free"].expected(moved, params)[1].beta.sum()

    with jax.enable_x64():
        total = lambda g: replay(oq.scale_by_scale_free_momentum(), g, params)[1].beta.sum()
        derivative = np.vdot(jax.jit(jax.grad(total))(grads)["x"], tangent["x"])
    np.testing.assert_allclose(derivative, (by_rule(1e-5) - by_rule(-1e-5)) / 2e-5, rtol=1e-5)
