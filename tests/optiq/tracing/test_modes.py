"""Functions that JAX can differentiate only once, or in only one mode, and a user's Hessian."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.integrate
import scipy.optimize
import scipy.sparse
import scipy.stats
import zoo
from jax import lax
from jax.experimental.ode import odeint
from jax.scipy.special import gammainc
from numpy.testing import assert_allclose

import optiq_optax as oq
from optiq_optax._optiq.tracing import differences
from optiq_optax._optiq.tracing.objective import trace


def root(a):
    return lax.while_loop(lambda s: abs(s * s - a) > 1e-6 * a, lambda s: (s + a / s) / 2, a)


@jax.custom_vjp
def softplus(x):
    return jnp.logaddexp(0, x)


softplus.defvjp(lambda x: (softplus(x), x), lambda x, g: (g * jax.nn.sigmoid(x),))

# Each link with its mode, and its value in SciPy.
LINKS = {
    "while_loop": (root, ("forward", "forward"), np.sqrt),
    "custom_vjp": (softplus, ("reverse", "reverse"), lambda x: np.logaddexp(0, x)),
    "gamma": (
        lambda a: gammainc(a, 3.0),
        ("reverse", "differences"),
        lambda a: scipy.special.gammainc(a, 3),
    ),
    "gamma of a loop": (
        lambda a: gammainc(root(a), 3.0),
        ("forward", "differences"),
        lambda a: scipy.special.gammainc(np.sqrt(a), 3),
    ),
}


def slope(f, x, h=1e-4):
    return (f(x + h) - f(x - h)) / (2 * h)


@pytest.mark.parametrize("name", LINKS)
def test_the_mode_is_found_and_gives_the_derivatives(name, x64):
    link, mode, exact = LINKS[name]
    objective = trace(lambda x: link(x) ** 2, np.float64(2), (), False)
    assert objective.program.mode == mode
    both = jax.jit(lambda x: (objective.grad(x), objective.hessian_product(x)(jnp.ones(1))))
    first = lambda x: slope(lambda x: exact(x) ** 2, x)
    assert_allclose(np.ravel(both(jnp.full(1, 2.0))), [first(2), slope(first, 2)], atol=1e-5)


@pytest.mark.slow
def test_a_censored_gamma_likelihood_matches_scipy():
    times = np.random.default_rng(0).gamma(3, 2, 60)
    seen, censored = times[times < 8], times[times >= 8].size

    def loss(p, gamma):
        return -gamma.logpdf(seen, p[0], 0, p[1]).sum() - censored * gamma.logsf(8, p[0], 0, p[1])

    data = scipy.stats.CensoredData(seen, right=np.full(censored, 8.0))
    result = oq.minimize(loss, [1, 1], (jax.scipy.stats.gamma,), bounds=(0, None))
    assert result.success
    assert_allclose(result.x, scipy.stats.gamma.fit(data, floc=0)[::2], rtol=1e-3)


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 5e-3), ("float64", 1e-6)])
def test_differences_find_their_step_at_any_scale_and_stay_in_the_box(dtype, rtol):
    @jax.jit
    def curvature(x, centre, unit, lower, upper):
        def gradient(x):
            return jnp.where((lower <= x) & (x <= upper), jnp.exp((x - centre) / unit), jnp.nan)

        eps = float(jnp.finfo(dtype).eps)
        return differences.derivative(gradient, x, jnp.ones_like(x), (lower, upper), eps)

    rng = np.random.default_rng(0)
    with jax.enable_x64(dtype == "float64"):
        for _ in range(60):
            unit = 10 ** rng.uniform(-6, 3)
            x = unit * rng.choice([0, 1e-9, 1, 30]) * rng.normal()
            box = x - unit * rng.choice([0, 1, np.inf]), x + unit * rng.choice([0.5, np.inf])
            found = curvature(*np.array([x, x, unit, *box], dtype)[:, None])
            assert_allclose(found, 1 / unit, rtol=rtol, err_msg=str((x, unit, box)))


@pytest.mark.slow
@pytest.mark.parametrize("name", LINKS)
def test_derivatives_through_the_solve(name):
    link, _, exact = LINKS[name]

    def solve(t):  # The link is applied to x and to the data.
        fun = lambda x, t: (link(x) - link(t[0]) - t[1]) ** 2
        return oq.minimize(fun, 3.0, (t,), bounds=(0.1, None)).x

    at, expected = jnp.array([2.0, 0.0]), [1, 1 / slope(exact, 2)]
    both = jax.jit(lambda t: (jax.jacfwd(solve)(t), jax.jacrev(solve)(t)))
    assert_allclose(both(at), [expected, expected], rtol=2e-3)


@pytest.mark.slow
def test_in_an_optax_loop_and_with_a_pattern():
    fun = lambda x: jnp.sum((jax.vmap(LINKS["gamma of a loop"][0])(x) - 0.8) ** 2)
    expected = scipy.optimize.brentq(lambda a: LINKS["gamma of a loop"][2](a) - 0.8, 1, 9)
    opt, params = oq.optiq(sparsity=scipy.sparse.eye(70)), jnp.linspace(3, 5, 70)
    state, gradient = opt.init(params), jax.jit(jax.jacfwd(fun))
    for _ in range(10):
        updates, state = opt.update(gradient(params), state, params, value_fn=fun)
        params = optax.apply_updates(params, updates)
    assert state.status == oq.Status.CONVERGED
    assert_allclose(params, expected, rtol=1e-4)


def once(f):
    """`f`, with a gradient that JAX cannot differentiate."""
    return lambda x: f(x) + 0 * gammainc(2 + jnp.tanh(x[0]), 1.0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_differences_never_give_a_false_success(dtype):
    cases = [*zoo.MINIMA.values(), *zoo.TRAPS.values(), *zoo.NO_MINIMUM.values()]
    branches = [lambda x, case=case: case.f(*x).astype(x.dtype) for case in cases]

    @jax.jit
    def solve(index, start):
        return oq.minimize(once(lambda x: lax.switch(index, branches, x)), start)

    solved = set()
    with jax.enable_x64(dtype == "float64"):
        for index, case in enumerate(cases):
            result = solve(index, np.array(case.start, dtype))
            if result.success:
                assert isinstance(case.expected, float), index
                assert result.value == pytest.approx(case.expected, rel=1e-5, abs=1e-5), index
                solved.add(case)
    # A degenerate minimum may end without a verdict.
    names = [name for name in zoo.ONE_MINIMUM if "quartic" not in name and "flat" not in name]
    assert {zoo.MINIMA[name] for name in [*names, "saddle", "maximum", "weibull"]} <= solved


@pytest.mark.slow
def test_differences_do_not_take_faint_curvature_for_none():
    rng = np.random.default_rng(3)
    years = rng.integers(1995, 2025, (20, 150, 1)).astype(float)
    targets = 400 + 6 * ((years[..., 0] - 2010) / 10) ** 3 + rng.normal(size=(20, 150))
    fit = lambda m, y: oq.minimize(once(lambda w: jnp.sum((m @ w - y) ** 2)), jnp.zeros(4))
    assert not jax.vmap(fit)(years ** np.arange(4), targets).success.any()


TIMES, POPULATIONS = np.linspace(0, 10, 25), np.array([5.0, 3.0])


def lotka_volterra(t, y, p):
    return jnp.array([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])


def by_diffrax(p):
    term, saveat = diffrax.ODETerm(lotka_volterra), diffrax.SaveAt(ts=TIMES)
    options = {"saveat": saveat, "stepsize_controller": diffrax.PIDController(1e-7, 1e-7)}
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 10, 0.1, POPULATIONS, p, **options).ys


def by_odeint(p):
    return odeint(swapped, POPULATIONS, TIMES, p)


def swapped(y, t, p):
    return lotka_volterra(t, y, p)


def by_scipy(p):
    rates = lambda y, t: y * [p[0] - p[1] * y[1], p[2] * y[0] - p[3]]
    return scipy.integrate.odeint(rates, POPULATIONS, TIMES, rtol=1e-12, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(("integrate", "dtype"), [(by_diffrax, "float32"), (by_odeint, "float64")])
def test_lotka_volterra_from_several_starts(integrate, dtype):
    rng, true = np.random.default_rng(0), np.array([1.1, 0.4, 0.1, 0.4])
    counts = by_scipy(true) + 0.1 * rng.normal(size=(25, 2))
    best = scipy.optimize.least_squares(lambda p: (by_scipy(p) - counts).ravel(), true, "3-point")
    with jax.enable_x64(dtype == "float64"):
        for start in true * np.exp(0.3 * rng.normal(size=(6, 4))):
            loss = lambda p: jnp.sum((integrate(p) - counts) ** 2)
            result = oq.minimize(loss, start)
            assert result.success, result
            assert_allclose(result.x, best.x, rtol=2e-4)


def test_a_users_hessian_is_used_in_each_of_its_forms():
    fun = lambda p, c: c * jnp.sum(jnp.cosh(p["w"] - p["b"])) + p["b"] ** 2
    x = {"w": np.array([1, 2], "float32"), "b": np.float32(0)}
    flat = jnp.array([0.0, 1, 2])
    expected = jax.hessian(lambda v: fun({"b": v[0], "w": v[1:]}, 3.0))(flat)
    for hessian in (jax.hessian(fun), lambda p, c: expected, lambda p, c: expected.tolist()):
        assert_allclose(trace(fun, x, (3.0,), False, hessian).own_hessian(flat), expected, 1e-6)


def test_a_users_hessian_may_be_wrong_but_the_status_may_not():
    fun = lambda x, _: jnp.sum(jnp.cosh(x - 2))
    hessian = lambda x, factor: factor * jnp.diag(jnp.cosh(x - 2))
    assert_allclose(oq.minimize(fun, [0, 1], 1.0, hessian=hessian).raise_if_failed().x, 2)
    for factor in (-1.0, 0.0, 1e-6, 0.5, 3.0, 1e3, 1e6, 1e12):
        result = oq.minimize(fun, [0, 1], factor, hessian=hessian)
        assert_allclose(result.hessian, hessian(result.x, factor), rtol=1e-5)
        assert not result.success or np.allclose(result.x, 2, atol=2e-3), (factor, result.x)


@pytest.mark.slow
def test_an_approximate_hessian_leaves_the_derivative_exact():
    fun, hessian = lambda x, a: jnp.cosh(x - a**2), lambda x, a: 1.1 * jnp.cosh(x - a**2)
    solve = lambda a: oq.minimize(fun, 0.0, (a,), hessian=hessian).x
    assert_allclose(jax.grad(solve)(1.5), 3, rtol=1e-5)
