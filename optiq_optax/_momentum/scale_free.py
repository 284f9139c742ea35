"""The same three mechanisms as AdaptiveMomentum, driven by signals that have no units."""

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

# The noise level averages curvature**2 over about 100 steps: 1/2 for independent gradients, and
# near 0 on a smooth path, whose few sharp turns are too brief to raise it.
_NOISE_DECAY = 0.99
# Pure noise so lowers the restart threshold by 1, since restarts by chance only slow training.
_NOISE_MARGIN = 2


class ScaleFreeMemory(NamedTuple):
    """The scalars that `scale_free_momentum` carries from one step to the next."""

    grad_norm: jax.Array
    mean_nu: jax.Array  # Follows the same recursion as `nu`, which saves summing that.
    noise: jax.Array
    mass: jax.Array  # One minus the product of all betas.


@dataclasses.dataclass(frozen=True)
class _ScaleFreeRule:
    needs_params: ClassVar[bool] = False
    bias_correction: bool

    def init(self, dtype: Any) -> ScaleFreeMemory:
        return ScaleFreeMemory(*(jnp.zeros((), dtype) for _ in ScaleFreeMemory._fields))

    def terms(self, leaf: Leaf) -> Terms:
        return {
            "grad": abs_sq(leaf.grad),
            "change": abs_sq(leaf.grad - leaf.previous_grad),
            "momentum": abs_sq(leaf.mu),
            "agreement": inner(leaf.grad, leaf.mu),
        }

    def decide(self, signals: Signals, memory: ScaleFreeMemory, hyper: Hyperparameters) -> Decision:
        sums = signals.sums
        grad_norm = sqrt(sums["grad"])
        curvature = jnp.minimum(ratio(sqrt(sums["change"]), grad_norm + memory.grad_norm, 1), 1)
        mean_nu = hyper.b2 * memory.mean_nu + hyper.one_minus_b2 * sums["grad"] / signals.size
        mean_nu_hat = mean_nu / -jnp.expm1(signals.t * jnp.log1p(-hyper.one_minus_b2))
        # Capped, so that one spike cannot replace the whole momentum.
        variance = jnp.fmin(ratio(signals.variance, mean_nu_hat, 0), 1)
        beta = damped(curvature, variance, hyper)

        noise = _NOISE_DECAY * memory.noise + (1 - _NOISE_DECAY) * curvature**2
        agreement = cosine(sums["agreement"], grad_norm, sqrt(sums["momentum"]))
        restarted = (signals.t > 1) & (agreement < hyper.restart_threshold - _NOISE_MARGIN * noise)
        mass = beta * memory.mass + (1 - beta)
        divisor = mass if self.bias_correction else jnp.ones_like(mass)
        return Decision(
            beta=beta,
            retained=jnp.where(restarted, hyper.restart_factor, 1),
            mass=divisor,
            next_mass=beta * divisor + (1 - beta),
            restarted=restarted,
            curvature=curvature,
            variance=variance,
            memory=ScaleFreeMemory(grad_norm, mean_nu, noise, mass),
        )


@arguments.with_static_shape
def scale_by_scale_free_momentum(
    b1: ArrayLike = 0.99,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    curvature_sensitivity: ArrayLike = 0.07,
    variance_sensitivity: ArrayLike = 0.1,
    window: Literal["exact", "sketch"] = "sketch",
    window_size: int = 10,
    restart_threshold: ArrayLike = 0.0,
    restart_factor: ArrayLike = 0.5,
    bias_correction: bool = False,
    history_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """The direction of `scale_free_momentum`, before weight decay and the learning rate.

    See `scale_free_momentum` for the rule and the arguments.
    """
    return arguments.configure(
        _ScaleFreeRule(bool(bias_correction)),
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
def scale_free_momentum(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.99,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    curvature_sensitivity: ArrayLike = 0.07,
    variance_sensitivity: ArrayLike = 0.1,
    window: Literal["exact", "sketch"] = "sketch",
    window_size: int = 10,
    restart_threshold: ArrayLike = 0.0,
    restart_factor: ArrayLike = 0.5,
    bias_correction: bool = False,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    history_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam with high momentum on a smooth path, and ordinary momentum under minibatch noise.

    With norms and means over the whole pytree, step t = 1, 2, ... computes::

        v         = b2 * v + (1 - b2) * |g|**2,        v_hat = v / (1 - b2**t)
        variance  = min(1, mean variance of the last window_size gradients / mean(v_hat))
        curvature = |g - g_prev| / (|g| + |g_prev|)
        beta      = b1 / (1 + curvature_sensitivity * curvature + variance_sensitivity * variance)
        noise     = 0.99 * noise + 0.01 * curvature**2
        m        *= restart_factor        if cos(g, m) < restart_threshold - 2 * noise
        m         = beta * m + (1 - beta) * g
        direction = m / (sqrt(v_hat + eps_root) + eps)

    and returns `-learning_rate * (direction + weight_decay * params)`. Both signals lie in [0, 1]
    and ignore the units of the loss and the learning rate. `update` needs `params` only for weight
    decay. By default the norms are estimated from a sketch, which is exact up to 2,048 parameters.

    Args:
        learning_rate: A step size or a schedule. Start from Adam's; without noise, from 3 to 10
            times Adam's.
        b1: The largest momentum coefficient.
        b2: The decay rate of the second moment.
        eps: Added to the denominator, outside the square root.
        eps_root: Added inside the square root.
        mu_dtype: The dtype in which `m` is stored, as in `optax.adam`.
        nesterov: Whether to step along `beta * m + (1 - beta) * g`, as in `optax.adam`.
        curvature_sensitivity: How strongly a changing gradient lowers the momentum.
        variance_sensitivity: How strongly variance does. A Python 0 allocates no window.
        window: "exact" stores past gradients whole. "sketch" estimates the norms from a small
            random projection, at about Adam's cost. A state fits only the kind that made it.
        window_size: How many gradients the variance covers, the current one included.
        restart_threshold: The cosine between gradient and momentum below which momentum is cut
            when there is no noise. -1 turns restarts off.
        restart_factor: The share of the momentum that a restart keeps.
        bias_correction: Whether to divide `m` by one minus the product of all betas, so that the
            first step has full length as in Adam. Without it the steps build up from rest.
        weight_decay: Decoupled weight decay, as in `optax.adamw`, whose default is 1e-4.
        mask: A pytree of booleans, or a function that makes one from the parameters: the leaves
            that decay.
        history_dtype: The dtype of an exact window. `jnp.bfloat16` halves its memory.
        axis_name: Inside `shard_map`, the mesh axis or axes over which parameters are split.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, optiq_optax as oq
        >>> loss = lambda x: jnp.sum(x**2)
        >>> optimizer = oq.scale_free_momentum(3.0)
        >>> params = jnp.array([1.0, 2.0, 3.0])
        >>> state = optimizer.init(params)
        >>> for _ in range(100):
        ...     updates, state = optimizer.update(jax.grad(loss)(params), state)
        ...     params = optax.apply_updates(params, updates)
        >>> bool(loss(params) < 1e-6)
        True
    """
    direction = scale_by_scale_free_momentum(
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
        bias_correction=bias_correction,
        history_dtype=history_dtype,
        axis_name=axis_name,
    )
    return arguments.with_step_size(direction, learning_rate, weight_decay, mask)
