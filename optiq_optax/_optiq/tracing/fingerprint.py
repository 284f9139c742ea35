"""A key that is equal for two traces only if they compute the same thing.

A function's identity will not do: it may read a global that has changed, and a fresh lambda may
compute the same thing as the last one. The same goes for a custom derivative rule, so a rule is
known by its trace too, whoever wrote it.
"""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core


class Fingerprint(NamedTuple):
    """What a jaxpr computes.

    Attributes:
        key: Covers types, operations, literals, nested constants and `custom_jvp` rules.
        rules: The ids of its custom derivative rules, which hold while the jaxpr is alive.
        opaque: Whether it has a rule that `key` leaves out, since what the rule computes depends
            on how it is called: a `custom_vjp`, or a `custom_jvp` with symbolic zeros.
        holds_data: Whether `key` refers to arrays, or to functions that may close over some.
    """

    key: Hashable
    rules: tuple[int, ...]
    opaque: bool
    holds_data: bool


class _Identity:
    """Compares by identity, and keeps its object alive so that the id is not reused."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.target is other.target


# JAX reuses the jaxprs of jitted functions, which most of `jnp` is, so each is walked once.
_KNOWN: weakref.WeakKeyDictionary[core.Jaxpr, dict[int, Fingerprint]]
_KNOWN = weakref.WeakKeyDictionary()


def fingerprint(jaxpr: core.Jaxpr, order: int) -> Fingerprint:
    """Describe `jaxpr`, and the rules that its derivatives up to `order` would use."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    numbers = {var: number for number, var in enumerate(inputs)}
    rules: list[int] = []
    opaque = holds_data = False

    def nested(inner: core.Jaxpr, constants: Any, order: int) -> Hashable:
        nonlocal opaque, holds_data
        known = _KNOWN.setdefault(inner, {})
        if order not in known:
            known[order] = fingerprint(inner, order)
        rules.extend(known[order].rules)
        opaque |= known[order].opaque
        holds_data |= known[order].holds_data or bool(constants)
        return known[order].key, tuple(map(_constant_key, constants))

    def describe(value: Any) -> Hashable:
        nonlocal holds_data
        if isinstance(value, core.Var):
            return numbers[value]
        if isinstance(value, tuple | list):
            return tuple(map(describe, value))
        if isinstance(value, core.Literal):
            return value.aval, _constant_key(value.val)
        if isinstance(value, core.ClosedJaxpr):
            return nested(value.jaxpr, value.consts, order)
        if isinstance(value, core.Jaxpr):
            return nested(value, (), order)
        holds_data |= callable(value) and not isinstance(value, jax.sharding.Mesh)
        return value if isinstance(value, Hashable) else _constant_key(value)

    equations = []
    for equation in jaxpr.eqns:
        params, name, rule = equation.params, equation.primitive.name, None
        if name in ("custom_jvp_call", "custom_vjp_call"):
            rules.append(id(params["jvp_jaxpr_fun" if name == "custom_jvp_call" else "bwd"]))
            if order and (traced := _traced_rule(equation)):
                rule = nested(traced[0], traced[1], order - 1), tuple(traced[2])
            elif order:
                opaque = True
            params = {name: params[name] for name in ("call_jaxpr", "num_consts")}
        described = describe(equation.invars), tuple(params), describe(tuple(params.values()))
        equations.append((equation.primitive, equation.ctx, described, rule))
        for var in equation.outvars:
            numbers[var] = len(numbers)
    key = tuple(var.aval for var in inputs), tuple(equations), describe(jaxpr.outvars)
    # Unlike a tuple, a frozenset remembers its hash.
    return Fingerprint(frozenset([key]), tuple(rules), opaque, holds_data)


def _traced_rule(equation: core.JaxprEqn) -> tuple[core.Jaxpr, list[Any], list[bool]] | None:
    """The jaxpr that JAX keeps of a `custom_jvp` rule, its constants, and its zero outputs."""
    params = equation.params
    if equation.primitive.name != "custom_jvp_call" or params["symbolic_zeros"]:
        return None
    zeros = [False] * (len(equation.invars) - params["num_consts"])
    try:
        return params["jvp_jaxpr_fun"].call_wrapped(*zeros)
    except Exception:  # A rule that is never meant to be reached.
        return None


def fingerprint_with_constants(closed: core.ClosedJaxpr) -> Fingerprint:
    """Describe a jaxpr that is only ever evaluated, along with what it closed over."""
    found = fingerprint(closed.jaxpr, 0)
    key = found.key, tuple(map(_constant_key, closed.consts))
    return found._replace(key=key, holds_data=found.holds_data or bool(closed.consts))


def _constant_key(value: Any) -> Hashable:
    """Mutable arrays and scalars by content; JAX arrays, which cannot change, by identity."""
    if isinstance(value, jax.core.Tracer):
        jax.lax.select(True, value, value)  # Raises if a rule closed over a trace that has ended.
        return _Identity(value)
    if isinstance(value, jax.Array) and value.ndim:
        return _Identity(value)
    if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.extended):
        return _Identity(value)
    array = np.asarray(value)
    if array.dtype == object:
        return _Identity(value)
    return array.dtype, array.shape, array.tobytes()
