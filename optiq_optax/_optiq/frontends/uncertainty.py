"""The covariance of a fit's variables, from the curvature that the solve ended with."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from optiq_optax._optiq.arrays import NO
from optiq_optax._optiq.core.problem import Problem
from optiq_optax._optiq.core.state import Stage, State
from optiq_optax._optiq.curvature.dense import Dense, in_basis
from optiq_optax._optiq.tracing.capture import full_precision
from optiq_optax._optiq.tracing.squares import Squares

# Curvature counts as rounding below this many eps of the diagonal, or eps² in a better basis.
_ROUNDING = 8.0
# A variable is undetermined if rounding accounts for this share of its variance.
_UNDETERMINED = 0.25


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Information:
    """What `Result.covariance` needs beside the Hessian.

    Attributes:
        better: The block that has a better basis T, then T and TᵀHT. `None` unless H is dense.
        stage: The last stage of the solve, which is `STEP` only at a regular minimum.
        gram: For a sum of squares JᵀJ, in the better basis if that serves.
        num_residuals: 0 unless f is a sum of squares.
        eps: The rounding unit of the curvature.
    """

    better: tuple[Array, Array, Array] | None
    stage: Array
    gram: Any
    num_residuals: int = dataclasses.field(metadata={"static": True})
    eps: float = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, problem: Problem, state: State, gram: Any) -> Information:
        dense, objective = state.curvature, problem.objective
        better = (dense.soft, dense.basis, dense.rebased) if isinstance(dense, Dense) else None
        if isinstance(objective, Squares):
            return cls(better, state.stage, gram, objective.num_residuals, problem.eps)
        return cls(better, state.stage, None, 0, objective.program.hessian_eps)


def at_bound(box: Any, x: Any, xp: Any = jnp) -> Any:
    """-1 on the lower bound, 1 on the upper, and else 0."""
    if box is None:
        return xp.zeros(x.shape, xp.int32)
    x, lower, upper = map(xp.asarray, (x, *box))
    return xp.where(x <= lower, -1, x >= upper).astype(xp.int32)


def _serves(soft: Array, free: Array) -> Array:
    return jnp.all(soft == free) & jnp.any(soft)


def gram(problem: Problem, state: State, x: Array) -> Any:
    """`Information.gram` at `x`. Its derivative is NaN if JAX cannot differentiate f twice."""
    if problem.objective.program.mode.second == "differences":
        entries = _unknown_slope(_gram(*lax.stop_gradient((problem, state, x))), x)
    else:
        entries = _gram(problem, state, x)
    curvature = state.curvature
    return entries if isinstance(curvature, Dense) else curvature._replace(entries=entries).matrix()


@jax.custom_jvp
def _unknown_slope(entries: Array, x: Array) -> Array:
    return entries


_unknown_slope.defjvps(None, lambda move, entries, *_: jnp.full_like(entries, jnp.nan) * move.sum())


def _gram(problem: Problem, state: State, x: Array) -> Array:
    objective, curvature = problem.objective, state.curvature
    assert isinstance(objective, Squares)
    if isinstance(curvature, Dense):
        rebased = _serves(curvature.soft, at_bound(problem.box, x) == 0)
        return objective.gram(
            x, functools.partial(in_basis, curvature.basis, curvature.soft, rebased)
        )
    return curvature.entries_at(dataclasses.replace(objective, exact=False), x)


@functools.partial(jax.jit, static_argnames="absolute_sigma")
@full_precision()
def covariance(
    information: Information,
    hessian: Any,
    point: tuple[Array, Array, Array],
    free: Array,
    absolute_sigma: bool,
) -> Array:
    """For one successful solve. `point` is the flat x, f and the flat gradient."""
    (x, value, grad), eps, squares = point, information.eps, information.num_residuals > 0
    hessian, matrix = (
        m.todense() if hasattr(m, "todense") else m for m in (hessian, information.gram)
    )
    hessian = jnp.where(free[:, None] & free[None, :], hessian, 0)
    matrix, basis, rebased = matrix if squares else hessian, jnp.diag(free.astype(x.dtype)), NO
    if information.better is not None:
        soft, better, own = information.better
        rebased = _serves(soft, free)
        basis = jnp.where(rebased, better, basis)
        if not squares:  # The last term is zero, and carries the derivative.
            change = basis.T @ (hessian - lax.stop_gradient(hessian)) @ basis
            matrix = jnp.where(rebased, own + change, hessian)
    used = jnp.any(basis != 0, axis=0)
    matrix = jnp.where(used[:, None] & used[None, :], matrix, 0)

    own = lax.stop_gradient(jnp.abs(jnp.diagonal(hessian)))
    noise = jnp.where(rebased, eps**2 * own, 0)
    if not squares:
        # Along a curved line of minima, what is left of the gradient leaves some curvature too.
        left = jnp.abs(grad) / jnp.maximum(jnp.abs(x), lax.rsqrt(own))
        noise += jnp.where(free & (information.stage != Stage.STEP), lax.stop_gradient(left), 0)
    ridge = (basis.T * noise) @ basis + jnp.diag(eps * jnp.abs(jnp.diagonal(matrix)))
    inverse, undetermined, rank = _invert(matrix, lax.stop_gradient(_ROUNDING * ridge), basis)

    if squares and not absolute_sigma:
        spare = information.num_residuals - rank
        inverse *= jnp.where(spare > 0, 2 * value / spare, jnp.nan)
    known = free & ~undetermined
    unknown = jnp.where(jnp.diag(free & undetermined), jnp.inf, jnp.nan)
    return jnp.where(known[:, None] & known[None, :], inverse, unknown)


def _invert(matrix: Array, ridge: Array, basis: Array) -> tuple[Array, Array, Array]:
    """T M⁻¹Tᵀ without the directions that `ridge` outweighs, who moves in those, and the rank.

    In a direction of curvature λ and ridge δ, let q = δ / (λ + δ). It is near 0 if the curvature
    is real, and near 1 if not. Then 1 / λ = (1 + q + q² + ...) / (λ + δ), and the polynomial
    1 + q + q² - 3q³ follows that series near 0 but vanishes at 1.
    """
    ridge += jnp.diag(jnp.diagonal(matrix + ridge) == 0)
    lower = jnp.linalg.cholesky(matrix + ridge)

    def solve(rhs: Array) -> Array:
        return jax.scipy.linalg.solve_triangular(lower, rhs, lower=True)

    root, q = solve(basis.T), solve(solve(ridge).T)
    once = q @ root
    undetermined = jnp.sum(once**2, axis=0) > _UNDETERMINED * jnp.sum(root**2, axis=0)
    inverse = root.T @ (root + once) + once.T @ (once - 3 * q @ once)
    return (inverse + inverse.T) / 2, undetermined, jnp.round(len(q) - jnp.trace(q))
