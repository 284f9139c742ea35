"""OptiQ and AdaptiveMomentum: two optimisers for JAX and Optax."""

from optiq_optax._momentum import (
    MomentumStats,
    adaptive_momentum,
    momentum_stats,
    scale_by_adaptive_momentum,
    scale_by_scale_free_momentum,
    scale_free_momentum,
)
from optiq_optax._optiq.core.history import History
from optiq_optax._optiq.core.status import Status
from optiq_optax._optiq.curvature.sparsity import Sparsity
from optiq_optax._optiq.frontends.least_squares import least_squares
from optiq_optax._optiq.frontends.minimize import OptiQ, OptiQState, hessian_sparsity, minimize
from optiq_optax._optiq.frontends.optax import OptiQUpdateState, optiq
from optiq_optax._optiq.frontends.result import Result
from optiq_optax._optiq.frontends.scipy import scipy_method
from optiq_optax._optiq.frontends.upgrade import upgrade_state

__all__ = [
    "History",
    "MomentumStats",
    "OptiQ",
    "OptiQState",
    "OptiQUpdateState",
    "Result",
    "Sparsity",
    "Status",
    "adaptive_momentum",
    "hessian_sparsity",
    "least_squares",
    "minimize",
    "momentum_stats",
    "optiq",
    "scale_by_adaptive_momentum",
    "scale_by_scale_free_momentum",
    "scale_free_momentum",
    "scipy_method",
    "upgrade_state",
]
