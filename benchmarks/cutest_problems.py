"""CUTEst problems from sif2jax, as plain functions of a flat vector."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

SMALL = 200
_SLOW_HESSIANS = {"DMN15102LS", "DMN15103LS", "SPIN2LS"}


class Problem(NamedTuple):
    name: str
    fun: Callable[[jax.Array], jax.Array]
    x0: np.ndarray
    bounds: tuple[np.ndarray, np.ndarray] | None = None


def _family(name: str) -> ModuleType:
    """One subpackage of sif2jax. Its parents' `__init__` files take minutes, so they are skipped."""
    root = Path(importlib.util.find_spec("sif2jax").origin).parent
    for package, folder in [("sif2jax", root), ("sif2jax.cutest", root / "cutest")]:
        spec = importlib.util.spec_from_file_location(package, folder / "__init__.py")
        sys.modules.setdefault(package, importlib.util.module_from_spec(spec))
    # Some problems import their base class from the top of the package.
    bases = vars(importlib.import_module("sif2jax._problem"))
    vars(sys.modules["sif2jax"]).update({k: v for k, v in bases.items() if "Abstract" in k})
    return importlib.import_module(f"sif2jax.cutest.{name}")


def _problems(family: tuple[Any, ...], keep: Callable[[int], bool]) -> Iterator[Problem]:
    for name, source in sorted({source.name: source for source in family}.items()):
        if name not in _SLOW_HESSIANS and keep(jax.eval_shape(lambda s=source: s.y0).size):
            bounds = getattr(source, "bounds", None)
            yield Problem(
                name,
                lambda x, source=source, args=source.args: source.objective(x, args),
                np.asarray(source.y0, float),
                bounds and (np.asarray(bounds[0], float), np.asarray(bounds[1], float)),
            )


def unconstrained(keep: Callable[[int], bool] = lambda n: n <= SMALL) -> list[Problem]:
    """By name, the unconstrained problems whose size passes `keep`."""
    family = _family("_unconstrained_minimisation").unconstrained_minimisation_problems
    return list(_problems(family, keep))


def bounded() -> list[Problem]:
    """By name, the small bound-constrained problems."""
    family = (
        _family("_bounded_minimisation").bounded_minimisation_problems
        + _family("_quadratic_problems").bounded_quadratic_problems
    )
    return list(_problems(family, lambda n: n <= SMALL))


def held_out(index: int) -> bool:
    """Every third problem in name order is kept out of tuning."""
    return index % 3 == 2
