"""`fun` sees `args` as the user gave them. Each case is checked against NumPy or pandas."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax.core import FrozenDict
from numpy.testing import assert_allclose

import optiq_optax as oq
from optiq_optax._optiq.tracing.objective import trace

X = np.array([0.5, 2.0], "float32")
TABLE = pd.DataFrame(
    {"t": [0.0, 1, 2, 4], "y": [1.0, 3, 5, 8], "group": [0, 1, 0, 1], "name": list("abcd")},
    index=[7, 5, 3, 1],
).assign(kept=[True, True, False, True])
T, Y, GROUP, KEPT = (TABLE[name].to_numpy() for name in ("t", "y", "group", "kept"))


def value(fun, *args):
    return trace(fun, X, args, False)(jnp.asarray(X))


@pytest.mark.parametrize(
    "make", [dict, collections.OrderedDict, lambda d: collections.defaultdict(list, d), FrozenDict]
)
def test_a_mapping_keeps_the_order_of_its_keys(make):
    def fun(x, nested):
        return x @ jnp.array(list(nested[0]["sizes"].values()))

    assert value(fun, [{"sizes": make({"width": 1.0, "height": 10.0}), 3: None}]) == 20.5


def test_floats_in_a_dict_are_still_data():
    fun = lambda x, d: x[0] * d["b"] + d["a"]
    assert len({trace(fun, X, ({"b": k, "a": 1.0},), False).program for k in (1.0, 2.0)}) == 1


@pytest.mark.parametrize(
    ("fun", "args", "expected"),
    [
        (lambda x, y, kept: x[0] * y[kept].sum(), (Y, KEPT), 6),
        (lambda x, y: x[0] * y[y > 2].sum(), (jnp.asarray(Y),), 8),
        (lambda x, n: x[:n].sum() + sum(range(n)), (np.int64(2),), 3.5),
        (lambda x, n: jnp.tile(x, n).sum(), (np.array(3),), 7.5),
        (lambda x, k: x[0] * {1: 4.0}[k], (np.int32(1),), 2),
        (lambda x, g: x[: g.max()].sum(), (jnp.asarray(GROUP),), 0.5),
        (lambda x, flag: x[0] if flag else x[1], (np.False_,), 2),
    ],
)
def test_masks_and_numpy_integers(fun, args, expected):
    assert value(fun, *args) == expected


@pytest.mark.parametrize(
    ("fun", "expected"),
    [
        (lambda x, d: jnp.sum(d.y - d[["t", "kept"]] @ x), np.sum(Y - X[0] * T - X[1] * KEPT)),
        (lambda x, d: jnp.sum(jnp.exp(d["t"]) * x[0] + x[1] / d.y), np.sum(np.exp(T) / 2 + 2 / Y)),
        (lambda x, d: jnp.sum(d.y / d.y.std() * x[0]), np.sum(Y / Y.std(ddof=1)) / 2),
        (lambda x, d: x[0] * d.y[1] + d.y.to_numpy()[1], 7),
        (lambda x, d: jnp.sum(x[d.group] * d.y / d.y.std()), X[GROUP] @ Y / Y.std(ddof=1)),
        (lambda x, d: jnp.sum((x[0] * d.t)[d.kept]), 2.5),
        (lambda x, d: jnp.sum(jax.vmap(jnp.dot, (0, None))(d[["t", "y"]], x)), 37.5),
    ],
    ids=["matrix", "columns", "std", "label", "index", "mask", "vmap"],
)
def test_a_data_frame_means_what_it_does_in_pandas(fun, expected):
    assert_allclose(value(fun, TABLE), expected, rtol=1e-6)


def test_code_for_arrays_takes_a_data_frame():
    assert value(lambda x, m, i: m[:, 1] @ x[i], TABLE[["t", "y"]], pd.Index(GROUP)) == Y @ X[GROUP]


def test_a_regression_on_a_table_matches_numpy():
    features = TABLE[["t", "kept"]]
    result = oq.minimize(lambda b, m, y: jnp.sum((y - m @ b) ** 2), [0, 0], (features, TABLE.y))
    assert_allclose(result.x, np.linalg.lstsq(np.c_[T, KEPT], Y)[0], rtol=1e-5)


def test_a_rule_may_close_over_what_fun_makes_of_its_arguments():
    def fun(x, a):
        scale = jnp.exp(a)
        times = jax.custom_vjp(lambda x: scale * x)
        times.defvjp(lambda x: (times(x), None), lambda _, g: (g * scale,))
        return jnp.sum(times(x))

    for a in (1.0, 2.0):
        objective = trace(fun, X, (jnp.array(a),), False)
        assert_allclose(objective.grad(jnp.asarray(X)), np.exp(a), rtol=1e-6)


def test_a_mistake_in_fun_raises_its_own_error():
    with pytest.raises(KeyError, match="missing"):
        value(lambda x, d: x[0] * d["missing"], TABLE)
