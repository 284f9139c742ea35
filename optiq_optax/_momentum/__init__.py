"""AdaptiveMomentum and its scale-free variant."""

from optiq_optax._momentum.adaptive import adaptive_momentum, scale_by_adaptive_momentum
from optiq_optax._momentum.scale_free import scale_by_scale_free_momentum, scale_free_momentum
from optiq_optax._momentum.stats import MomentumStats, momentum_stats

__all__ = [
    "MomentumStats",
    "adaptive_momentum",
    "momentum_stats",
    "scale_by_adaptive_momentum",
    "scale_by_scale_free_momentum",
    "scale_free_momentum",
]
