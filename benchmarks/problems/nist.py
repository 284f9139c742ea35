"""NIST's 27 nonlinear regression problems, read from a folder of their `.dat` files.

The files are at https://www.itl.nist.gov/div898/strd/nls/nls_main.shtml.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_NAMES = {"exp": jnp.exp, "log": jnp.log, "sin": jnp.sin, "cos": jnp.cos, "arctan": jnp.arctan}
_FORMULA = re.compile(r"^\s*(y|log\[y\])\s*=([-+*/.()\[\]\w\s]*?)\+\s*e\s*$", re.MULTILINE)
# The terms of a sum that may change places, and the variables whose signs cancel or do not matter.
_TERMS = {
    "Lanczos": [[0, 1], [2, 3], [4, 5]],
    "Gauss": [[2, 3, 4], [5, 6, 7]],
    "MGH17": [[1, 3], [2, 4]],
    "ENSO": [[4, 3, 5], [7, 6, 8]],
}
_SIGNS = {"Gauss": [[4], [7]], "Eckerle4": [[0, 1]], "ENSO": [[3, 5], [6, 8]]}


class Fit(NamedTuple):
    """A problem with its two starts, and the certified variables, errors and sum of squares."""

    name: str
    residual: Callable[[jax.Array, Any], jax.Array]
    data: dict[str, np.ndarray]
    starts: np.ndarray
    answer: np.ndarray
    errors: np.ndarray
    squares: float

    def matched(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`x` as the certified answer writes it, and the order that puts it so."""
        x, order = np.array(x, float), np.arange(len(x))
        for joint in _entry(_SIGNS, self.name):
            x[joint] *= np.sign(x[joint[0]] * self.answer[joint[0]])
        if (terms := np.array(_entry(_TERMS, self.name))).size:
            ours, theirs = (terms[np.argsort(b[terms[:, 1]])] for b in (x, self.answer))
            order[theirs] = ours
        return x[order], order


def _entry(table: dict[str, list], name: str) -> list:
    return next((value for key, value in table.items() if name.startswith(key)), [])


def digits(found: np.ndarray, certified: np.ndarray) -> float:
    """How many digits of the worst entry are right. NIST certifies 11."""
    error = np.nan_to_num(np.abs(np.asarray(found) / certified - 1), nan=1).max()
    return float(-np.log10(np.clip(error, 1e-11, 1)))


def read(path: Path) -> Fit:
    text = path.read_text()
    formula = _FORMULA.search(text)
    if formula is None:
        raise ValueError(f"{path} has no model in the format of NIST's nonlinear regression files.")
    left, right = (
        " ".join(side.split()).replace("[", "(").replace("]", ")") for side in formula.groups()
    )
    unknown = set(re.findall(r"\b[A-Za-z_]\w*", right)) - {*_NAMES, "pi"}
    if not all(re.fullmatch(r"b\d+|x\d*", word) for word in unknown):
        raise ValueError(f"The model in {path} uses more than arithmetic: {right}")
    table = np.array([row.split() for row in re.findall(r"^\s*b\d+ =(.*)$", text, re.M)], float)
    header, *rows = text.rpartition("Data:")[2].strip().splitlines()
    data = dict(zip(header.split(), np.loadtxt(rows, unpack=True), strict=True))

    def residual(b: jax.Array, row: Any) -> jax.Array:
        variables = {f"b{k + 1}": b[k] for k in range(len(table))}
        return eval(f"{right} - {left}", {**_NAMES, "pi": np.pi, **variables, **row})

    squares = float(re.findall(r"Residual Sum of Squares:\s*(\S+)", text)[0])
    return Fit(path.stem, residual, data, table.T[:2], table[:, 2], table[:, 3], squares)


def paths(folder: str | Path) -> list[Path]:
    if not (found := sorted(Path(folder).expanduser().glob("*.dat"))):
        raise FileNotFoundError(f"{folder} holds none of NIST's .dat files.")
    return found
