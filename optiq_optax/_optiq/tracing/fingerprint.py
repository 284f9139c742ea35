"""A key that is equal for two traces exactly when they can share compiled code.

A function's identity will not do: it may read a global that has changed, and a fresh lambda may
compute the same thing as the last one.
"""

import weakref
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

_JAX_SOURCE = str(Path(jax.__file__).parent / "_src")
_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")


class Fingerprint(NamedTuple):
    """A jaxpr's structure, and whether it has derivative rules that the structure cannot show."""

    key: Hashable
    has_user_rules: bool


class _Identity:
    """Compares by identity, and keeps its object alive so that the id is not reused."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.target is other.target


# JAX reuses the jaxprs of jitted functions, which most of `jnp` is, so each is walked once.
_KNOWN: "weakref.WeakKeyDictionary[core.Jaxpr, Fingerprint]" = weakref.WeakKeyDictionary()


def fingerprint(jaxpr: core.Jaxpr) -> Fingerprint:
    """Covers shapes, dtypes, operations, literals and nested constants, but not `constvars`."""
    if jaxpr not in _KNOWN:
        _KNOWN[jaxpr] = _walk(jaxpr)
    return _KNOWN[jaxpr]


def _walk(jaxpr: core.Jaxpr) -> Fingerprint:
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    numbers = {var: number for number, var in enumerate(inputs)}
    user_rules = []

    def describe(value: Any) -> Hashable:
        if isinstance(value, core.Var):
            return numbers[value]
        if isinstance(value, core.Literal):
            return value.aval, constant_key(value.val)
        if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
            nested = fingerprint(value.jaxpr if isinstance(value, core.ClosedJaxpr) else value)
            user_rules.append(nested.has_user_rules)
            return nested.key, tuple(map(constant_key, getattr(value, "consts", ())))
        if isinstance(value, tuple | list):
            return tuple(map(describe, value))
        return value if isinstance(value, Hashable) else constant_key(value)

    equations = []
    for equation in jaxpr.eqns:
        params = equation.params
        if equation.primitive.name in _CUSTOM_RULES:
            # The rules are thunks, new in every trace. JAX's own are known by their source line.
            source = params["call_jaxpr"].jaxpr.debug_info.func_src_info
            user_rules.append(_JAX_SOURCE not in source)
            params = {"call_jaxpr": params["call_jaxpr"], "source": source}
        operands = describe(equation.invars)
        equations.append((equation.primitive, operands, describe(sorted(params.items()))))
        for var in equation.outvars:
            numbers[var] = len(numbers)
    key = tuple(var.aval for var in inputs), tuple(equations), describe(jaxpr.outvars)
    return Fingerprint(key, any(user_rules))


def constant_key(value: Any) -> Hashable:
    """Mutable arrays and scalars by content; JAX arrays, which cannot change, by identity."""
    if isinstance(value, jax.Array) and (value.ndim or isinstance(value, jax.core.Tracer)):
        return _Identity(value)
    if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.extended):
        return _Identity(value)
    array = np.asarray(value)
    return _Identity(value) if array.dtype == object else (array.dtype, array.tobytes())
