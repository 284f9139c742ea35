"""Run a jaxpr on labels. What needs no unknown data is computed, for its indices and zeros."""

import collections
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.extend import core

from optiq_optax._optiq.curvature.detection.graph import CONSTANT, ZERO, Graph, TooDense
from optiq_optax._optiq.curvature.detection.moves import MOVES
from optiq_optax._optiq.curvature.detection.rules import RULES, Value, opaque

# A pattern of up to this many entries is never refused. If it cannot be worked out, it is full.
ALWAYS_HELD = 2**22
# A loop of unknown length is run so many times to see which of its zeros and constants last.
_TRIAL_TRIPS = 8
# Arithmetic on indices, which would take JAX far longer to compile than NumPy takes to do it.
_NUMPY: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "max": np.maximum,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    "convert_element_type": lambda x: x,
}


def dependence(function: Callable[..., Any], x: Any, *data: Any) -> scipy.sparse.csr_array:
    """Which entries of the vector `function(x, *data)` may change with which entries of `x`.

    Data that is a `jax.ShapeDtypeStruct` may have any value. Other data counts by its value.

    Raises:
        TooDense: If the answer is too large to hold.
    """
    with jax.core.eval_context(), np.errstate(all="ignore"):
        closed = jax.make_jaxpr(function)(x, *data)
        graph = Graph(x.size, sum(leaf.size for leaf in data))
        values = [
            _unknown(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else _known(leaf, leaf)
            for leaf in data
        ]
        try:
            (output,) = _run(graph, closed, [Value(graph.inputs), *values])
            return graph.pattern(output.labels)
        except TooDense:
            shape = closed.out_avals[0].size, x.size
            if math.prod(shape) > ALWAYS_HELD:
                raise
            return scipy.sparse.csr_array(np.ones(shape, bool))


def _unknown(like: Any, label: int = CONSTANT) -> Value:
    return Value(np.broadcast_to(np.int32(label), like.shape))


def _known(array: Any, like: Any) -> Value:
    if like.dtype == jax.dtypes.float0:
        return _unknown(like, ZERO)
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return _unknown(like)
    return Value(np.asarray(array).astype(like.dtype, copy=False), known=True)


def _run(graph: Graph, closed: Any, inputs: Sequence[Value]) -> list[Value]:
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    values = {var: _known(x, var.aval) for var, x in zip(jaxpr.constvars, constants, strict=True)}
    values.update(zip(jaxpr.invars, inputs, strict=True))
    every_read = itertools.chain(jaxpr.outvars, *(eqn.invars for eqn in jaxpr.eqns))
    reads = collections.Counter(var for var in every_read if not isinstance(var, core.Literal))

    def read(var: Any) -> Value:
        if isinstance(var, core.Literal):
            return _known(var.val, var.aval)
        reads[var] -= 1
        return values[var] if reads[var] else values.pop(var)

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if any(reads[var] for var in eqn.outvars):
            values.update(zip(eqn.outvars, _apply(graph, eqn, operands), strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(graph: Graph, eqn: Any, operands: list[Value]) -> list[Value]:
    name, avals = eqn.primitive.name, [var.aval for var in eqn.outvars]
    if name in _CONTROL:
        return _CONTROL[name](graph, eqn, operands)
    if name.startswith(("bcoo_", "bcsr_")) and name not in RULES:
        return _sparse(graph, eqn, operands)
    graph.make_room(max(aval.size for aval in avals))
    known = all(x.known for x in operands)
    if name in MOVES:
        return _move(eqn, operands, known)
    if known and not eqn.effects and name != "dynamic_slice":
        arrays = [x.array for x in operands]
        results = _NUMPY[name](*arrays) if name in _NUMPY else _bind(eqn, arrays)
        return list(map(_known, _as_list(results), avals, strict=True))

    def finish(result: Any, aval: Any) -> Value:
        if isinstance(result, Value):
            return result
        if not jnp.issubdtype(aval.dtype, jnp.inexact):  # It has no derivative.
            result = np.minimum(result, CONSTANT)
        return Value(result if result.shape == aval.shape else np.broadcast_to(result, aval.shape))

    return list(
        map(finish, _as_list(RULES.get(name, opaque)(graph, eqn, *operands)), avals, strict=True)
    )


def _bind(eqn: Any, arrays: list[np.ndarray]) -> Any:
    return eqn.primitive.bind(*arrays, **eqn.params)


def _as_list(results: Any) -> list:
    return list(results) if isinstance(results, list | tuple) else [results]


def _move(eqn: Any, operands: list[Value], known: bool) -> list[Value]:
    def moved(arrays: list[np.ndarray]) -> list[np.ndarray]:
        return list(map(np.asarray, _as_list(MOVES[eqn.primitive.name](eqn.params, *arrays))))

    results = [Value(x, known) for x in moved([x.array if known else x.labels for x in operands])]
    if not known and all(jnp.issubdtype(var.aval.dtype, jnp.integer) for var in eqn.invars):
        for result, partial in zip(results, moved([x.as_indices() for x in operands]), strict=True):
            result.partial = partial
    return results


def _call(graph: Graph, eqn: Any, operands: list[Value]) -> list[Value]:
    return _run(graph, eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], operands)


def _sparse(graph: Graph, eqn: Any, operands: list[Value]) -> list[Value]:
    """Most operations of `jax.experimental.sparse` are implemented by gathers and scatters."""
    shapes = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in eqn.invars]
    closed = jax.make_jaxpr(lambda *arrays: eqn.primitive.impl(*arrays, **eqn.params))(*shapes)
    return _run(graph, closed, operands)


def _linear_solve(graph: Graph, eqn: Any, operands: list[Value]) -> list[Value]:
    """The constants of matvec, vecmat, solve and its transpose come before the right-hand side."""
    lengths = eqn.params["const_lengths"]
    constants = operands[lengths.matvec + lengths.vecmat :][: lengths.solve]
    return _run(graph, eqn.params["jaxprs"].solve, constants + operands[sum(lengths) :])


def _cond(graph: Graph, eqn: Any, operands: list[Value]) -> list[Value]:
    (which, *operands), branches = operands, eqn.params["branches"]
    if which.known:
        return _run(graph, branches[np.clip(which.array, 0, len(branches) - 1)], operands)
    outcomes = zip(*(_run(graph, branch, operands) for branch in branches), strict=True)
    return [_either(graph, values) for values in outcomes]


def _either(graph: Graph, values: Sequence[Value]) -> Value:
    if all(x.known and np.array_equal(x.array, values[0].array) for x in values):
        return values[0]
    return Value(graph.union(*(x.labels for x in values)))


def _scan(graph: Graph, eqn: Any, operands: list[Value]) -> list[Value]:
    params = eqn.params
    if "ft_in" in params:  # From jax 0.12 on.
        first, last, _ = itertools.accumulate(map(len, params["ft_in"].unpack()))
    else:
        first, last = params["num_consts"], params["num_consts"] + params["num_carry"]
    constants, carry, sequences = operands[:first], operands[first:last], operands[last:]
    stacked = [var.aval for var in eqn.outvars[len(carry) :]]
    graph.make_room(max((aval.size for aval in stacked), default=0))
    order, outputs = slice(None, None, -1 if params["reverse"] else 1), []
    for trip in range(params["length"])[order]:
        items = [Value(x.array[trip, ...], x.known) for x in sequences]
        results = _run(graph, params["jaxpr"], constants + carry + items)
        carry = results[: len(carry)]
        outputs.append(results[len(carry) :])

    def stack(index: int, aval: Any) -> Value:
        values = [row[index] for row in outputs[order]]
        known = all(x.known for x in values)
        arrays = [x.array if known else x.labels for x in values]
        return Value(np.array(arrays, aval.dtype if known else np.int32).reshape(aval.shape), known)

    return carry + list(itertools.starmap(stack, enumerate(stacked)))


def _while(graph: Graph, eqn: Any, operands: list[Value]) -> list[Value]:
    params = eqn.params
    first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry = operands[last:]

    def body(carry: list[Value]) -> list[Value]:
        return _run(graph, params["body_jaxpr"], operands[first:last] + carry)

    while (going := _run(graph, params["cond_jaxpr"], operands[:first] + carry)[0]).known:
        if not going.array.any():
            return carry
        if not going.array.all():  # Under `vmap`, some lanes have ended.
            break
        carry = body(carry)
    return _any_number_of_trips(graph, body, carry)


def _any_number_of_trips(
    graph: Graph, body: Callable[[list[Value]], list[Value]], carry: list[Value]
) -> list[Value]:
    """Each entry that varies gets a node, which depends on its start and on what a trip makes."""

    def kinds(value: Value) -> np.ndarray:
        return np.minimum(value.labels, CONSTANT + 1)

    carry = [_either(graph, [value]) for value in carry]  # Indices known in part may not stay so.
    for trip in itertools.count():
        after = [_either(graph, pair) for pair in zip(carry, body(carry), strict=True)]
        changed = [
            old.known != new.known or not np.array_equal(kinds(old), kinds(new))
            for old, new in zip(carry, after, strict=True)
        ]
        if not any(changed):
            break
        carry = after
        if trip >= _TRIAL_TRIPS:  # What still spreads is taken to reach the whole array.
            for index in np.flatnonzero(changed):
                labels = carry[index].labels
                kind = max(kinds(carry[index]).max(initial=ZERO), CONSTANT)
                empty = graph.new_nodes(1)[0] if kind > CONSTANT else np.int32(CONSTANT)
                carry[index] = Value(np.where(labels > CONSTANT, labels, empty))

    def renewed(value: Value) -> Value:
        labels, varies = value.labels.copy(), value.labels > CONSTANT
        labels[varies] = graph.new_nodes(int(np.count_nonzero(varies)))
        return value if value.known else Value(labels)

    looped = list(map(renewed, carry))
    for node, start, end in zip(looped, carry, body(looped), strict=True):
        varies = node.labels > CONSTANT
        graph.link(node.labels[varies], start.labels[varies])
        graph.link(node.labels[varies], end.labels[varies])
    return looped


_CALLS = "checkpoint closed_call core_call custom_jvp_call custom_vjp_call jit remat2"
_CONTROL: dict[str, Callable[..., list[Value]]] = {
    **dict.fromkeys(_CALLS.split(), _call),
    "cond": _cond,
    "custom_linear_solve": _linear_solve,
    "scan": _scan,
    "while": _while,
}
