"""OptiQ and AdaptiveMomentum: two optimisers for JAX and Optax."""

from optiq_optax._momentum import (
    MomentumStats,
    adaptive_momentum,
    momentum_stats,
    scale_by_adaptive_momentum,
    scale_by_scale_free_momentum,
    scale_free_momentum,
)
from optiq_optax._optiq.result import History, Result, Status
from optiq_optax._optiq.scipy_method import scipy_method
from optiq_optax._optiq.solver import OptiQ, OptiQState, hessian_sparsity, minimize
from optiq_optax._optiq.sparsity import Sparsity
from optiq_optax._optiq.transformation import OptiQUpdateState, optiq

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
    "minimize",
    "momentum_stats",
    "optiq",
    "scale_by_adaptive_momentum",
    "scale_by_scale_free_momentum",
    "scale_free_momentum",
    "scipy_method",
]
