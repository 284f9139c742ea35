from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose, assert_array_equal

import optiq_optax as oq
from optiq_optax._optiq.curvature.sparsity import analyse
from optiq_optax._optiq.extras import require

pytestmark = pytest.mark.usefixtures("x64")
N = 14  # So few that a dense step settles with as many gradients as a sparse one.
BAND = scipy.sparse.diags_array([1.0, 1, 1], offsets=[-1, 0, 1], shape=(N, N))


def chain(x, tilt):
    """Double wells in a row. With no tilt, zero is a saddle."""
    return jnp.sum((x**2 - 1) ** 2 + tilt * x) + jnp.sum(jnp.diff(x) ** 2)


def solve(tilt, sparsity=BAND, x0=np.zeros(N), **options):  # noqa: B008
    return oq.minimize(chain, x0, (tilt,), sparsity=sparsity, **options)


@pytest.mark.parametrize("seed", range(20))
def test_colouring_recovers_any_symmetric_matrix(seed):
    rng, n = np.random.default_rng(seed), 40
    matrix = rng.normal(size=(n, n)) * (rng.random((n, n)) < rng.uniform(0, 0.15))
    matrix += matrix.T + np.diag(rng.normal(size=n))
    pattern = analyse(*np.nonzero(matrix), n)
    products = np.eye(pattern.num_colours)[pattern.colours].T @ matrix
    assert_array_equal(products.ravel()[pattern.sources], matrix[pattern.rows, pattern.columns])
    assert pattern.nnz == np.count_nonzero(matrix)


def test_an_arrowhead_needs_two_colours_and_nothing_is_n_by_n():
    n, fun = 20_000, lambda x: jnp.sum((x[:-1] - x[-1]) ** 2) + jnp.cosh(x[-1] - 1)
    pattern = oq.hessian_sparsity(fun, np.zeros(n))
    assert pattern.num_colours == 2
    run = jax.jit(lambda x, pattern: oq.minimize(fun, x, sparsity=pattern))
    compiled = run.lower(np.zeros(n), pattern).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 500 * 8 * n
    result = compiled(np.zeros(n), pattern)
    assert result.success
    assert_allclose(result.x, 1)


@pytest.mark.slow
def test_every_form_of_a_pattern_gives_the_dense_answer():
    below = np.tile(np.arange(N - 1), 2)
    lower = scipy.sparse.coo_array((np.ones(below.size), (below + 1, below)), (N, N))
    dense = solve(0.3, None, method="block")
    for pattern in (BAND, lower, lower.T.tocsr(), BCOO.fromdense(BAND.toarray(), nse=100), "auto"):
        result = solve(0.3, pattern)
        assert result.success and result.num_steps == dense.num_steps
        assert_allclose(result.x, dense.x, rtol=1e-12)
        assert_allclose(result.hessian.todense(), dense.hessian, rtol=1e-11)


def test_leaves_a_saddle():
    result = solve(0.0)
    assert result.success and np.linalg.eigvalsh(result.hessian.todense())[0] > 0


def test_threads_do_not_disturb_each_other():
    def alone(tilt):
        with jax.enable_x64():
            return np.asarray(solve(tilt).x)

    tilts = np.linspace(-1, 1, 8).tolist()
    expected = list(map(alone, tilts))
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(alone, tilts)), expected)


@pytest.mark.slow
def test_bounds_history_vmap_and_derivatives_match_the_dense_path():
    def outcome(sparsity):
        def total(tilt):
            upper = np.where(np.arange(N) % 3, 2, 0.5)
            result = solve(tilt, sparsity, np.ones(N), bounds=(0, upper), history=True)
            return result.x.sum(), result.history.value[:3]

        return jax.jit(jax.vmap(jax.value_and_grad(total, has_aux=True)))(jnp.array([-0.2, 0.3]))

    for ours, dense in zip(*(jax.tree.leaves(outcome(s)) for s in ("auto", None)), strict=True):
        assert_allclose(ours, dense, rtol=1e-9)


def test_float32():
    with jax.enable_x64(False):
        result = solve(0.3)
    assert result.success and result.x.dtype == np.float32
    assert_allclose(result.x, solve(0.3).x, rtol=1e-5)


def test_one_missing_entry_fails_and_says_so():
    holed = BAND.tolil()
    holed[7, 8] = holed[8, 7] = 0
    result = solve(0.3, holed)
    assert result.status == oq.Status.BAD_SPARSITY and "misses entries" in result.message


def test_a_pattern_that_cannot_be_detected_says_how_to_pass_one():
    opaque = lambda x: jax.pure_callback(np.sum, jax.ShapeDtypeStruct((), x.dtype), x)
    with pytest.raises(TypeError, match="cannot differentiate"):
        oq.hessian_sparsity(opaque, np.zeros(3))
    ruled = jax.custom_vjp(opaque)
    ruled.defvjp(lambda x: (opaque(x), x), lambda x, g: (g * jax.pure_callback(np.sign, x, x),))
    with pytest.raises(ValueError, match="Cannot detect.*sparsity="):
        oq.hessian_sparsity(ruled, np.zeros(10_000))
    gathered = lambda x, index: jnp.sum(x[index] ** 2)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda i: oq.minimize(gathered, np.zeros(3), (i,), sparsity="auto"))(np.arange(3))


def test_only_a_missing_module_is_blamed_on_the_extra(tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text("import what_it_needs")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="^No module named 'what_it_needs'"):
        require("broken", "sparse")
    with pytest.raises(ImportError, match=r"install optiq-optax\[sparse\]"):
        require("what_it_needs", "sparse")
