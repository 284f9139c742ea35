"""`minimize` and `OptiQ`: pytrees in, checked, compiled and differentiable."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import chex
import jax
import numpy as np
from jax import Array

from optiq_optax._optiq.constraints import lagrangian
from optiq_optax._optiq.constraints.outer import Constraints
from optiq_optax._optiq.core.problem import Problem
from optiq_optax._optiq.core.state import State
from optiq_optax._optiq.core.status import Status
from optiq_optax._optiq.curvature.sparsity import Sparsity, detect
from optiq_optax._optiq.frontends import driver, forms, inputs
from optiq_optax._optiq.frontends.box import as_box
from optiq_optax._optiq.frontends.result import Result
from optiq_optax._optiq.rules.block import BLOCK, BLOCK_FOR_SQUARES
from optiq_optax._optiq.rules.published import PUBLISHED
from optiq_optax._optiq.rules.sequential import SEQUENTIAL
from optiq_optax._optiq.tracing import devices
from optiq_optax._optiq.tracing.objective import Layout, trace
from optiq_optax._optiq.tracing.squares import Residuals, Squares, trace_squares

Method = Literal["auto", "sequential", "block", "published"]
Hessian = Literal["auto", "dense", "matrix_free"] | Callable[..., Any]

_RULES = {"auto": BLOCK, "sequential": SEQUENTIAL, "block": BLOCK, "published": PUBLISHED}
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
    equalities: Callable[..., Any] | None = None
    inequalities: Callable[..., Any] | None = None
    hessian: Hessian = "auto"
    sparsity: Any = None
    has_aux: bool = False
    history: bool | Literal["full"] = False
    progress: bool = False
    max_hessian_bytes: float = MAX_HESSIAN_BYTES

    def __post_init__(self) -> None:
        if self.method not in _RULES:
            raise ValueError(f"Unknown method {self.method!r}. Use one of {list(_RULES)}.")
        if self.sparsity is not None and self.method == "sequential":
            raise ValueError(
                "method='sequential' needs a dense Hessian. With sparsity, use 'block'."
            )
        named = self.hessian if isinstance(self.hessian, str) else None
        if named not in ("auto", "dense", "matrix_free") and not callable(self.hessian):
            raise ValueError(
                "hessian must be 'auto', 'dense', 'matrix_free' or a function hessian(x, *args), "
                f"not {self.hessian!r}."
            )
        if named in ("dense", "matrix_free") and self.sparsity is not None:
            raise ValueError(f"hessian={named!r} contradicts sparsity. Pass one of them.")
        if named == "matrix_free" and _RULES[self.method] is not BLOCK:
            raise ValueError(f"method={self.method!r} needs a matrix. Use 'block'.")
        for name in ("equalities", "inequalities"):
            function = getattr(self, name)
            if function is not None and not callable(function):
                raise TypeError(
                    f"{name} must be one function of (x, *args), not {function!r}. It may return "
                    "any pytree of arrays."
                )
            if function is not None and callable(self.hessian):
                raise ValueError(f"A hessian function leaves out the curvature of {name}. Omit it.")
        if self.history not in (False, True, "full"):
            raise ValueError(f"history must be False, True or 'full', not {self.history!r}.")
        if self.gtol is not None:
            inputs.check_amount("gtol", self.gtol)
        inputs.check_amount("max_steps", self.max_steps, whole=True)
        if self.history and isinstance(self.max_steps, jax.core.Tracer):
            raise TypeError("With history, max_steps sets an array's length and cannot be traced.")

    def run(self, fun: Callable[..., Any], x0: Any, args: Any = ()) -> Result:
        """Solve to the end. See `minimize`."""
        x0 = _as_start(x0)
        return driver.solve(problem_for(self, fun, x0, args), x0)

    def init(self, fun: Callable[..., Any], x0: Any, args: Any = ()) -> OptiQState:
        """The state at `x0`."""
        x0 = _as_start(x0)
        problem = problem_for(self, fun, x0, args)
        return _wrap(problem, driver.start(problem, x0))

    def step(self, fun: Callable[..., Any], state: OptiQState, args: Any = ()) -> OptiQState:
        """Go on until `state.x` has moved or the solve ends. `fun` and `args` must not change."""
        problem = problem_for(self, fun, state.x, args)
        return _wrap(problem, driver.step(problem, state.internal))

    def result(self, fun: Callable[..., Any], state: OptiQState, args: Any = ()) -> Result:
        """The `Result` for a state, finished or not."""
        return driver.conclude(problem_for(self, fun, state.x, args), state.internal)


def _as_start(x0: Any) -> chex.ArrayTree:
    try:
        return inputs.as_start(x0)
    except TypeError as error:
        module = getattr(sys.modules.get("equinox"), "Module", ())
        nodes = jax.tree.leaves(x0, is_leaf=lambda node: isinstance(node, module))
        if not any(isinstance(node, module) for node in nodes):
            raise
        raise TypeError(
            "x0 is an Equinox model with leaves that are not variables. Split it with params, "
            "static = eqx.partition(model, eqx.is_inexact_array), pass params as x0, and call "
            f"eqx.combine(params, static) in fun. ({error})"
        ) from None


@functools.partial(jax.jit, static_argnums=0)
def _unravel(layout: Layout, flat: Array) -> chex.ArrayTree:
    return layout.unravel(flat)


def _wrap(problem: Problem, state: State) -> OptiQState:
    return OptiQState(_unravel(problem.layout, state.best.x), state)


def problem_for(solver: OptiQ, fun: Callable[..., Any], x: chex.ArrayTree, args: Any) -> Problem:
    """Check the inputs and trace `fun`. Every front end starts here."""
    layout = Layout.of(x)
    own = solver.hessian if callable(solver.hessian) else None
    box = as_box(solver.bounds, layout)
    x = devices.vary(x, devices.varying((box, solver.gtol, solver.max_steps)))
    tracer: Any = trace_squares if isinstance(fun, Residuals) else trace
    objective = tracer(fun, x, inputs.as_args(args), solver.has_aux, own)
    gtol = None if solver.gtol is None else inputs.as_scalar(solver.gtol, layout.dtype)
    layer, functions = None, (solver.equalities, solver.inequalities)
    if functions != (None, None):
        augmented, rows = lagrangian.trace(objective, functions, x, inputs.as_args(args))
        layer = Constraints(objective, layout.dtype.type(0) if gtol is None else gtol, rows)
        objective, gtol = augmented, None
    form = forms.choose(solver, objective, layer is not None)
    if objective.program.mode.second == "differences":
        objective = dataclasses.replace(objective, box=box)
    history, rule = None, _RULES[solver.method]
    if solver.history:
        nan = not jax.config.jax_debug_nans  # type: ignore[attr-defined]
        history = int(solver.max_steps) + 1, solver.history == "full", nan
    return Problem(
        objective,
        box,
        form=form,
        gtol=gtol,
        max_steps=inputs.as_scalar(solver.max_steps, np.int32),
        rule=BLOCK_FOR_SQUARES if rule is BLOCK and isinstance(objective, Squares) else rule,
        history=history,
        progress=solver.progress,
        slow_fall=forms.slow_fall(objective, form),
        layer=layer,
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
    equalities: Callable[..., Any] | None = None,
    inequalities: Callable[..., Any] | None = None,
    hessian: Hessian = "auto",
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
        fun: `fun(x, *args)`, which returns a real scalar. JAX must be able to differentiate it
            once, in forward or reverse mode.
        x0: The start: a pytree of float32 or float64 arrays. A list or tuple of plain numbers
            counts as one array.
        args: Further arguments of `fun`. New arrays and floats here reuse the compiled solver.
        method: The step rule. `"auto"` is `"block"`. `"sequential"` admits one variable at a
            time. `"published"` is the source's rule, which has no step control.
        gtol: If given, stop once no entry of the projected gradient exceeds it. The curvature is
            still checked.
        max_steps: The most steps to try, rejected ones included.
        bounds: `(lower, upper)`, each a scalar or a pytree like `x0`; a list or dict of
            `(min, max)` pairs; or SciPy's `Bounds`. An infinity, `None` or a missing key is no
            bound. `fun` is never called outside them.
        equalities: `equalities(x, *args)`, a pytree of arrays whose every entry must be 0.
        inequalities: The same, for entries that must be at least 0. The functions are also called
            where constraints do not hold. With either, `gtol` is the violation that may be left.
        hessian: `"dense"` differentiates `fun` twice, or takes differences of its gradient if JAX
            cannot. `"matrix_free"` takes only products with that matrix. `"auto"` is dense up to
            2,048 variables, and beyond that if a step would take a second or so. Or a JAX
            function `hessian(x, *args)` that returns the matrix in `ravel_pytree` order, or the
            blocks that `jax.hessian` would.
        sparsity: The Hessian's pattern: a SciPy or BCOO matrix, the result of `hessian_sparsity`,
            or `"auto"`. Needs the `sparse` extra.
        has_aux: Whether `fun` returns `(value, aux)`.
        history: `True` records each step; `"full"` adds the iterates and quiescent sets.
        progress: Whether to draw a progress bar on standard error.
        max_hessian_bytes: A larger dense Hessian is refused, or under `"auto"` not formed. A solve
            holds several copies.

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
        equalities=equalities,
        inequalities=inequalities,
        hessian=hessian,
        sparsity=sparsity,
        has_aux=has_aux,
        history=history,
        progress=progress,
        max_hessian_bytes=max_hessian_bytes,
    )
    return solver.run(fun, x0, args)


def hessian_sparsity(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    *,
    has_aux: bool = False,
    equalities: Callable[..., Any] | None = None,
    inequalities: Callable[..., Any] | None = None,
) -> Sparsity:
    """Detect and analyse the pattern of the Hessian of `fun(x, *args)`, for `minimize`.

    The pattern holds for every x and all float data of the same shapes. It does depend on integer
    data, such as an edge list. With constraints, it also joins the variables of each one. Needs
    the `sparse` extra.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optiq_optax as oq
        >>> oq.hessian_sparsity(lambda x: jnp.sum(jnp.diff(x) ** 4), jnp.zeros(100))
        Sparsity(shape=(100, 100), nnz=298, num_colours=3)
    """
    x, args, functions = _as_start(x0), inputs.as_args(args), (equalities, inequalities)
    objective = trace(fun, x, args, has_aux)
    if functions != (None, None):
        objective = lagrangian.trace(objective, functions, x, args)[0]
    return detect(objective)
