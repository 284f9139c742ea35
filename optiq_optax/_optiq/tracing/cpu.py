"""How a solve is laid out for XLA's CPU backend. Other backends run it as it is traced."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jaxlib
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from optiq_optax._optiq.arrays import MAX_FUSED

Output = TypeVar("Output")

# The attribute that `kernel` sets is not documented, and XLA aborts on a call that it cannot
# honour. So it is set only on the versions in the lock file, which the tests run.
TESTED_JAXLIBS = ("0.10.2", "0.11.2")
_KERNEL_PRIMITIVES = """
    abs add and argmin broadcast_in_dim concatenate cond convert_element_type custom_jvp_call div
    dynamic_slice dynamic_update_slice eq ge gt integer_pow iota is_finite jit le lt max min mul ne
    neg not or pad pow reduce_and reduce_max reduce_min reduce_or reduce_sum rem reshape rev rsqrt
    scan select_n sign slice sqrt square squeeze stack sub while clamp
""".split()  # noqa: SIM905


def in_turn(solve: Callable[..., Output], *args: Any) -> Output:
    """`solve(*args)`. Under `vmap` on a CPU the lanes run in turn.

    So none waits for the slowest, or pays for another's branches.
    """
    if jax.default_backend() != "cpu":
        return solve(*args)
    return jax.custom_batching.sequential_vmap(lambda args: solve(*args))(args)


def kernel(function: Callable[..., Output], *args: Any) -> Output:
    """`function(*args)`, compiled as one kernel if it can be. Never for the user's own code.

    XLA otherwise makes a kernel of every few operations, and takes three times as long.
    """
    # With several devices the data may be sharded, and a kernel cannot hold a collective.
    alone = jax.default_backend() == "cpu" and jax.device_count() == 1
    if not alone or jaxlib.__version__ not in TESTED_JAXLIBS:
        return function(*args)

    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxpr, leaves = closed.jaxpr, jax.tree.leaves(args)
    if not _fits(jaxpr):
        outputs = jax.core.eval_jaxpr(jaxpr, closed.consts, *leaves)
        return jax.tree.structure(shapes).unflatten(outputs)

    # What a kernel is given and returns is copied, so leave out what it only passes on.
    values = dict(zip(jaxpr.invars, leaves, strict=True))
    read = {var for eqn in jaxpr.eqns for var in eqn.invars if isinstance(var, core.Var)}
    made = {var: None for var in jaxpr.outvars if isinstance(var, core.Var) and var not in values}
    inner = jaxpr.replace(
        invars=[var for var in jaxpr.invars if var in read],
        outvars=list(made),
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )

    @jax.jit
    def call(given: list) -> list:
        # XLA aborts on a kernel with an unused parameter. So the kernel returns all that it is
        # given, behind barriers that keep constants from being folded into it.
        return jax.core.eval_jaxpr(inner, closed.consts, *given) + lax.optimization_barrier(given)

    outputs = call(lax.optimization_barrier([values[var] for var in inner.invars]))
    hinted = [set_xla_metadata(x, xla_cpu_small_call="true", inlineable="false") for x in outputs]
    values.update(zip(made, lax.optimization_barrier(hinted), strict=False))
    return jax.tree.structure(shapes).unflatten(
        values[var] if isinstance(var, core.Var) else var.val for var in jaxpr.outvars
    )


def _fits(jaxpr: core.Jaxpr) -> bool:
    """Whether XLA needs no library for any of it."""
    return all(
        eqn.primitive.name in _KERNEL_PRIMITIVES
        and all(var.aval.size <= MAX_FUSED for var in eqn.invars)
        and all(map(_fits, core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )
