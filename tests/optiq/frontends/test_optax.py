"""`optiq()` in the loops where people use `optax.lbfgs()`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import optiq_optax as oq

pytestmark = pytest.mark.usefixtures("x64")
START = {"a": np.array(-1.2), "b": np.array([1.0])}


def valley(p, centre=1.0):
    return (centre - p["a"]) ** 2 + 100 * jnp.sum((p["b"] - p["a"] ** 2) ** 2)


def scan(opt, centres, params=START, state=None):
    def step(carry, centre):
        params, state = carry
        value, grad = optax.value_and_grad_from_state(valley)(params, state=state, centre=centre)
        updates, state = opt.update(
            grad, state, params, value=value, grad=grad, value_fn=valley, centre=centre, other=0
        )
        params = optax.apply_updates(params, updates)
        return (params, state), params["a"]

    return jax.lax.scan(step, (params, opt.init(params) if state is None else state), centres)


def test_takes_the_steps_of_minimize_then_stays_put_until_the_batch_changes():
    (params, state), path = scan(oq.optiq(), jnp.repeat(jnp.array([1.0, 2.0]), 200))
    whole = oq.minimize(valley, START, history="full")
    visited = np.asarray(whole.history.x["a"][: whole.num_steps + 1])
    accepted = visited[1:][np.diff(visited) != 0]
    assert_allclose(path[: accepted.size], accepted, rtol=1e-7)
    assert_array_equal(path[30:200], path[199])
    assert_allclose([path[199], path[-1]], [1, 2], rtol=1e-12)
    assert state.status == oq.Status.CONVERGED and state.count == 400
    assert_allclose(state.value, valley(params, 2.0), atol=1e-20)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize("clip", [optax.clip, optax.clip_by_global_norm])
def test_stays_right_when_a_later_transformation_changes_the_step(clip):
    opt = optax.chain(oq.optiq(), clip(0.2), optax.scale(0.5))
    _, path = scan(opt, jnp.ones(300))
    assert np.abs(np.diff(path)).max() <= 0.1 + 1e-12
    assert_allclose(path[-1], 1, rtol=1e-10)


@pytest.mark.slow
def test_masked_and_eager():
    opt = optax.chain(
        optax.masked(oq.optiq(), {"a": False, "b": True}),
        optax.masked(optax.set_to_zero(), {"a": True, "b": False}),
    )
    params, state = START, opt.init(START)
    for _ in range(4):
        value, grad = jax.value_and_grad(valley)(params)
        value_fn = lambda part, a=params["a"]: valley({"a": a, "b": part["b"]})
        updates, state = opt.update(grad, state, params, value=value, grad=grad, value_fn=value_fn)
        params = optax.apply_updates(params, updates)
    assert_allclose([params["a"], params["b"][0]], [-1.2, 1.44])


def test_a_value_fn_that_needs_the_masked_leaves_is_told_how_to_freeze_them():
    opt = optax.selective_transform(oq.optiq(), freeze_mask={"a": True, "b": False})
    with pytest.raises(TypeError, match=r"optax.chain\(optax.freeze\(mask\), optiq\(\)\)"):
        opt.update(START, opt.init(START), START, value_fn=valley)


def test_has_aux_and_bounds_that_apply_updates_would_round_past():
    def fun(p):
        terms = jnp.log(p["low"]) + p["low"] + jnp.log(-p["high"]).astype(float)
        return terms.sum(), {"terms": terms}

    rng = np.random.default_rng(0)
    edge = (10.0 ** rng.uniform(-20, -1, 20)).astype("f4")
    params = {"low": rng.uniform(0.5, 3, 20), "high": -rng.uniform(0.5, 3, 20).astype("f4")}
    opt = oq.optiq(bounds=({"low": edge}, {"high": -edge}), has_aux=True)
    state = opt.init(params)
    for _ in range(30):
        grad, _ = jax.grad(fun, has_aux=True)(params)
        updates, state = opt.update(grad, state, params, grad=grad, value_fn=fun)
        params = optax.apply_updates(params, updates)
        assert (params["low"] >= edge).all() and (params["high"] <= -edge).all()
    assert_array_equal([params["low"], -params["high"]], [edge, edge])
    assert state.status == oq.Status.CONVERGED


def test_nnx_optimizer_reaches_the_least_squares_fit():
    rng = np.random.default_rng(0)
    inputs, targets = rng.normal(size=(20, 3)), rng.normal(size=(20, 1))
    model = nnx.Linear(3, 1, use_bias=False, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, oq.optiq(), wrt=nnx.Param)
    loss = lambda model: jnp.mean((model(inputs) - targets) ** 2)

    @nnx.jit
    def train(model, optimizer):
        graph = nnx.graphdef(model)
        value, grad = nnx.value_and_grad(loss)(model)
        value_fn = lambda state: loss(nnx.merge(graph, state))
        optimizer.update(model, grad, value=value, grad=grad, value_fn=value_fn)

    for _ in range(5):
        train(model, optimizer)
    assert_allclose(model.kernel[...], np.linalg.lstsq(inputs, targets)[0], atol=1e-6)


def test_a_checkpoint_continues_bit_for_bit(tmp_path):
    opt = oq.optiq()
    run = jax.jit(lambda params, state: scan(opt, jnp.ones(4), params, state)[0])
    halfway = run(START, opt.init(START))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", halfway)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", jax.tree.map(jnp.zeros_like, halfway))
    jax.tree.map(assert_array_equal, run(*restored), run(*halfway))


def test_a_missing_value_fn_shows_the_right_call():
    opt = oq.optiq()
    with pytest.raises(TypeError, match=r"needs value_fn.*value_fn=fun\)"):
        opt.update(START, opt.init(START), START)
    with pytest.raises(TypeError, match="needs params"):
        opt.update(START, opt.init(START), value_fn=valley)


@pytest.mark.slow
def test_a_chain_on_a_forward_mode_objective_under_strict_promotion():
    def fun(a):
        far = lambda root: jnp.abs(root * root - a) > 1e-12
        return (jax.lax.while_loop(far, lambda root: (root + a / root) / 2, a) - 2) ** 2

    opt = optax.chain(oq.optiq(bounds=(1, 9)), optax.scale(0.5))

    def step(carry, _):
        updates, state = opt.update(jax.jacfwd(fun)(carry[0]), *carry[::-1], value_fn=fun)
        return (optax.apply_updates(carry[0], updates), state), None

    start = jnp.float64(3)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        (params, state), _ = jax.lax.scan(step, (start, opt.init(start)), length=80)
    assert_allclose(params, 4)
    assert state[0].status == oq.Status.CONVERGED
