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
from optiq_optax._optiq.solver import OptiQ, OptiQState, hessian_sparsity, minimize
from optiq_optax._optiq.sparsity import Sparsity
