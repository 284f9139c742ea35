"""`minimize` and `OptiQ` as users call them."""

import _thread
import dataclasses
import signal
import subprocess
import sys
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal

import optiq_optax as oq
from optiq_optax._optiq.curvature import products


def rosenbrock(x):
    return jnp.sum((1 - x[:-1]) ** 2 + 100 * (x[1:] - x[:-1] ** 2) ** 2)


@pytest.mark.parametrize("method", ["sequential", "block"])
@pytest.mark.slow
def test_a_larger_problem_matches_scipy(method, x64):
    result = oq.minimize(rosenbrock, np.linspace(0.5, 2, 30), method=method)
    assert result.success and result.quiescent.all()
    assert_allclose(result.x, 1, rtol=1e-12)
    assert_allclose(result.hessian, scipy.optimize.rosen_hess(np.asarray(result.x)), atol=1e-9)


def test_a_pytree_with_aux_keeps_its_structure_under_strict_promotion():
    def fun(p, target, power, name):
        assert name == "model" and power == 2
        misfit = jnp.sum((p["w"] - target) ** power) + (p["b"][0] - jnp.sum(p["w"])) ** 2
        return misfit, {"total": jnp.sum(p["w"]), "size": jnp.int32(4)}

    x0 = {"w": np.zeros((2, 2)), "b": (0, jnp.zeros(0)), "unused": None}
    target = np.arange(4.0).reshape(2, 2)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        result = oq.minimize(fun, x0, (target, 2, "model"), has_aux=True)
    for tree in (result.x, result.grad, result.quiescent):
        assert jax.tree.structure(tree) == jax.tree.structure(x0)
    assert_allclose(result.x["w"], target, atol=1e-5)
    assert_allclose([result.x["b"][0], result.aux["total"]], 6, rtol=1e-5)
    flat, unravel = ravel_pytree(result.x)
    expected = jax.hessian(lambda x: fun(unravel(x), target, 2, "model")[0])(flat)
    assert_allclose(result.hessian, expected)


def test_mixed_precision_leaves_keep_their_dtypes(x64):
    x0 = jnp.ones(2, jnp.float32), jnp.ones(2, jnp.float64)
    result = oq.minimize(lambda p: jnp.sum(jnp.cosh(p[0] - 0.1) + jnp.cosh(p[1] - p[0])), x0)
    assert result.success and [x.dtype for x in result.x] == [x.dtype for x in x0]
    assert_allclose(np.concatenate(result.x), 0.1, rtol=1e-5)


def test_ordinary_forms_of_a_start_agree():
    expected = oq.minimize(rosenbrock, jnp.zeros(2)).x
    for start in ([0, 0], (0.0, 0), np.zeros(2), [np.float32(0), np.float64(0)]):
        assert_array_equal(oq.minimize(rosenbrock, start).x, expected)
    assert_allclose(oq.minimize(lambda x: (x - 3) ** 2, 0).x, 3)


def test_counts_are_true():
    points = []

    @jax.custom_jvp
    def watched(x):
        return x

    @watched.defjvp
    def _(primals, tangents):
        jax.debug.callback(points.append, primals[0])
        return primals[0], tangents[0]

    result = oq.minimize(lambda x: rosenbrock(watched(x)), [-1.2, 1.0])
    jax.effects_barrier()
    assert len(points) == result.num_grads + result.num_hessians


def test_lanes_have_their_own_status_and_history(x64):
    def solve(x0, floor):
        fun = lambda x: rosenbrock(x) + 0 * jnp.log(x[0] - floor)
        return oq.minimize(fun, x0, history="full", max_steps=60)

    starts, floors = jnp.array([[-1.2, 1], [-9, 0], [3, 3]]), jnp.array([-5.0, -5, -6])
    batch = jax.jit(jax.vmap(solve))(starts, floors)
    assert_array_equal(batch.status, [0, oq.Status.NONFINITE, 0])
    assert "1 of 3 NONFINITE" in batch.message
    assert_allclose(batch.x[::2], 1)

    history, steps = jax.tree.map(lambda rows: rows[0], batch.history), batch.num_steps[0]
    path = history.x[: steps + 1]
    assert_array_equal(path[0], starts[0])
    assert_array_equal(path[-1], batch.x[0])
    assert_allclose(history.value[: steps + 1], jax.vmap(rosenbrock)(path), atol=1e-20)
    grads = jax.vmap(jax.grad(rosenbrock))(path)
    assert_allclose(history.grad_norm[: steps + 1], jnp.abs(grads).max(axis=1), atol=1e-11)
    assert_array_equal(history.num_quiescent, history.quiescent.sum(axis=1))
    assert (np.diff(history.value[: steps + 1]) <= 0).all() and history.time_step[1] > 0
    assert np.isnan(history.value[steps + 1 :]).all()


@pytest.mark.slow
def test_true_batching_as_on_an_accelerator_gives_the_same_answers(x64, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    fun = lambda x, c: x[0] ** 2 + c[0] * x[1] + c[1] * x[1] ** 2 + c[2] * x[1] ** 4
    coefficients = jnp.array([[0, 1, 0], [0, -2, 1], [1, 0, 0], [jnp.nan, 0, 0], [0, 0, 0]])
    batch = jax.vmap(lambda c: oq.minimize(fun, jnp.array([1.0, 0]), (c,)))(coefficients)
    assert_array_equal(batch.status, [0, 0, oq.Status.UNBOUNDED, oq.Status.NONFINITE, 0])
    assert_allclose(batch.value[batch.success], [0, -1, 0], atol=1e-14)


@pytest.mark.slow
def test_step_by_step_is_the_same_solve(x64):
    solver = oq.OptiQ(history="full")
    whole = solver.run(rosenbrock, [-1.2, 1.0])
    state = solver.init(rosenbrock, [-1.2, 1.0])
    while not state.done:
        state = solver.step(rosenbrock, state)
        assert_allclose(state.x, whole.history.x[state.num_steps], rtol=1e-9)
    stepped = solver.result(rosenbrock, state)
    assert stepped.success and stepped.num_hessians == whole.num_hessians
    assert_allclose(stepped.hessian, whole.hessian)
    with pytest.raises(dataclasses.FrozenInstanceError):
        solver.method = "block"


def test_debug_nans_finds_none_in_the_history():
    with jax.debug_nans():
        result = oq.minimize(rosenbrock, [-1.2, 1.0], history="full")
    assert result.success and not result.history.x[result.num_steps + 1 :].any()


def test_progress_draws_a_bar_and_costs_nothing_when_off(capfd):
    oq.minimize(rosenbrock, [-1.2, 1.0], progress=True)
    jax.effects_barrier()
    drawn = capfd.readouterr().err
    assert "0/1000" in drawn and "CONVERGED" in drawn and drawn.count("\n") == 1
    assert "callback" not in str(jax.make_jaxpr(lambda x: oq.minimize(rosenbrock, x))(jnp.ones(2)))


def test_ctrl_c_stops_a_long_solve(x64):
    def solve(max_steps):  # This rule crawls down the slope for ever.
        return oq.minimize(
            lambda x: x[0] + x[1] ** 2, [1, 1], method="published", max_steps=max_steps
        )

    assert solve(1000).status == oq.Status.MAX_STEPS
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, _thread.interrupt_main).start()
            solve(2**31 - 1)
    finally:
        signal.signal(signal.SIGINT, handler)


def test_hessian_columns_in_batches_match_the_closed_form(x64, monkeypatch):
    monkeypatch.setattr(products, "_MEMORY_BYTES", 7 * 500 * 8)
    rng = np.random.default_rng(0)
    features, counts = rng.normal(size=(500, 20)) / 5, rng.poisson(1.0, 500)
    result = oq.minimize(
        lambda w: jnp.sum(jnp.exp(features @ w) - counts * (features @ w)), [0] * 20
    )
    rate = np.exp(features @ result.x)
    assert result.success
    assert_allclose(features.T @ (rate - counts), 0, atol=1e-11)
    assert_allclose(result.hessian, features.T * rate @ features, atol=1e-11)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"fun": lambda x: x}, ValueError, r"fun must return a scalar.*\(2,\)"),
        ({"fun": lambda x: (x[0], 1)}, TypeError, "has_aux=True"),
        ({"fun": lambda x: x[0] * 1j}, TypeError, "real"),
        ({"has_aux": True}, TypeError, "pair"),
        ({"method": "newton"}, ValueError, "method 'newton'"),
        ({"x0": {}}, ValueError, "x0 is empty"),
        ({"x0": {"a": np.arange(2)}}, TypeError, r"x0\['a'\] has type int"),
        ({"x0": [jnp.ones(2), jnp.ones(2) * 1j]}, TypeError, r"x0\[1\] has type complex"),
        ({"x0": jnp.ones(2, jnp.bfloat16)}, TypeError, "bfloat16"),
        ({"x0": "0"}, TypeError, "x0 has type str"),
        ({"bounds": (1, 0)}, ValueError, "bounds for x0 are crossed"),
        ({"bounds": (np.nan, 1)}, ValueError, "NaN"),
        ({"bounds": (np.zeros(3), 1)}, ValueError, r"lower bounds.*shape \(2,\)"),
        ({"bounds": (0, {"a": 1})}, ValueError, "upper bounds"),
        ({"bounds": [(0, 1)] * 3}, ValueError, "pair"),
        ({"gtol": -1.0}, ValueError, "gtol"),
        ({"max_steps": 2.5}, ValueError, "max_steps"),
        ({"hessian": "exact"}, ValueError, "hessian must be"),
        ({"hessian": np.eye(2)}, ValueError, "hessian must be"),
        ({"hessian": lambda x: x}, ValueError, r"hessian must return.*\(2, 2\)"),
        ({"hessian": "dense", "sparsity": np.eye(2)}, ValueError, "contradicts"),
        (
            {"fun": lambda x: jax.pure_callback(np.sum, jax.ShapeDtypeStruct((), "float32"), x)},
            TypeError,
            "cannot differentiate fun",
        ),
        ({"x0": eqx.nn.Sequential([eqx.nn.Lambda(jnp.tanh)])}, TypeError, "eqx.partition"),
        ({"history": "all"}, ValueError, "history"),
        ({"x0": np.zeros(100_000), "hessian": "dense"}, ValueError, r"takes 37.3 GiB.*sparsity"),
        ({"max_hessian_bytes": 8, "hessian": "dense"}, ValueError, "max_hessian_bytes"),
        ({"hessian": "matrix_free", "method": "sequential"}, ValueError, "needs a matrix"),
        ({"sparsity": np.eye(3)}, ValueError, "sparsity has shape"),
        ({"sparsity": "yes"}, TypeError, "sparsity must be"),
    ],
)
def test_bad_input_names_its_cause(changes, error, words):
    with pytest.raises(error, match=words):
        oq.minimize(**({"fun": rosenbrock, "x0": [0.0, 0.0]} | changes))


def test_importing_changes_no_setting_and_needs_no_extra():
    script = """
import sys, jax
sys.modules.update(dict.fromkeys(["flax", "optimistix", "qdldl"]))
before = dict(jax.config.values)
import optiq_optax as oq
assert before == {name: jax.config.values[name] for name in before}
for use in ["import optiq_optax.optimistix", "oq.hessian_sparsity(lambda x: x**2, 1.0)"]:
    try:
        exec(use)
    except ImportError as error:
        print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "optiq-optax[optimistix]" in output and "optiq-optax[sparse]" in output
