"""The update both variants share: measure some sums, let the rule choose beta, take Adam's step."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optiq_optax._momentum import sketched_window, window
from optiq_optax._momentum.arithmetic import abs_sq, sqrt, times
from optiq_optax._momentum.rule import Decision, Hyperparameters, Rule, Signals
from optiq_optax._momentum.stats import MomentumStats
from optiq_optax._momentum.sums import AxisName, tree_size


class MomentumState(NamedTuple):
    """The state with an exact window. Its trees are split across devices like the parameters."""

    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates
    nu: optax.Updates
    previous_grad: optax.Updates | None  # None when the window stands in for it.
    previous_params: optax.Params | None  # None when the rule does not use it.
    window: window.WindowState | None  # None without a variance term.
    memory: Any  # The rule's own scalars.
    stats: MomentumStats


class SketchedMomentumState(NamedTuple):
    """The state with a sketched window."""

    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates
    nu: optax.Updates
    window: sketched_window.SketchState
    memory: Any
    stats: MomentumStats
    # Checkpoint libraries refuse a state of the other kind before any code of ours runs, and their
    # errors list the fields that differ. So this field, which holds only a zero, says what to do.
    pass_window_exact_if_checkpoint_lacks_this_else_window_sketch: dict[str, jax.Array]


State = MomentumState | SketchedMomentumState
# Each has `measure`, which moves the window, and `follow`, which sees the step that was taken.
_WINDOWS = {"exact": window, "sketch": sketched_window}


class Options(NamedTuple):
    """The settings that an update is compiled for."""

    rule: Rule
    window: str
    nesterov: bool
    axis_name: AxisName


def step(
    options: Options,
    hyper: Hyperparameters,
    grads: list[jax.Array],
    state: Any,
    params: list[jax.Array] | None,
) -> tuple[list[jax.Array], State]:
    """One update, of a state whose trees are lists of non-empty leaves."""
    rule, axis_name, kind = options.rule, options.axis_name, _WINDOWS[options.window]
    sums, total_variance, state = kind.measure(rule, axis_name, grads, params, state)

    count, size = optax.safe_increment(state.count), float(tree_size(grads, axis_name))
    t = count.astype(total_variance.dtype)
    choice = rule.decide(Signals(t, size, sums, total_variance / size), state.memory, hyper)

    weights = _weights(choice, hyper, t)
    moved = [
        _adam(options.nesterov, weights, hyper, *leaves)
        for leaves in zip(grads, state.mu, state.nu, strict=True)
    ]
    directions, mu, nu = map(list, zip(*moved, strict=True))
    directions, state = kind.follow(functools.partial(_momentum, weights), directions, state)

    restarts = state.stats.restarts + choice.restarted.astype(jnp.int32)
    stats = MomentumStats(choice.beta, choice.curvature, choice.variance, restarts)
    return directions, state._replace(count=count, mu=mu, nu=nu, memory=choice.memory, stats=stats)


class _Weights(NamedTuple):
    """The scalars of a step, worked out once for all leaves."""

    keep: jax.Array  # Of the old momentum.
    take: jax.Array  # Of the gradient.
    mu_scale: jax.Array  # The bias corrections, as factors.
    ahead_scale: jax.Array
    nu_scale: jax.Array


def _weights(choice: Decision, hyper: Hyperparameters, t: jax.Array) -> _Weights:
    return _Weights(
        keep=choice.beta * choice.retained,
        take=1 - choice.beta,
        mu_scale=1 / choice.mass,
        ahead_scale=choice.beta / choice.next_mass,
        nu_scale=1 / (1 - hyper.b2**t),
    )


def _momentum(weights: _Weights, m: jax.Array, g: jax.Array) -> jax.Array:
    return times(weights.keep, m.astype(g.dtype)) + times(weights.take, g)


@functools.partial(jax.jit, static_argnums=0)  # Traced once for each shape.
def _adam(
    nesterov: bool, w: _Weights, hyper: Hyperparameters, g: jax.Array, mu: jax.Array, nu: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The direction and the new moments of one leaf."""
    m = _momentum(w, mu, g)
    v = times(hyper.b2, nu) + times(hyper.one_minus_b2, abs_sq(g))
    if nesterov:
        m_hat = times(w.ahead_scale, m) + times(w.take * w.mu_scale, g)
    else:
        m_hat = times(w.mu_scale, m)
    root = sqrt(times(w.nu_scale, v) + hyper.eps_root.astype(v.dtype))
    return m_hat / (root + hyper.eps.astype(v.dtype)).astype(m.dtype), m.astype(mu.dtype), v
