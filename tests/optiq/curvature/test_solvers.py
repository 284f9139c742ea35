"""The host solvers against NumPy, and whole solves on a mesh whose factor would fill in."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from numpy.testing import assert_allclose

import optiq_optax as oq
from optiq_optax._optiq.curvature.iterative import Iterative, solver_for
from optiq_optax._optiq.curvature.ldl import LDL, Tridiagonal
from optiq_optax._optiq.curvature.sparsity import analyse

pytestmark = pytest.mark.usefixtures("x64")
SIDE = 20


def mesh(*sides):
    """The Laplacian with zero beyond the faces, and its least eigenvalue."""
    line = lambda n: scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(n, n))
    matrix = functools.reduce(scipy.sparse.kronsum, map(line, sides))
    return scipy.sparse.csr_matrix(matrix), sum(2 - 2 * np.cos(np.pi / (n + 1)) for n in sides)


def random_graph(n, seed=0):
    rng = np.random.default_rng(seed)
    links = scipy.sparse.coo_matrix(
        (rng.normal(size=5 * n), rng.integers(n, size=(2, 5 * n))), (n, n)
    )
    matrix = (links + links.T + scipy.sparse.eye(n)).tocsr()
    return matrix, scipy.sparse.linalg.eigsh(matrix, 1, which="SA", v0=np.ones(n))[0][0]


def upper(matrix):
    return scipy.sparse.triu(matrix, format="csc")


CUBE, LEAST = mesh(SIDE, SIDE, SIDE)
KINDS = {
    "chain": (lambda: mesh(50), Tridiagonal),
    "square": (lambda: mesh(70, 70), LDL),
    "cube": (lambda: (CUBE, LEAST), Iterative),
    "random": (lambda: random_graph(2000), Iterative),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_pattern_picks_a_solver_that_is_right_in_any_units(kind):
    build, expected = KINDS[kind]
    (matrix, least), rng = build(), np.random.default_rng(0)
    n = matrix.shape[0]
    solver = pickle.loads(pickle.dumps(solver_for(upper(matrix))))
    assert type(solver) is expected
    units, answer = scipy.sparse.diags(10 ** rng.uniform(-4, 4, n)), rng.normal(size=n)
    for margin in (-30.0, -0.1, -1e-7, 1e-7, 0.1, 30.0):
        shifted = matrix + (margin - least) * scipy.sparse.eye(n)
        entries = upper(units @ shifted @ units).data
        assert solver.is_definite(entries) == (margin > 0)
        if margin > 0:
            solved = solver.solve(entries, units @ shifted @ answer, np.array(1e-15))
            assert_allclose(units @ solved, answer, atol=1e-12 / margin)


def test_fill_is_seen_in_a_small_part_of_a_large_pattern():
    solver = solver_for(upper(mesh(60, 60, 60)[0]))
    assert isinstance(solver, Iterative) and solver._fill._size < 60**3 / 8


def test_a_matrix_too_hard_to_iterate_on_is_factored():
    """A beam, stored with the pattern of a cube."""
    beam = mesh(SIDE**3)[0]
    beam = beam @ beam + 1e-9 * scipy.sparse.eye(SIDE**3)
    pattern, answer = upper(abs(CUBE) + abs(beam)), np.sin(np.arange(SIDE**3) / 50)
    entries = np.asarray(beam[pattern.tocoo().coords]).ravel()
    solver = solver_for(pattern)
    assert isinstance(solver, Iterative) and solver.is_definite(entries)
    assert_allclose(solver.solve(entries, beam @ answer, np.array(0.5)), answer, atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_packed_products_match_numpy(seed):
    rng, n = np.random.default_rng(seed), 60
    matrix = rng.normal(size=(n, n)) * (rng.random((n, n)) < rng.random((n, 1)) ** 9)
    matrix, vector = matrix + matrix.T, rng.normal(size=n)
    pattern = analyse(*np.nonzero(matrix), n)
    packed = pattern.packing.pack(jnp.asarray(matrix[pattern.rows, pattern.columns]))
    assert pattern.packing.owners.size > 0
    assert_allclose(pattern.packing.multiply(packed, vector), matrix @ vector, atol=1e-13)


def energy(x, mass, source):
    """Its Hessian at zero is CUBE plus `mass`."""
    cube = x.reshape((SIDE,) * 3)
    slopes = (jnp.diff(cube, axis=axis, prepend=0.0, append=0.0) for axis in range(3))
    local = mass * x**2 / 2 + x**4 / 4 - source * x
    return sum(jnp.sum(slope**2) for slope in slopes) / 2 + jnp.sum(local)


def hessian(x, mass):
    return CUBE + scipy.sparse.diags(mass + 3 * np.asarray(x, float) ** 2)


def solve(mass, source, **options):
    source = jnp.zeros(SIDE**3) + source
    return oq.minimize(energy, jnp.zeros(SIDE**3), (mass, source), sparsity=CUBE, **options)


@pytest.mark.slow
def test_a_cube_is_solved_to_rounding_and_its_faint_saddle_is_left():
    answer = np.random.default_rng(0).normal(size=SIDE**3)
    result = solve(0.0, CUBE @ answer + answer**3)
    assert result.success
    assert_allclose(result.x, answer, atol=1e-12)

    mass = -1.001 * LEAST
    result = solve(mass, 0.0)
    assert result.success and result.value < 0
    assert scipy.sparse.linalg.eigsh(hessian(result.x, mass), 1, which="SA")[0][0] > 0


@pytest.mark.slow
def test_a_cube_in_float32_within_bounds():
    answer = np.clip(np.random.default_rng(0).normal(size=SIDE**3), -1, 1)
    source = CUBE @ answer + answer**3 + np.trunc(answer)
    with jax.enable_x64(False):
        result = solve(0.0, source, bounds=(-1, 1))
    assert result.success and result.x.dtype == np.float32
    assert_allclose(result.x, answer, atol=1e-5)


@pytest.mark.slow
def test_derivatives_through_a_cube_are_exact():
    x, change = jax.jvp(lambda source: solve(0.0, source).x, (0.01,), (1.0,))
    assert_allclose(hessian(x, 0.0) @ np.asarray(change), 1, atol=1e-10)


@pytest.mark.slow
def test_a_cube_with_free_faces_is_flat_along_its_mean():
    """So a tilt that is cubic in the mean makes zero an inflection, with a semidefinite Hessian."""

    def fun(x, tilt):
        slopes = (jnp.diff(x.reshape((SIDE,) * 3), axis=axis) for axis in range(3))
        return sum(jnp.sum(slope**2) for slope in slopes) + tilt * jnp.sum(x**3 + x**4)

    start = np.random.default_rng(0).normal(size=SIDE**3)
    level = oq.minimize(fun, start, (0.0,), sparsity=CUBE)
    assert level.success and np.ptp(level.x) < 1e-9
    tilted = oq.minimize(fun, 0 * start, (1e-3,), sparsity=CUBE)
    assert tilted.success
    assert_allclose(tilted.x, -0.75, rtol=1e-9)
