"""Real power grids, against PYPOWER's power flow and the lowest known values."""

import jax
import numpy as np
import pytest
import scipy.io
from numpy.testing import assert_allclose, assert_array_equal
from pypower.api import case9, case14, ppoption, runpf

import optiq_optax as oq
from benchmarks.problems import power_flow


@pytest.mark.parametrize(
    ("name", "sparsity"), [("case14", None), ("case300", None), ("case300", "auto")]
)
@pytest.mark.slow
def test_reaches_the_references_from_a_flat_start(name, sparsity, x64):
    case, overload = power_flow.read_case(name), power_flow.OVERLOADS[name]
    grid = power_flow.build_grid(case)
    normal, overloaded = (
        oq.minimize(power_flow.objective, grid.x0, (grid, factor), sparsity=sparsity)
        for factor in (1.0, overload.factor)
    )
    assert normal.success and overloaded.success
    assert power_flow.voltage_error(normal.x, case) < 1e-9
    assert_allclose(overloaded.value, overload.value, rtol=1e-9)
    worst = power_flow.shortfall(overloaded.x, grid, overload.factor).argmax()
    assert grid.numbers[worst] == overload.worst_bus


def solved_by_pypower(case):
    """PYPOWER's solution as the grid's variables, and the grid."""
    grid = power_flow.build_grid(case)
    solved, success = runpf(case, ppoption(VERBOSE=0, OUT_ALL=0, PF_TOL=1e-10))
    assert success
    bus = solved["bus"][np.isin(solved["bus"][:, 0], grid.numbers)]
    return np.concatenate([np.deg2rad(bus[grid.p_buses, 8]), bus[grid.q_buses, 7]]), grid


@pytest.mark.parametrize(
    "edits",
    [
        [("bus", 5, 1, 1)],
        [("bus", 7, 1, 4)],
        [("bus", 11, 1, 4)],
        [("gen", 2, 7, 0)],
        [("gen", 0, 7, 0)],
        [("bus", 1, 1, 3), ("bus", 1, 8, -3)],
        [("gen", 2, 0, 2)],
        [("branch", 4, 10, 0), ("branch", 7, 9, 5)],
    ],
    ids=["PQ generator", "isolated generator", "isolated load", "generator off", "reference off"]
    + ["two references", "two generators", "line out and phase shift"],
)
def test_the_equations_are_those_of_runpf(edits, x64):
    case = case14()
    for table, row, column, value in edits:
        case[table][row, column] = value
    x, grid = solved_by_pypower(case)
    assert power_flow.shortfall(x, grid, 1.0).max() < 1e-9
    assert power_flow.voltage_error(x, case) < 1e-12


def test_a_feeder_in_ohms_and_kilowatts(x64):
    """The lowest voltage of this feeder is well known."""
    x, grid = solved_by_pypower(power_flow.read_case("case33bw"))
    assert power_flow.shortfall(x, grid, 1.0).max() < 1e-9
    assert_allclose(x[grid.p_buses.size :].min(), 0.9131, atol=1e-4)
    assert grid.base_mva == 10


def written(case):
    tables = "".join(
        f"mpc.{name} = [\n"
        + "".join("\t".join(map(str, row)) + ";\n" for row in case[name])
        + "];\n"
        for name in ("bus", "gen", "branch")
    )
    return f"function mpc = mine\n% Z\xfcrich's grid\nmpc.baseMVA = 100;\n{tables}"


TEXT = written(case9())


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("cp1252"),
        TEXT.replace("\t", ", ").replace(";\n", "; ").replace("mpc", "net").encode(),
        TEXT.replace(";\n", " % was 5; [old]\n").replace("\t", " ...\n ").encode(),
        (TEXT + "% mpc.baseMVA = 1;\n%{\nmpc.baseMVA = 2;\n%}\nif 0\nscale(mpc)\nend").encode(),
        (TEXT + "mpc.bus_name = {'50% ]'; 'it''s'};\nend").encode(),
        (TEXT.replace("100;", "2e2 / 2;") + "mpc.bus(5, 3) = mpc.bus(5, 4) * sqrt(3^2);").encode(),
        (TEXT.replace("125.0", "1") + "define_constants; mpc.bus(9, [PD QD]) = [125 50];").encode(),
    ],
    ids="windows latin commas continued comments names arithmetic edited".split(),  # noqa: SIM905
)
def test_files_as_people_save_them(content, tmp_path):
    path = tmp_path / "my grid.m"
    path.write_bytes(content)
    jax.tree.map(assert_array_equal, power_flow.load(path), power_flow.build_grid(case9()))


def test_mat_and_py_files(tmp_path):
    scipy.io.savemat(tmp_path / "nine.mat", {"mpc": case9()})
    (tmp_path / "nine.py").write_text("from pypower.api import case9 as nine")
    for name in ("nine.mat", "nine.py"):
        grid = power_flow.load(str(tmp_path / name))
        jax.tree.map(assert_array_equal, grid, power_flow.build_grid(case9()))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TEXT + "mpc = scale_load(2, mpc);", r"line 31: cannot read `mpc = scale_load"),
        (TEXT + "for k = 1:3\nend", "line 31"),
        (TEXT + "mpc.bus(:, PD) = 0;", "PD is not known"),
        (TEXT + "mpc.bus(0, 3) = 0;", "outside the table"),
        (TEXT + "mpc.branch(2, :) = [];", "line 31"),
        (TEXT[:-20], "mpc.branch"),
        (TEXT.replace("90.0\t", ""), "row 5 has 12 entries"),
        (TEXT.replace("mpc.gen", "gen"), "no mpc.gen"),
        (TEXT + "mpc.bus(3, 3) = NaN;", "Row 3 of mpc.bus has an entry that is not finite"),
        (TEXT + "mpc.bus(9, 1) = 8;", "Row 9 of mpc.bus repeats"),
        (TEXT + "mpc.branch(2, 2) = 77;", "Row 2 of mpc.branch ends at an unknown bus"),
        (TEXT + "mpc.branch(1, 4) = 0;", "no impedance"),
        (TEXT + "mpc.branch([2 3], 11) = 0;", r"buses \[5\] to a reference"),
        (TEXT + "mpc.gen(:, 8) = 0;", "No generator"),
        (TEXT + "mpc.dcline = [4 7 1 10 9];", "DC lines"),
    ],
    ids=lambda value: value[-24:],
)
def test_what_cannot_be_read_is_refused(text, words, tmp_path):
    (tmp_path / "grid.m").write_text(text, "utf-8")
    with pytest.raises(ValueError, match=words):
        power_flow.load(tmp_path / "grid.m")
