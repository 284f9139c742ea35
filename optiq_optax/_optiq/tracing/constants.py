"""Turn the arrays that a trace closed over into its inputs.

JAX does that for a loop or a branch, but a jitted function keeps its own. Left there they would be
compiled into the solver, and live for as long as JAX remembers the program.
"""

import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend import core

# The parameters of a `jit` equation whose first inputs are the constants, and those constants.
_Call = tuple[dict[str, Any], dict[core.Var, Any]]
# Jitted functions keep their jaxprs, so each is opened once. `None` if it has no constants.
_OPENED: weakref.WeakKeyDictionary[core.ClosedJaxpr, _Call | None] = weakref.WeakKeyDictionary()


def as_inputs(closed: core.ClosedJaxpr) -> tuple[core.Jaxpr, list[Any]]:
    """A jaxpr whose first inputs are all the constants in `closed`, and those constants."""
    jaxpr, equations = closed.jaxpr, []
    constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in ("jit", "scan", "while", "cond") and (call := _open(equation)):
            params, found = call
            constants.update(found)
            inputs = [*found, *equation.invars]
            equation = equation.replace(
                primitive=core.primitives.jit_p, invars=inputs, params=params
            )
        equations.append(equation)
    inputs, names = [*constants, *jaxpr.invars], jaxpr.debug_info.with_unknown_names()
    jaxpr = jaxpr.replace(constvars=[], invars=inputs, eqns=equations, debug_info=names)
    return jaxpr, list(constants.values())


def _open(equation: core.JaxprEqn) -> _Call | None:
    name, params = equation.primitive.name, equation.params
    if name == "jit":
        return _as_call(params["jaxpr"])
    bodies = params.get("branches") or [params[key] for key in params if key.endswith("jaxpr")]
    if not any(map(_as_call, bodies)) or params.get("branches_platforms"):
        return None

    # Traced again on bodies that close over the constants, the loop or branch hands them up.
    def again(*inputs: Any) -> list[Any]:
        if name == "cond":
            return lax.switch(inputs[0], list(map(_as_function, bodies)), *inputs[1:])
        return (_scan if name == "scan" else _while)(equation, *inputs)

    return _as_call(jax.make_jaxpr(again)(*(var.aval for var in equation.invars)))


def _as_call(closed: core.ClosedJaxpr) -> _Call | None:
    if closed not in _OPENED:
        jaxpr, constants = as_inputs(closed)
        _OPENED[closed] = None
        if constants:
            call = jax.jit(lambda *inputs: jax.core.eval_jaxpr(jaxpr, [], *inputs))
            outer = jax.make_jaxpr(call)(*(var.aval for var in jaxpr.invars)).jaxpr
            _OPENED[closed] = outer.eqns[0].params, dict(zip(outer.invars, constants, strict=False))
    return _OPENED[closed]


def _as_function(closed: core.ClosedJaxpr) -> Callable[..., list[Any]]:
    jaxpr, constants = as_inputs(closed)
    return lambda *inputs: jax.core.eval_jaxpr(jaxpr, [], *constants, *inputs)


def _while(equation: core.JaxprEqn, *inputs: Any) -> list[Any]:
    params = equation.params
    test, body = _as_function(params["cond_jaxpr"]), _as_function(params["body_jaxpr"])
    i, j = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return lax.while_loop(
        lambda carry: test(*inputs[:i], *carry)[0],
        lambda carry: body(*inputs[i:j], *carry),
        list(inputs[j:]),
    )


def _scan(equation: core.JaxprEqn, *inputs: Any) -> list[Any]:
    params, body = equation.params, _as_function(equation.params["jaxpr"])

    def unscanned(outer: Any, inner: Any) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    # The inputs are the body's constants, the carry, then the arrays that are scanned.
    carried = unscanned(equation.outvars, params["jaxpr"].jaxpr.outvars)
    j = unscanned(equation.invars, params["jaxpr"].jaxpr.invars)

    def step(carry: list[Any], row: tuple) -> tuple[list[Any], list[Any]]:
        outputs = body(*inputs[: j - carried], *carry, *row)
        return outputs[:carried], outputs[carried:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, rows = lax.scan(step, list(inputs[j - carried : j]), inputs[j:], **options)
    return carry + rows
