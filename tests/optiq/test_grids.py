"""Real power grids, against PYPOWER's power flow and the lowest known values."""

import pytest
from numpy.testing import assert_allclose

import optiq_optax as oq
from benchmarks import grid_problems


@pytest.mark.parametrize(
    ("name", "sparsity"), [("case14", None), ("case300", None), ("case300", "auto")]
)
def test_reaches_the_references_from_a_flat_start(name, sparsity, x64):
    case, overload = grid_problems.read_case(name), grid_problems.OVERLOADS[name]
    grid = grid_problems.build_grid(case)
    normal, overloaded = (
        oq.minimize(grid_problems.objective, grid.x0, (grid, factor), sparsity=sparsity)
        for factor in (1.0, overload.factor)
    )
    assert normal.success and overloaded.success
    assert grid_problems.voltage_error(normal.x, case) < 1e-9
    assert_allclose(overloaded.value, overload.value, rtol=1e-9)
    worst = grid_problems.shortfall(overloaded.x, grid, overload.factor).argmax()
    assert grid.numbers[worst] == overload.worst_bus
