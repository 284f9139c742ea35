"""How a solve is laid out for XLA's CPU backend. Other backends run it as it is traced."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

# XLA hands larger reductions, and all matrix products, to a library that a kernel cannot call.
# Before jax 0.12.2 it takes the hint on trust, and fails to compile a kernel that holds one.
MAX_ELEMENTS = 4095
_KERNEL_DTYPES = frozenset(["bool", "int32", "int64", "float32", "float64"])
_KERNEL_PRIMITIVES = """
    abs add add_any and argmax argmin atan atan2 broadcast_in_dim clamp closed_call concatenate
    cond convert_element_type copy cos cosh custom_jvp_call digamma div dot_general dynamic_slice
    dynamic_update_slice eq erf exp exp2 expm1 floor gather ge gt integer_pow iota is_finite jit le
    lgamma log log1p logistic lt max min mul ne neg not optimization_barrier or pad pow reduce_and
    reduce_max reduce_min reduce_or reduce_prod reduce_sum rem reshape rev rsqrt scan select_n sign
    sin sinh slice split sqrt square squeeze stack stop_gradient sub tan tanh transpose unstack
    while
""".split()  # noqa: SIM905


def fits_one_kernel(function: Callable[..., Any], *args: Any) -> bool:
    """Whether XLA can compile all of `function` into a single CPU kernel."""
    # With several devices the data may be sharded, and a kernel cannot hold a collective.
    alone = jax.default_backend() == "cpu" and jax.device_count() == 1
    return alone and _fits(jax.make_jaxpr(function)(*args).jaxpr)


def _fits(jaxpr: core.Jaxpr) -> bool:
    return all(map(_equation_fits, jaxpr.eqns))


def _equation_fits(equation: Any) -> bool:
    name, operands = equation.primitive.name, [var.aval for var in equation.invars]
    arrays = operands + [var.aval for var in equation.outvars]
    return (
        name in _KERNEL_PRIMITIVES
        and all(x.size <= MAX_ELEMENTS and x.dtype.name in _KERNEL_DTYPES for x in arrays)
        and (name != "dot_general" or min(x.ndim for x in operands) <= 1)
        and all(map(_fits, core.jaxprs_in_params(equation.params)))
    )


def arrange(solve: Callable[..., Any], *args: Any) -> Any:
    """`solve(*args)`, made quick on a CPU.

    A small solve is hundreds of tiny kernels, which XLA compiles and dispatches one by one. As a
    single kernel it compiles in a third of the time and runs several times faster. Under `vmap`
    the lanes run in turn, so that none waits for the slowest or pays for another's branches.
    """
    if jax.default_backend() != "cpu":
        return solve(*args)

    @jax.custom_batching.sequential_vmap
    def lane(args: tuple) -> Any:
        # XLA aborts on a kernel with an unused parameter. So the kernel returns all that it is
        # given, behind barriers that keep constants from being folded into it.
        kernel = jax.jit(lambda args: (solve(*args), lax.optimization_barrier(args)))
        args = lax.optimization_barrier(args)
        outputs = kernel(args)
        if fits_one_kernel(kernel, args):
            outputs = lax.optimization_barrier(jax.tree.map(_hint_at_source, outputs))
        return outputs[0]

    return lane(args)


def _hint_at_source(output: jax.Array) -> jax.Array:
    """Ask for the call that made `output` to be compiled whole."""
    return set_xla_metadata(output, xla_cpu_small_call="true", inlineable="false")
