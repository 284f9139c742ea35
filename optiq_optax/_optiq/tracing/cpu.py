"""How a solve is laid out for XLA's CPU backend. Other backends run it as it is traced."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jaxlib
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from optiq_optax._optiq.arrays import MAX_FUSED
from optiq_optax._optiq.tracing.objective import Program

# The attribute that `kernel` sets is not documented, and XLA aborts on a call that it cannot
# honour. So it is set only on the version in the lock file, which the tests run.
TESTED_JAXLIBS = ("0.12.2",)
_KERNEL_DTYPES = frozenset(["bool", "int32", "int64", "float32", "float64"])
_KERNEL_PRIMITIVES = """
    abs add add_any and argmax argmin atan atan2 broadcast_in_dim clamp closed_call concatenate
    cond convert_element_type copy cos cosh custom_jvp_call digamma div dynamic_slice
    dynamic_update_slice eq erf exp exp2 expm1 floor ge gt integer_pow iota is_finite jit le lgamma
    log log1p logistic lt max min mul ne neg not or pad pow reduce_and reduce_max reduce_min
    reduce_or reduce_prod reduce_sum rem reshape rev rsqrt scan select_n sign sin sinh slice split
    sqrt square squeeze stack stop_gradient sub tan tanh transpose unstack while
""".split()  # noqa: SIM905
_allowed = contextvars.ContextVar("allowed", default=True)


def arrange[Output](solve: Callable[..., Output], program: Program, *args: Any) -> Output:
    """`solve(*args)`, as one kernel if the objective is small and plain enough.

    Under `vmap` the lanes run in turn, so that none waits for the slowest or pays for another's
    branches.
    """
    if jax.default_backend() != "cpu":
        return solve(*args)
    n = program.layout.size
    tangents = n * max(n * n, program.tangent_bytes // program.layout.dtype.itemsize)
    if tangents <= MAX_FUSED and _fits(program.jaxpr):
        solve = functools.partial(kernel, solve)
    return jax.custom_batching.sequential_vmap(lambda args: solve(*args))(args)


@contextlib.contextmanager
def kernels(allowed: bool) -> Iterator[None]:
    """Unless they are `allowed`, `kernel` only calls its function in this context."""
    token = _allowed.set(allowed and _allowed.get())
    try:
        yield
    finally:
        _allowed.reset(token)


def kernel[Output](function: Callable[..., Output], *args: Any) -> Output:
    """`function(*args)`, compiled as one kernel if it can be.

    XLA otherwise makes a kernel of every few operations, which takes three times as long to
    compile and to run.
    """
    # With several devices the data may be sharded, and a kernel cannot hold a collective.
    alone = jax.default_backend() == "cpu" and jax.device_count() == 1
    if not alone or jaxlib.__version__ not in TESTED_JAXLIBS or not _allowed.get():
        return function(*args)

    with kernels(False):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    leaves = jax.tree.leaves(args)
    outputs = (_as_kernel if _fits(closed.jaxpr) else core.jaxpr_as_fun)(closed)(*leaves)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _as_kernel(closed: core.ClosedJaxpr) -> Callable[..., list]:
    """What a kernel is given and returns is copied, so leave out what it only passes on."""
    jaxpr = closed.jaxpr
    read = {var for eqn in jaxpr.eqns for var in eqn.invars if isinstance(var, core.Var)}
    given = [var for var in jaxpr.invars if var in read]
    results = dict.fromkeys(var for var in jaxpr.outvars if isinstance(var, core.Var))
    made = [var for var in results if var not in jaxpr.invars]
    names = jaxpr.debug_info.with_unknown_names()
    inner = jaxpr.replace(invars=given, outvars=made, debug_info=names)

    @jax.jit
    def call(inputs: list) -> list:
        # XLA aborts on a kernel with an unused parameter. So the kernel returns all that it is
        # given, behind barriers that keep constants from being folded into it.
        return jax.core.eval_jaxpr(inner, closed.consts, *inputs) + lax.optimization_barrier(inputs)

    def run(*leaves: Any) -> list:
        values = dict(zip(jaxpr.invars, leaves, strict=True))
        outputs = call(lax.optimization_barrier([values[var] for var in given]))
        hinted = [
            set_xla_metadata(x, xla_cpu_small_call="true", inlineable="false") for x in outputs
        ]
        values.update(zip(made, lax.optimization_barrier(hinted), strict=False))
        return [values[var] if isinstance(var, core.Var) else var.val for var in jaxpr.outvars]

    return run


def _fits(jaxpr: core.Jaxpr) -> bool:
    """Whether XLA needs no library for any of it."""
    return all(
        eqn.primitive.name in _KERNEL_PRIMITIVES
        and all(_is_plain(var.aval) for var in (*eqn.invars, *eqn.outvars))
        and all(map(_fits, core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _is_plain(array: Any) -> bool:
    return array.size <= MAX_FUSED and array.dtype.name in _KERNEL_DTYPES
