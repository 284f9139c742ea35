"""Checks on the factories' arguments, and which of them fix the state's shape."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optiq_optax._momentum.core import Options
from optiq_optax._momentum.rule import Hyperparameters, Rule
from optiq_optax._momentum.sums import AxisName
from optiq_optax._momentum.transformation import Momentum

_DECAY = ("in [0, 1)", lambda x: 0 <= x < 1)
_NON_NEGATIVE = ("finite and at least 0", lambda x: 0 <= x < math.inf)
_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "learning_rate": _NON_NEGATIVE,
    "weight_decay": _NON_NEGATIVE,
    "b1": _DECAY,
    "b2": _DECAY,
    "eps": _NON_NEGATIVE,
    "eps_root": _NON_NEGATIVE,
    "curvature_sensitivity": _NON_NEGATIVE,
    "variance_sensitivity": _NON_NEGATIVE,
    "window_size": ("a whole number, at least 1", lambda x: x >= 1 and x % 1 == 0),
    "restart_threshold": ("at most 1 (-1 turns restarts off)", lambda x: x <= 1),
    "restart_factor": ("in [0, 1]", lambda x: 0 <= x <= 1),
}


def check(**numbers: Any) -> None:
    """Raises an error that names the first argument outside its range. Tracers pass."""
    for name, value in numbers.items():
        if isinstance(value, jax.core.Tracer):
            continue
        if callable(value):
            raise TypeError(f"`{name}` must be a number; `optax.inject_hyperparams` schedules it.")
        array = np.asarray(value)
        if array.ndim or not jnp.issubdtype(array.dtype, jnp.number):
            raise TypeError(f"`{name}` must be a number, got {value!r}.")
        description, holds = _RANGES[name]
        if array.imag or not holds(float(array.real)):
            rounded = jnp.issubdtype(array.dtype, jnp.floating) and array.itemsize < 4
            hint = " Give `inject_hyperparams` `hyperparam_dtype=jnp.float32`." if rounded else ""
            raise ValueError(f"`{name}` must be {description}, got {value!r}.{hint}")


def configure(
    rule: Rule,
    *,
    window: str,
    window_size: Any,
    history_dtype: Any,
    mu_dtype: Any,
    nesterov: bool,
    axis_name: AxisName,
    **numbers: Any,
) -> optax.GradientTransformationExtraArgs:
    """The transformation that follows `rule` with these settings."""
    check(window_size=window_size, **numbers)
    if not isinstance(window, str) or window not in ("exact", "sketch"):
        raise ValueError(
            f'`window` must be "exact" or "sketch", got {window!r}. Its length is `window_size`.'
        )
    momentum = Momentum(
        Options(rule, window, bool(nesterov), axis_name),
        Hyperparameters(one_minus_b2=1 - numbers["b2"], **numbers),
        window_size,
        _floating_dtype("history_dtype", history_dtype),
        _floating_dtype("mu_dtype", mu_dtype),
    )
    return optax.GradientTransformationExtraArgs(momentum.init, momentum.update)


def with_step_size(
    direction: optax.GradientTransformation, learning_rate: Any, weight_decay: Any, mask: Any
) -> optax.GradientTransformationExtraArgs:
    """Follows `direction` with weight decay and the learning rate, as `optax.adamw` does."""
    numbers = {"learning_rate": learning_rate, "weight_decay": weight_decay}
    check(**{name: value for name, value in numbers.items() if not callable(value)})
    decay = optax.add_decayed_weights(weight_decay, mask)

    def decay_if_params(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if params is not None:
            return decay.update(updates, state, params)
        if isinstance(weight_decay, jax.core.Tracer):
            # Usually the default 0, traced by `inject_hyperparams`. Any other value must show.
            return jax.tree.map(lambda u: jnp.where(weight_decay == 0, u, jnp.nan), updates), state
        if callable(weight_decay) or weight_decay:
            raise ValueError("`weight_decay` needs `params`: call `update(grads, state, params)`.")
        return updates, state

    return optax.chain(
        direction,
        optax.GradientTransformation(decay.init, decay_if_params),
        optax.scale_by_learning_rate(learning_rate),
    )


def _floating_dtype(name: str, value: Any) -> np.dtype | None:
    if value is None:
        return None
    error = ValueError(f"`{name}` must be a float of 16 bits or more, got {value!r}.")
    try:
        dtype = jnp.result_type(value)
    except TypeError as cause:
        raise error from cause
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        raise error
    return dtype


class _StaticShapeSignature(inspect.Signature):
    def bind(self, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
        bound = super().bind(*args, **kwargs)
        bound.apply_defaults()
        if type(bound.arguments.get("window_size")) is int:
            bound.arguments["window_size"] = np.int64(bound.arguments["window_size"])
        for name in ("history_dtype", "mu_dtype"):
            bound.arguments[name] = _floating_dtype(name, bound.arguments[name])
        return bound


def with_static_shape[Factory: Callable[..., Any]](factory: Factory) -> Factory:
    """Lets `optax.inject_hyperparams` wrap `factory` without `static_args`, even under `jit`.

    That wrapper binds the factory's signature, then traces every Python number and calls every
    callable, `jnp.bfloat16` included. This signature binds the arguments that fix the state's
    shape as NumPy objects, which it passes on untouched.
    """
    factory.__signature__ = _StaticShapeSignature.from_callable(factory)  # type: ignore[attr-defined]
    return factory
