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
_SLOW_HESSIANS = {"DMN15102LS", "DMN15103LS", "SPIN2LS", "HS105"}
_ROOT = Path(importlib.util.find_spec("sif2jax").origin).parent
_CONSTRAINED = "_constrained_minimisation", "_quadratic_problems"


def _module(name: str) -> ModuleType:
    """One module of `sif2jax.cutest`. Its parents' slow `__init__` files are skipped."""
    parts = ["sif2jax", "cutest", *name.split(".")]
    for depth in range(1, len(parts)):
        package, folder = ".".join(parts[:depth]), _ROOT.joinpath(*parts[1:depth])
        spec = importlib.util.spec_from_file_location(package, folder / "__init__.py")
        sys.modules.setdefault(package, importlib.util.module_from_spec(spec))
    # Some problems import their base class from the top of the package.
    bases = vars(importlib.import_module("sif2jax._problem"))
    vars(sys.modules["sif2jax"]).update({k: v for k, v in bases.items() if "Abstract" in k})
    return importlib.import_module(".".join(parts))


@functools.cache
def _sources(bounded: bool) -> dict[str, Any]:
    if bounded:
        family = (
            _module("_bounded_minimisation").bounded_minimisation_problems
            + _module("_quadratic_problems").bounded_quadratic_problems
        )
    else:
        family = _module("_unconstrained_minimisation").unconstrained_minimisation_problems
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
    sources = {}
    for family in _CONSTRAINED:
        listing = (_ROOT / "cutest" / family / "__init__.py").read_text()
        for file, name in re.findall(r"^from \.(\w+) import (HS\d+\w*)", listing, re.MULTILINE):
            source = getattr(_module(f"{family}.{file}"), name)()
            if hasattr(source, "constraint") and name not in _SLOW_HESSIANS:
                sources[name] = source
    return sources


def held_out() -> list[str]:
    """Every third problem of the small set was kept out of tuning."""
    return names()[2::3]
