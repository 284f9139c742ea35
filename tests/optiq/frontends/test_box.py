"""Every way to write bounds gives the box that its author meant, or an error."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import Bounds

import optiq_optax as oq
from optiq_optax._optiq.frontends.box import as_box
from optiq_optax._optiq.tracing.objective import Layout

ONE, TWO, THREE = np.zeros(()), np.zeros(2), np.zeros(3)
NAMED = {"width": ONE, "inner": {"b": TWO, "a": ONE}}  # In the order a, b, width.


class Shape(NamedTuple):
    width: np.ndarray
    height: np.ndarray


def read(bounds, x0):
    return np.array(as_box(bounds, Layout.of(x0)))


@pytest.mark.parametrize("n", [1, 2, 3, 7])
def test_scipys_forms_at_any_size(n):
    rng = np.random.default_rng(n)
    for _ in range(20):
        lower = np.where(rng.random(n) < 0.3, -inf, rng.normal(size=n))
        upper = np.where(rng.random(n) < 0.3, inf, np.maximum(lower, -1) + rng.random(n))
        written = [[None if np.isinf(end) else end for end in side] for side in (lower, upper)]
        pairs = list(zip(*written, strict=True))
        for bounds in (pairs, iter(pairs), Bounds(lower, upper), (lower, upper), tuple(written)):
            assert_array_equal(read(bounds, np.zeros(n)), [lower, upper])


@pytest.mark.parametrize(
    ("x0", "bounds", "lower", "upper"),
    [
        (TWO, [(0, 10), (0, 10)], [0, 0], [10, 10]),
        (TWO, [(0, 4), (1, 5)], [0, 1], [4, 5]),
        (TWO, ([0, 4], [1, 5]), [0, 4], [1, 5]),
        (TWO, ((0, None), (0, None)), [0, 0], [inf, inf]),
        (TWO, [[0, 10], [0, 10]], [0, 0], [10, 10]),
        (TWO, np.array([[0, 10], [1, 5]]), [0, 1], [10, 5]),
        (TWO, ((0, 0), (1, 1)), [0, 0], [1, 1]),
        (TWO, ((0, 1), (1, 2)), [0, 1], [1, 2]),
        (TWO, (np.array([1, 2]), np.array([1, 2])), [1, 2], [1, 2]),
        (TWO, (None, [3, inf]), [-inf, -inf], [3, inf]),
        (TWO, [0, 1], [0, 0], [1, 1]),
        (TWO, Bounds(0), [0, 0], [inf, inf]),
        (THREE, [(0, 1)], [0, 0, 0], [1, 1, 1]),
        (THREE, np.array([[0, 1], [2, 3], [4, 5]]), [0, 2, 4], [1, 3, 5]),
        (THREE, ((0, 1, 2), (3, 4, 5)), [0, 1, 2], [3, 4, 5]),
        (ONE, [(None, 1)], [-inf], [1]),
        (np.zeros((2, 2)), ((0, 1), (2, 3)), [0, 1, 0, 1], [2, 3, 2, 3]),
        (np.zeros((2, 2)), [(0, 9), (1, 9), (2, 9), (3, None)], [0, 1, 2, 3], [9, 9, 9, inf]),
        ((ONE, ONE), ((0, 4), (1, 5)), [0, 4], [1, 5]),
        ([TWO, ONE], [(0, 4), (1, 5)], [0, 0, 1], [4, 4, 5]),
        ([TWO, ONE], Bounds([0, 1, 2], 9), [0, 1, 2], [9, 9, 9]),
        (Shape(ONE, ONE), ({"height": 1}, Shape(2, 3)), [-inf, 1], [2, 3]),
        (NAMED, ({"width": 1}, None), [-inf, -inf, -inf, 1], [inf] * 4),
        (NAMED, ({"inner": 0}, {"inner": {"b": [1, None]}}), [0, 0, 0, -inf], [inf, 1, inf, inf]),
        (NAMED, {"inner": {"a": (0, None)}, "width": [1, 2]}, [0, -inf, -inf, 1], [inf] * 3 + [2]),
    ],
)
def test_spellings(x0, bounds, lower, upper):
    assert_array_equal(read(bounds, x0), [lower, upper])


@pytest.mark.parametrize(
    "bounds",
    [((0, 4), (1, 5)), [[0, 4], [1, 5]], np.array([[0, 4], [1, 5]]), ([0, 4], [0, 4])]
    + [[(0, 0), (1, 1)]],
)
def test_an_ambiguous_spelling_shows_both_forms(bounds):
    with pytest.raises(ValueError, match=r"ambiguous.*bounds=\(np.array.*bounds=\[\(min, max\)"):
        read(bounds, TWO)


@pytest.mark.parametrize(
    ("x0", "bounds", "words"),
    [
        (NAMED, ({"widht": 0}, None), r"name \['widht'\], but its keys are \['inner', 'width'\]"),
        (NAMED, {"inner": {"c": (0, 1)}}, r"x0\['inner'\] name \['c'\]"),
        (NAMED, {"width": 0}, r"holds \(min, max\) pairs"),
        (NAMED, [(0, 1)] * 4, "sorts its keys"),
        (NAMED, Bounds(np.zeros(4), 1), "sorts its keys"),
        (THREE, [(0, 1)] * 2, "a pair for each variable"),
        (THREE, Bounds([0, 0], 1), "2 bounds, but x0 has 3"),
        (TWO, [(1, 0), (2, 3)], "crossed"),
        (TWO, ([0, 5], [1, 2]), "crossed"),
        (TWO, 1.0, "Write bounds="),
    ],
)
def test_bad_bounds_name_their_cause(x0, bounds, words):
    with pytest.raises(ValueError, match=words):
        read(bounds, x0)


def test_a_solve_follows_a_traced_pair():
    def solve(top, spell=list):
        bounds = spell([(0, top), (0, None)])
        return oq.minimize(lambda x: jnp.sum((x - 3) ** 2), [1, 1], bounds=bounds).x

    assert_allclose(jax.jvp(solve, (2.0,), (1.0,)), [[2, 3], [1, 0]])
    with pytest.raises(ValueError, match="ambiguous"):
        jax.jit(lambda top: solve(top, tuple))(2.0)
