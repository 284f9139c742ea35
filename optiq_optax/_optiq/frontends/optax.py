"""`optiq`: the solver as an optax transformation."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from optiq_optax._optiq.arrays import first_case, select
from optiq_optax._optiq.core import loop
from optiq_optax._optiq.core.problem import Problem
from optiq_optax._optiq.core.state import Memory, State
from optiq_optax._optiq.core.status import Status
from optiq_optax._optiq.frontends import inputs
from optiq_optax._optiq.frontends.minimize import MAX_HESSIAN_BYTES, Method, OptiQ, problem_for
from optiq_optax._optiq.tracing import cpu
from optiq_optax._optiq.tracing.cache import compiled
from optiq_optax._optiq.tracing.objective import Layout

_USAGE = "opt.update(grad, state, params, value=value, grad=grad, value_fn=fun)"


class OptiQUpdateState(NamedTuple):
    """The state of `optiq`. It holds no Hessian, so its size is a few copies of the parameters.

    Attributes:
        count: The number of updates.
        value, grad: At the point the last update led to, for `optax.value_and_grad_from_state`.
        status: A `Status` code. Unless it is `RUNNING`, updates are zero until f changes.
        num_steps: Steps tried, rejected ones included.
        memory: What the solve needs to go on, with its vectors in `ravel_pytree` order.
    """

    count: Array  # type: ignore[assignment]
    value: Array
    grad: optax.Updates
    status: Array
    num_steps: Array
    memory: Memory


def optiq(
    *,
    method: Method = "auto",
    gtol: float | None = None,
    bounds: Any = None,
    sparsity: Any = None,
    max_steps_per_update: int = 100,
    max_hessian_bytes: float = MAX_HESSIAN_BYTES,
) -> optax.GradientTransformationExtraArgs:
    """OptiQ in place of `optax.lbfgs()`. Each update is one accepted step of `minimize`.

    The step comes from `value_fn` at `params`, never from the `value` and `grad` passed in: those
    are out of date if a later transformation changed the last step, or the batch has changed.
    So put any penalty in `value_fn`, and any scaling of the step after `optiq` in a chain.

    Args:
        method: As in `minimize`, like `gtol`, `bounds`, `sparsity` and `max_hessian_bytes`.
        max_steps_per_update: How many steps one update may try before it returns zero.

    Returns:
        A transformation whose `update` needs `params` and `value_fn`. Other keywords go on to
        `value_fn` if it takes them.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> import optiq_optax as oq
        >>> fun = lambda x: jnp.sum(jnp.cosh(x - 2))
        >>> opt, params = oq.optiq(), jnp.zeros(3)
        >>> state = opt.init(params)
        >>> for _ in range(8):
        ...     value, grad = optax.value_and_grad_from_state(fun)(params, state=state)
        ...     updates, state = opt.update(
        ...         grad, state, params, value=value, grad=grad, value_fn=fun
        ...     )
        ...     params = optax.apply_updates(params, updates)
        >>> print(params.round(3))
        [2. 2. 2.]
    """
    solver = OptiQ(
        method=method,
        gtol=gtol,
        max_steps=max_steps_per_update,
        bounds=bounds,
        sparsity=sparsity,
        max_hessian_bytes=max_hessian_bytes,
    )

    def init(params: optax.Params) -> OptiQUpdateState:
        grad = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, jnp.result_type(leaf)), params)
        flat = Layout.of(grad).ravel(grad) if jax.tree.leaves(grad) else jnp.zeros(0)
        zero, unknown = jnp.int32(0), jnp.full((), jnp.inf, flat.dtype)
        memory = Memory.blank(flat)
        state = OptiQUpdateState(zero, unknown, grad, jnp.int32(Status.RUNNING), zero, memory)
        return jax.tree.map(jnp.copy, state)  # Donation fails if two leaves share a buffer.

    def update(
        updates: optax.Updates,
        state: OptiQUpdateState,
        params: optax.Params | None = None,
        *,
        value: Any = None,
        grad: Any = None,
        value_fn: Callable[..., Any] | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, OptiQUpdateState]:
        del value, grad
        if params is None or value_fn is None:
            missing = "params" if params is None else "value_fn"
            raise TypeError(f"optiq needs {missing}. Call it as {_USAGE}.")
        if not jax.tree.leaves(params):
            return updates, state
        params = inputs.as_start(jax.tree.map(jnp.asarray, params), "params")
        keywords = _accepted_by(value_fn, extra_args)
        problem = problem_for(solver, lambda x, given: value_fn(x, **given), params, (keywords,))
        return _update(problem, params, state)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def _accepted_by(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """A chain gives every keyword to every transformation, so some are meant for others."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return keywords
    return {name: value for name, value in keywords.items() if name in parameters}


@compiled
def _update(
    problem: Problem, params: optax.Params, saved: OptiQUpdateState
) -> tuple[optax.Updates, OptiQUpdateState]:
    return cpu.arrange(
        _advance, problem.objective.program, *lax.stop_gradient((problem, params, saved))
    )


def _advance(
    problem: Problem, params: optax.Params, saved: OptiQUpdateState
) -> tuple[optax.Updates, OptiQUpdateState]:
    layout = problem.layout
    x, grad = layout.ravel(params), layout.ravel(saved.grad)
    ended = saved.status != Status.RUNNING
    memory = select(ended, Memory.blank(x), saved.memory)
    state = State.at(problem, x)._replace(memory=memory, num_steps=saved.num_steps)

    def unchanged(state: State) -> Array:
        """Whether f is the one that ended, as far as its first evaluation shows."""
        same = (state.point.value == saved.value) & jnp.all(state.point.grad == grad)
        return ended & same & (state.num_grads == 1) & (state.num_hessians == 0)

    limit = saved.num_steps + jnp.minimum(problem.max_steps, 2**30)
    state = loop.step(dataclasses.replace(problem, max_steps=limit), state, unchanged)
    best = state.best
    return layout.unravel(jnp.nan_to_num(best.x - x)), OptiQUpdateState(
        count=optax.safe_increment(saved.count),
        value=best.value,
        grad=layout.unravel(best.grad),
        status=first_case(
            (unchanged(state), saved.status),
            (state.status == Status.MAX_STEPS, Status.RUNNING),
            otherwise=state.status,
        ),
        num_steps=state.num_steps,
        memory=state.memory,
    )
