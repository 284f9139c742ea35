"""`optiq`: the solver as an optax transformation."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from optiq_optax._optiq.arrays import NO, first_case, select
from optiq_optax._optiq.core import bounds as boxes
from optiq_optax._optiq.core import loop
from optiq_optax._optiq.core.problem import Point, Problem
from optiq_optax._optiq.core.state import Memory, State
from optiq_optax._optiq.core.status import Status
from optiq_optax._optiq.frontends import chain, inputs
from optiq_optax._optiq.frontends.chain import ChainState
from optiq_optax._optiq.frontends.minimize import MAX_HESSIAN_BYTES, Method, OptiQ, problem_for
from optiq_optax._optiq.frontends.residuals import as_residuals
from optiq_optax._optiq.tracing import cpu
from optiq_optax._optiq.tracing.cache import compiled
from optiq_optax._optiq.tracing.objective import Layout

_USAGE = "opt.update(grad, state, params, value=value, grad=grad, value_fn=fun)"


class OptiQUpdateState(NamedTuple):
    """The state of `optiq`. It holds no Hessian, so its size is a few copies of the parameters.

    Attributes:
        count: The number of updates.
        value, grad: At the point the last update led to, for `optax.value_and_grad_from_state`.
        status: A `Status` code. Once the solve has ended, the parameters stay until f changes.
        num_steps: Steps tried, rejected ones included.
        memory: What the solve needs to go on, with its vectors in `ravel_pytree` order.
        chain: What the other links of a chain have been seen to do.
    """

    count: Array  # type: ignore[assignment]
    value: Array
    grad: optax.Updates
    status: Array
    num_steps: Array
    memory: Memory
    chain: ChainState


def optiq(
    *,
    method: Method = "auto",
    gtol: float | None = None,
    bounds: Any = None,
    hessian: Literal["auto", "dense", "matrix_free"] = "auto",
    sparsity: Any = None,
    has_aux: bool = False,
    max_steps_per_update: int = 100,
    max_hessian_bytes: float = MAX_HESSIAN_BYTES,
) -> optax.GradientTransformationExtraArgs:
    """OptiQ in place of `optax.lbfgs()`. Each update is one accepted step of `minimize`.

    The step comes from `value_fn` at `params`, never from the `value` and `grad` passed in: those
    are out of date if a later transformation changed the last step, or the batch has changed.
    In a chain, parameters that another link freezes stay put while the rest are minimised, and
    later links may clip or scale the step. A penalty belongs in `value_fn`: if an earlier link
    adds one, or a later one keeps the parameters from the minimum, the status is `BAD_CHAIN`.

    Args:
        method: As in `minimize`, like `gtol`, `bounds`, `hessian`, `sparsity` and
            `max_hessian_bytes`.
        has_aux: Whether `value_fn` returns `(value, aux)`. The update ignores `aux`.
        max_steps_per_update: How many steps one update may try before it returns zero.

    Returns:
        A transformation whose `update` needs `params` and `value_fn`. Other keywords go on to
        `value_fn` if it takes them. For least squares, give it `residual_fn` and maybe `data`
        in place of `value_fn`, as `least_squares` takes them.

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
        bounds=list(bounds) if isinstance(bounds, Iterator) else bounds,
        hessian=hessian,
        sparsity=sparsity,
        has_aux=has_aux,
        max_hessian_bytes=max_hessian_bytes,
    )

    def init(params: optax.Params) -> OptiQUpdateState:
        grad = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, jnp.result_type(leaf)), params)
        flat = Layout.of(grad).ravel(grad) if jax.tree.leaves(grad) else jnp.zeros(0)
        zero, unknown = jnp.int32(0), jnp.full((), jnp.inf, flat.dtype)
        blank = Memory.blank(flat), ChainState.blank(flat)
        state = OptiQUpdateState(zero, unknown, grad, jnp.int32(Status.RUNNING), zero, *blank)
        return jax.tree.map(jnp.copy, state)  # Donation fails if two leaves share a buffer.

    def update(
        updates: optax.Updates,
        state: OptiQUpdateState,
        params: optax.Params | None = None,
        *,
        value: Any = None,
        grad: Any = None,
        value_fn: Callable[..., Any] | None = None,
        residual_fn: Any = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, OptiQUpdateState]:
        del value
        if params is None or (value_fn is None and residual_fn is None):
            missing = "params" if params is None else "value_fn or residual_fn"
            raise TypeError(f"optiq needs {missing}. Call it as {_USAGE}.")
        if not jax.tree.leaves(params):
            return updates, state
        params = inputs.as_start(jax.tree.map(jnp.asarray, params), "params")
        fun: Any = functools.partial(_call, value_fn)
        functions: Any = [value_fn]
        if residual_fn is not None:
            fun = as_residuals(residual_fn, extra_args.pop("data", None))
            functions = fun.functions
            fun = fun._replace(functions=tuple(functools.partial(_call, f) for f in functions))
        keywords = {k: v for f in functions for k, v in _accepted_by(f, extra_args).items()}
        problem = problem_for(solver, fun, params, (keywords,))
        return _update(problem, params, state, *_incoming(updates, grad, problem.layout))

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def _accepted_by(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """A chain gives every keyword to every transformation, so some are meant for others."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return keywords
    return {name: value for name, value in keywords.items() if name in parameters}


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def _call(function: Any, params: optax.Params, *rest: Any) -> Any:
    """`rest` is a row of data, if there is any, and then the keywords."""
    try:
        return function(params, *rest[:-1], **_accepted_by(function, rest[-1]))
    except (TypeError, AttributeError, IndexError, ValueError) as error:
        if any(map(_is_masked, jax.tree.leaves(params, _is_masked))):
            error.add_note(
                "Inside optax.masked or optax.partition, optiq never sees the other parameters, so "
                "value_fn gets MaskedNode in their place. To freeze them, use "
                "optax.chain(optax.freeze(mask), optiq()). Otherwise let value_fn fill them in."
            )
        raise


def _incoming(updates: Any, grad: Any, layout: Layout) -> tuple[Any, Any, tuple[bool, ...]]:
    """The leaves of `updates` and `grad`, and which of them an earlier link may have changed."""
    leaves, slots = jax.tree.leaves(updates), jax.tree.leaves(updates, _is_masked)
    if tuple(map(jnp.shape, leaves)) != layout.shapes:
        return None, None, ()
    given = jax.tree.leaves(grad)
    if len(given) == len(slots):  # `optax.masked` hides part of `updates`, but none of `grad`.
        given = [leaf for leaf, slot in zip(given, slots, strict=True) if not _is_masked(slot)]
    if tuple(map(jnp.shape, given)) != layout.shapes:
        return leaves, None, (True,) * len(leaves)
    touched = tuple(leaf is not own for leaf, own in zip(leaves, given, strict=True))
    return (leaves, given, touched) if any(touched) else (None, None, ())


class _Solved(NamedTuple):
    """One step's outcome. A gradient within `slack` of zero may be that of the same minimum."""

    best: Point
    status: Array
    num_steps: Array
    memory: Memory
    slack: Array


@functools.partial(compiled, static_argnums=5)
def _update(
    problem: Problem,
    params: optax.Params,
    saved: OptiQUpdateState,
    incoming: Any,
    given: Any,
    touched: tuple[bool, ...],
) -> tuple[optax.Updates, OptiQUpdateState]:
    data = lax.stop_gradient((problem, params, saved, incoming, given))
    return cpu.arrange(functools.partial(_step, touched), problem.objective.program, *data)


def _step(
    touched: tuple[bool, ...],
    problem: Problem,
    params: optax.Params,
    saved: OptiQUpdateState,
    incoming: Any,
    given: Any,
) -> tuple[optax.Updates, OptiQUpdateState]:
    layout, last = problem.layout, saved.chain
    x = layout.ravel(params)
    move, links = cpu.kernel(functools.partial(chain.observe, layout), last, x)
    muted = waiting = jnp.zeros(x.size, bool)
    excess = None
    if touched:
        incoming = layout.ravel(incoming)
        grad, sloped = _gradient(problem, x, saved, links, incoming, given)
        mute = functools.partial(chain.mute, layout, touched=touched)
        muted, waiting = cpu.kernel(mute, links, incoming, sloped)
        excess = chain.added(incoming, grad, muted, problem.eps)
    held = muted | waiting | links.refused

    # A step that was aimed at a bound may have been rounded short of it.
    lower, upper = problem.box or boxes.OPEN
    on_bound = (last.target == lower) | (last.target == upper)
    solved = _advance(
        _holding(problem, x, held),
        jnp.where(move.followed & (last.seen > 0) & ~held & on_bound, last.target, x),
        Point(x, saved.value, layout.ravel(saved.grad)),
        jnp.where(jnp.all(held == last.held), last.verdict, Status.RUNNING.value),
        select(last.verdict == Status.RUNNING.value, saved.memory, Memory.blank(x)),
        saved.num_steps,
    )
    kept, links = chain.pursue(problem, links, move, x, held)
    penalised = NO
    if excess is not None:
        # Two evaluations of a gradient differ by rounding, whose size takes a Hessian to judge.
        penalised = jnp.any(excess > (solved.slack if given is None else 0))
        if given is None:  # So the next update must take one again.
            solved = solved._replace(
                status=jnp.where(penalised, Status.RUNNING.value, solved.status)
            )
    step, aim, status, links = cpu.kernel(
        _conclude, problem, x, solved, kept, move, links._replace(muted=muted), waiting, penalised
    )
    count, grad = optax.safe_increment(saved.count), layout.unravel(aim.grad)
    state = OptiQUpdateState(count, aim.value, grad, status, solved.num_steps, solved.memory, links)
    return layout.unravel(step), state


def _conclude(
    problem: Problem,
    x: Array,
    solved: _Solved,
    kept: Point,
    move: chain.Move,
    links: ChainState,
    waiting: Array,
    penalised: Array,
) -> tuple[Array, Point, Array, ChainState]:
    """The step, the point that it aims at, the status to report, and what to remember."""
    verdict, ended = solved.status, solved.status != Status.RUNNING.value
    aim = select(~ended & (kept.value < solved.best.value), kept, solved.best)
    step, sure = chain.insist(problem, links, move, x, aim)
    held = links.muted | waiting | links.refused
    # A later link may move the parameters on from the minimum, unless it has been seen not to.
    trusted = move.followed & ((links.seen > 1) | (links.verdict == Status.CONVERGED.value))
    converged = (verdict == Status.CONVERGED.value) & sure & trusted & jnp.all(held == links.held)
    pending = jnp.any(waiting) | ((verdict == Status.CONVERGED.value) & ~converged)
    status = first_case(
        (penalised | (converged & jnp.any(links.refused) & ~links.alive), Status.BAD_CHAIN),
        (~move.followed & (links.setbacks >= chain.PATIENCE), Status.BAD_CHAIN),
        (ended & ~pending, verdict),
        otherwise=Status.RUNNING,
    )
    links = links._replace(
        seen=jnp.minimum(links.seen + 1, 2),
        origin=x,
        step=step,
        target=aim.x,
        verdict=verdict,
        held=held,
        released=links.released | (ended & jnp.any(waiting)),
    )
    return step, aim, status, links


def _gradient(
    problem: Problem,
    x: Array,
    saved: OptiQUpdateState,
    links: ChainState,
    incoming: Array,
    given: Any,
) -> tuple[Array, Array]:
    """The gradient that went into the chain, and the entries in which it cannot have been zero."""
    if given is not None:
        grad = problem.layout.ravel(given)
        return grad, grad != 0
    # One from `optax.value_and_grad_from_state` may be that of another point or batch.
    recycled = (saved.count > 0) & jnp.all(incoming == problem.layout.ravel(saved.grad))
    grad = jnp.where(recycled, incoming, problem.objective.grad(boxes.project(problem.box, x)))
    # An entry that steps have settled is rounding, which another evaluation may give as zero.
    rounding = jnp.where(links.has_moved, problem.eps**0.5 * jnp.max(jnp.abs(grad)), 0)
    return grad, jnp.abs(grad) > rounding


def _holding(problem: Problem, x: Array, held: Array) -> Problem:
    """The problem with equal bounds on the `held` variables."""
    x, sides = boxes.project(problem.box, x), problem.box or boxes.OPEN
    return dataclasses.replace(problem, box=boxes.Box(*(jnp.where(held, x, end) for end in sides)))


def _advance(
    problem: Problem, x: Array, last: Point, verdict: Array, memory: Memory, num_steps: Array
) -> _Solved:
    state = State.at(problem, x)._replace(memory=memory, num_steps=num_steps)

    def unchanged(state: State) -> Array:
        """Whether f is the one that ended, as far as its first evaluation shows."""
        same = (state.point.value == last.value) & jnp.all(state.point.grad == last.grad)
        fresh = (state.num_grads == 1) & (state.num_hessians == 0)
        return (verdict != Status.RUNNING.value) & same & fresh

    limit = num_steps + jnp.minimum(problem.max_steps, 2**30)
    state = loop.step(dataclasses.replace(problem, max_steps=limit), state, unchanged)
    status = first_case(
        (unchanged(state), verdict),
        (state.status == Status.MAX_STEPS.value, Status.RUNNING),
        otherwise=state.status,
    )
    # Such a gradient would move x by √eps of its size, or lower f by its rounding.
    best, curvature = state.best, state.curvature
    slack = curvature.magnitude(jnp.abs(best.x)) + lax.sqrt(
        jnp.abs(best.value * curvature.diagonal())
    )
    slack = jnp.where(state.status == Status.CONVERGED.value, problem.eps**0.5 * slack, jnp.inf)
    return _Solved(best, status, state.num_steps, state.memory, slack)
