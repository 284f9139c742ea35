"""AdaptiveMomentum as published."""

import dataclasses
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from optiq_optax._momentum import arguments
from optiq_optax._momentum.arithmetic import Terms, abs_sq, cosine, inner, ratio, sqrt
from optiq_optax._momentum.rule import Decision, Hyperparameters, Leaf, Signals, damped
from optiq_optax._momentum.sums import AxisName


class AdaptiveMemory(NamedTuple):
    """The scalars that `adaptive_momentum` carries from one step to the next."""

    grad_norm: jax.Array
    # A restart scales `mu` after its use. Doing so at the next step saves a pass over it.
    restart_pending: jax.Array


@dataclasses.dataclass(frozen=True)
class _PublishedRule:
    needs_params: ClassVar[bool] = True

    def init(self, dtype: Any) -> AdaptiveMemory:
        return AdaptiveMemory(jnp.zeros((), dtype), jnp.zeros((), bool))

    def terms(self, leaf: Leaf) -> Terms:
        return {
            "grad": abs_sq(leaf.grad),
            "change": abs_sq(leaf.grad - leaf.previous_grad),
            "step": abs_sq(leaf.step),
            "agreement": inner(leaf.grad, leaf.previous_grad),
        }

    def decide(self, signals: Signals, memory: AdaptiveMemory, hyper: Hyperparameters) -> Decision:
        t, _, sums, variance = signals
        grad_norm = sqrt(sums["grad"])
        curvature = jnp.where(t > 1, ratio(sqrt(sums["change"]), sqrt(sums["step"]), 1), 1)
        agreement = cosine(sums["agreement"], grad_norm, memory.grad_norm)
        restarted = (t > 1) & (agreement < hyper.restart_threshold)
        return Decision(
            beta=damped(curvature, variance, hyper),
            retained=jnp.where(memory.restart_pending, hyper.restart_factor, 1),
            mass=1 - hyper.b1**t,
            next_mass=1 - hyper.b1 ** (t + 1),
            restarted=restarted,
            curvature=curvature,
            variance=variance,
            memory=AdaptiveMemory(grad_norm, restarted),
        )


@arguments.with_static_shape
def scale_by_adaptive_momentum(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    curvature_sensitivity: ArrayLike = 0.1,
    variance_sensitivity: ArrayLike = 0.05,
    window: Literal["exact", "sketch"] = "exact",
    window_size: int = 10,
    restart_threshold: ArrayLike = -0.5,
    restart_factor: ArrayLike = 0.5,
    history_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """The direction of `adaptive_momentum`, before weight decay and the learning rate.

    See `adaptive_momentum` for the rule and the arguments.
    """
    return arguments.configure(
        _PublishedRule(),
        window=window,
        window_size=window_size,
        history_dtype=history_dtype,
        mu_dtype=mu_dtype,
        nesterov=nesterov,
        axis_name=axis_name,
        b1=b1,
        b2=b2,
        eps=eps,
        eps_root=eps_root,
        curvature_sensitivity=curvature_sensitivity,
        variance_sensitivity=variance_sensitivity,
        restart_threshold=restart_threshold,
        restart_factor=restart_factor,
    )


@arguments.with_static_shape
def adaptive_momentum(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    curvature_sensitivity: ArrayLike = 0.1,
    variance_sensitivity: ArrayLike = 0.05,
    window: Literal["exact", "sketch"] = "exact",
    window_size: int = 10,
    restart_threshold: ArrayLike = -0.5,
    restart_factor: ArrayLike = 0.5,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    history_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam whose momentum falls where curvature or gradient variance is high.

    With norms and means over the whole pytree, step t = 1, 2, ... computes::

        variance  = mean over coordinates of the variance of the last window_size gradients
        curvature = |g - g_prev| / |params - params_prev|     (1 if t = 1 or nothing moved)
        beta      = b1 / (1 + curvature_sensitivity * curvature + variance_sensitivity * variance)
        m         = beta * m + (1 - beta) * g
        v         = b2 * v + (1 - b2) * |g|**2
        direction = (m / (1 - b1**t)) / (sqrt(v / (1 - b2**t) + eps_root) + eps)
        m        *= restart_factor                   if cos(g, g_prev) < restart_threshold

    and returns `-learning_rate * (direction + weight_decay * params)`. `update` needs `params`.
    With both sensitivities 0 and `restart_threshold=-1` this is `optax.adam`.

    Args:
        learning_rate: A step size or a schedule.
        b1: The largest momentum coefficient.
        b2: The decay rate of the second moment.
        eps: Added to the denominator, outside the square root.
        eps_root: Added inside the square root.
        mu_dtype: The dtype in which `m` is stored, as in `optax.adam`.
        nesterov: Whether to step along `beta * m + (1 - beta) * g`, as in `optax.adam`.
        curvature_sensitivity: How strongly curvature lowers the momentum.
        variance_sensitivity: How strongly variance does. A Python 0 allocates no window.
        window: "exact" stores past gradients whole. "sketch" estimates the norms from a small
            random projection, at about Adam's cost. A state fits only the kind that made it.
        window_size: How many gradients the variance covers, the current one included.
        restart_threshold: The cosine below which momentum is cut. -1 turns restarts off.
        restart_factor: The share of the momentum that a restart keeps.
        weight_decay: Decoupled weight decay, as in `optax.adamw`, whose default is 1e-4.
        mask: A pytree of booleans, or a function that makes one from the parameters: the leaves
            that decay.
        history_dtype: The dtype of an exact window. `jnp.bfloat16` halves its memory.
        axis_name: Inside `shard_map`, the mesh axis or axes over which parameters are split.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, optiq_optax as oq
        >>> loss = lambda x: jnp.sum(x**2)
        >>> optimizer = oq.adaptive_momentum(0.1)
        >>> params = jnp.array([1.0, 2.0, 3.0])
        >>> state = optimizer.init(params)
        >>> for _ in range(200):
        ...     updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> bool(loss(params) < 1e-6)
        True

    References:
        "AdaptiveMomentum Optimizer: A Novel Approach to Adaptive Learning Rates", project report,
        Plaksha University, 2025.
    """
    direction = scale_by_adaptive_momentum(
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        nesterov=nesterov,
        curvature_sensitivity=curvature_sensitivity,
        variance_sensitivity=variance_sensitivity,
        window=window,
        window_size=window_size,
        restart_threshold=restart_threshold,
        restart_factor=restart_factor,
        history_dtype=history_dtype,
        axis_name=axis_name,
    )
    return arguments.with_step_size(direction, learning_rate, weight_decay, mask)
