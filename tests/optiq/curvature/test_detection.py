"""Detected patterns against dense derivatives at random points."""

import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax import lax
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_array_equal

import optiq_optax as oq

pytestmark = pytest.mark.usefixtures("x64")
N = 24
RNG = np.random.default_rng(0)
MASK, INDEX, ORDER = RNG.random(N) < 0.5, RNG.integers(N, size=N), RNG.permutation(N)
MATRIX = RNG.normal(size=(N, N)) * (RNG.random((N, N)) < 0.06)
SOME, KERNEL = ORDER[:5], np.array([[0.0, 1, 0], [2, -4, 0], [0, 0, 3]])


def rows(function, width=3):
    """`function` on each group of `width` entries."""
    return lambda x: jax.vmap(function)(x.reshape(-1, width)).ravel()


def convolve(x, kernel, **options):
    return jnp.resize(lax.conv_general_dilated(x, kernel, **options), N)


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda x, t: (straight_through(x[0]), jnp.roll(t[0], 1)))


@jax.custom_vjp
def reverse_only(x):
    return x * x[::-1]


reverse_only.defvjp(lambda x: (reverse_only(x), x), lambda x, g: ((g + g[::-1]) * x[::-1],))


def newton_root(x):
    a = 1 + x**2
    return lax.while_loop(lambda y: jnp.max(y * y - a) > 1e-12, lambda y: (y + a / y) / 2, a)


def counted(x):
    step = lambda c: (c[0] + 1, c[1].at[c[0]].set(x[c[0]] * x[2 * c[0]]))
    return lax.while_loop(lambda c: c[0] < 5, step, (0, x))[1]


def shifted_until(x):
    """How far the first entry travels depends on the last."""
    step = lambda c: (c[0] + 1, jnp.roll(c[1], 1))
    start = jnp.zeros(N).at[0].set(x[0])
    return x * lax.while_loop(lambda c: c[0] < 12 + 6 * x[-1], step, (0, start))[1]


def recurrence(row):
    return lax.scan(lambda c, v: (jnp.sin(c) + v, c * v), 0.5, row, reverse=True)[1]


def solved(row):
    return jnp.linalg.solve(4 * jnp.eye(3) + jnp.outer(row, row), jnp.cos(row))


# Each maps N entries to N. For these the detected pattern is the true one.
EXACT = {
    "roll": lambda x: x * jnp.roll(x, 5),
    "fixed mask": lambda x: jnp.where(MASK, x, x[::-1]),
    "moving mask": lambda x: jnp.where(x > 0, x, x * jnp.roll(x, 1)),
    "both masks": lambda x: jnp.where(MASK & (x > 0), x * jnp.roll(x, 2), x),
    "zero weights": lambda x: MASK * x * jnp.roll(x, 3),
    "maximum": lambda x: jnp.maximum(x, x * jnp.roll(x, 1)),
    "gather": lambda x: x[INDEX] / (2 + jnp.cos(x)),
    "gather beyond": lambda x: x.at[INDEX + 9].get(mode="fill", fill_value=1.0) * x,
    "gather clipped": lambda x: x.at[INDEX + 9].get(mode="clip") * x,
    "gather rows": lambda x: x.reshape(6, 4)[:, np.array([3, 3, 0, 1])].ravel(),
    "computed index": lambda x: x * x[(7 * jnp.arange(N) - 3) % N],
    "scatter add": lambda x: x.at[INDEX + 4].add(jnp.sin(x), mode="drop"),
    "scatter set": lambda x: x.at[SOME].set(x[:5] ** 2),
    "scatter columns": lambda x: x.reshape(4, 6).at[:, np.array([4, 1])].add(x[:2]).ravel(),
    "segment sum": lambda x: jax.ops.segment_sum(x, INDEX, N),
    "pad": lambda x: lax.pad(x[:14], 1.0, [(-2, -1, 1)]) * x,
    "reflect": lambda x: jnp.diff(jnp.pad(x, 1, "reflect"), 2),
    "transpose": lambda x: x * x.reshape(2, 3, 4).transpose(2, 0, 1).ravel(),
    "tile": lambda x: jnp.tile(x[:6], 4) * jnp.repeat(x[12:], 2),
    "stack": lambda x: jnp.stack(jnp.unstack(x.reshape(3, 8))[::-1], 1).ravel() * x,
    "split": lambda x: jnp.concatenate(jnp.split(x, [5, 7])[::-1]) * x,
    "dynamic slice": lambda x: lax.dynamic_update_slice(x, lax.dynamic_slice(x, [30], [4]), [2]),
    "matrix": lambda x: MATRIX @ x,
    "matrix on the right": lambda x: (x.reshape(8, 3) @ KERNEL).ravel(),
    "einsum": lambda x: jnp.einsum("bij,bjk->bik", *[x.reshape(6, 2, 2)] * 2).ravel(),
    "pairs": lambda x: jnp.where(MATRIX != 0, jnp.sin(x[:, None] - x), 0).sum(1),
    "BCOO": lambda x, A=BCOO.fromdense(MATRIX): A @ x,  # noqa: B008
    "BCSR": lambda x, A=BCSR.fromdense(MATRIX): A @ x,  # noqa: B008
    "BCOO transposed": lambda x, A=BCOO.fromdense(MATRIX, nse=60): A.T @ x,  # noqa: B008
    "BCOO batch": lambda x, A=BCOO.fromdense(MATRIX.reshape(2, 12, N), n_batch=1): A @ x,  # noqa: B008
    "BCOO of variables": lambda x: BCOO((x, np.stack([ORDER, INDEX], 1)), shape=(N, N)) @ x,
    "convolve": lambda x: jnp.convolve(x, np.array([1.0, 0, 0, 2]), "same"),
    "image": lambda x: jax.scipy.signal.convolve2d(x.reshape(4, 6), KERNEL, "same").ravel(),
    "grouped": lambda x: convolve(
        x.reshape(2, 2, 6),
        np.arange(8.0).reshape(4, 1, 2),
        window_strides=[2],
        padding=[(1, 0)],
        rhs_dilation=[2],
        feature_group_count=2,
    ),
    "variable kernel": lambda x: convolve(
        x[4:].reshape(2, 1, 10),
        x[:4].reshape(2, 1, 2),
        window_strides=[3],
        padding=[(0, 1)],
        lhs_dilation=[2],
        batch_group_count=2,
    ),
    "window": lambda x: lax.reduce_window(x, 0.0, lax.add, [3], [1], "SAME"),
    "cumsum": rows(lambda row: lax.cumsum(row[:3], reverse=True) * row[3:], 6),
    "cumprod": rows(jnp.cumprod),
    "softmax": rows(jax.nn.softmax),
    "norm": rows(lambda row: row * jnp.linalg.norm(row)),
    "solve": rows(solved),
    "determinant": rows(lambda row: row * jnp.linalg.det(row.reshape(2, 2)), 4),
    "fft": rows(lambda row: jnp.abs(jnp.fft.fft(row)) ** 3),
    "scan": rows(recurrence, 4),
    "loop counter": lambda x: lax.fori_loop(0, 9, lambda i, y: y.at[i].add(x[i + 1] * x[2 * i]), x),
    "cond": lambda x: lax.cond(x[0] > 0, lambda: x**2, lambda: x * jnp.roll(x, 4)),
    "checkpoint": jax.checkpoint(lambda x: jnp.tanh(x * jnp.roll(x, 2))),
    "stop_gradient": lambda x: x * lax.stop_gradient(x.sum()),
    "custom_jvp": lambda x: x * straight_through(x),
    "custom_vjp": reverse_only,
    "while": newton_root,
    "counted while": counted,
    "table": lambda x: jnp.interp(x, np.linspace(-3, 3, 7), np.arange(7.0) ** 2),
}
# For these it may be larger, but leaves the groups of three apart.
GROUPED = {
    "sort": rows(lambda row: row * jnp.sort(row)),
    "argmax": lambda x: x * jnp.repeat((y := x.reshape(8, 3))[jnp.arange(8), y.argmax(1)], 3),
    "moving update": rows(lambda row: row.at[row.argmin()].set(row[0] * row[1])),
    "cholesky": rows(lambda row: jnp.linalg.cholesky(jnp.eye(3) + jnp.outer(row, row))[2]),
    "eigh": rows(lambda row: jnp.linalg.eigvalsh(np.diag([1.0, 2, 4]) + jnp.outer(row, row))),
}
LOOSE = {
    "apply": lambda x: x[::-1] * x * (MASK * lax.stop_gradient(x)).at[SOME].apply(jnp.cos),
    # A pair that is never in the same branch still counts.
    "either entry": lambda x: jnp.where(x > 0, x, jnp.roll(x, 1)),
    "either branch": lambda x: lax.cond(x[0] > 0, lambda: x**2, lambda: jnp.roll(x, 4)),
    "moving slice": lambda x: x * jnp.roll(x, x[:3].argmax()),
    "moving block": lambda x: lax.dynamic_update_slice(x, x[-2:] ** 2, [x[:3].argmax()]),
    "repeated set": lambda x: x.at[INDEX].set(jnp.sin(x)),
    "segment max": lambda x: x.at[INDEX].max(jnp.sin(x)),
    "spreading while": shifted_until,
}
OPERATIONS = EXACT | GROUPED | LOOSE


def each(names, quick):
    return [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in names]


def detected(fun, n=N, args=()):
    pattern, found = oq.hessian_sparsity(fun, np.zeros(n), args), np.zeros((n, n), bool)
    found[pattern.rows, pattern.columns] = found[pattern.columns, pattern.rows] = True
    return found


def seen(derivative):
    """The entries that are not zero at one of several points."""
    points, derivative = np.random.default_rng(1).normal(size=(24, N)), jax.jit(derivative)
    return np.any([np.abs(derivative(x)) > 1e-13 for x in points], axis=0)


def hessian_seen(fun, names):
    first = jax.jacfwd if any("while" in name for name in names) else jax.jacrev
    second = jax.jacrev if "custom_vjp" in names else jax.jacfwd
    entries = seen(second(first(fun)))
    return entries | entries.T | np.eye(N, dtype=bool)


def energy(*names):
    def fun(x):
        for name in names:
            x = jnp.resize(OPERATIONS[name](x), N)
        return jnp.sum(jnp.sin(x + np.linspace(0.1, 1, N)))

    return fun


@pytest.mark.parametrize("name", each(OPERATIONS, ["scatter add", "BCOO", "loop counter", "while"]))
def test_each_operation(name):
    found, true = detected(energy(name)), hessian_seen(energy(name), [name])
    assert not np.any(true & ~found)
    if name in EXACT:
        assert_array_equal(found, true)
    if name in GROUPED:
        assert not np.any(found & (np.kron(np.eye(8), np.ones((3, 3))) == 0))


@pytest.mark.parametrize("seed", each(range(30), range(2)))
def test_no_entry_is_missed_in_a_random_composition(seed):
    # A custom_vjp has no forward mode, and a while loop no reverse mode.
    choices = [name for name in OPERATIONS if name != "custom_vjp"]
    names = list(np.random.default_rng(seed).choice(choices, 3))
    fun = lambda x: energy(*names[:2])(x) + energy(*names[:0:-1])(x)
    assert not np.any(hessian_seen(fun, names) & ~detected(fun)), names


def test_two_calls_of_one_cached_function_share_nothing():
    fun = lambda x: energy("fixed mask")(x) + energy("moving mask")(x)
    assert_array_equal(detected(fun), hessian_seen(fun, []))


def test_floats_in_args_may_change_but_indices_count():
    fun = lambda x, weights, A: jnp.sum(weights * jnp.cosh(A @ x))
    band = scipy.sparse.diags_array([1.0, -2.0], offsets=[0, 1], shape=(N, N))
    found = detected(fun, args=(np.zeros(N), BCOO.from_scipy_sparse(band) * 0.0))
    assert_array_equal(found, (band.T @ band).toarray() != 0)


def test_a_gradient_without_derivatives_is_followed_itself():
    @jax.custom_vjp
    def cube(x):
        return x**3

    def backward(x, g):
        square = lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, c[1] * x), (0, x))[1]
        return (3 * g * square,)

    cube.defvjp(lambda x: (cube(x), x), backward)
    found = detected(lambda x: jnp.sum(jnp.sin(cube(jnp.diff(x)))))
    assert_array_equal(found, np.abs(np.subtract.outer(*[np.arange(N)] * 2)) <= 1)


def test_a_shared_sum_of_few_variables_is_not_dense():
    n, times = 30_000, np.linspace(0, 1, 30_000)
    fun = lambda x: jnp.sum((x[2:] - jnp.mean(jnp.exp(x[0] * times + x[1]))) ** 4)
    assert oq.hessian_sparsity(fun, np.zeros(n)).nnz == 5 * n - 6


def network(x):
    hidden = jnp.tanh(np.ones((64, 300)) @ x[:90_000].reshape(300, 300))
    return jnp.sum(jnp.tanh(hidden @ x[90_000:99_000].reshape(300, 30)) ** 2)


@pytest.mark.parametrize(
    "fun",
    [
        jax.nn.logsumexp,
        pytest.param(network, marks=pytest.mark.slow),
        pytest.param(lambda x: jnp.sum(jnp.cumsum(x) ** 2), marks=pytest.mark.slow),
        lambda x: jnp.sum(jnp.cos(x[:, None] - x)),
    ],
)
def test_a_dense_problem_is_refused_in_bounded_memory(fun):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="100,000 variables seem to interact"):
            oq.hessian_sparsity(fun, np.zeros(100_000))
        assert tracemalloc.get_traced_memory()[1] < 2**30
    finally:
        tracemalloc.stop()


def test_a_small_dense_problem_gets_a_full_pattern():
    assert detected(jax.nn.logsumexp).all()


@pytest.mark.slow
def test_a_pattern_can_be_pickled():
    fun = lambda x: jnp.sum(jnp.cosh(jnp.diff(x) - 1)) + x[0] ** 2
    pattern = pickle.loads(pickle.dumps(oq.hessian_sparsity(fun, np.zeros(N))))
    assert np.allclose(oq.minimize(fun, np.zeros(N), sparsity=pattern).x, np.arange(N))
