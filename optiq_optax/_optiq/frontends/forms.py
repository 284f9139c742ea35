"""Which form of curvature a solve uses."""

import dataclasses
from typing import TYPE_CHECKING

from optiq_optax._optiq.curvature.dense import DenseForm
from optiq_optax._optiq.curvature.matrix_free import MatrixFreeForm
from optiq_optax._optiq.curvature.protocol import Form
from optiq_optax._optiq.curvature.sparse import SparseForm
from optiq_optax._optiq.curvature.sparsity import as_sparsity
from optiq_optax._optiq.curvature.wide import WideForm
from optiq_optax._optiq.rules.rule import MANY
from optiq_optax._optiq.tracing.objective import Objective
from optiq_optax._optiq.tracing.squares import Squares

if TYPE_CHECKING:
    from optiq_optax._optiq.frontends.minimize import OptiQ

# Up to this size a matrix is quick enough, and gives a covariance and a surer verdict.
ALWAYS_DENSE = 2048
# Beyond it, one is formed if a step takes no more than this many multiplications. A sum of squares
# may take the second figure, since the conditioning of JᵀJ is seldom kind to iterations.
_STEP_OPERATIONS, _STEP_OPERATIONS_OF_SQUARES = 3e10, 3e11
# A Hessian-vector product costs about this many evaluations.
_EVALUATIONS_PER_PRODUCT = 4
# Fletcher and Xu take the residuals to be large if a step removes less than this share of f.
_SLOW_FALL = 0.2


def choose(solver: OptiQ, objective: Objective, constrained: bool) -> Form:
    """The form that the user has asked for, or else the one that suits the size and the cost."""
    if solver.hessian == "matrix_free":
        return MatrixFreeForm()
    n, itemsize = objective.program.layout.size, objective.program.layout.dtype.itemsize
    m = objective.num_residuals if isinstance(objective, Squares) else n
    wide = m < n and n > MANY and solver.hessian == "auto" and solver.method != "sequential"
    needed = (m if wide else n) * n * itemsize
    if solver.sparsity is None and solver.hessian == "auto" and solver.method in ("auto", "block"):
        costly = n > ALWAYS_DENSE and not _is_affordable(objective, m)
        if costly or needed > solver.max_hessian_bytes:
            return MatrixFreeForm()
    if (solver.sparsity is None or callable(solver.hessian)) and needed > solver.max_hessian_bytes:
        raise ValueError(
            f"A dense Hessian of {n:,} variables takes {needed / 2**30:.3g} GiB, above the limit "
            f"of {solver.max_hessian_bytes / 2**30:.3g} GiB. Leave out hessian and method to solve "
            "without one, pass sparsity if it is sparse, or raise max_hessian_bytes."
        )
    if solver.sparsity is not None:
        derived = dataclasses.replace(objective, hessian_data=None)
        return SparseForm(as_sparsity(solver.sparsity, derived, constrained))
    return WideForm(m) if wide else DenseForm()  # type: ignore[return-value]


def _is_affordable(objective: Objective, m: int) -> bool:
    """Whether a step with a matrix is, for `m` residuals if it is a sum of squares."""
    n, product = objective.program.layout.size, objective.program.operations
    if not isinstance(objective, Squares):
        return n * _EVALUATIONS_PER_PRODUCT * product + n**3 / 3 <= _STEP_OPERATIONS
    order = min(m, n)
    # A pass over the rows gives one row of J for each of them.
    passes = min(max(sum(group.sizes) for group in objective.groups), n)
    step = passes * _EVALUATIONS_PER_PRODUCT * product + m * n * order + order**3 / 3
    return step <= _STEP_OPERATIONS_OF_SQUARES


def slow_fall(objective: Objective, form: Form) -> float:
    """`Problem.slow_fall`. A large dense Hessian costs so many steps on JᵀJ that it must wait."""
    if not isinstance(objective, Squares) or isinstance(form, WideForm | MatrixFreeForm):
        return 0.0
    size = objective.program.layout.size if isinstance(form, DenseForm) else 1
    return _SLOW_FALL * min(1, MANY / size) ** 2
