import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize as so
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
    with pytest.raises(ValueError, match="constraints"):
        minimize(fun=rosen, constraints={"type": "eq", "fun": sum})
    with pytest.raises(TypeError, match="pass both jac and hess"):
        minimize(fun=lambda x: np.exp(x).sum())
    with pytest.raises(ZeroDivisionError):
        minimize(**NUMPY | {"hess": lambda x: 1 / 0})
    with pytest.raises(ValueError, match=r"jac returned shape \(3,\)"):
        minimize(**NUMPY | {"jac": lambda x: np.ones(3)})
    with pytest.warns(so.OptimizeWarning, match="ftol"):
        minimize(**NUMPY, options={"ftol": 1e-3})
