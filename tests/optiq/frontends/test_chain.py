"""`optiq()` among other links. The loops are eager, so that they share compiled updates."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import optiq_optax as oq

B = {"a": False, "b": True}
FREEZERS = {
    "freeze": optax.freeze(B),
    "masked": optax.masked(optax.set_to_zero(), B),
    "partition": optax.partition({False: optax.identity(), True: optax.set_to_zero()}, B),
    "clipped": optax.chain(optax.clip_by_global_norm(0.5), optax.freeze(B)),
}
MATRIX = np.array([[2.0, 1, 1, 0], [1, 3, 0, 1], [1, 0, 2, 1], [0, 1, 1, 4]])
CENTRE = np.array([1.0, -2, 3, 2])
BOWL, VALLEY, WELLS = np.eye(3)


def fun(p, kind, centre):
    x = jnp.concatenate([p["a"], p["b"]])
    bowl = (x - centre) @ MATRIX @ (x - centre)
    valley = jnp.sum((1 - x[::2]) ** 2 + 100 * (x[1::2] - x[::2] ** 2) ** 2)
    wells = jnp.sum((p["a"] - 1) ** 2 + (p["b"] ** 2 - 1) ** 2)
    return kind @ jnp.stack([bowl, valley, wells])


gradient = jax.jit(jax.grad(fun))


def train(links, start, kind=BOWL, centre=CENTRE, pass_grad=True, at_least=0):
    """The iterates up to the first status that ends a user's loop, and that status."""
    opt, path = optax.chain(*links), [np.float32(start)]
    params = {"a": jnp.array(path[0][:2]), "b": jnp.array(path[0][2:])}
    state, data = opt.init(params), {"kind": kind, "centre": centre}
    for count in range(300):
        grad = gradient(params, **data)
        given = {"grad": grad} if pass_grad else {}
        updates, state = opt.update(grad, state, params, value_fn=fun, **given, **data)
        params = optax.apply_updates(params, updates)
        path.append(np.concatenate([params["a"], params["b"]]))
        status = next(link.status for link in state if isinstance(link, oq.OptiQUpdateState))
        if status != oq.Status.RUNNING and count >= at_least:
            break
    return np.array(path), oq.Status(int(status))


def assert_the_rest_is_minimised(path, status, free=(0, 1), centre=CENTRE):
    free = np.isin(range(4), free)
    assert (path[:, ~free] == path[0, ~free]).all()
    pull = MATRIX[free][:, ~free] @ (path[0] - centre)[~free]
    expected = centre[free] - np.linalg.solve(MATRIX[free][:, free], pull)
    assert_allclose(path[-1, free], expected, atol=1e-5)
    assert status == oq.Status.CONVERGED


@pytest.mark.parametrize("order", [1, -1], ids=["before", "after"])
@pytest.mark.parametrize("name", FREEZERS)
def test_frozen_leaves_stay_put_while_the_rest_reach_their_minimum(name, order):
    links = [FREEZERS[name], oq.optiq()][::order]
    assert_the_rest_is_minimised(*train(links, np.random.default_rng(0).normal(size=4)))
    # A profile: the first step is all in the frozen leaf.
    assert_the_rest_is_minimised(*train(links, CENTRE + [0, 0, 1, 1]))
    # The frozen leaf has no gradient at first.
    centre = np.array([3.0, 5, -1, -1])
    assert_array_equal((MATRIX @ centre)[2:], 0)
    assert_the_rest_is_minimised(*train(links, np.zeros(4), centre=centre), centre=centre)


@pytest.mark.parametrize("order", [1, -1], ids=["before", "after"])
def test_single_entries_can_be_frozen(order):
    mask = optax.stateless(lambda u, _: {"a": u["a"], "b": u["b"] * np.float32([0, 1])})
    assert_the_rest_is_minimised(*train([mask, oq.optiq()][::order], np.ones(4)), free=(0, 1, 3))


def test_a_leaf_on_a_saddle_leaves_it_unless_it_is_frozen():
    path, status = train([optax.clip(1.0), oq.optiq()], np.zeros(4), WELLS)
    assert_allclose(np.abs(path[-1]), 1, rtol=1e-5)
    assert status == oq.Status.CONVERGED
    path, status = train([optax.freeze(B), oq.optiq()], np.zeros(4), WELLS)
    assert_allclose(path[-1], [1, 1, 0, 0], rtol=1e-5)
    assert status == oq.Status.CONVERGED


@pytest.mark.parametrize("order", [1, -1], ids=["before", "after"])
def test_a_leaf_that_is_set_free_moves(order):
    thaw = optax.masked(optax.scale_by_schedule(lambda count: count >= 8), B)
    path, status = train([thaw, oq.optiq()][::order], np.ones(4), at_least=10)
    assert_the_rest_is_minimised(path[:9], status)
    assert_allclose(path[-1], CENTRE, rtol=1e-5)


@pytest.mark.parametrize(
    "links",
    [
        [optax.clip(0.1), oq.optiq()],
        [optax.scale(7.0), oq.optiq()],
        [oq.optiq(), optax.clip(0.2)],
        [oq.optiq(), optax.clip(0.2), optax.scale(0.5)],
        [oq.optiq(), optax.clip(0.05)],
        [oq.optiq(), optax.scale(1.5)],
        [oq.optiq(), optax.trace(0.3)],
        [oq.optiq(), optax.scale_by_schedule(lambda count: jnp.clip((count - 2) / 5, 0, 1))],
    ],
)
def test_links_that_leave_the_answer_alone_reach_it(links):
    path, status = train(links, [-1.2, 1, -1.2, 1], VALLEY)
    assert_allclose(path[-1], 1, rtol=1e-4)
    assert status == oq.Status.CONVERGED


def test_momentum_that_carries_on_past_the_minimum_is_not_yet_a_success():
    path, status = train([oq.optiq(), optax.trace(0.3)], np.zeros(4))
    assert_allclose(path[[1, -1]], [CENTRE, CENTRE], rtol=1e-5)
    assert status == oq.Status.CONVERGED


def test_a_later_projection_takes_effect():
    path, status = train([oq.optiq(), optax.keep_params_nonnegative()], np.ones(4))
    root = np.linalg.cholesky(MATRIX).T
    assert_allclose(path[-1], scipy.optimize.nnls(root, root @ CENTRE)[0], atol=1e-5)
    assert status == oq.Status.CONVERGED


@pytest.mark.parametrize(
    "links",
    [
        [optax.add_decayed_weights(1e-3), oq.optiq()],
        [optax.set_to_zero(), oq.optiq()],
        [oq.optiq(), optax.add_decayed_weights(1e-1)],
        [oq.optiq(), optax.set_to_zero()],
        [oq.optiq(), optax.scale(-1.0)],
        [oq.optiq(), optax.scale(2.0)],
        [oq.optiq(), optax.scale_by_schedule(lambda count: 0.3 * (count < 2))],
    ],
)
def test_links_that_change_the_answer_say_so(links):
    assert train(links, np.zeros(4))[1] == oq.Status.BAD_CHAIN


def test_without_the_grad_keyword():
    start = np.array([-1.2, 1, 0, 0])
    plain, status = train([oq.optiq()], start, VALLEY, pass_grad=False)
    assert_allclose(plain, train([oq.optiq()], start, VALLEY)[0], atol=1e-4)
    assert status == oq.Status.CONVERGED
    assert_the_rest_is_minimised(*train([optax.freeze(B), oq.optiq()], start, pass_grad=False))
    for link in (optax.add_decayed_weights(0.1), optax.set_to_zero()):
        assert train([link, oq.optiq()], start, pass_grad=False)[1] == oq.Status.BAD_CHAIN
