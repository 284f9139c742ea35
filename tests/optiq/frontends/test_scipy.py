import collections
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize as so
import scipy.sparse
import scipy.stats
from numpy.testing import assert_allclose

import optiq_optax as oq

START = [-1.2, 1.0]
NUMPY = {"fun": so.rosen, "jac": so.rosen_der, "hess": so.rosen_hess}


def rosen(x):
    return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


def minimize(**arguments):
    return so.minimize(**{"x0": START, "method": oq.scipy_method} | arguments)


@pytest.mark.parametrize(
    "functions",
    [
        {"fun": rosen},
        {"fun": jax.value_and_grad(rosen), "jac": True},
        {"fun": jax.jit(rosen), "jac": jax.grad(rosen), "hess": jax.hessian(rosen)},
        NUMPY,
        NUMPY | {"fun": lambda x: (so.rosen(x), so.rosen_der(x)), "jac": True},
        NUMPY | {"hess": None, "hessp": so.rosen_hess_prod},
    ],
    ids=["jax", "jax pair", "jax derivatives", "numpy", "numpy pair", "hessp"],
)
def test_takes_the_steps_of_minimize_in_float64(functions):
    path = []
    result = minimize(**functions, callback=path.append, tol=1e-10)
    assert isinstance(result, so.OptimizeResult) and result.success and result.status == 0
    assert not jax.config.jax_enable_x64 and result.x.dtype == np.float64
    assert_allclose(result.x, 1, rtol=1e-10)
    assert_allclose(result.hess, so.rosen_hess(result.x))
    with jax.enable_x64():
        whole = oq.minimize(rosen, START, gtol=1e-10, history="full")
    visited = np.asarray(whole.history.x)[: result.nit + 1]
    assert_allclose(path, visited[1:][np.diff(visited[:, 0]) != 0], rtol=1e-6)


class Model:
    def __call__(self, x):
        return so.rosen(x)

    def grad(self, x):
        return so.rosen_der(x)


MODEL = Model()


@pytest.mark.parametrize(
    "arguments",
    [
        {"fun": MODEL, "jac": MODEL.grad, "hess": so.rosen_hess},
        {"fun": MODEL},
        {"fun": so.rosen, "jac": so.rosen_der},
        {"fun": so.rosen, "hess": so.rosen_hess},
        {"fun": lambda x: (so.rosen(x), so.rosen_der(x)), "jac": True},
        {"fun": so.rosen, "jac": "3-point", "options": {"maxiter": np.inf}},
        {"fun": lambda x: rosen(x) if x[0] > -9 else np.inf},
        {
            "fun": lambda x, a, b: a * so.rosen(x) + b,
            "args": collections.namedtuple("P", "a b")(1, 5),
        },
        NUMPY | {"hess": "2-point"},
        NUMPY | {"hess": so.BFGS()},
    ],
)
def test_derivatives_that_are_missing(arguments):
    result = minimize(**arguments)
    assert result.success
    assert_allclose(result.x, 1, rtol=1e-9)
    assert_allclose(result.hess_inv, np.linalg.inv(so.rosen_hess(np.ones(2))), rtol=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_differences_fit_a_normal_at_any_scale_without_leaving_the_bounds(seed):
    rng = np.random.default_rng(seed)
    data = 10 ** rng.uniform(-6, 6) * rng.normal(rng.choice([0, 100]), 1, 50)
    spread = data.std()

    def fun(p):
        assert p[1] >= 1e-9
        return -scipy.stats.norm.logpdf(data, *p).sum()

    def jac(p):
        z = (data - p[0]) / p[1]
        return np.array([-z.sum(), (1 - z**2).sum()]) / p[1]

    for given in (None, jac):
        result = minimize(
            fun=fun, jac=given, x0=[0, 1], bounds=zip([None, 1e-9], [None] * 2, strict=True)
        )
        assert result.success
        assert_allclose(result.x, [data.mean(), spread], rtol=0, atol=1e-7 * spread)
        assert_allclose(np.diag(result.hess_inv), spread**2 / np.array([50, 100]), rtol=1e-4)


def test_differences_give_true_verdicts():
    saddle = minimize(fun=lambda x: np.sum(np.square([x[0], x[1] ** 2 - 1])), x0=[0, 0])
    assert saddle.success and saddle.fun < 1e-15
    assert minimize(fun=lambda x: 1 + x[0] ** 2 + np.exp(-x[1])).status == oq.Status.ASYMPTOTE
    assert minimize(fun=lambda x: np.square(x[0]) - x[1]).status == oq.Status.UNBOUNDED


@pytest.mark.parametrize("first", [(None, 0.5), (0.5, 0.5)])
def test_hess_inv_leaves_out_a_variable_that_a_bound_holds(first):
    result = minimize(fun=so.rosen, bounds=[first, (None, None)])
    assert_allclose(result.x, [0.5, 0.25])
    assert_allclose(result.hess_inv, [[0, 0], [0, 1 / 200]])


@pytest.mark.slow
def test_a_sparse_hess_stays_sparse_though_its_pattern_grows():
    n = 20_000  # A dense Hessian is refused at this size.
    across = scipy.sparse.diags_array([-1.0, 1], offsets=[0, 1], shape=(n - 1, n)).tocsr()
    pull = np.random.default_rng(0).normal(size=n)

    def hess(x):
        matrix = across.T @ scipy.sparse.diags_array(3 * (across @ x) ** 2) @ across
        return matrix + scipy.sparse.eye_array(n)

    assert hess(np.zeros(n)).nnz == n
    fun = lambda x: np.sum((across @ x) ** 4) / 4 + x @ x / 2 - pull @ x
    jac = lambda x: across.T @ (across @ x) ** 3 + x - pull
    result = minimize(fun=fun, jac=jac, hess=hess, x0=np.zeros(n))
    assert result.success and np.abs(jac(result.x)).max() < 1e-12 and result.nit < 20
    assert abs(result.hess - hess(result.x)).max() < 1e-12
    inverse = pickle.loads(pickle.dumps(result)).hess_inv
    assert_allclose(inverse @ (hess(result.x) @ pull), pull, atol=1e-10)


def test_a_pattern_serves_for_products_and_for_differences():
    pattern = scipy.sparse.diags_array([1.0, 1], offsets=[0, 1], shape=(5, 5))
    sparse = lambda x: scipy.sparse.csr_array(so.rosen_hess(x))
    for given in (
        {"hess": sparse},
        {"hessp": so.rosen_hess_prod, "options": {"sparsity": pattern}},
        {"options": {"sparsity": pattern}},
    ):
        result = minimize(fun=so.rosen, jac=so.rosen_der, x0=np.full(5, 2.0), **given)
        assert result.success and result.hess.nnz == 13
        assert_allclose(result.hess_inv.todense(), np.linalg.inv(so.rosen_hess(np.ones(5))), 1e-6)


def test_args_and_both_spellings_of_bounds():
    fun = lambda x, centre: jnp.sum((x - centre) ** 2)
    for bounds in ([(None, 0.5), (3, None)], so.Bounds([-np.inf, 3], [0.5, np.inf])):
        assert_allclose(minimize(fun=fun, args=(np.ones(2),), bounds=bounds).x, [0.5, 3])


def test_maxiter_tol_and_true_counts():
    calls = []
    result = minimize(**NUMPY | {"fun": lambda x: calls.append(x) or so.rosen(x)})
    assert result.nfev == len(calls)
    assert minimize(**NUMPY, tol=1e-2).nit < result.nit
    short = minimize(**NUMPY, options={"maxiter": 2})
    assert (short.success, short.nit, short.status) == (False, 2, oq.Status.MAX_STEPS)


def test_a_callback_can_stop_the_solve():
    def callback(intermediate_result):
        assert intermediate_result.fun == so.rosen(intermediate_result.x)
        if intermediate_result.fun < 1:
            raise StopIteration

    result = minimize(**NUMPY, callback=callback, tol=1e-10)
    assert not result.success and result.status == 99 and 1e-6 < result.fun < 1


def test_errors():
    with pytest.raises(ValueError, match="hess must be a function"):
        minimize(fun=rosen, hess="exact")
    with pytest.raises(NameError, match="missing"):
        minimize(fun=lambda x: missing(x))  # noqa: F821
    with pytest.raises(ValueError, match="2 pairs"):
        minimize(fun=rosen, bounds=(0, 1))
    with pytest.raises(ZeroDivisionError):
        minimize(**NUMPY | {"hess": lambda x: 1 / 0})
    with pytest.raises(ValueError, match=r"jac returned shape \(3,\)"):
        minimize(**NUMPY | {"jac": lambda x: np.ones(3)})
    with pytest.warns(so.OptimizeWarning, match="ftol"):
        minimize(**NUMPY, options={"ftol": 1e-3})
