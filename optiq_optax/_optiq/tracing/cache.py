"""The compiled code for each program, kept for the programs that were used last.

Few are kept of those whose rules or callbacks hold data, since each has a copy compiled into it.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from optiq_optax._optiq.tracing import devices
from optiq_optax._optiq.tracing.fingerprint import fingerprint

_KEPT = 256
_KEPT_WITH_DATA = 8


@dataclasses.dataclass
class Entry:
    """What is known of the programs that have one key.

    Attributes:
        first: The first of them.
        functions: The jitted form of each function that has been run on them.
    """

    first: Any = None
    functions: dict[Callable[..., Any], Any] = dataclasses.field(default_factory=dict)


_without_data = functools.lru_cache(_KEPT)(lambda key: Entry())
_with_data = functools.lru_cache(_KEPT_WITH_DATA)(lambda key: Entry())


def entry(key: Hashable, holds_data: bool) -> Entry:
    """The entry for `key`, which may be new."""
    return (_with_data if holds_data else _without_data)(key)


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit` for a function of a `Problem` that uses f up to its Hessian, and no further.

    The function must stop the gradient of its inputs.
    """

    @functools.wraps(function)
    def call(problem: Any, *args: Any) -> Any:
        program = problem.objective.program
        jitted = _jitted(program, function, options)
        if program.axes:
            return devices.on_each(jitted, program.axes, problem, *args)
        return jitted(problem, *args)

    return call


def compiled_with_derivatives(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same for a function that its caller may differentiate, to any order and in the data.

    A program's key does not describe its custom rules that far. So unless they are the very rules
    that the compiled code was made from, the function is run as it stands.
    """

    @functools.wraps(function)
    def call(problem: Any, *args: Any) -> Any:
        program = problem.objective.program
        first = entry(program.key, program.holds_data).first
        same = first is not None and first.rules == program.rules
        return (_jitted(program, function, {}) if same else function)(problem, *args)

    return call


def compiled_to_order(order: int, function: Callable[..., Any], program: Any) -> Callable[..., Any]:
    """`function`, which differentiates `program` so many times, jitted if a key can show that."""
    prints = [fingerprint(jaxpr, order) for jaxpr in (program.jaxpr, program.hessian) if jaxpr]
    if any(each.opaque for each in prints):
        return function
    key = program.key, *(each.key for each in prints)
    holds_data = any(each.holds_data for each in prints)
    return _jitted(dataclasses.replace(program, key=key, holds_data=holds_data), function, {})


def _jitted(program: Any, function: Callable[..., Any], options: dict[str, Any]) -> Any:
    functions = entry(program.key, program.holds_data).functions
    if function not in functions:
        # JAX keeps what it compiles for as long as the function lives, so each entry wraps its own.
        @functools.wraps(function)
        def fresh(*args: Any) -> Any:
            # The user's rules of promotion were applied when f was traced.
            with (
                jax.numpy_dtype_promotion("standard"),
                jax.numpy_rank_promotion("allow"),
                devices.mesh_of(args),
            ):
                return function(*args)

        functions[function] = jax.jit(fresh, **options)
    return functions[function]
