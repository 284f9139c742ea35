"""`minimize` and `OptiQ`: pytrees in, checked, compiled and differentiable."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import chex
import jax
import numpy as np
from jax import Array, lax

from optiq_optax._optiq import cpu, implicit, inputs, loop, progress
from optiq_optax._optiq.block import BLOCK
from optiq_optax._optiq.objective import Layout, trace
from optiq_optax._optiq.problem import Problem
from optiq_optax._optiq.published import PUBLISHED
from optiq_optax._optiq.result import Result, Status
from optiq_optax._optiq.sequential import SEQUENTIAL
from optiq_optax._optiq.sparse import SparseHessian
from optiq_optax._optiq.sparsity import Sparsity, as_sparsity, detect
from optiq_optax._optiq.state import State, blank_history

Method = Literal["auto", "sequential", "block", "published"]

_RULES = {"sequential": SEQUENTIAL, "block": BLOCK, "published": PUBLISHED}
# `auto` uses `sequential` up to this many variables.
CROSSOVER = 4
MAX_HESSIAN_BYTES = 2**29


class OptiQState(NamedTuple):
    """The state of a solve that is taken step by step.

    Attributes:
        x: The best point so far, with the structure of `x0`.
        internal: The solver's own state.
    """

    x: chex.ArrayTree
    internal: State

    @property
    def value(self) -> Array:
        """The objective at `x`."""
        return self.internal.best.value

    @property
    def status(self) -> Array:
        """A `Status` code, which is `RUNNING` until the solve ends."""
        return self.internal.status

    @property
    def done(self) -> Array:
        """Whether the solve has ended."""
        return self.status != Status.RUNNING.value

    @property
    def num_steps(self) -> Array:
        """Steps tried, rejected ones included."""
        return self.internal.num_steps


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class OptiQ:
    """The settings of `minimize` as an immutable solver, which can also go step by step.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optiq_optax as oq
        >>> fun = lambda x: jnp.sum(jnp.cosh(x - 2))
        >>> solver = oq.OptiQ(method="block")
        >>> state = solver.init(fun, jnp.zeros(3))
        >>> while not state.done:
        ...     state = solver.step(fun, state)
        >>> print(state.x.round(3))
        [2. 2. 2.]
    """

    method: Method = "auto"
    gtol: Any = None
    max_steps: Any = 1000
    bounds: Any = None
    sparsity: Any = None
    has_aux: bool = False
    history: bool | Literal["full"] = False
    progress: bool = False
    max_hessian_bytes: float = MAX_HESSIAN_BYTES

    def __post_init__(self) -> None:
        if self.method not in ("auto", *_RULES):
            raise ValueError(f"Unknown method {self.method!r}. Use one of {['auto', *_RULES]}.")
        if self.sparsity is not None and self.method == "sequential":
            raise ValueError(
                "method='sequential' needs a dense Hessian. With sparsity, use 'block'."
            )
        if self.history not in (False, True, "full"):
            raise ValueError(f"history must be False, True or 'full', not {self.history!r}.")
        if self.gtol is not None:
            inputs.check_amount("gtol", self.gtol)
        inputs.check_amount("max_steps", self.max_steps, whole=True)
        if self.history and isinstance(self.max_steps, jax.core.Tracer):
            raise TypeError("With history, max_steps sets an array's length and cannot be traced.")

    def run(self, fun: Callable[..., Any], x0: Any, args: Any = ()) -> Result:
        """Solve to the end. See `minimize`."""
        x0 = inputs.as_start(x0)
        return _run(problem_for(self, fun, x0, args), x0, *self._history_shape())

    def init(self, fun: Callable[..., Any], x0: Any, args: Any = ()) -> OptiQState:
        """The state at `x0`."""
        x0 = inputs.as_start(x0)
        return _init(problem_for(self, fun, x0, args), x0, *self._history_shape())

    def step(self, fun: Callable[..., Any], state: OptiQState, args: Any = ()) -> OptiQState:
        """Go on until `state.x` has moved or the solve ends. `fun` and `args` must not change."""
        return take_step(problem_for(self, fun, state.x, args), state)

    def result(self, fun: Callable[..., Any], state: OptiQState, args: Any = ()) -> Result:
        """The `Result` for a state, finished or not."""
        return conclude(problem_for(self, fun, state.x, args), state)

    def _history_shape(self) -> tuple[int, bool]:
        return int(self.max_steps) + 1 if self.history else 0, self.history == "full"


def problem_for(solver: OptiQ, fun: Callable[..., Any], x: chex.ArrayTree, args: Any) -> Problem:
    """Check the inputs and trace `fun`. Every front end starts here."""
    layout = Layout.of(x)
    needed = layout.size**2 * layout.dtype.itemsize
    if solver.sparsity is None and needed > solver.max_hessian_bytes:
        raise ValueError(
            f"A dense Hessian of {layout.size:,} variables takes {needed / 2**30:.3g} GiB, "
            f"above the limit of {solver.max_hessian_bytes / 2**30:.3g} GiB. Pass sparsity if "
            "it is sparse, or raise max_hessian_bytes."
        )
    box = inputs.as_box(solver.bounds, layout)
    objective = trace(fun, x, inputs.as_args(args), solver.has_aux)
    sparsity = None if solver.sparsity is None else as_sparsity(solver.sparsity, objective)
    small = sparsity is None and layout.size <= CROSSOVER
    return Problem(
        objective,
        box,
        sparsity,
        gtol=None if solver.gtol is None else inputs.as_scalar(solver.gtol, layout.dtype),
        max_steps=inputs.as_scalar(solver.max_steps, np.int32),
        rule=_RULES.get(solver.method, SEQUENTIAL if small else BLOCK),
        progress=solver.progress,
    )


def _start(problem: Problem, x0: chex.ArrayTree, rows: int, full: bool) -> State:
    flat = lax.stop_gradient(problem.objective.program.layout.ravel(x0))
    history = blank_history(rows, flat, full) if rows else None
    return loop.init(lax.stop_gradient(problem), flat, history)


def _wrap(problem: Problem, state: State) -> OptiQState:
    return OptiQState(problem.objective.program.layout.unravel(state.best.x), state)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _init(problem: Problem, x0: chex.ArrayTree, rows: int, full: bool) -> OptiQState:
    return _wrap(problem, _start(problem, x0, rows, full))


@jax.jit
def take_step(problem: Problem, state: OptiQState) -> OptiQState:
    """`OptiQ.step` for a problem that is already traced."""
    return _wrap(problem, cpu.arrange(loop.step, *lax.stop_gradient((problem, state.internal))))


@jax.jit
def conclude(problem: Problem, state: OptiQState) -> Result:
    """`OptiQ.result` for a problem that is already traced."""
    return _result(problem, loop.with_final_hessian(*lax.stop_gradient((problem, state.internal))))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _run(problem: Problem, x0: chex.ArrayTree, rows: int, full: bool) -> Result:
    def solve(problem: Problem, x0: chex.ArrayTree) -> State:
        return loop.run(problem, _start(problem, x0, rows, full))

    return _result(problem, cpu.arrange(solve, *lax.stop_gradient((problem, x0))))


def _result(problem: Problem, state: State) -> Result:
    program = problem.objective.program
    unravel = program.layout.unravel
    if problem.progress:
        progress.finish(
            state.num_steps, state.best.value, problem.grad_norm(state.best), state.status
        )
    answer = implicit.differentiable(problem, state)
    hessian, history = problem.hessian(answer.hessian), state.history
    if history is not None and history.x is not None:
        history = history._replace(x=unravel(history.x), quiescent=unravel(history.quiescent))
    return Result(
        x=unravel(answer.x),
        value=answer.value,
        grad=unravel(answer.grad),
        aux=problem.objective.value_and_aux(answer.x)[1],
        status=state.status,
        num_steps=state.num_steps,
        num_hessians=state.num_hessians,
        num_grads=state.num_grads,
        quiescent=unravel(state.memory.quiescent),
        hessian=hessian.to_bcoo() if isinstance(hessian, SparseHessian) else hessian.entries,
        history=history,
    )


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    *,
    method: Method = "auto",
    gtol: float | Array | None = None,
    max_steps: int | Array = 1000,
    bounds: Any = None,
    sparsity: Any = None,
    has_aux: bool = False,
    history: bool | Literal["full"] = False,
    progress: bool = False,
    max_hessian_bytes: float = MAX_HESSIAN_BYTES,
) -> Result:
    """Find a local minimum of a smooth function.

    By default the solve goes on until the gradient is lost in the rounding of its dtype. It
    succeeds only if the curvature there, or f itself along flat directions, shows a minimum.
    It works under `jit` and `vmap`, and its result has derivatives with respect to `args`,
    `bounds` and whatever `fun` closes over. They are NaN if the solve fails.

    Args:
        fun: `fun(x, *args)`, which returns a real scalar.
        x0: The start: a pytree of float32 or float64 arrays. A list or tuple of plain numbers
            counts as one array.
        args: Further arguments of `fun`. New arrays and floats here reuse the compiled solver.
        method: The step rule. `"auto"` is `"sequential"` for a few variables and `"block"`
            otherwise. `"published"` is the source's rule, which has no step control.
        gtol: If given, stop once no entry of the projected gradient exceeds it. The curvature is
            still checked.
        max_steps: The most steps to try, rejected ones included.
        bounds: `(lower, upper)`, each a scalar or a pytree like `x0`, with an infinity or `None`
            for no bound. `fun` is never called outside them.
        sparsity: The Hessian's pattern: a SciPy or BCOO matrix, the result of `hessian_sparsity`,
            or `"auto"`. Needs the `sparse` extra.
        has_aux: Whether `fun` returns `(value, aux)`.
        history: `True` records each step; `"full"` adds the iterates and quiescent sets.
        progress: Whether to draw a progress bar on standard error.
        max_hessian_bytes: A larger dense Hessian is refused. A solve holds several copies.

    Returns:
        A `Result`. Check its `success`, or call its `raise_if_failed`.

    Examples:
        >>> import optiq_optax as oq
        >>> def rosenbrock(x):
        ...     return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2
        >>> result = oq.minimize(rosenbrock, [-1.2, 1.0])
        >>> print(result.success, result.x.round(3))
        True [1. 1.]

    References:
        Agarwal, Pileggi and Rohrer, "Second-Order Optimization via Quiescence",
        arXiv:2410.08033, 2024.
    """
    solver = OptiQ(
        method=method,
        gtol=gtol,
        max_steps=max_steps,
        bounds=bounds,
        sparsity=sparsity,
        has_aux=has_aux,
        history=history,
        progress=progress,
        max_hessian_bytes=max_hessian_bytes,
    )
    return solver.run(fun, x0, args)


def hessian_sparsity(
    fun: Callable[..., Any], x0: Any, args: Any = (), *, has_aux: bool = False
) -> Sparsity:
    """Detect and analyse the pattern of the Hessian of `fun(x, *args)`, for `minimize`.

    The pattern holds for every x and all float data of the same shapes. It does depend on integer
    data, such as an edge list. Needs the `sparse` extra.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optiq_optax as oq
        >>> oq.hessian_sparsity(lambda x: jnp.sum(jnp.diff(x) ** 4), jnp.zeros(100))
        Sparsity(shape=(100, 100), nnz=298, num_colours=3)
    """
    return detect(trace(fun, inputs.as_start(x0), inputs.as_args(args), has_aux))
