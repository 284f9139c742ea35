"""CUTEst problems from sif2jax, as plain functions of a flat vector."""

import functools
import importlib
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np

from benchmarks.comparison import Problem

SMALL = 200
_SLOW_HESSIANS = {"DMN15102LS", "DMN15103LS", "SPIN2LS"}


def _family(name: str) -> ModuleType:
    """One subpackage of sif2jax. Its parents' `__init__` files take minutes, and are skipped."""
    root = Path(importlib.util.find_spec("sif2jax").origin).parent
    for package, folder in [("sif2jax", root), ("sif2jax.cutest", root / "cutest")]:
        spec = importlib.util.spec_from_file_location(package, folder / "__init__.py")
        sys.modules.setdefault(package, importlib.util.module_from_spec(spec))
    # Some problems import their base class from the top of the package.
    bases = vars(importlib.import_module("sif2jax._problem"))
    vars(sys.modules["sif2jax"]).update({k: v for k, v in bases.items() if "Abstract" in k})
    return importlib.import_module(f"sif2jax.cutest.{name}")


@functools.cache
def _sources(bounded: bool) -> dict[str, Any]:
    if bounded:
        family = (
            _family("_bounded_minimisation").bounded_minimisation_problems
            + _family("_quadratic_problems").bounded_quadratic_problems
        )
    else:
        family = _family("_unconstrained_minimisation").unconstrained_minimisation_problems
    return {source.name: source for source in family}


@jax.enable_x64()
def names(bounded: bool = False, smallest: int = 1, largest: float = SMALL) -> list[str]:
    """The problems with that many variables, in alphabetical order."""
    return sorted(
        name
        for name, source in _sources(bounded).items()
        if name not in _SLOW_HESSIANS
        and smallest <= jax.eval_shape(lambda source=source: source.y0).size <= largest
    )


def load(name: str, bounded: bool = False) -> Problem:
    source = _sources(bounded)[name]
    args, x0 = source.args, np.asarray(source.y0, float)
    bounds = tuple(np.asarray(side, float) for side in source.bounds) if bounded else None
    return Problem(name, lambda x: source.objective(x, args), x0, bounds)


@functools.cache
def hock_schittkowski() -> dict[str, Any]:
    """Those of their collection that have constraints other than bounds."""
    family = _family("_constrained_minimisation").constrained_minimisation_problems
    family += _family("_quadratic_problems").constrained_quadratic_problems
    return {source.name: source for source in family if re.fullmatch(r"HS\d+\w*", source.name)}


def held_out() -> list[str]:
    """Every third problem of the small set was kept out of tuning."""
    return names()[2::3]
