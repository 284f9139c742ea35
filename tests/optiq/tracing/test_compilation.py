"""Compiled code is reused whenever it can be, and never when it would be stale."""

import gc
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxprs_in_params
from numpy.testing import assert_allclose

import optiq_optax as oq
from optiq_optax._optiq.core import loop
from optiq_optax._optiq.tracing import cpu
from optiq_optax._optiq.tracing.objective import trace


@pytest.fixture
def traces(monkeypatch):
    """One entry for each time the solver is traced."""
    seen, trip = [], loop.trip
    monkeypatch.setattr(loop, "trip", lambda *args: seen.append(1) or trip(*args))
    return seen


def test_new_data_start_bounds_and_limits_reuse_the_solver(traces):
    for k in range(1, 4):
        result = oq.minimize(
            lambda x, data, weight, mode: weight * jnp.sum(jax.nn.softplus(x) - data * x),
            [k, 0.5] if k == 1 else jnp.full(2, 0.1 * k),
            (np.full(2, 0.2 * k) if k == 1 else jnp.full(2, 0.2 * k, "float32"), 1.0 * k, "fit"),
            gtol=10.0**-k / 1000,
            max_steps=100 * k,
            bounds=(-9 * k, jnp.full(2, 9.0)),
        )
        assert_allclose(jax.nn.sigmoid(result.x), 0.2 * k, atol=1e-4)
    assert len(traces) == 1


def test_a_changed_closure_is_never_stale(traces):
    settings = {"number": 1.0, "array": np.ones(2)}

    def fun(x):
        inner = jax.jit(lambda: jnp.asarray(settings["array"])[1])()
        return (x[0] - settings["number"]) ** 2 + (x[1] - inner) ** 2

    assert_allclose(oq.minimize(fun, [0, 0]).x, [1, 1])
    settings["number"] = 2.0
    assert_allclose(oq.minimize(fun, [0, 0]).x, [2, 1])
    settings["array"] = np.array([1.0, 3.0])
    assert_allclose(oq.minimize(fun, [0, 0]).x, [2, 3])


def test_a_closed_over_array_is_data(traces):
    target = np.zeros(3)
    for value in (1.0, 2.0):
        target[:] = value
        assert_allclose(oq.minimize(lambda x: jnp.sum((x - target) ** 2), [0, 0, 0]).x, value)
    assert len(traces) == 1


def test_a_changed_custom_derivative_is_never_stale(traces):
    settings = {"slope": 2.0}

    @jax.custom_vjp
    def square(x):
        return x**2

    square.defvjp(lambda x: (x**2, x), lambda x, bar: (settings["slope"] * x * bar,))
    for slope in (2.0, 2.0, 3.0):
        settings["slope"] = slope
        assert oq.minimize(square, 1.0, max_steps=0).grad == slope
    assert len(traces) == 2


def with_slope(k, inner=lambda x: x):
    """`inner`, with a rule that says its derivative is k."""
    link = jax.custom_jvp(inner)
    link.defjvp(lambda primals, tangents: (link(*primals), k * tangents[0]))
    return link


def second_order(k):
    link = jax.custom_jvp(jnp.exp)
    link.defjvps(lambda t, _, x: t * with_slope(k)(jnp.exp(x)))
    return link


def symbolic(k):
    link = jax.custom_jvp(lambda x: x)
    link.defjvp(lambda primals, tangents: (primals[0], k * tangents[0]), symbolic_zeros=True)
    return link


RULES = {
    "custom_jvp around jnp": lambda k: with_slope(k, jnp.tanh),
    "under jit": lambda k: jax.jit(with_slope(k)),
    "in a scan": lambda k: lambda x: lax.fori_loop(0, 2, lambda _, y: with_slope(k)(y), x),
    "an array in the rule": lambda k: with_slope(np.full(2, k, "float32")),
    "in the rule's own derivative": second_order,
    "symbolic zeros": symbolic,
    "custom_gradient": lambda k: jax.custom_gradient(lambda x: (x, lambda g: k * g)),
    "custom_root": lambda k: (
        lambda a: lax.custom_root(lambda x: x - a, a, lambda f, x: x, lambda g, y: k * y)
    ),
}


@pytest.mark.parametrize("name", RULES)
def test_programs_are_equal_exactly_when_their_rules_are(name):
    def program(k):
        link = RULES[name](k)
        return trace(lambda x: jnp.sum(link(x) ** 2), np.ones(2, "float32"), (), False).program

    assert program(1.0) != program(2.0)
    # From jax 0.11 `custom_root` is one primitive, new each time, so it compiles again.
    assert program(1.0) == program(1.0) or (name == "custom_root" and jax.__version_info__[1] > 10)


def test_jaxs_own_rules_reuse_the_program():
    def fun(x):
        return jnp.sum(jax.nn.relu(x) - jax.scipy.stats.poisson.logpmf(2, jax.nn.softplus(x)))

    first, second = (trace(fun, np.ones(2, "float32"), (), False).program for _ in range(2))
    assert first == second and not first.holds_data


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "link", [with_slope, RULES["custom_gradient"]], ids=["custom_jvp", "custom_gradient"]
)
def test_a_changed_rule_on_an_argument_is_never_stale(link, transform):
    for k in (1.0, 5.0):
        solve = lambda a, k=k: oq.minimize(lambda x, a: (x - link(k)(a)) ** 2, 0.0, (a,)).x
        assert_allclose(jax.grad(transform(solve))(2.0), k, rtol=1e-6)


@pytest.mark.slow
def test_a_rule_that_only_a_third_derivative_of_the_solve_reaches_is_never_stale():
    def ones(k, depth):
        """1, with derivatives of 1 before that of order `depth`, which is k."""
        link = jax.custom_jvp(lambda a: 0 * a + 1)
        link.defjvps(lambda t, _, a: t * (k if depth == 1 else ones(k, depth - 1)(a)))
        return link

    for k in (1.0, 5.0):
        solve = lambda a, k=k: oq.minimize(lambda x: (x - ones(k, 3)(a)) ** 2, 0.0).x
        assert_allclose(jax.jit(jax.jacfwd(jax.jacfwd(jax.jacfwd(solve))))(2.0), k, rtol=1e-5)


def test_a_fresh_jitted_closure_is_data_and_is_freed(traces):
    def fit(data):
        return oq.minimize(jax.jit(lambda x: jnp.mean((x - data) ** 2)), 0.0).x

    for value in (1.0, 2.0):
        data = jnp.full(11, value)
        assert_allclose(fit(data), value)
        reference, data = weakref.ref(data), None
        gc.collect()
        assert reference() is None
    assert len(traces) == 1


@pytest.mark.parametrize(
    "around",
    [
        lambda f, x: jax.jit(lambda x: f(x) * f(2 * x))(x),
        lambda f, x: lax.scan(lambda c, t: (c + f(x * t), c), x, jnp.arange(3.0), reverse=True)[1],
        lambda f, x: lax.while_loop(lambda c: f(c) < 9 * x, lambda c: c + f(x), x),
        lambda f, x: lax.cond(x > 0, f, lambda x: -f(x), x),
    ],
    ids=["jit", "scan", "while", "cond"],
)
def test_so_is_one_inside_control_flow(around):
    programs = []
    for value in (1.0, 2.0):
        data = jnp.full(11, value)
        inner = jax.jit(lambda x, data=[data]: jnp.mean(x * data[0]))  # noqa: B006
        fun = lambda x, inner=inner: jnp.sum(around(inner, x))
        objective = trace(fun, np.float32(1.5), (), False)
        assert_allclose(objective(jnp.array([1.5])), jax.jit(fun)(1.5))
        programs.append(objective.program)
        reference, data, inner, fun, objective = weakref.ref(data), None, None, None, None
        gc.collect()
        assert reference() is None
    assert programs[0] == programs[1]


@pytest.mark.parametrize(("chosen", "word"), [(None, "HIGHEST"), ("tensorfloat32", "HIGH,")])
def test_products_are_at_full_precision_unless_the_user_has_chosen(chosen, word):
    matrix = jnp.ones((4, 3))
    times = jax.custom_vjp(lambda w: matrix @ w)
    times.defvjp(lambda w: (times(w), None), lambda _, g: (g @ matrix,))

    def derivatives(x):
        objective = trace(lambda w: jnp.sum(jnp.cosh(matrix @ w + times(w))), x, (), False)
        return objective.grad(x), objective.hessian_product(x)(x)

    with jax.default_matmul_precision(chosen):
        text = (
            jax.jit(derivatives).trace(jnp.zeros(3)).lower(lowering_platforms=("cuda",)).as_text()
        )
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) > 4 and all(word in line for line in products)


def test_a_function_may_branch_on_a_float_argument():
    fun = lambda x, penalty: (x - 1) ** 2 + (penalty * x**2 if penalty > 0 else 0)
    assert_allclose(oq.minimize(fun, 0.0, 1.0).x, 0.5)


def test_one_kernel_survives_unused_and_constant_inputs():
    @jax.jit
    def solve(unused):
        fun = lambda x, unused, zero: jnp.sum((x - 1) ** 2) + zero * 0
        return oq.minimize(fun, jnp.zeros(2), (unused, np.int32(0))).x

    assert_allclose(solve(jnp.ones(3)), 1)


def primitives(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from primitives(inner)


@pytest.mark.parametrize(
    ("n", "options", "most"),
    [
        (3, {}, 2400),
        (100, {}, 2400),
        (3, {"bounds": (0, 1)}, 2650),
        (100, {"sparsity": np.eye(100)}, 2250),
    ],
)
def test_f_is_compiled_at_one_place_its_hessian_at_one_and_little_else(n, options, most):
    solve = lambda x: oq.minimize(lambda x: jnp.sum(jnp.log1p(x * x)), x, **options)
    names = list(primitives(jax.make_jaxpr(solve)(np.ones(n)).jaxpr))
    assert names.count("log1p") == 2
    assert len(names) <= most


@pytest.mark.slow
def test_outside_jit_the_surveys_are_compiled_only_when_reached(traces):
    fun = lambda x, weight: jnp.cosh(x[0] - 1) + weight * x[1] ** 2
    assert oq.minimize(fun, [0, 1], 1.0).status == oq.Status.CONVERGED and len(traces) == 1
    assert oq.minimize(fun, [0, 1], 0.0).status == oq.Status.CONVERGED and len(traces) == 2


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a CPU layout")
def test_only_what_a_kernel_can_hold_is_put_in_one_and_only_on_a_tested_jaxlib(monkeypatch):
    def hinted(function):
        lowered = jax.jit(lambda a: cpu.kernel(function, a)).lower(jnp.ones((8, 8)))
        return "xla_cpu_small_call" in lowered.as_text()

    plain = lambda a: jnp.sum(jnp.exp(a))
    assert hinted(plain) == (cpu.jaxlib.__version__ in cpu.TESTED_JAXLIBS)
    for function in (lambda a: a @ a, jnp.sort, jnp.linalg.cholesky, lambda a: jnp.tile(a, 64)):
        assert not hinted(function)
    monkeypatch.setattr(cpu.jaxlib, "__version__", "9.0.0")
    assert not hinted(plain)
    assert_allclose(oq.minimize(lambda x: jnp.sum(jnp.cosh(x - 2)), np.zeros(5)).x, 2)


def test_every_tested_jaxlib_is_in_the_lock_file():
    lock = (Path(__file__).parents[3] / "requirements.lock").read_text()
    assert all(f"jaxlib=={version}" in lock.split() for version in cpu.TESTED_JAXLIBS)
