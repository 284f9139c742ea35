"""The compiled code for each program, kept for the programs that were used last.

JAX's own caches would keep every program, and with it any data that is compiled into it.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

_KEPT = 256
_KEPT_WITH_DATA = 4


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
    """`jax.jit` for a function of a `Problem`, and of f up to its Hessian."""

    @functools.wraps(function)
    def call(problem: Any, *args: Any) -> Any:
        program = problem.objective.program
        functions = entry(program.key, program.holds_data).functions
        if function not in functions:
            # JAX keeps what it compiles for as long as the function lives, so wrap it afresh.
            functions[function] = jax.jit(functools.partial(function), **options)
        return functions[function](problem, *args)

    return call


def compiled_with_derivatives(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same for a function that its caller may differentiate, to any order and in the data.

    A program's key does not describe its custom rules that far. So unless they are the very rules
    that the compiled code was made from, the function is run as it stands.
    """
    jitted = compiled(function)

    @functools.wraps(function)
    def call(problem: Any, *args: Any) -> Any:
        program = problem.objective.program
        first = entry(program.key, program.holds_data).first
        same = first is not None and first.rules == program.rules
        return (jitted if same else function)(problem, *args)

    return call
